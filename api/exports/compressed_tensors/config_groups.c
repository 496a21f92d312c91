/* Writes a config's `config_groups`: one for each way in which weights are loaded, with the layers that it is for. */
#include <stdlib.h>
#include <string.h>

#include "api/exports/compressed_tensors/checkpoint.h"
#include "api/formats/write.h"

enum { MOST_GROUPS = 64 };

/* The format with only what a loader needs to know. The convention and narrow_range mattered only while the codes were
 * chosen, and in a weight that can be exported, the axis follows from the rest. */
static qd_quant_format format_to_load(const qd_weight *weight)
{
    qd_quant_format format = qd_format_of(&weight->format.scheme);
    format.scheme.convention = QD_ONNX;
    format.scheme.narrow_range = false;
    format.scheme.axis_count = 0;
    format.blocks.tile = weight->format.blocks.tile;
    return format;
}

/* Wherever per_token is allowed, it means what dynamic does. */
static qd_input_mode mode_to_load(const qd_checkpoint *checkpoint, const qd_weight *weight)
{
    const qd_input_mode mode = qd_input_mode_of(checkpoint, weight);
    return mode == QD_INPUT_PER_TOKEN ? QD_INPUT_DYNAMIC : mode;
}

bool qd_load_alike(const qd_checkpoint *checkpoint, const qd_weight *a, const qd_weight *b)
{
    const qd_quant_format ours = format_to_load(a), theirs = format_to_load(b);
    return !qd_format_difference(&ours, &theirs, 2, NULL) && qd_has_one_scale(a) == qd_has_one_scale(b) &&
           mode_to_load(checkpoint, a) == mode_to_load(checkpoint, b);
}

static const char *format_name(const qd_checkpoint *checkpoint, const qd_weight *weight)
{
    switch (weight->format.scheme.dtype.kind) {
    case QD_DTYPE_NVFP4:
        return "nvfp4-pack-quantized";
    case QD_DTYPE_MXFP4:
        return "mxfp4-pack-quantized";
    case QD_DTYPE_MXFP8:
        return "mxfp8-quantized";
    case QD_DTYPE_INT:
        return qd_is_packed_in_words(checkpoint, weight) ? "pack-quantized" : "int-quantized";
    default:
        return "float-quantized";
    }
}

static void put_codes(qd_value *codes, const qd_scheme *scheme, const char *strategy)
{
    qd_put_int(codes, "num_bits", scheme->dtype.bits);
    qd_put_text(codes, "type", scheme->dtype.kind == QD_DTYPE_INT ? "int" : "float");
    qd_put_bool(codes, "symmetric", scheme->symmetric);
    qd_put_text(codes, "strategy", strategy);
    if (qd_dtype_is_block_scaled(scheme->dtype))
        qd_put_text(codes, "scale_dtype", qd_dtype_is_mx(scheme->dtype) ? "torch.uint8" : "torch.float8_e4m3fn");
}

static const char *block_strategy(const qd_scheme *scheme)
{
    return qd_dtype_has_global_scale(scheme->dtype) ? "tensor_group" : "group";
}

static void put_weights(qd_value *codes, const qd_weight *weight)
{
    const qd_scheme *scheme = &weight->format.scheme;
    if (qd_format_has_tiles(&weight->format)) {
        put_codes(codes, scheme, "block");
        qd_put_shape(codes, "block_structure", &weight->format.blocks.tile);
    } else {
        put_codes(codes, scheme,
                  scheme->block_size != 0    ? block_strategy(scheme)
                  : qd_has_one_scale(weight) ? "tensor"
                                             : "channel");
    }
    qd_put_bool(codes, "dynamic", false);
    qd_put_int_or_null(codes, "group_size", scheme->block_size != 0, (int64_t)scheme->block_size);
}

static void put_inputs(qd_value *codes, const qd_weight *weight, qd_input_mode mode)
{
    const qd_scheme *scheme = &weight->format.scheme;
    const size_t block_size =
        qd_format_has_tiles(&weight->format) ? weight->format.blocks.tile.dims[1] : scheme->block_size;
    put_codes(codes, scheme, block_size != 0 ? block_strategy(scheme) : mode == QD_INPUT_STATIC ? "tensor" : "token");
    if (block_size != 0)
        qd_put_int(codes, "group_size", (int64_t)block_size);
    /* "local" means that the block scales are found while the model runs, and the global scale is not. */
    if (qd_dtype_has_global_scale(scheme->dtype))
        qd_put_text(codes, "dynamic", "local");
    else
        qd_put_bool(codes, "dynamic", mode != QD_INPUT_STATIC);
}

typedef struct group {
    const qd_weight *first;
    qd_value *targets;
} group;

typedef struct grouping {
    const qd_checkpoint *checkpoint;
    group groups[MOST_GROUPS];
    size_t count;
} grouping;

/* Returns `all->count` if the weight belongs to none of the groups so far. */
static size_t group_of(const grouping *all, const qd_weight *weight)
{
    size_t index = 0;
    while (index < all->count && !qd_load_alike(all->checkpoint, all->groups[index].first, weight))
        index++;
    return index;
}

static qd_status find_groups(grouping *all, qd_error *err)
{
    const qd_checkpoint *checkpoint = all->checkpoint;
    /* transformers loads all experts by the first group that has a pattern with "experts" in it. */
    if (checkpoint->first_expert)
        all->groups[all->count++].first = checkpoint->first_expert;
    for (const qd_weight *weight = checkpoint->weights; weight < checkpoint->weights + checkpoint->count; weight++) {
        if (weight->kept || group_of(all, weight) < all->count)
            continue;
        if (all->count == MOST_GROUPS)
            return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                           "the weights have more than %d schemes; store more of them alike", MOST_GROUPS);
        all->groups[all->count++].first = weight;
    }
    return QD_OK;
}

typedef struct member {
    const qd_weight *weight;
    size_t group;
    size_t shared; /* The most bytes at the end of its name that a weight of another group has too. */
} member;

static size_t shared_ending(const member *a, const member *b)
{
    const char *const ours = a->weight->name, *const theirs = b->weight->name;
    size_t i = strlen(ours), k = strlen(theirs), shared = 0;
    while (i > 0 && k > 0 && ours[--i] == theirs[--k])
        shared++;
    return shared;
}

/* Orders names as if they were spelt backwards. */
static int compare_endings(const void *a, const void *b)
{
    const size_t shared = shared_ending(a, b);
    const char *const ours = ((const member *)a)->weight->name, *const theirs = ((const member *)b)->weight->name;
    const size_t i = strlen(ours) - shared, k = strlen(theirs) - shared;
    return (i > 0 ? (unsigned char)ours[i - 1] : 0) - (k > 0 ? (unsigned char)theirs[k - 1] : 0);
}

/* In that order, the name in another group that ends most like a member's is the nearest one before or after it. */
static void find_shared_endings(member *members, size_t count)
{
    qsort(members, count, sizeof *members, compare_endings);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && members[end].group == members[first].group)
            end++;
        for (member *each = members + first; each < members + end; each++)
            each->shared = qd_max_size(first > 0 ? shared_ending(each, &members[first - 1]) : 0,
                                       end < count ? shared_ending(each, &members[end]) : 0);
    }
}

/* The fewest last parts of the member's name that tell its group. A pattern of only these holds whatever the loader
 * puts in front, such as `bert.` under another head. NULL if there are none, or if they reach a part such as `model.`,
 * which the loader may move. */
static const char *telling_ending(const member *each)
{
    const char *const name = each->weight->name;
    if (each->shared == strlen(name))
        return NULL;
    const char *dot = memrchr(name, '.', strlen(name) - each->shared - 1);
    const char *ending = dot ? dot + 1 : name;
    return strstr(ending, "model.") ? NULL : ending;
}

static qd_status put_pattern(qd_arena *arena, const qd_weight *weight, const char *ending, qd_value *targets,
                             qd_error *err)
{
    qd_buffer pattern = {.arena = arena}, target = {.arena = arena};
    size_t unused = 0;
    if (ending) {
        QD_TRY(qd_json_append_raw(&pattern, "re:(.*\\.)?", err));
        QD_TRY(qd_append_escaped(&pattern, ending, strlen(ending) - strlen(".weight"), err));
    } else {
        QD_TRY(qd_append_module_pattern(&pattern, weight->name, qd_module_length(weight), &unused, err));
    }
    QD_TRY(qd_buffer_append(&pattern, "$", sizeof "$", err));

    /* transformers takes any pattern with the word "experts" for that of the numbered experts, even if it names a
     * dense layer such as `shared_experts`. So here the word is spelt in another way that matches the same. */
    const char *rest = (const char *)pattern.data;
    for (const char *word; (word = strstr(rest, "experts")) != NULL; rest = word + strlen("experts")) {
        QD_TRY(qd_buffer_append(&target, rest, (size_t)(word - rest), err));
        QD_TRY(qd_json_append_raw(&target, "expert[s]", err));
    }
    QD_TRY(qd_buffer_append(&target, rest, strlen(rest) + 1, err));
    qd_put_text(targets, NULL, (const char *)target.data);
    return QD_OK;
}

/* With several groups, none may take the class "Linear", since vLLM can match a fused layer to that before it looks at
 * the names of the layer's parts. */
static qd_status put_targets(qd_arena *arena, const grouping *all, qd_error *err)
{
    const qd_checkpoint *checkpoint = all->checkpoint;
    bool are_experts_alike = checkpoint->first_expert != NULL;
    for (const qd_weight *weight = checkpoint->weights; weight < checkpoint->weights + checkpoint->count; weight++)
        are_experts_alike &= weight->kept || !qd_is_expert(weight) || group_of(all, weight) == 0;
    if (are_experts_alike)
        qd_put_text(all->groups[0].targets, NULL, "re:.*\\.experts\\.\\d.*");

    member *members = QD_TRY_NEW(qd_arena_alloc(arena, checkpoint->count, sizeof *members, err));
    size_t count = 0;
    for (const qd_weight *weight = checkpoint->weights; weight < checkpoint->weights + checkpoint->count; weight++)
        if (!weight->kept)
            members[count++] = (member){.weight = weight, .group = group_of(all, weight)};
    find_shared_endings(members, count);
    const char *latest = "";
    for (const member *each = members; each < members + count; each++) {
        const char *ending = telling_ending(each);
        if ((are_experts_alike && qd_is_expert(each->weight)) || (ending && strcmp(ending, latest) == 0))
            continue;
        QD_TRY(put_pattern(arena, each->weight, ending, all->groups[each->group].targets, err));
        latest = ending ? ending : "";
    }
    return QD_OK;
}

qd_status qd_put_config_groups(qd_arena *arena, qd_value *config, const qd_checkpoint *checkpoint, size_t *count,
                               qd_error *err)
{
    grouping all = {.checkpoint = checkpoint};
    QD_TRY(find_groups(&all, err));
    *count = all.count;
    const char *format = format_name(checkpoint, checkpoint->first);
    for (size_t i = 0; i < all.count; i++)
        format = strcmp(format, format_name(checkpoint, all.groups[i].first)) == 0 ? format : "mixed-precision";
    qd_put_text(config, "format", format);

    qd_value *groups = qd_put_object(config, "config_groups");
    for (size_t i = 0; i < all.count; i++) {
        const qd_weight *first = all.groups[i].first;
        qd_value *object = qd_put_object(groups, QD_TRY_NEW(qd_arena_format(arena, err, "group_%zu", i)));
        all.groups[i].targets = qd_put_array(object, "targets");
        qd_put_text(object, "format", format_name(checkpoint, first));
        if (qd_input_mode_of(checkpoint, first) == QD_INPUT_FLOAT)
            qd_put_null(object, "input_activations");
        else
            put_inputs(qd_put_object(object, "input_activations"), first, qd_input_mode_of(checkpoint, first));
        put_weights(qd_put_object(object, "weights"), first);
    }
    if (checkpoint->has_kv_cache) {
        const qd_weight float8 = {.format.scheme = qd_scheme_default((qd_dtype){QD_DTYPE_FLOAT8_E4M3FN, 8}, QD_ONNX)};
        put_inputs(qd_put_object(config, "kv_cache_scheme"), &float8, QD_INPUT_STATIC);
    }
    if (all.count > 1)
        return put_targets(arena, &all, err);
    qd_put_text(all.groups[0].targets, NULL, "Linear");
    return QD_OK;
}
