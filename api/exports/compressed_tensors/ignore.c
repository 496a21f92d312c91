/* Writes a config's `ignore`: the layers that the loader must leave in float. It takes every other Linear for a
 * quantized one, and gives it random weights if the file has no codes for it. */
#include <string.h>

#include "api/exports/compressed_tensors/checkpoint.h"
#include "api/formats/write.h"

static qd_status append_escaped(qd_buffer *pattern, const char *text, size_t length, qd_error *err)
{
    for (size_t i = 0; i < length; i++) {
        QD_TRY(qd_json_append_raw(pattern, strchr("\\.^$*+?()[]{}|", text[i]) ? "\\" : "", err));
        QD_TRY(qd_buffer_append(pattern, &text[i], 1, err));
    }
    return QD_OK;
}

static qd_status put_pattern(qd_value *ignore, qd_buffer *pattern, const char *end, qd_error *err)
{
    QD_TRY(qd_buffer_append(pattern, end, strlen(end) + 1, err));
    qd_put_text(ignore, NULL, (const char *)pattern->data);
    return QD_OK;
}

/* A tied head is not in the file, so its name is not known. This matches every layer outside the numbered blocks, but
 * for those that are quantized and those that vLLM makes by fusing others. */
static qd_status put_heads(qd_arena *arena, qd_value *ignore, const qd_checkpoint *checkpoint, qd_error *err)
{
    qd_buffer pattern = {.arena = arena};
    QD_TRY(qd_json_append_raw(&pattern, "re:(?!.*\\.\\d+(\\.|$))(?!(.*\\.)?(qkv_proj|gate_up_proj", err));
    for (size_t i = 0; i < checkpoint->count; i++) {
        const qd_weight *weight = &checkpoint->weights[i];
        if (weight->kept || qd_block_number(weight->name))
            continue;
        QD_TRY(qd_json_append_raw(&pattern, "|", err));
        QD_TRY(append_escaped(&pattern, qd_layer_name(weight), strcspn(qd_layer_name(weight), "."), err));
    }
    return put_pattern(ignore, &pattern, ")$).+", err);
}

/* Matches the module that is the first `length` bytes of `name`, and all in it. transformers adds and removes wrappers
 * as it loads: LLaVA's language_model.model.layers becomes model.language_model.layers. */
static qd_status put_branch(qd_arena *arena, qd_value *ignore, const char *name, size_t length, qd_error *err)
{
    qd_buffer pattern = {.arena = arena};
    QD_TRY(qd_json_append_raw(&pattern, "re:((model|language_model|transformer)\\.)*", err));
    bool has_begun = false;
    for (size_t at = 0, size; at < length; at += size) {
        size = qd_min_size(strcspn(name + at, ".") + 1, length - at);
        const bool is_wrapper = at + size < length && (strncmp(name + at, "model.", size) == 0 ||
                                                       (has_begun && strncmp(name + at, "vision_model.", size) == 0));
        QD_TRY(qd_json_append_raw(&pattern, is_wrapper ? "(" : "", err));
        QD_TRY(append_escaped(&pattern, name + at, size, err));
        QD_TRY(qd_json_append_raw(&pattern, is_wrapper ? ")?" : "", err));
        has_begun |= !is_wrapper;
    }
    return put_pattern(ignore, &pattern, "(\\.|$)", err);
}

static size_t shared_length(const char *name, const qd_weight *other)
{
    size_t length = 0;
    while (other && name[length] && name[length] == other->name[length])
        length++;
    return length;
}

/* For each kept matrix or stack of matrices, this ignores the largest module around it that holds nothing quantized,
 * so it does not matter what the loader renames inside that module. Since the names are sorted, only the nearest
 * quantized weight on each side can share a module with it. */
static qd_status put_branches(qd_arena *arena, qd_value *ignore, const qd_checkpoint *checkpoint, qd_error *err)
{
    const qd_weight *const end = checkpoint->weights + checkpoint->count;
    const qd_weight *before = NULL, *after = checkpoint->weights, *latest = NULL;
    for (const qd_weight *weight = checkpoint->weights; weight < end; weight++) {
        before = weight->kept ? before : weight;
        while (after < end && (after < weight || after->kept))
            after++;
        const char *const name = weight->name;
        const size_t shared = qd_max_size(shared_length(name, before), shared_length(name, after < end ? after : NULL));
        const char *dot = strchr(name + shared, '.');
        if (dot && strncmp(name, "model.", (size_t)(dot - name) + 1) == 0)
            dot = strchr(dot + 1, '.');
        if (!dot || weight->shape.rank < 2 || shared_length(name, latest) > (size_t)(dot - name))
            continue;
        QD_TRY(put_branch(arena, ignore, name, (size_t)(dot - name), err));
        latest = weight;
    }
    return QD_OK;
}

qd_status qd_put_ignored(qd_arena *arena, qd_value *ignore, const qd_checkpoint *checkpoint, qd_error *err)
{
    const qd_weight *head = qd_checkpoint_find(checkpoint, "", 0, "lm_head.weight");
    if (!head || head->kept)
        qd_put_text(ignore, NULL, "lm_head");
    bool keeps_router = false, quantizes_router = false;
    for (size_t i = 0; i < checkpoint->count; i++) {
        const qd_weight *weight = &checkpoint->weights[i];
        if (qd_is_router(weight->name))
            *(weight->kept ? &keeps_router : &quantizes_router) = true;
        if (!weight->kept || weight == head || qd_module_length(weight) == 0)
            continue;
        const char *module = qd_arena_text(arena, weight->name, qd_module_length(weight), err);
        if (!module)
            return qd_failure(err);
        qd_put_text(ignore, NULL, module);
    }
    if (!checkpoint->has_blocks)
        return QD_OK;
    /* The loader may give a router the other of these two names, and rename the module around it. */
    if (keeps_router && !quantizes_router)
        qd_put_text(ignore, NULL, "re:.*\\.(gate|router)$");
    QD_TRY(put_heads(arena, ignore, checkpoint, err));
    return put_branches(arena, ignore, checkpoint, err);
}
