/* Checks that the schemes of a checkpoint's weights suit their inputs' mode, their partners and the loader of experts.
 */
#include <math.h>

#include "api/exports/compressed_tensors/checkpoint.h"
#include "api/weights/partners.h"

static qd_status check_input_mode(const qd_checkpoint *checkpoint, const qd_weight *weight, qd_error *err)
{
    const qd_input_mode mode = qd_input_mode_of(checkpoint, weight);
    const char *fault = qd_input_mode_fault(&weight->format, mode);
    if (!fault)
        return QD_OK;
    return qd_fail(err, QD_CONFLICT, "activations",
                   "%s does not suit %s: %s; or leave activations out here, and give it where each weight is stored",
                   qd_input_mode_names[mode], weight->name, fault);
}

static qd_status check_partner(const qd_checkpoint *checkpoint, const qd_weight *weight, const qd_weight *partner,
                               qd_error *err)
{
    if (!qd_load_alike(checkpoint, weight, partner))
        return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                       "the schemes of %s and %s are mixed, and vLLM fuses the two into one layer; store them alike",
                       weight->name, partner->name);
    if (!qd_dtype_has_global_scale(weight->format.scheme.dtype) ||
        qd_exported_global_scale(weight) == qd_exported_global_scale(partner))
        return QD_OK;
    return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                   "%s and %s have different global scales, and vLLM fuses them under one; send both again, and any "
                   "other layer that is fused with them, with one scale_dtype and no amax or global_scale",
                   weight->name, partner->name);
}

static qd_status check_partners(const qd_checkpoint *checkpoint, const qd_weight *weight, qd_error *err)
{
    qd_partner_names partners;
    qd_name_partners(weight->name, &partners);
    for (size_t i = partners.own + 1; i < partners.count; i++) {
        const qd_weight *partner = qd_checkpoint_find(checkpoint, "", 0, partners.names[i]);
        if (partner && !partner->kept)
            QD_TRY(check_partner(checkpoint, weight, partner, err));
    }
    return QD_OK;
}

/* What transformers does wrong with this expert, or NULL. */
static const char *expert_fault(const qd_checkpoint *checkpoint, const qd_weight *expert)
{
    const qd_dtype dtype = expert->format.scheme.dtype;
    if (qd_dtype_has_global_scale(dtype))
        return "drops the global scale of nvfp4 experts, and says nothing";
    if (dtype.kind == QD_DTYPE_MXFP8 || qd_format_has_tiles(&expert->format))
        return "cannot load experts in mxfp8 or in tiles";
    if (qd_input_mode_of(checkpoint, expert) == QD_INPUT_STATIC)
        return "has no place for the scales of experts' inputs";
    if (!qd_load_alike(checkpoint, expert, checkpoint->first_expert))
        return "loads all experts by one scheme, and theirs are mixed";
    return NULL;
}

qd_status qd_check_schemes_agree(const qd_checkpoint *checkpoint, qd_error *err)
{
    for (const qd_weight *weight = checkpoint->weights; weight < checkpoint->weights + checkpoint->count; weight++) {
        if (weight->kept)
            continue;
        QD_TRY(check_input_mode(checkpoint, weight, err));
        QD_TRY(check_partners(checkpoint, weight, err));
        if (qd_dtype_has_global_scale(weight->format.scheme.dtype) && !isfinite(qd_exported_global_scale(weight)))
            return qd_fail(
                err, QD_CONFLICT, "compressed-tensors",
                "the global scale of %s is too small to be inverted; store it with convention=compressed_tensors",
                weight->name);
        const char *fault = qd_is_expert(weight) && !checkpoint->is_vllm_only ? expert_fault(checkpoint, weight) : NULL;
        if (fault)
            return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                           "%s: transformers %s; store the experts as mxfp4, int4 or float8_e4m3fn with axis=0, or say "
                           "vllm_only=true to write this for vLLM alone",
                           weight->name, fault);
    }
    return QD_OK;
}
