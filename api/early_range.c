#include "api/early_range.h"

#include "core/schemes/extremes.h"
#include "core/schemes/quant_format.h"

enum {
    LEAST_PER_GROUP = 32,  /* With smaller groups, validating the extremes costs as much as finding them again. */
    MOST_GROUPS = 1 << 15, /* Their memory is allocated before any data has arrived, so a header must not claim much. */
};

typedef struct early_range {
    qd_scheme scheme;
    qd_layout layout;
    qd_element element;
    qd_extremes extremes;
    qd_tensor min, max;
    size_t taken;
} early_range;

/* A binary scheme has no range. An unsigned scheme must scan the tensor itself, to report where a negative element
 * is. */
static bool takes_extremes(const qd_scheme *scheme)
{
    return scheme->dtype.kind != QD_DTYPE_BINARY && !qd_scheme_refuses_negatives(scheme);
}

qd_status qd_early_range_begin(qd_call *call, const qd_scheme *scheme, qd_error *err)
{
    /* `entries` lists a file's tensors before its metadata, so the second entry shows whether there are several
     * tensors. The range is found early only if there is one. */
    const qd_entries *entries = &call->body.entries;
    if (entries->count > 1 && entries->items[1].kind == QD_ENTRY_TENSOR)
        return QD_OK;
    const qd_tensor *described = &entries->items[0].tensor;
    const qd_element element = described->element;
    qd_layout layout;
    qd_error ignored;
    if (!qd_element_is_float(element) || !takes_extremes(scheme) ||
        qd_scheme_layout(scheme, &described->shape, &layout, &ignored) != QD_OK ||
        layout.groups > qd_min_size(MOST_GROUPS, layout.count / LEAST_PER_GROUP))
        return QD_OK;

    early_range *early = call->state = QD_TRY_NEW(qd_arena_alloc(call->context.arena, 1, sizeof *early, err));
    *early = (early_range){.scheme = *scheme, .layout = layout, .element = element};
    QD_TRY(qd_extremes_init(call->context.arena, layout.groups, false, &early->extremes, err));
    early->min = (qd_tensor){QD_F32, layout.group_shape, early->extremes.min};
    early->max = (qd_tensor){QD_F32, layout.group_shape, early->extremes.max};
    return QD_OK;
}

qd_status qd_early_range_add(qd_call *call, size_t tensor, const void *elements, size_t count, qd_error *err)
{
    (void)tensor;
    early_range *early = call->state;
    if (!early)
        return QD_OK;
    const qd_piece piece = {early->element, elements, early->taken, count};
    const qd_status status = qd_extremes_add(&call->context, &early->layout, piece, NULL, &early->extremes, err);
    early->taken += count;
    if (status != QD_OK)
        call->state = NULL;
    return status == QD_NOT_FINITE ? QD_OK : status;
}

void qd_early_range_fill(const qd_call *call, const qd_scheme *scheme, qd_range *range)
{
    const early_range *early = call->state;
    if (!early || !takes_extremes(scheme) || scheme->block_size != early->scheme.block_size ||
        !qd_same_axes(scheme, &early->scheme, QD_UNKNOWN_RANK))
        return;
    range->min = &early->min;
    range->max = &early->max;
}
