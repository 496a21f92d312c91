/* Reads a stored matrix into the layouts that the products of /linear take. */
#ifndef QD_API_WEIGHTS_PACKING_H
#define QD_API_WEIGHTS_PACKING_H

#include "api/weights/reader.h"
#include "core/weights/grouped_matmul.h"
#include "core/weights/int8_matmul.h"

/* Whether a matrix has int8 codes whose scale does not change along a row. */
bool qd_fits_panels(const qd_weight *weight);

/* Whether a matrix has integer codes of up to 8 bits, in groups of up to QD_MOST_GROUP_DEPTH along each row. */
bool qd_fits_groups(const qd_weight *weight);

/* Describes `columns` outputs of a matrix that fits groups. The result has no room yet. */
qd_grouped_weights qd_groups_of(const qd_weight *weight, size_t columns);

/* Reads a matrix's rows in order. Each becomes a column of the product. */
typedef struct qd_row_reader {
    qd_cursor *codes, *scales, *zero_points;
    bool per_tensor;
    size_t rows_read;
    float scale;
    int8_t zero_point;
} qd_row_reader;

qd_status qd_rows_open(const qd_context *context, const qd_weight_source *source, qd_row_reader *out, qd_error *err);

/* Each sets all the columns of `out` from the next rows. */
qd_status qd_rows_to_panels(qd_row_reader *reader, qd_panels *out, qd_error *err);
qd_status qd_rows_to_groups(qd_row_reader *reader, qd_grouped_weights *out, qd_error *err);

#endif
