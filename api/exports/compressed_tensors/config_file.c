/* Reads a model's config.json, and writes it again with a quantization_config. */
#include <stdlib.h>
#include <string.h>

#include "api/exports/compressed_tensors/checkpoint.h"
#include "api/formats/json/json_read.h"
#include "api/formats/text/text.h"
#include "api/formats/write.h"

/* The text of a member's value, or "null" if it is missing. If the name repeats, the last one counts, as it does in
 * Python. */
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

qd_status qd_read_model_config(qd_checkpoint *checkpoint, qd_error *err)
{
    qd_arena *arena = checkpoint->call->context.arena;
    const qd_body *body = &checkpoint->call->body;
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
    checkpoint->vocab_size = strtoul(qd_excerpt_of(member(&text, "vocab_size")).text, NULL, 10);
    /* A config leaves out a setting that has its default, and many models tie the output layer to the embeddings by
     * default. So only an explicit `false` rules that out. */
    checkpoint->may_tie_head =
        says(whole, tie, "true") || !says(says(&text, tie, "null") ? whole : &text, tie, "false");
    checkpoint->is_encoder_decoder = says(whole, "is_encoder_decoder", "true");
    checkpoint->is_float16 = says(whole, "dtype", "\"float16\"") || says(whole, "torch_dtype", "\"float16\"");
    return QD_OK;
}

static qd_value *put_codes(qd_value *codes, const qd_scheme *scheme, bool is_dynamic, const char *strategy)
{
    qd_put_int(codes, "num_bits", scheme->dtype.bits);
    qd_put_text(codes, "type", scheme->dtype.kind == QD_DTYPE_INT ? "int" : "float");
    qd_put_bool(codes, "symmetric", scheme->symmetric);
    qd_put_bool(codes, "dynamic", is_dynamic);
    qd_put_text(codes, "strategy", strategy);
    return codes;
}

static qd_status put_config(qd_arena *arena, qd_value *config, const qd_checkpoint *checkpoint, qd_error *err)
{
    const qd_scheme *scheme = &checkpoint->first->format.scheme;
    const char *unpacked = scheme->dtype.kind == QD_DTYPE_INT ? "int-quantized" : "float-quantized";
    const char *format = qd_checkpoint_is_packed(checkpoint) ? "pack-quantized" : unpacked;
    qd_put_text(config, "quant_method", "compressed-tensors");
    qd_put_text(config, "quantization_status", "compressed");
    qd_put_text(config, "format", format);
    /* An encoder-decoder model's code reads its layers' float weights directly, so transformers must dequantize them
     * while it loads. */
    if (checkpoint->is_encoder_decoder)
        qd_put_bool(config, "dequantize", true);
    QD_TRY(qd_put_ignored(arena, qd_put_array(config, "ignore"), checkpoint, err));

    qd_value *group = qd_put_object(qd_put_object(config, "config_groups"), "group_0");
    qd_put_text(qd_put_array(group, "targets"), NULL, "Linear");
    qd_put_text(group, "format", format);
    if (checkpoint->per_token)
        put_codes(qd_put_object(group, "input_activations"), scheme, true, "token");
    else
        qd_put_null(group, "input_activations");
    qd_value *weights =
        put_codes(qd_put_object(group, "weights"), scheme, false, scheme->block_size ? "group" : "channel");
    qd_put_int_or_null(weights, "group_size", scheme->block_size != 0, (int64_t)scheme->block_size);
    return QD_OK;
}

qd_status qd_send_config_file(const qd_checkpoint *checkpoint, bool merges, qd_error *err)
{
    qd_call *call = checkpoint->call;
    qd_value *config = qd_put_object(call->reply, "quantization_config");
    QD_TRY(put_config(call->context.arena, config, checkpoint, err));
    QD_TRY(qd_value_check(call->reply, err));
    if (!merges)
        return QD_OK;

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
    QD_TRY(qd_json_append_value(&file, call->context.kernels, config, err));
    QD_TRY(qd_json_append_raw(&file, "\n}\n", err));
    return qd_call_send_bytes(call, "application/json", qd_buffer_bytes(&file), err);
}
