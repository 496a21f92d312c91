#include "api/weights/weight_record.h"

#include <string.h>

#include "api/params/scheme_args.h"
#include "core/schemes/scheme.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are stored as they lie in memory");
_Static_assert(QD_SLAB_ELEMENTS == 1 << 17, "other slabs are another version of the stored form");

enum { FORM_VERSION = 1 };

/* The start of a header. The dimensions follow, then the axes. */
typedef struct stored_header {
    uint64_t version;
    uint64_t element, rank, kept;
    uint64_t dtype_kind, bits, convention, symmetric, is_unsigned, narrow_range, axis_count, block_size, method;
    uint64_t clipped;
    double signal, noise, max_abs;
} stored_header;

_Static_assert(sizeof(stored_header) == 17 * sizeof(uint64_t), "the stored header has no padding");

const char *const qd_clip_method_names[] = {[QD_CLIP_MAX] = "max", [QD_CLIP_MSE] = "mse", NULL};

qd_status qd_weight_encode(qd_arena *arena, const qd_weight *weight, qd_record *out, qd_error *err)
{
    const qd_scheme *scheme = &weight->scheme;
    const stored_header header = {
        .version = FORM_VERSION,
        .element = weight->element,
        .rank = weight->shape.rank,
        .kept = weight->kept,
        .dtype_kind = scheme->dtype.kind,
        .bits = (uint64_t)scheme->dtype.bits,
        .convention = scheme->convention,
        .symmetric = scheme->symmetric,
        .is_unsigned = scheme->is_unsigned,
        .narrow_range = scheme->narrow_range,
        .axis_count = scheme->axis_count,
        .block_size = scheme->block_size,
        .method = weight->method,
        .clipped = weight->report.clipped,
        .signal = weight->report.signal,
        .noise = weight->report.noise,
        .max_abs = weight->report.max_abs,
    };
    const size_t size = sizeof(header) + (header.rank + header.axis_count) * sizeof(int64_t);
    uint8_t *bytes = qd_arena_alloc(arena, size, 1, err);
    if (!bytes)
        return qd_failure(err);
    memcpy(bytes, &header, sizeof(header));
    int64_t *words = (int64_t *)(bytes + sizeof(header));
    for (size_t i = 0; i < header.rank; i++)
        *words++ = (int64_t)weight->shape.dims[i];
    for (size_t i = 0; i < header.axis_count; i++)
        *words++ = scheme->axes[i];
    *out = (qd_record){.name = weight->name, .header = {bytes, size}, .blob = weight->blob};
    return QD_OK;
}

static bool is_sound(const stored_header *header, size_t size)
{
    return header->rank <= QD_MAX_RANK && header->axis_count <= QD_MAX_RANK && header->element <= QD_F4_E2M1 &&
           header->dtype_kind < QD_DTYPE_BINARY && header->bits <= 16 &&
           header->convention <= QD_PYTORCH_QUANTIZATION && header->method <= QD_CLIP_MSE &&
           size == sizeof(*header) + (header->rank + header->axis_count) * sizeof(int64_t);
}

static qd_status read_header(const stored_header *header, const uint8_t *rest, qd_weight *out, qd_error *err)
{
    out->element = (qd_element)header->element;
    out->shape.rank = header->rank;
    out->kept = header->kept;
    out->method = (qd_clip_method)header->method;
    out->scheme = (qd_scheme){.dtype = {(qd_dtype_kind)header->dtype_kind, (int)header->bits},
                              .convention = (qd_convention)header->convention,
                              .symmetric = header->symmetric,
                              .is_unsigned = header->is_unsigned,
                              .narrow_range = header->narrow_range,
                              .axis_count = header->axis_count,
                              .block_size = header->block_size};
    int64_t words[2 * QD_MAX_RANK];
    memcpy(words, rest, (header->rank + header->axis_count) * sizeof(*words));
    for (size_t i = 0; i < header->rank; i++)
        out->shape.dims[i] = (size_t)words[i];
    for (size_t i = 0; i < header->axis_count; i++)
        out->scheme.axes[i] = (int)words[header->rank + i];
    QD_TRY(qd_shape_check(&out->shape, NULL, err));
    out->report =
        (qd_report){qd_shape_count(&out->shape), header->clipped, header->signal, header->noise, header->max_abs};
    qd_tiling tiling;
    return qd_weight_tiling(out, &tiling, err);
}

qd_status qd_weight_decode(const qd_record *record, qd_weight *out, qd_error *err)
{
    stored_header header = {0};
    if (record->header.size > 0)
        memcpy(&header, record->header.data, qd_min_size(sizeof(header), record->header.size));
    if (header.version > FORM_VERSION)
        return qd_fail(err, QD_CONFLICT, NULL, "the weight '%s' was stored by a newer quantd; upgrade this one",
                       record->name);
    *out = (qd_weight){.name = record->name, .blob = record->blob};
    if (header.version != FORM_VERSION || !is_sound(&header, record->header.size) ||
        read_header(&header, record->header.data + sizeof(header), out, err) != QD_OK)
        return qd_fail(err, QD_INTERNAL, NULL, "the stored weight '%s' is damaged; send it again", record->name);
    return QD_OK;
}

qd_status qd_weight_decode_all(qd_arena *arena, const qd_record *records, size_t count, qd_weight **out, qd_error *err)
{
    *out = qd_arena_alloc(arena, count, sizeof(**out), err);
    if (!*out)
        return qd_failure(err);
    for (size_t i = 0; i < count; i++)
        QD_TRY(qd_weight_decode(&records[i], &(*out)[i], err));
    return QD_OK;
}

qd_status qd_weight_tiling(const qd_weight *weight, qd_tiling *out, qd_error *err)
{
    const qd_scheme whole = qd_scheme_default((qd_dtype){QD_DTYPE_INT, 8}, QD_ONNX);
    return qd_tiling_new(weight->kept ? &whole : &weight->scheme, &weight->shape, QD_SLAB_ELEMENTS, out, err);
}

qd_element qd_weight_code_element(const qd_weight *weight)
{
    return weight->kept ? weight->element : qd_dtype_element(weight->scheme.dtype);
}

qd_element qd_weight_zero_element(const qd_weight *weight)
{
    return qd_dtype_is_float(weight->scheme.dtype) ? QD_I8 : qd_dtype_element(weight->scheme.dtype);
}

unsigned qd_weight_packed_bits(const qd_weight *weight)
{
    if (weight->kept || weight->scheme.dtype.bits > 4)
        return 0;
    return weight->scheme.dtype.bits == 2 ? 2 : 4;
}

size_t qd_weight_zero_point_size(const qd_weight *weight)
{
    const qd_scheme *scheme = &weight->scheme;
    const bool always_zero = scheme->is_unsigned || (scheme->symmetric && scheme->dtype.kind != QD_DTYPE_UINT);
    return always_zero ? 0 : qd_element_size(qd_weight_zero_element(weight));
}

size_t qd_weight_codes_size(const qd_weight *weight, size_t count)
{
    const unsigned bits = qd_weight_packed_bits(weight);
    return bits != 0 ? qd_divide_up(count, 8 / bits) : count * qd_element_size(qd_weight_code_element(weight));
}

qd_shape qd_weight_scale_shape(const qd_weight *weight, const qd_shape *shape)
{
    qd_shape scale_shape = {0};
    qd_error unused; /* qd_weight_tiling has asked the same. */
    (void)qd_scheme_scale_shape(&weight->scheme, shape, &scale_shape, &unused);
    return scale_shape;
}

qd_weight_sizes qd_weight_measure(const qd_weight *weight)
{
    const size_t count = qd_shape_count(&weight->shape);
    qd_weight_sizes sizes = {count * qd_element_size(weight->element), qd_weight_codes_size(weight, count)};
    if (!weight->kept) {
        const qd_shape scale_shape = qd_weight_scale_shape(weight, &weight->shape);
        sizes.stored += qd_shape_count(&scale_shape) * (sizeof(float) + qd_weight_zero_point_size(weight));
    }
    return sizes;
}

void qd_put_weight_sizes(qd_value *object, const qd_weight *weights, size_t count)
{
    qd_weight_sizes sizes = {0};
    for (size_t i = 0; i < count; i++) {
        const qd_weight_sizes one = qd_weight_measure(&weights[i]);
        sizes.original += one.original;
        sizes.stored += one.stored;
    }
    qd_put_int(object, "original_bytes", (int64_t)sizes.original);
    qd_put_int(object, "stored_bytes", (int64_t)sizes.stored);
    qd_put_double(object, "compression_ratio", sizes.stored != 0 ? (double)sizes.original / (double)sizes.stored : 1);
}

void qd_put_weight(qd_value *object, const qd_weight *weight)
{
    qd_put_shape(object, "shape", &weight->shape);
    qd_put_text(object, "original_dtype", qd_element_name(weight->element));
    qd_put_bool(object, "kept", weight->kept);
    if (!weight->kept) {
        qd_put_scheme(object, &weight->scheme);
        qd_put_text(object, "method", qd_clip_method_names[weight->method]);
    }
    qd_put_weight_sizes(object, weight, 1);
    if (!weight->kept)
        qd_put_report(object, &weight->report);
}
