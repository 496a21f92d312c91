#include "api/exports/compressed_tensors_rules.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/limits.h"
#include "api/routes/weight_upload.h"
#include "core/schemes/quant_format.h"

size_t qd_module_length(const qd_weight *weight)
{
    const bool is_matrix = weight->shape.rank == 2 && fnmatch("?*.weight", weight->name, 0) == 0;
    return is_matrix ? strlen(weight->name) - strlen(".weight") : 0;
}

static int compare_name(const void *name, const void *weight)
{
    return strcmp(name, ((const qd_weight *)weight)->name);
}

const qd_weight *qd_checkpoint_find(const qd_checkpoint *checkpoint, const char *prefix, size_t length,
                                    const char *suffix)
{
    char name[2 * QD_MAX_NAME_BYTES];
    snprintf(name, sizeof(name), "%.*s%s", (int)length, prefix, suffix);
    return bsearch(name, checkpoint->weights, checkpoint->count, sizeof(*checkpoint->weights), compare_name);
}

/* What a rule looks at: one quantized weight, and the first quantized weight, with which all others must agree. */
typedef struct subject {
    const qd_checkpoint *checkpoint;
    const qd_weight *weight;
    const qd_weight *first;
} subject;

static bool is_no_linear_weight(const subject *at)
{
    return qd_module_length(at->weight) == 0;
}

static bool is_embedding(const subject *at)
{
    static const char *const globs[] = {"*embed*", "*wte.weight", "*wpe.weight", "*shared.weight"};
    for (size_t i = 0; i < QD_COUNT(globs) && !at->weight->is_linear; i++)
        if (fnmatch(globs[i], at->weight->name, 0) == 0)
            return true;
    return false;
}

static bool is_transposed(const subject *at)
{
    const qd_weight *bias = qd_checkpoint_find(at->checkpoint, at->weight->name, qd_module_length(at->weight), ".bias");
    const size_t *dims = at->weight->shape.dims;
    return bias && qd_shape_count(&bias->shape) == dims[1] && dims[1] != dims[0];
}

static bool has_unknown_scheme(const subject *at)
{
    const qd_scheme *scheme = &at->weight->format.scheme;
    const bool is_integer = scheme->dtype.kind == QD_DTYPE_INT && (scheme->dtype.bits == 8 || scheme->dtype.bits == 4);
    /* In a matrix the even axes, 0 and -2, both mean the rows. */
    const bool has_even_axis = scheme->axis_count == 1 && scheme->axes[0] % 2 == 0;
    if (scheme->block_size != 0)
        return !is_integer || has_even_axis;
    return !has_even_axis || !(is_integer || scheme->dtype.kind == QD_DTYPE_FLOAT8_E4M3FN);
}

static bool has_short_block(const subject *at)
{
    const size_t block_size = at->weight->format.scheme.block_size;
    return block_size != 0 && at->weight->shape.dims[1] % block_size != 0;
}

/* The format with only what a loader needs to know. The convention and narrow_range merely chose the codes, and the
 * rule on schemes has left one meaning for the axis. */
static qd_quant_format format_to_load(const qd_weight *weight)
{
    qd_quant_format format = qd_format_of(&weight->format.scheme);
    format.scheme.convention = QD_ONNX;
    format.scheme.narrow_range = false;
    format.scheme.axis_count = 0;
    return format;
}

static bool has_other_scheme(const subject *at)
{
    const qd_quant_format ours = format_to_load(at->weight), theirs = format_to_load(at->first);
    return qd_format_difference(&ours, &theirs, 2, NULL) != NULL;
}

static bool has_taken_name(const subject *at)
{
    static const char *const suffixes[] = {"_packed", "_scale", "_shape", "_zero_point"};
    for (size_t i = 0; i < QD_COUNT(suffixes); i++)
        if (qd_checkpoint_find(at->checkpoint, at->weight->name, strlen(at->weight->name), suffixes[i]))
            return true;
    return false;
}

typedef struct rule {
    bool (*is_broken)(const subject *at);
    const char *fault;
    const char *other_cure; /* What else the user can do, besides excluding the weights at fault. */
} rule;

/* The rules are applied in order, so each may assume that all weights have passed the earlier ones. */
static const rule rules[] = {
    {is_no_linear_weight, "only the rank-2 *.weight of a Linear layer may be quantized", ""},
    {is_embedding, "a quantized embedding would load wrongly, and the model give noise", ""},
    {is_transposed, "a weight whose bias shows it to be [in, out], as in GPT-2's Conv1D, is not Linear to the loader",
     ""},
    {has_unknown_scheme, "the scheme must be int8 or int4 with axis=0 or a block_size, or float8_e4m3fn with axis=0",
     "such a scheme, or with "},
    {has_short_block, "the inner size must be a multiple of block_size", "a block_size that divides it, or with "},
    {has_other_scheme,
     "the schemes are mixed, and all must have the dtype, symmetric and block_size of the first weight",
     "one scheme, or with "},
    {has_taken_name, "the names of a quantized weight's scale and codes must be free, and other tensors have them", ""},
};

/* A list for a message, of bounded length. An item that does not fit is left out, and is never cut in the middle. */
typedef struct short_list {
    char text[QD_MAX_NAME_BYTES + 1];
    size_t count;
    bool is_cut;
} short_list;

static void add_item(short_list *list, const char *separator, const char *item)
{
    const size_t length = strlen(list->text);
    separator = list->count > 0 ? separator : "";
    if (length + strlen(separator) + strlen(item) >= sizeof(list->text)) {
        list->is_cut = true;
        return;
    }
    stpcpy(stpcpy(list->text + length, separator), item);
    list->count++;
}

static bool has_item(const short_list *list, const char *item)
{
    for (const char *at = list->text; (at = strstr(at, item)); at++)
        if ((at == list->text || at[-1] == ',') && (at[strlen(item)] == ',' || at[strlen(item)] == '\0'))
            return true;
    return false;
}

/* One glob stands for the same tensor in every layer: h.0.attn.weight gives h.*.attn.weight. */
static void add_glob(short_list *globs, const char *name)
{
    char glob[QD_MAX_NAME_BYTES + 1];
    size_t length = 0;
    for (const char *at = name; *at && length < QD_MAX_NAME_BYTES;) {
        const size_t digits = at > name && at[-1] == '.' ? strspn(at, "0123456789") : 0;
        const bool is_layer = digits > 0 && at[digits] == '.';
        glob[length++] = is_layer ? '*' : strchr(",[\\", *at) ? '?' : *at;
        at += is_layer ? digits : 1;
    }
    glob[length] = '\0';
    if (!has_item(globs, glob))
        add_item(globs, ",", glob);
}

static qd_status apply_rule(const rule *applied, subject at, qd_error *err)
{
    short_list names = {0}, globs = {0};
    size_t broken = 0;
    for (size_t i = 0; i < at.checkpoint->count; i++) {
        at.weight = &at.checkpoint->weights[i];
        if (at.weight->kept || !applied->is_broken(&at))
            continue;
        if (broken++ < 4)
            add_item(&names, ", ", at.weight->name);
        add_glob(&globs, at.weight->name);
    }
    if (broken == 0)
        return QD_OK;
    char more[48] = "";
    if (broken > names.count)
        snprintf(more, sizeof(more), " and %zu more", broken - names.count);
    return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                   "%s. That rules out %s%s; send the checkpoint again with %sexclude=" QD_DEFAULT_EXCLUDE ",%s%s",
                   applied->fault, names.text, more, applied->other_cure, globs.text, globs.is_cut ? ",..." : "");
}

qd_status qd_checkpoint_check(const qd_checkpoint *checkpoint, bool per_token, qd_scheme *out, qd_error *err)
{
    subject at = {.checkpoint = checkpoint};
    for (size_t i = 0; i < checkpoint->count && !at.first; i++)
        at.first = checkpoint->weights[i].kept ? NULL : &checkpoint->weights[i];
    if (!at.first)
        return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                       "the session '%s' has no quantized weights; send a checkpoint to /sessions/%s/weights first",
                       checkpoint->session, checkpoint->session);
    for (size_t i = 0; i < QD_COUNT(rules); i++)
        QD_TRY(apply_rule(&rules[i], at, err));

    *out = at.first->format.scheme;
    if (per_token && (out->dtype.bits != 8 || out->block_size != 0 || !out->symmetric))
        return qd_fail(err, QD_CONFLICT, "activations",
                       "per_token needs symmetric int8 or float8_e4m3fn weights with axis=0, which %s and the others "
                       "are not; store them so, or leave activations out",
                       at.first->name);
    return QD_OK;
}
