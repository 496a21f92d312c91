#include "api/exports/compressed_tensors_config.h"

#include <stdlib.h>
#include <string.h>

#include "api/formats/json/json_read.h"
#include "api/formats/json/json_write.h"
#include "api/formats/text/text.h"

/* The text of a member's value. If the name repeats, the last one counts, as it does in Python. */
static qd_bytes member(const qd_entries *members, const char *name)
{
    for (size_t i = members->count; i-- > 0;)
        if (strcmp(members->items[i].name, name) == 0)
            return members->items[i].text;
    return (qd_bytes){(const uint8_t *)"null", strlen("null")};
}

static bool says(const qd_entries *members, const char *name, const char *value)
{
    return qd_bytes_spell(member(members, name), value);
}

qd_status qd_read_model_config(qd_arena *arena, const qd_body *body, qd_model_config *out, qd_error *err)
{
    const qd_entries *whole = &body->entries;
    if (body->format != QD_BODY_JSON || (whole->count > 0 && !whole->items[0].name))
        return qd_fail(err, QD_INVALID, "body", "must be the model's config.json, a JSON object (curl -T config.json)");
    /* A model that also reads pictures or sound describes its language model in a config of its own. */
    qd_entries text = *whole;
    if (qd_bytes_start_with(member(whole, "text_config"), "{"))
        QD_TRY(qd_json_read_members(arena, member(whole, "text_config"), "text_config", &text, err));
    if (!says(whole, "quantization_config", "null") || !says(&text, "quantization_config", "null"))
        return qd_fail(err, QD_CONFLICT, "body",
                       "has a quantization_config, so the model is already quantized; start from the float model");

    const char *const tie = "tie_word_embeddings";
    *out = (qd_model_config){
        .vocab_size = strtoul(qd_excerpt_of(member(&text, "vocab_size")).text, NULL, 10),
        /* A config leaves out a setting that has its default, and many models tie by default. */
        .may_tie_head = says(whole, tie, "true") || !says(says(&text, tie, "null") ? whole : &text, tie, "false"),
        .is_encoder_decoder = says(whole, "is_encoder_decoder", "true"),
        .is_float16 = says(whole, "dtype", "\"float16\"") || says(whole, "torch_dtype", "\"float16\""),
    };
    return QD_OK;
}

qd_status qd_send_merged_config(qd_call *call, const qd_value *quantization_config, qd_error *err)
{
    qd_buffer file = {.arena = call->context.arena};
    QD_TRY(qd_json_append_raw(&file, "{\n  ", err));
    for (size_t i = 0; i < call->body.entries.count; i++) {
        const qd_entry *entry = &call->body.entries.items[i];
        if (strcmp(entry->name, "quantization_config") == 0)
            continue;
        QD_TRY(qd_json_append_string(&file, entry->name, err));
        QD_TRY(qd_json_append_raw(&file, ": ", err));
        QD_TRY(qd_buffer_append(&file, entry->text.data, entry->text.size, err));
        QD_TRY(qd_json_append_raw(&file, ",\n  ", err));
    }
    QD_TRY(qd_json_append_raw(&file, "\"quantization_config\": ", err));
    QD_TRY(qd_json_append_value(&file, call->context.kernels, quantization_config, err));
    QD_TRY(qd_json_append_raw(&file, "\n}\n", err));
    return qd_call_send_bytes(call, "application/json", qd_buffer_bytes(&file), err);
}
