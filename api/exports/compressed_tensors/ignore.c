/* Writes a config's `ignore`: the layers that the loader must leave in float. It takes every other Linear for a
 * quantized one, and gives it random weights if the file has no codes for it. */
#include <regex.h>
#include <string.h>

#include "api/exports/compressed_tensors/checkpoint.h"
#include "api/formats/write.h"

qd_status qd_append_escaped(qd_buffer *pattern, const char *text, size_t length, qd_error *err)
{
    for (size_t i = 0; i < length; i++) {
        QD_TRY(qd_json_append_raw(pattern, strchr("\\.^$*+?()[]{}|", text[i]) ? "\\" : "", err));
        QD_TRY(qd_buffer_append(pattern, &text[i], 1, err));
    }
    return QD_OK;
}

/* An output layer that is tied to the embeddings is not in the file, so its name is not known. This adds a pattern for
 * every layer whose name has no block number, except those that are quantized and those that vLLM makes by fusing
 * others. */
static qd_status put_heads(qd_arena *arena, qd_value *ignore, const qd_checkpoint *checkpoint, qd_error *err)
{
    qd_buffer pattern = {.arena = arena};
    QD_TRY(qd_json_append_raw(&pattern, "re:(?!.*\\.\\d+(\\.|$))(?!(.*\\.)?(qkv_proj|gate_up_proj", err));
    for (size_t i = 0; i < checkpoint->count; i++) {
        const qd_weight *weight = &checkpoint->weights[i];
        if (weight->kept || qd_block_number(weight->name))
            continue;
        QD_TRY(qd_json_append_raw(&pattern, "|", err));
        QD_TRY(qd_append_escaped(&pattern, qd_layer_name(weight), strcspn(qd_layer_name(weight), "."), err));
    }
    QD_TRY(qd_buffer_append(&pattern, ")$).+", sizeof ")$).+", err));
    qd_put_text(ignore, NULL, (const char *)pattern.data);
    return QD_OK;
}

/* Whether `pattern` matches the start of a quantized weight's name. Only names that hold the text `needed` are tried,
 * since a large model has many. */
static qd_status matches_quantized(const qd_checkpoint *checkpoint, const char *pattern, qd_bytes needed, bool *out,
                                   qd_error *err)
{
    regex_t compiled;
    if (regcomp(&compiled, pattern, REG_EXTENDED) != 0)
        return qd_fail(err, QD_NO_MEMORY, NULL, "the system has no memory to check the ignore list; try again");
    for (size_t i = 0; i < checkpoint->count && !*out; i++) {
        const char *const name = checkpoint->weights[i].name;
        regmatch_t match;
        *out = !checkpoint->weights[i].kept && memmem(name, strlen(name), needed.data, needed.size) &&
               regexec(&compiled, name, 1, &match, 0) == 0 && match.rm_so == 0;
    }
    regfree(&compiled);
    return QD_OK;
}

/* Wrappers, which are parts of a name such as `model.`, are optional in the pattern, because transformers adds and
 * removes them as it loads: LLaVA's language_model.model.layers becomes model.language_model.layers. */
qd_status qd_append_module_pattern(qd_buffer *pattern, const char *name, size_t length, size_t *tail, qd_error *err)
{
    QD_TRY(qd_json_append_raw(pattern, "re:((model|language_model|transformer)\\.)*", err));
    bool has_begun = false;
    *tail = 0;
    for (size_t at = 0, size; at < length; at += size) {
        size = qd_min_size(strcspn(name + at, ".") + 1, length - at);
        const bool is_wrapper = at + size < length && (strncmp(name + at, "model.", size) == 0 ||
                                                       (has_begun && strncmp(name + at, "vision_model.", size) == 0));
        QD_TRY(qd_json_append_raw(pattern, is_wrapper ? "(" : "", err));
        QD_TRY(qd_append_escaped(pattern, name + at, size, err));
        QD_TRY(qd_json_append_raw(pattern, is_wrapper ? ")?" : "", err));
        has_begun |= !is_wrapper;
        *tail = is_wrapper ? at + size : *tail;
    }
    return QD_OK;
}

/* Adds a pattern for the module that the first `length` bytes of `name` spell, and for all that is in it. */
static qd_status put_branch(qd_arena *arena, qd_value *ignore, const qd_checkpoint *checkpoint, const char *name,
                            size_t length, qd_error *err)
{
    qd_buffer pattern = {.arena = arena};
    size_t tail = 0;
    bool is_too_wide = false;
    QD_TRY(qd_append_module_pattern(&pattern, name, length, &tail, err));
    QD_TRY(qd_buffer_append(&pattern, "(\\.|$)", sizeof "(\\.|$)", err));
    /* The pattern is left out if it also matches a quantized module, whose name may differ only in its wrappers. The
     * exact names of the kept layers are in `ignore` either way. */
    const char *const text = (const char *)pattern.data;
    const qd_bytes needed = {(const uint8_t *)name + tail, length - tail};
    QD_TRY(matches_quantized(checkpoint, text + strlen("re:"), needed, &is_too_wide, err));
    if (!is_too_wide)
        qd_put_text(ignore, NULL, text);
    return QD_OK;
}

static size_t shared_length(const char *name, const qd_weight *other)
{
    size_t length = 0;
    while (other && name[length] && name[length] == other->name[length])
        length++;
    return length;
}

/* For each kept matrix or stack of matrices, this adds to `ignore` the largest module around it that holds nothing
 * quantized, so it does not matter what the loader renames inside that module. Since the names are sorted, it is enough
 * to compare with the nearest quantized weight on each side. */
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
        QD_TRY(put_branch(arena, ignore, checkpoint, name, (size_t)(dot - name), err));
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
        qd_put_text(ignore, NULL, QD_TRY_NEW(qd_arena_text(arena, weight->name, qd_module_length(weight), err)));
    }
    if (!checkpoint->has_blocks)
        return QD_OK;
    /* The loader may rename a `gate` to `router` or the reverse, and may rename the module around it too. */
    if (keeps_router && !quantizes_router)
        qd_put_text(ignore, NULL, "re:.*\\.(gate|router)$");
    QD_TRY(put_heads(arena, ignore, checkpoint, err));
    return put_branches(arena, ignore, checkpoint, err);
}
