#include "api/weights/packing.h"

#include "core/kernels/grouped.h"

static bool has_one_axis(const qd_scheme *scheme, int axis)
{
    return scheme->axis_count == 0 ||
           (scheme->axis_count == 1 && (scheme->axes[0] == axis || scheme->axes[0] == axis - 2));
}

bool qd_fits_panels(const qd_weight *weight)
{
    const qd_scheme *scheme = &weight->format.scheme;
    return !weight->kept && scheme->dtype.kind == QD_DTYPE_INT && scheme->dtype.bits == 8 && scheme->block_size == 0 &&
           !qd_format_has_tiles(&weight->format) && has_one_axis(scheme, 0);
}

static size_t group_size_of(const qd_weight *weight)
{
    return qd_min_size(weight->format.scheme.block_size, weight->shape.dims[1]);
}

bool qd_fits_groups(const qd_weight *weight)
{
    const qd_scheme *scheme = &weight->format.scheme;
    const bool is_integer = scheme->dtype.kind == QD_DTYPE_INT || scheme->dtype.kind == QD_DTYPE_UINT;
    return !weight->kept && is_integer && scheme->dtype.bits <= 8 && scheme->block_size != 0 &&
           group_size_of(weight) <= QD_MOST_GROUP_DEPTH && !qd_format_has_tiles(&weight->format) &&
           has_one_axis(scheme, 1);
}

qd_grouped_weights qd_groups_of(const qd_weight *weight, size_t columns)
{
    return (qd_grouped_weights){columns, weight->shape.dims[1], group_size_of(weight), weight->format.scheme.dtype,
                                NULL};
}

qd_status qd_rows_open(const qd_context *context, const qd_weight_source *source, qd_row_reader *out, qd_error *err)
{
    *out = (qd_row_reader){.per_tensor = source->weight.format.scheme.axis_count == 0};
    QD_TRY(qd_cursor_open(context, source, QD_VIEW_CODES, &out->codes, err));
    QD_TRY(qd_cursor_open(context, source, QD_VIEW_SCALES, &out->scales, err));
    return qd_cursor_open(context, source, QD_VIEW_ZERO_POINTS, &out->zero_points, err);
}

qd_status qd_rows_to_panels(qd_row_reader *reader, qd_panels *out, qd_error *err)
{
    for (size_t column = 0; column < out->columns; column++, reader->rows_read++) {
        if (reader->rows_read == 0 || !reader->per_tensor) {
            QD_TRY(qd_cursor_read(reader->scales, sizeof(reader->scale), &reader->scale, err));
            QD_TRY(qd_cursor_read(reader->zero_points, sizeof(reader->zero_point), &reader->zero_point, err));
        }
        const void *codes;
        QD_TRY(qd_cursor_lend(reader->codes, out->depth, &codes, err));
        qd_panels_set_column(out, column, codes, reader->scale, reader->zero_point);
    }
    return QD_OK;
}

qd_status qd_rows_to_groups(qd_row_reader *reader, qd_grouped_weights *out, qd_error *err)
{
    const size_t groups = qd_divide_up(out->depth, out->group_size);
    for (size_t first = 0; first < out->columns; first += QD_COLUMNS_AT_ONCE) {
        const size_t count = qd_min_size(QD_COLUMNS_AT_ONCE, out->columns - first);
        const void *codes, *scales, *zero_points;
        QD_TRY(qd_cursor_lend(reader->codes, count * out->depth, &codes, err));
        QD_TRY(qd_cursor_lend(reader->scales, count * groups * sizeof(float), &scales, err));
        QD_TRY(qd_cursor_lend(reader->zero_points, count * groups, &zero_points, err));
        qd_grouped_set_columns(out, first, codes, scales, zero_points);
    }
    return QD_OK;
}
