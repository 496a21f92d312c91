#include "core/weights/tiling.h"

/* Cuts the last cut dimension into ranges of at most `room` indices. A range is a whole number of groups, each
 * `group` indices long, or a part of one group if a whole one does not fit. */
static void cut_ranges(qd_tiling *tiling, size_t room, size_t group)
{
    const size_t level = tiling->levels - 1, length = tiling->shape.dims[level];
    tiling->step = qd_max_size(1, room >= group ? room / group * group : room);
    tiling->span = qd_max_size(tiling->step, group);
    tiling->sharing[level] = qd_divide_up(tiling->span, tiling->step);
    tiling->cuts[level] =
        length / tiling->span * tiling->sharing[level] + qd_divide_up(length % tiling->span, tiling->step);
}

qd_status qd_tiling_new(const qd_quant_format *format, const qd_shape *shape, size_t limit, qd_tiling *out,
                        qd_error *err)
{
    qd_layout layout;
    QD_TRY(qd_format_check(format, err));
    QD_TRY(qd_format_layout(format, shape, &layout, err));
    *out = (qd_tiling){.shape = *shape};
    size_t inner = qd_shape_count(shape);
    if (inner == 0)
        return QD_OK;

    while (inner > limit) {
        const size_t level = out->levels++;
        inner /= shape->dims[level];
        out->cuts[level] = shape->dims[level];
        out->sharing[level] = layout.blocks[level];
    }
    if (out->levels > 0)
        cut_ranges(out, limit / inner, out->sharing[out->levels - 1]);
    out->slab_count = out->set_count = 1;
    for (size_t level = 0; level < out->levels; level++) {
        out->slab_count *= out->cuts[level];
        out->set_count *= qd_divide_up(out->cuts[level], out->sharing[level]);
    }
    return QD_OK;
}

qd_slab qd_tiling_slab(const qd_tiling *tiling, size_t index)
{
    qd_slab slab = {.shape = tiling->shape};
    size_t stride = 1, set_stride = 1;
    for (size_t dimension = tiling->levels; dimension < tiling->shape.rank; dimension++)
        stride *= tiling->shape.dims[dimension];

    for (size_t level = tiling->levels; level-- > 0;) {
        const size_t cut = index % tiling->cuts[level], sharing = tiling->sharing[level];
        const size_t length = tiling->shape.dims[level];
        size_t first = cut;
        slab.shape.dims[level] = 1;
        if (level + 1 == tiling->levels) {
            const size_t within_span = cut % sharing * tiling->step;
            first = cut / sharing * tiling->span + within_span;
            slab.shape.dims[level] = qd_min_size(tiling->step, qd_min_size(tiling->span - within_span, length - first));
        }
        slab.start += first * stride;
        slab.set += cut / sharing * set_stride;
        stride *= length;
        set_stride *= qd_divide_up(tiling->cuts[level], sharing);
        index /= tiling->cuts[level];
    }
    slab.count = qd_shape_count(&slab.shape);
    return slab;
}

/* A set's number combines one coordinate for each cut dimension. This removes the coordinate of dimension `level`
 * from `*set`, sets `first_cut` to the set's first piece along it, and returns how many pieces the set has there. */
static size_t take_level(const qd_tiling *tiling, size_t level, size_t *set, size_t *first_cut)
{
    const size_t sets = qd_divide_up(tiling->cuts[level], tiling->sharing[level]);
    *first_cut = *set % sets * tiling->sharing[level];
    *set /= sets;
    return qd_min_size(tiling->sharing[level], tiling->cuts[level] - *first_cut);
}

size_t qd_tiling_set_size(const qd_tiling *tiling, size_t set)
{
    size_t size = 1, first_cut;
    for (size_t level = tiling->levels; level-- > 0;)
        size *= take_level(tiling, level, &set, &first_cut);
    return size;
}

size_t qd_tiling_member(const qd_tiling *tiling, size_t set, size_t member)
{
    size_t index = 0, stride = 1, first_cut;
    for (size_t level = tiling->levels; level-- > 0;) {
        const size_t cuts = take_level(tiling, level, &set, &first_cut);
        index += (first_cut + member % cuts) * stride;
        member /= cuts;
        stride *= tiling->cuts[level];
    }
    return index;
}
