#include "api/exports/compressed_tensors_parts.h"

#include <math.h>
#include <string.h>

#include "core/float_bits.h"

/* How many codes or scales are converted at a time. So many codes always fill whole 32-bit words. */
enum { RUN = 16384 };

/* Gives `size` more bytes at the end of `out`, all zero, or NULL. */
static uint8_t *extend(qd_buffer *out, size_t size, qd_error *err)
{
    if (qd_buffer_reserve(out, size, err) != QD_OK)
        return NULL;
    out->size += size;
    return memset(out->data + out->size - size, 0, size);
}

/* The file holds each code plus 2^(bits-1), which in two's complement is the code with its top bit flipped. Its
 * words are little-endian, so they can be filled one byte after another. */
static void pack_run(int bits, size_t n, const uint8_t *restrict codes, uint8_t *restrict packed)
{
    if (bits == 8) {
        for (size_t i = 0; i < n; i++)
            packed[i] = codes[i] ^ 0x80;
        return;
    }
    for (size_t i = 0; i < n / 2; i++)
        packed[i] = (uint8_t)(((codes[2 * i] & 0xF) | codes[2 * i + 1] << 4) ^ 0x88);
    if (n % 2 != 0)
        packed[n / 2] = (codes[n - 1] & 0xF) ^ 0x8;
}

qd_status qd_pack_rows(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out, qd_error *err)
{
    const qd_weight *weight = &part->source->weight;
    const int bits = weight->format.scheme.dtype.bits;
    const size_t length = weight->shape.dims[1];
    const size_t column = done % (4 * qd_packed_words(length, bits)) * (size_t)(8 / bits);
    const size_t count = qd_min_size(RUN, length - column);
    const void *codes;
    QD_TRY(qd_cursor_lend(cursor, count, &codes, err));
    uint8_t *packed = extend(out, 4 * qd_packed_words(count, bits), err);
    if (!packed)
        return qd_failure(err);
    pack_run(bits, count, codes, packed);
    return QD_OK;
}

qd_status qd_pack_columns(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out, qd_error *err)
{
    const qd_weight *weight = &part->source->weight;
    const size_t bits = (size_t)weight->format.scheme.dtype.bits, per_word = 32 / bits, rows = weight->shape.dims[0];
    const size_t columns = part->size / 4 / qd_divide_up(rows, per_word);
    const size_t first_row = done / 4 / columns * per_word;
    uint8_t *words = extend(out, 4 * columns, err);
    if (!words)
        return qd_failure(err);
    for (size_t row = 0; row < qd_min_size(per_word, rows - first_row); row++) {
        const void *zero_points;
        QD_TRY(qd_cursor_lend(cursor, columns, &zero_points, err));
        for (size_t column = 0; column < columns; column++) {
            const int raised = ((const int8_t *)zero_points)[column] + (1 << (bits - 1));
            words[4 * column + row * bits / 8] |= (uint8_t)(raised << (row * bits % 8));
        }
    }
    return QD_OK;
}

/* Rounds a scale to float16 or bfloat16. It needs no case for signs or for overflow, since a scale is positive and
 * well below the largest weight. */
static uint16_t narrow_scale(float scale, qd_element element)
{
    uint32_t bits;
    if (element == QD_BF16)
        bits = qd_bfloat16_bits(scale);
    else if (scale >= 0x1p-14F)
        bits = qd_round_off(qd_float_bits(scale) - ((127U - 15) << 23), 13);
    else
        bits = (uint32_t)rintf(scale * 0x1p24F);
    return bits != 0 ? (uint16_t)bits : 1;
}

qd_status qd_narrow_scales(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out, qd_error *err)
{
    const size_t count = qd_min_size(RUN, (part->size - done) / sizeof(uint16_t));
    const void *scales;
    QD_TRY(qd_cursor_lend(cursor, count * sizeof(float), &scales, err));
    uint16_t *narrow = (uint16_t *)extend(out, count * sizeof(*narrow), err);
    if (!narrow)
        return qd_failure(err);
    for (size_t i = 0; i < count; i++)
        narrow[i] = narrow_scale(((const float *)scales)[i], qd_exported_scale_element(&part->source->weight));
    return QD_OK;
}

/* Sums the squared change in the weight's values. Without `values` it gives an upper bound, from the scales alone. */
static qd_status sum_rounding_noise(qd_scale_probe *probe, const qd_weight_source *source, bool values, double *out,
                                    qd_error *err)
{
    const qd_scheme *scheme = &source->weight.format.scheme;
    const size_t group_size = scheme->block_size != 0 ? scheme->block_size : source->weight.shape.dims[1];
    const double most_steps = scheme->dtype.kind == QD_DTYPE_INT ? 1 << scheme->dtype.bits : 448;
    QD_TRY(qd_cursor_open(probe->context, source, QD_VIEW_SCALES, &probe->scales, err));
    if (values)
        QD_TRY(qd_cursor_open(probe->context, source, QD_VIEW_FLOATS, &probe->values, err));
    *out = 0;
    for (size_t groups = qd_shape_count(&source->weight.shape) / group_size; groups > 0; groups--) {
        float scale;
        QD_TRY(qd_cursor_read(probe->scales, sizeof(scale), &scale, err));
        double steps = values ? 0 : most_steps * most_steps * (double)group_size;
        for (size_t done = 0; values && done < group_size; done += RUN) {
            const size_t count = qd_min_size(RUN, group_size - done);
            const void *run;
            QD_TRY(qd_cursor_lend(probe->values, count * sizeof(float), &run, err));
            for (size_t i = 0; i < count; i++)
                steps += pow(((const float *)run)[i] / scale, 2);
        }
        if (scale < 0x1p-14F)
            *out += steps * pow(narrow_scale(scale, QD_F16) * 0x1p-24 - (double)scale, 2);
    }
    return QD_OK;
}

qd_status qd_is_harmed_by_float16_scales(qd_scale_probe *probe, const qd_weight_source *source, bool *out,
                                         qd_error *err)
{
    /* The second term is what float16 may cost any scale, so that a weight with no noise at all is not refused. */
    const double harmless = source->weight.report.noise / 2 + source->weight.report.signal * 0x1p-22;
    double noise;
    QD_TRY(sum_rounding_noise(probe, source, false, &noise, err));
    if (noise > harmless)
        QD_TRY(sum_rounding_noise(probe, source, true, &noise, err));
    *out = noise > harmless;
    return QD_OK;
}

qd_status qd_write_dimensions(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out, qd_error *err)
{
    (void)cursor;
    (void)done;
    const qd_shape *shape = &part->source->weight.shape;
    const int64_t dims[] = {(int64_t)shape->dims[0], (int64_t)shape->dims[1]};
    return qd_buffer_append(out, dims, sizeof(dims), err);
}
