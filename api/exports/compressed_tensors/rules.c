/* Checks that a session's weights would load rightly as a compressed-tensors checkpoint. */
#include <string.h>

#include "api/exports/compressed_tensors/checkpoint.h"
#include "api/params/globs.h"
#include "api/weights/partners.h"

/* These globs are matched against what qd_layer_name gives, such as "q_proj.weight". */
static const char linear_names[] = "*proj*,*dense*,*linear*,*qkv*,*_lin.*,lin[0-9]*,fc*,c_*,[qkvo].*,query*,key.*,"
                                   "value.*,[Ww][qkvio0-9_]*,up.*,down.*,out*,*_out.*,attn.*,mlp.*,receptance.*,"
                                   "reduction.*,classifier.*,score.*,[0-9]*";
static const char conv1d_names[] = "c_*,q_attn.*";
static const char head_names[] = "*head.*,decoder.*,output*,proj_out.*,vocab_projector.*,lm_loss.*";

/* What a rule looks at: one quantized weight of a checkpoint. */
typedef struct subject {
    const qd_checkpoint *checkpoint;
    const qd_weight *weight;
} subject;

/* Whether the weight has a bias with one element for each index of this axis. */
static bool has_bias_along(const subject *at, size_t axis)
{
    const qd_weight *bias = qd_checkpoint_find(at->checkpoint, at->weight->name, qd_module_length(at->weight), ".bias");
    return bias && qd_shape_count(&bias->shape) == at->weight->shape.dims[axis];
}

static bool is_no_linear_weight(const subject *at)
{
    return qd_module_length(at->weight) == 0;
}

static bool is_embedding(const subject *at)
{
    const char *const name = at->weight->name;
    return (qd_matches_any(QD_DEFAULT_EXCLUDE, name) && !strstr(name, "lm_head")) ||
           qd_matches_any("*_bias.weight,*emb.weight,*emb.[0-9]*,*codebook*", name);
}

static bool is_router(const subject *at)
{
    return qd_is_router(at->weight->name);
}

static bool is_head(const subject *at)
{
    const qd_weight *weight = at->weight;
    if (strcmp(weight->name, "lm_head.weight") == 0)
        return at->checkpoint->may_tie_head;
    return at->checkpoint->has_blocks && !qd_block_number(weight->name) &&
           (qd_matches_any(head_names, qd_layer_name(weight)) || weight->shape.dims[0] == at->checkpoint->vocab_size);
}

static bool is_transposed(const subject *at)
{
    if (!has_bias_along(at, 1))
        return false;
    /* The bias of a square weight fits both ways. Such a weight counts as transposed if it has the name of a Conv1D,
     * unless linear=true or the bias of another layer shows that it is Linear. */
    return !has_bias_along(at, 0) || (!at->weight->is_linear && !at->checkpoint->conv1d_names_are_linear &&
                                      qd_matches_any(conv1d_names, qd_layer_name(at->weight)));
}

static bool has_unknown_name(const subject *at)
{
    const char *const layer = qd_layer_name(at->weight);
    return at->checkpoint->has_blocks && layer != at->weight->name && !qd_matches_any(linear_names, layer) &&
           !has_bias_along(at, 0);
}

static bool is_mishandled_expert(const subject *at)
{
    const qd_scheme *scheme = &at->weight->format.scheme;
    return qd_is_expert(at->weight) && scheme->dtype.kind == QD_DTYPE_INT &&
           (!scheme->symmetric ||
            (qd_input_mode_of(at->checkpoint, at->weight) != QD_INPUT_FLOAT && scheme->dtype.bits == 8));
}

static bool has_unknown_scheme(const subject *at)
{
    const qd_quant_format *format = &at->weight->format;
    const qd_scheme *scheme = &format->scheme;
    const bool is_integer = scheme->dtype.kind == QD_DTYPE_INT && (scheme->dtype.bits == 8 || scheme->dtype.bits == 4);
    const bool is_float8 = scheme->dtype.kind == QD_DTYPE_FLOAT8_E4M3FN;
    /* In a matrix the even axes, 0 and -2, both mean the rows. */
    const bool has_even_axis = scheme->axis_count == 1 && scheme->axes[0] % 2 == 0;
    if (scheme->block_size != 0)
        return !(is_integer || qd_dtype_is_block_scaled(scheme->dtype)) || has_even_axis;
    if (scheme->axis_count == 0)
        return !is_float8;
    return !has_even_axis || !(is_integer || is_float8);
}

static bool has_short_block(const subject *at)
{
    const qd_quant_format *format = &at->weight->format;
    const size_t block_size = qd_format_has_tiles(format) ? format->blocks.tile.dims[1] : format->scheme.block_size;
    return block_size != 0 && at->weight->shape.dims[1] % block_size != 0;
}

/* vLLM stacks the rows of partners, so a short tile would be shared with the next of them. That is a fault of them all,
 * since vLLM does not take some of them in float either. */
static bool has_short_fused_tile(const subject *at)
{
    if (!qd_format_has_tiles(&at->weight->format))
        return false;
    qd_partner_names partners;
    qd_name_partners(at->weight->name, &partners);
    bool follows_short_tile = false;
    for (size_t i = 0; i < partners.count; i++) {
        const qd_weight *partner = qd_checkpoint_find(at->checkpoint, "", 0, partners.names[i]);
        if (partner && follows_short_tile)
            return true;
        if (partner && !partner->kept)
            follows_short_tile = partner->shape.dims[0] % at->weight->format.blocks.tile.dims[0] != 0;
    }
    return false;
}

static bool has_taken_name(const subject *at)
{
    static const char *const suffixes[] = {"_packed", "_scale", "_shape", "_zero_point", "_global_scale"};
    for (size_t i = 0; i < QD_COUNT(suffixes); i++)
        if (qd_checkpoint_find(at->checkpoint, at->weight->name, strlen(at->weight->name), suffixes[i]))
            return true;
    return false;
}

/* The rules are applied in order, so each may assume that the weight has passed the earlier ones, other than those that
 * linear=true skips. */
static const struct rule {
    bool (*is_broken)(const subject *at);
    bool goes_by_name; /* The rule is skipped for a weight that was stored with linear=true. */
    const char *fault;
} rules[] = {
    {is_no_linear_weight, false, "only the rank-2 *.weight of a Linear layer may be quantized"},
    {is_embedding, true, "a quantized embedding would load wrongly (if it is a Linear layer, say linear=true)"},
    {is_router, true, "a router of experts must stay in float"},
    {is_head, true, "an output layer may be tied to the embeddings, and must then stay in float"},
    {is_transposed, false, "a weight that is [in, out], as in GPT-2's Conv1D, is not Linear to the loader"},
    {has_unknown_name, true, "neither its name nor a bias shows this layer to be Linear (if it is, say linear=true)"},
    {has_unknown_scheme, false,
     "the scheme must be int8 or int4 with axis=0 or a block_size, float8_e4m3fn with axis=0, tiles or one scale, or "
     "nvfp4, mxfp4 or mxfp8 along the rows"},
    {is_mishandled_expert, true, "experts load rightly only if symmetric, and in int8 only without per_token"},
    {has_short_block, false, "the inner size must be a multiple of block_size, so another block_size may serve"},
    {has_taken_name, false, "the names of a weight's scale and codes must be free, and other tensors have them"},
    {has_short_fused_tile, true,
     "vLLM fuses this layer with others, so their rows must fill whole tiles, which a smaller block_size may do"},
};

/* Gives each quantized weight the fault of the first rule that it breaks. A kept expert gets a fault too, if there is a
 * `checkpoint->first` and that was not stored with linear=true. */
static void find_faults(qd_checkpoint *checkpoint)
{
    const char **faults = checkpoint->faults;
    for (size_t i = 0; i < checkpoint->count; i++) {
        const subject at = {checkpoint, &checkpoint->weights[i]};
        checkpoint->conv1d_names_are_linear |= qd_module_length(at.weight) > 0 &&
                                               qd_matches_any(conv1d_names, qd_layer_name(at.weight)) &&
                                               has_bias_along(&at, 0) && !has_bias_along(&at, 1);
    }
    for (size_t i = 0; i < checkpoint->count; i++) {
        const subject at = {checkpoint, &checkpoint->weights[i]};
        for (size_t rule = 0; rule < QD_COUNT(rules) && !at.weight->kept && !faults[i]; rule++)
            if (!(rules[rule].goes_by_name && at.weight->is_linear) && rules[rule].is_broken(&at))
                faults[i] = rules[rule].fault;
        if (!checkpoint->first && !at.weight->kept && !faults[i])
            checkpoint->first = at.weight;
        if (!checkpoint->first_expert && !at.weight->kept && !faults[i] && qd_is_expert(at.weight))
            checkpoint->first_expert = at.weight;
    }
    for (size_t i = 0; i < checkpoint->count && checkpoint->first && !checkpoint->first->is_linear; i++)
        if (checkpoint->weights[i].kept && qd_is_expert(&checkpoint->weights[i]))
            faults[i] = "this expert was kept";
}

/* Whether the tensor holds the codes of an earlier quantization, which the loader would take for weights. */
static bool is_codes_beside_scales(const qd_checkpoint *checkpoint, const qd_weight *weight)
{
    static const char *const suffixes[] = {"_scale",  "_scale_inv",    "_scales", ".scale",
                                           ".scales", ".scale_weight", ".SCB",    ".absmax"};
    if (!weight->kept || weight->shape.rank < 2 ||
        (qd_element_is_float(weight->element) && qd_element_size(weight->element) > 1))
        return false;
    const char *const name = weight->name;
    const char *const stem_ends[] = {strchr(name, '\0'), strrchr(name, '.'), strrchr(name, '_')};
    for (size_t i = 0; i < QD_COUNT(stem_ends); i++)
        for (size_t k = 0; k < QD_COUNT(suffixes) && stem_ends[i]; k++) {
            const qd_weight *scales = qd_checkpoint_find(checkpoint, name, (size_t)(stem_ends[i] - name), suffixes[k]);
            if (scales && scales != weight)
                return true;
        }
    return false;
}

/* Refuses a tensor that would load wrongly whether it is kept or not. */
static qd_status check_is_curable(const qd_checkpoint *checkpoint, const qd_weight *weight, qd_error *err)
{
    if (is_codes_beside_scales(checkpoint, weight))
        return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                       "%s holds codes beside their scales, so the checkpoint is already quantized; send the float "
                       "model to a new session",
                       weight->name);
    if (qd_matches_any("*.feed_forward.experts.gate_up_proj", weight->name))
        return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                       "%s joins the experts as Llama 4 does, and once quantized that model loads only separate ones; "
                       "use quantd-model, which splits them",
                       weight->name);
    return QD_OK;
}

qd_status qd_checkpoint_check(qd_checkpoint *checkpoint, qd_error *err)
{
    for (size_t i = 0; i < checkpoint->count; i++)
        QD_TRY(check_is_curable(checkpoint, &checkpoint->weights[i], err));
    checkpoint->faults =
        QD_TRY_NEW(qd_arena_zeroed(checkpoint->call->context.arena, checkpoint->count, sizeof(char *), err));
    find_faults(checkpoint);
    const qd_weight *harmed;
    QD_TRY(qd_find_harmed_weight(checkpoint, &harmed, err));
    QD_TRY(qd_refuse_faults(checkpoint, harmed, err));
    if (!checkpoint->first)
        return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                       "the session '%s' has no quantized weights; send a checkpoint to /sessions/%s/weights first",
                       checkpoint->session, checkpoint->session);

    return qd_check_schemes_agree(checkpoint, err);
}
