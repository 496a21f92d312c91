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

/* What the loader cannot take if it turns the codes into floats while it loads, or NULL. */
static const char *lost_by_dequantizing(const qd_checkpoint *checkpoint, size_t groups)
{
    if (groups > 1)
        return "mixed schemes";
    if (qd_input_mode_of(checkpoint, checkpoint->first) == QD_INPUT_STATIC)
        return "static scales for inputs";
    return checkpoint->has_kv_cache ? "a quantized KV cache" : NULL;
}

/* Whether transformers must turn the codes into floats while it loads. An encoder-decoder model's code reads its
 * layers' float weights directly. Block-scaled codes otherwise become bfloat16, on which a model of another type fails.
 * But a loader that dequantizes takes one scheme for all layers, and leaves inputs and the cache in float, so that
 * fault is cured only if nothing else is lost. */
static bool dequantizes(const qd_checkpoint *checkpoint, size_t groups)
{
    const qd_weight *first = checkpoint->first;
    const bool loses_nothing =
        !lost_by_dequantizing(checkpoint, groups) && qd_input_mode_of(checkpoint, first) == QD_INPUT_FLOAT;
    return checkpoint->is_encoder_decoder ||
           (loses_nothing && qd_dtype_is_block_scaled(first->format.scheme.dtype) && first->element != QD_BF16);
}

static qd_status put_config(qd_arena *arena, qd_value *config, const qd_checkpoint *checkpoint, qd_error *err)
{
    qd_put_text(config, "quant_method", "compressed-tensors");
    qd_put_text(config, "quantization_status", "compressed");
    size_t groups = 0;
    QD_TRY(qd_put_config_groups(arena, config, checkpoint, &groups, err));
    const char *lost = lost_by_dequantizing(checkpoint, groups);
    if (lost && checkpoint->is_encoder_decoder && !checkpoint->is_vllm_only)
        return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                       "transformers must dequantize an encoder-decoder model as it loads, and then cannot take %s; "
                       "store all weights alike and export them with no static inputs or kv_cache, or say "
                       "vllm_only=true",
                       lost);
    if (dequantizes(checkpoint, groups))
        qd_put_bool(config, "dequantize", true);
    return qd_put_ignored(arena, qd_put_array(config, "ignore"), checkpoint, err);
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
