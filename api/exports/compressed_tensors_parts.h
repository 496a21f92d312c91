/* Converts a stored weight's codes, scales and zero points to the layouts of a compressed-tensors file. Each
 * function is the `convert` of a qd_stream_part, and appends the next piece of one tensor. */
#ifndef QD_API_EXPORTS_COMPRESSED_TENSORS_PARTS_H
#define QD_API_EXPORTS_COMPRESSED_TENSORS_PARTS_H

#include "api/weights/stream.h"

/* Packing adds 2^(bits-1) to each code, fills 32-bit words from their lowest bits, and pads with zero bits. */
static inline size_t qd_packed_words(size_t codes, int bits)
{
    return qd_divide_up(codes, (size_t)(32 / bits));
}

/* Packs the codes along each row. */
qd_status qd_pack_rows(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out, qd_error *err);

/* Packs the zero points down each column. */
qd_status qd_pack_columns(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out, qd_error *err);

/* The type of a weight's scales in the file. Without a scale_dtype it is the weight's own, which the loader expects. */
static inline qd_element qd_exported_scale_element(const qd_weight *weight)
{
    return weight->has_scale_dtype ? weight->format.scale_element : qd_scale_element_for(weight->element);
}

/* Rounds the scales to float16 or bfloat16, whichever the file holds. None is rounded down to 0. */
qd_status qd_narrow_scales(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out, qd_error *err);

typedef struct qd_scale_probe {
    const qd_context *context;
    qd_cursor *scales, *values;
} qd_scale_probe;

/* Whether rounding the scales to float16 would add more than half of the noise that the weight's report states. Only a
 * scale below 2^-14 can do that, since float16 has fewer digits there. The two cursors are for its own use. */
qd_status qd_is_harmed_by_float16_scales(qd_scale_probe *probe, const qd_weight_source *source, bool *out,
                                         qd_error *err);

/* Writes the weight's two dimensions as int64. */
qd_status qd_write_dimensions(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out,
                              qd_error *err);

#endif
