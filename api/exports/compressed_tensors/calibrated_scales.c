/* Derives the tensors of a checkpoint that come from calibrators: the scales of static inputs, and of the KV cache. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/calibration/calibrator_record.h"
#include "api/calibration/threshold_cache.h"
#include "api/exports/compressed_tensors/checkpoint.h"
#include "api/formats/text/text.h"
#include "api/params/globs.h"
#include "api/weights/partners.h"
#include "core/schemes/block_scales.h"

/* A calibrator's name is that of its module, and then one of these. The first is what pytorch-quantization calls it. */
#define INPUT_SUFFIX "._input_quantizer"
#define KEYS_SUFFIX "._k_quantizer"
#define VALUES_SUFFIX "._v_quantizer"

typedef struct scale_search {
    const qd_checkpoint *checkpoint;
    qd_calibrator_list calibrators;
    qd_buffer found; /* An array of qd_calibrated_scale. */
} scale_search;

/* A module's name, which is the start of a longer one. */
typedef struct module {
    const char *name;
    int length;
} module;

static const qd_calibrator_record *find_calibrator(const scale_search *search, module owner, const char *suffix)
{
    char name[2 * QD_MAX_NAME_BYTES];
    snprintf(name, sizeof name, "%.*s%s", owner.length, owner.name, suffix);
    return search->calibrators.count == 0
               ? NULL
               : bsearch(&(const char *){name}, search->calibrators.items, search->calibrators.count,
                         sizeof *search->calibrators.items, qd_compare_names);
}

/* Raises `*amax` to the range that the calibrator's own method gives, over all its channels. */
static qd_status extend_by(const scale_search *search, const qd_calibrator_record *record, float *amax, qd_error *err)
{
    const qd_stored_calibrator *stored = &record->stored;
    QD_TRY(qd_about_calibrator(record->name, qd_check_not_empty(stored, "send it a batch first", err), err));
    qd_chosen_range range;
    QD_TRY(qd_recall_range(search->checkpoint->call, &stored->settings, &stored->summary, &range, err));
    for (size_t i = 0; i < qd_tensor_count(&range.amax); i++)
        *amax = fmaxf(*amax, ((const float *)range.amax.data)[i]);
    return QD_OK;
}

static qd_status add_scale(scale_search *search, module owner, const char *suffix, qd_element element, float value,
                           qd_error *err)
{
    const char *name =
        QD_TRY_NEW(qd_arena_format(search->found.arena, err, "%.*s%s", owner.length, owner.name, suffix));
    if (qd_checkpoint_find(search->checkpoint, owner.name, (size_t)owner.length, suffix))
        return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                       "%s would come from a calibrator, and the session has a tensor of that name; delete that tensor",
                       name);
    if (!isfinite(value))
        return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                       "%s overflows %s; store the weights with scale_dtype=float32", name, qd_element_name(element));
    return qd_buffer_append(&search->found, &(qd_calibrated_scale){name, element, value}, sizeof(qd_calibrated_scale),
                            err);
}

/* The scale that compressed-tensors gives to 8-bit codes of a tensor whose largest magnitude is `amax`. */
static float scale_for(bool is_integer, qd_element element, float amax)
{
    const float scale = qd_round_to_element(element, amax / (is_integer ? 127.5F : 448));
    return scale > 0 ? scale : qd_epsilon_of(element);
}

/* Layers that vLLM fuses read one input, so they all get the largest range among their calibrators, and one will do. */
static qd_status add_input_scale(scale_search *search, const qd_weight *weight, qd_error *err)
{
    const module owner = {weight->name, (int)qd_module_length(weight)};
    qd_partner_names partners;
    qd_name_partners(weight->name, &partners);
    float amax = -1;
    for (size_t i = 0; i < partners.count; i++) {
        const module partner = {partners.names[i], (int)(strlen(partners.names[i]) - strlen(".weight"))};
        const qd_calibrator_record *record = find_calibrator(search, partner, INPUT_SUFFIX);
        if (record)
            QD_TRY(extend_by(search, record, &amax, err));
    }
    if (amax < 0)
        return qd_fail(
            err, QD_CONFLICT, "activations",
            "static needs the range of each layer's input, and the session has no calibrator '%.*s" INPUT_SUFFIX
            "'; send that input to /calibrate under this name",
            owner.length, owner.name);
    const qd_dtype dtype = weight->format.scheme.dtype;
    const qd_element element = qd_exported_scale_element(weight);
    if (!qd_dtype_has_global_scale(dtype))
        return add_scale(search, owner, ".input_scale", element, scale_for(qd_dtype_is_integer(dtype), element, amax),
                         err);
    const qd_quant_format format = {.scheme = qd_scheme_default(dtype, QD_COMPRESSED_TENSORS),
                                    .scale_element = element};
    return add_scale(search, owner, ".input_global_scale", QD_F32, qd_global_scale_for(&format, amax), err);
}

static qd_status refuse_missing_cache(module owner, const char *suffix, qd_error *err)
{
    return qd_fail(err, QD_CONFLICT, "kv_cache",
                   "needs the range of the keys and values of each attention module, and the session has no calibrator "
                   "'%.*s%s'; send them to /calibrate as they enter the cache, as MODULE" KEYS_SUFFIX
                   " and MODULE" VALUES_SUFFIX,
                   owner.length, owner.name, suffix);
}

static qd_status add_cache_scale(scale_search *search, module owner, const char *calibrator, const char *tensor,
                                 qd_error *err)
{
    const qd_calibrator_record *record = find_calibrator(search, owner, calibrator);
    if (!record)
        return refuse_missing_cache(owner, calibrator, err);
    float amax = 0;
    QD_TRY(extend_by(search, record, &amax, err));
    const qd_element element = qd_exported_scale_element(search->checkpoint->first);
    return add_scale(search, owner, tensor, element, scale_for(false, element, amax), err);
}

/* Picks one calibrator for each attention module, and puts that module in `*owner`. It is the one for keys. If that is
 * missing it is the one for values, so that the lack is noticed. */
static bool starts_a_cache(const scale_search *search, const char *name, module *owner)
{
    if (!qd_matches_any("?*" KEYS_SUFFIX ",?*" VALUES_SUFFIX, name))
        return false;
    *owner = (module){name, (int)(strlen(name) - strlen(KEYS_SUFFIX))};
    return strcmp(name + owner->length, KEYS_SUFFIX) == 0 || !find_calibrator(search, *owner, KEYS_SUFFIX);
}

/* The loader would make up the scales of an attention module that has none. So where one block has them, every block of
 * the same list must, if it has a layer for keys. Another list, such as a vision tower's, may have no cache. */
static qd_status check_blocks_have_caches(const scale_search *search, module example, qd_error *err)
{
    const char *number = qd_block_number(example.name);
    const qd_checkpoint *checkpoint = search->checkpoint;
    for (const qd_weight *weight = checkpoint->weights; number && weight < checkpoint->weights + checkpoint->count;
         weight++) {
        if (weight->is_linear || qd_module_length(weight) == 0 ||
            strncmp(weight->name, example.name, (size_t)(number - example.name)) != 0 ||
            !qd_matches_any("*.k_proj.*,*.qkv_proj.*,*.kv_b_proj.*,*.c_attn.*,*.query_key_value.*", weight->name))
            continue;
        const module owner = {weight->name, (int)(qd_layer_name(weight) - weight->name) - 1};
        if (!find_calibrator(search, owner, KEYS_SUFFIX))
            return refuse_missing_cache(owner, KEYS_SUFFIX, err);
    }
    return QD_OK;
}

static qd_status add_cache_scales(scale_search *search, qd_error *err)
{
    module owner = {0}, first = {0};
    for (size_t i = 0; i < search->calibrators.count; i++) {
        if (!starts_a_cache(search, search->calibrators.items[i].name, &owner))
            continue;
        first = first.name ? first : owner;
        QD_TRY(add_cache_scale(search, owner, KEYS_SUFFIX, ".k_scale", err));
        QD_TRY(add_cache_scale(search, owner, VALUES_SUFFIX, ".v_scale", err));
    }
    if (!first.name)
        return refuse_missing_cache((module){"*", 1}, KEYS_SUFFIX, err);
    return check_blocks_have_caches(search, first, err);
}

static bool has_static_input(const qd_checkpoint *checkpoint, const qd_weight *weight)
{
    return !weight->kept && qd_input_mode_of(checkpoint, weight) == QD_INPUT_STATIC;
}

qd_status qd_find_calibrated_scales(qd_checkpoint *checkpoint, qd_error *err)
{
    bool is_needed = checkpoint->has_kv_cache;
    for (size_t i = 0; i < checkpoint->count; i++)
        is_needed |= has_static_input(checkpoint, &checkpoint->weights[i]);
    if (!is_needed)
        return QD_OK;
    scale_search search = {checkpoint, .found.arena = checkpoint->call->context.arena};
    QD_TRY(qd_read_calibrators(checkpoint->call, checkpoint->session, NULL, QD_READ_SUMMARY, &search.calibrators, err));
    for (size_t i = 0; i < checkpoint->count; i++)
        if (has_static_input(checkpoint, &checkpoint->weights[i]))
            QD_TRY(add_input_scale(&search, &checkpoint->weights[i], err));
    if (checkpoint->has_kv_cache)
        QD_TRY(add_cache_scales(&search, err));
    checkpoint->scales = (qd_calibrated_scale *)search.found.data;
    checkpoint->scale_count = search.found.size / sizeof *checkpoint->scales;
    return QD_OK;
}
