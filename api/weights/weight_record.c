#include "api/weights/weight_record.h"

#include <string.h>

#include "api/formats/binary/opaque.h"
#include "api/params/scheme_args.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are stored as they lie in memory");
_Static_assert(sizeof(size_t) == sizeof(uint64_t), "dimensions are stored as they lie in memory");
_Static_assert(QD_SLAB_ELEMENTS == 1 << 17, "other slabs are another version of the stored form");

enum { NEWEST_VERSION = 2, FORMAT_FIELDS = QD_FORMAT_BLOCK_SIZE + 1 };

/* The start of a record's header. The dimensions follow, and then the axes, each as a 64-bit word. */
typedef struct stored_header {
    uint64_t version;
    uint64_t element, rank, kept;
    uint64_t format[FORMAT_FIELDS];
    uint64_t method;
    uint64_t clipped;
    double signal, noise, max_abs;
} stored_header;

_Static_assert(sizeof(stored_header) == 17 * sizeof(uint64_t), "the stored header has no padding");

/* What version 2 adds after the axes. Then comes `excluded_by` with its NUL, or only a NUL. A weight for which all of
 * this is 0 is written as version 1, which a replica that has not been upgraded yet can read. */
typedef struct stored_extension {
    uint64_t size; /* A later release may append words. If they are 0, this one can still read the weight. */
    uint64_t opaque_dtype, has_scale_dtype, is_linear;
    uint64_t scale_element;
    uint64_t signed_scales;
    qd_weight_moments moments;
    uint64_t input_mode; /* The mode plus 1, or 0 if none was chosen. */
    double amax;
    uint64_t block_fields[QD_FORMAT_FIELDS - QD_FORMAT_SCALING_MODE];
    uint64_t tile[QD_MAX_RANK];
} stored_extension;

_Static_assert(offsetof(stored_extension, tile) == 17 * sizeof(uint64_t), "a new word must go at the end");

const char *const qd_clip_method_names[] = {
    [QD_CLIP_MAX] = "max", [QD_CLIP_MSE] = "mse", [QD_CLIP_GPTQ] = "gptq", NULL};

const char *const qd_input_mode_names[] = {[QD_INPUT_FLOAT] = "float",
                                           [QD_INPUT_PER_TOKEN] = "per_token",
                                           [QD_INPUT_DYNAMIC] = "dynamic",
                                           [QD_INPUT_STATIC] = "static",
                                           NULL};

const char *qd_input_mode_fault(const qd_quant_format *format, qd_input_mode mode)
{
    const qd_scheme *scheme = &format->scheme;
    if (mode == QD_INPUT_FLOAT)
        return NULL;
    if (qd_dtype_has_global_scale(scheme->dtype))
        return mode == QD_INPUT_STATIC ? NULL : "nvfp4 inputs need a calibrated global scale, so say static";
    if (qd_dtype_is_mx(scheme->dtype) || qd_format_has_tiles(format))
        return mode == QD_INPUT_DYNAMIC
                   ? NULL
                   : "beside mxfp4, mxfp8 or tiles, inputs get a scale for each block, so say dynamic";
    const bool is_loadable = qd_dtype_is_integer(scheme->dtype) || scheme->dtype.kind == QD_DTYPE_FLOAT8_E4M3FN;
    if (is_loadable && scheme->dtype.bits == 8 && scheme->block_size == 0 && scheme->symmetric)
        return NULL;
    return "it needs symmetric int8 or float8_e4m3fn weights with axis=0, or a block-scaled format";
}

/* Words of 0 at the end are left out, so that a release which does not know them need not look at them. */
static stored_extension extension_of(const qd_weight *weight, const qd_encoded_format *encoded)
{
    stored_extension extension = {
        .opaque_dtype = weight->opaque_dtype,
        .has_scale_dtype = weight->has_scale_dtype,
        .is_linear = weight->is_linear,
        .scale_element = encoded->fields[QD_FORMAT_SCALE_ELEMENT],
        .signed_scales = weight->signed_scales,
        .moments = weight->moments,
        .input_mode = weight->has_input_mode ? weight->input_mode + 1U : 0,
        .amax = weight->amax,
    };
    memcpy(extension.block_fields, encoded->fields + QD_FORMAT_SCALING_MODE, sizeof extension.block_fields);
    memcpy(extension.tile, encoded->tile, sizeof extension.tile);
    uint64_t words[sizeof extension / sizeof(uint64_t)];
    memcpy(words, &extension, sizeof words);
    for (size_t i = 0; i < QD_COUNT(words); i++)
        extension.size = words[i] != 0 ? (i + 1) * sizeof *words : extension.size;
    return extension;
}

qd_status qd_weight_encode(qd_arena *arena, const qd_weight *weight, qd_record *out, qd_error *err)
{
    const qd_encoded_format encoded = qd_format_encode(&weight->format);
    stored_extension extension = extension_of(weight, &encoded);
    const bool is_extended = weight->excluded_by || extension.size > 0;
    extension.size = qd_max_size(extension.size, offsetof(stored_extension, signed_scales));
    stored_header header = {
        .version = is_extended ? 2 : 1,
        .element = weight->element,
        .rank = weight->shape.rank,
        .kept = weight->kept,
        .method = weight->method,
        .clipped = weight->report.clipped,
        .signal = weight->report.signal,
        .noise = weight->report.noise,
        .max_abs = weight->report.max_abs,
    };
    memcpy(header.format, encoded.fields, sizeof header.format);
    qd_buffer bytes = {.arena = arena};
    QD_TRY(qd_buffer_append(&bytes, &header, sizeof header, err));
    QD_TRY(qd_buffer_append(&bytes, weight->shape.dims, header.rank * sizeof(uint64_t), err));
    QD_TRY(qd_buffer_append(&bytes, encoded.axes, weight->format.scheme.axis_count * sizeof(int64_t), err));
    if (is_extended) {
        const char *glob = weight->excluded_by ? weight->excluded_by : "";
        QD_TRY(qd_buffer_append(&bytes, &extension, extension.size, err));
        QD_TRY(qd_buffer_append(&bytes, glob, strlen(glob) + 1, err));
    }
    *out = (qd_record){.name = weight->name, .header = qd_buffer_bytes(&bytes), .blob = weight->blob};
    return QD_OK;
}

/* `bytes` is all that follows the axes. This fails as read_header does. */
static qd_status read_extension(qd_bytes bytes, qd_encoded_format *encoded, qd_weight *out)
{
    stored_extension extension = {0};
    memcpy(&extension.size, bytes.data, qd_min_size(sizeof extension.size, bytes.size));
    if (extension.size < sizeof extension.size || extension.size >= bytes.size || bytes.data[bytes.size - 1] != 0)
        return QD_INTERNAL;
    for (size_t at = sizeof extension; at < extension.size; at++)
        if (bytes.data[at] != 0)
            return QD_CONFLICT;
    memcpy(&extension, bytes.data, qd_min_size(sizeof extension, extension.size));
    if (extension.input_mode >= QD_COUNT(qd_input_mode_names))
        return QD_CONFLICT;
    encoded->fields[QD_FORMAT_SCALE_ELEMENT] = extension.scale_element;
    memcpy(encoded->fields + QD_FORMAT_SCALING_MODE, extension.block_fields, sizeof extension.block_fields);
    memcpy(encoded->tile, extension.tile, sizeof extension.tile);
    out->has_input_mode = extension.input_mode > 0;
    out->input_mode = (qd_input_mode)(extension.input_mode - out->has_input_mode);
    out->amax = (float)extension.amax;
    out->opaque_dtype = extension.opaque_dtype;
    out->has_scale_dtype = extension.has_scale_dtype;
    out->is_linear = extension.is_linear;
    out->signed_scales = extension.signed_scales;
    out->moments = extension.moments;
    out->excluded_by = bytes.data[extension.size] ? (const char *)bytes.data + extension.size : NULL;
    return extension.opaque_dtype < QD_COUNT(qd_opaque_dtypes) ? QD_OK : QD_CONFLICT;
}

/* QD_CONFLICT if a newer release wrote the header. Any other failure means that it is damaged. */
static qd_status read_header(qd_bytes bytes, qd_weight *out, qd_error *err)
{
    stored_header header = {0};
    if (bytes.size > 0)
        memcpy(&header, bytes.data, qd_min_size(sizeof header, bytes.size));
    if (header.version > NEWEST_VERSION)
        return QD_CONFLICT;
    const uint64_t axis_count = header.format[QD_FORMAT_AXIS_COUNT];
    const size_t size = sizeof header + (header.rank + axis_count) * sizeof(uint64_t);
    if (header.version == 0 || header.rank > QD_MAX_RANK || axis_count > QD_MAX_RANK ||
        (header.version == 1 ? bytes.size != size : bytes.size < size))
        return QD_INTERNAL;
    if (header.element >= qd_element_count || header.method >= QD_COUNT(qd_clip_method_names) - 1)
        return QD_CONFLICT;

    const uint8_t *dims = bytes.data + sizeof header, *axes = dims + header.rank * sizeof(uint64_t);
    qd_encoded_format encoded = {0};
    memcpy(encoded.fields, header.format, sizeof header.format);
    memcpy(encoded.axes, axes, axis_count * sizeof(int64_t));
    if (header.version == 2)
        QD_TRY(read_extension((qd_bytes){bytes.data + size, bytes.size - size}, &encoded, out));
    QD_TRY(qd_format_decode(&encoded, &out->format));
    out->element = (qd_element)header.element;
    out->kept = header.kept;
    out->method = (qd_clip_method)header.method;
    out->shape.rank = header.rank;
    memcpy(out->shape.dims, dims, header.rank * sizeof(uint64_t));
    QD_TRY(qd_shape_check(&out->shape, NULL, err));
    out->report = (qd_report){qd_shape_count(&out->shape), header.clipped, header.signal, header.noise, header.max_abs};
    if (!out->kept)
        QD_TRY(qd_format_check_scaled(&out->format, err));
    if (!out->kept && qd_format_lacks_global_scale(&out->format))
        return QD_INTERNAL;
    qd_tiling tiling;
    return qd_weight_tiling(out, &tiling, err);
}

qd_status qd_weight_decode(const qd_record *record, qd_weight *out, qd_error *err)
{
    *out = (qd_weight){.name = record->name, .blob = record->blob};
    const qd_status status = read_header(record->header, out, err);
    if (status == QD_CONFLICT)
        return qd_fail(err, QD_CONFLICT, NULL, "the weight '%s' was stored by a newer quantd; upgrade this one",
                       record->name);
    if (status != QD_OK)
        return qd_fail(err, QD_INTERNAL, NULL, "the stored weight '%s' is damaged; send it again", record->name);
    return QD_OK;
}

qd_status qd_weight_decode_all(qd_arena *arena, const qd_record *records, size_t count, qd_weight **out, qd_error *err)
{
    *out = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof(**out), err));
    for (size_t i = 0; i < count; i++)
        QD_TRY(qd_weight_decode(&records[i], &(*out)[i], err));
    return QD_OK;
}

qd_status qd_weight_tiling(const qd_weight *weight, qd_tiling *out, qd_error *err)
{
    const qd_quant_format whole = {.scheme = qd_scheme_default((qd_dtype){QD_DTYPE_INT, 8}, QD_ONNX)};
    return qd_tiling_new(weight->kept ? &whole : &weight->format, &weight->shape, QD_SLAB_ELEMENTS, out, err);
}

qd_element qd_weight_code_element(const qd_weight *weight)
{
    return weight->kept ? weight->element : qd_dtype_element(weight->format.scheme.dtype);
}

unsigned qd_weight_packed_bits(const qd_weight *weight)
{
    if (weight->kept || weight->format.scheme.dtype.bits > 4)
        return 0;
    return weight->format.scheme.dtype.bits == 2 ? 2 : 4;
}

size_t qd_weight_zero_point_size(const qd_weight *weight)
{
    const qd_scheme *scheme = &weight->format.scheme;
    const bool always_zero = scheme->is_unsigned || (scheme->symmetric && scheme->dtype.kind != QD_DTYPE_UINT);
    return always_zero ? 0 : qd_element_size(qd_dtype_zero_point_element(scheme->dtype));
}

size_t qd_weight_scale_size(const qd_weight *weight)
{
    return qd_dtype_is_block_scaled(weight->format.scheme.dtype) ? 1 : sizeof(float);
}

size_t qd_weight_codes_size(const qd_weight *weight, size_t count)
{
    const unsigned bits = qd_weight_packed_bits(weight);
    return bits != 0 ? qd_divide_up(count, 8 / bits) : count * qd_element_size(qd_weight_code_element(weight));
}

qd_shape qd_weight_scale_shape(const qd_weight *weight, const qd_shape *shape)
{
    qd_layout layout = {0};
    qd_error unused; /* This cannot fail, since qd_weight_tiling has made the same call. */
    (void)qd_format_layout(&weight->format, shape, &layout, &unused);
    return layout.group_shape;
}

qd_weight_sizes qd_weight_measure(const qd_weight *weight)
{
    const size_t count = qd_shape_count(&weight->shape);
    qd_weight_sizes sizes = {count * qd_element_size(weight->element), qd_weight_codes_size(weight, count)};
    if (!weight->kept) {
        const qd_shape scale_shape = qd_weight_scale_shape(weight, &weight->shape);
        sizes.stored +=
            qd_shape_count(&scale_shape) * (qd_weight_scale_size(weight) + qd_weight_zero_point_size(weight));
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

void qd_put_weight_method(qd_value *object, const qd_weight *weight)
{
    qd_put_text(object, "method", qd_clip_method_names[weight->method]);
    if (weight->method == QD_CLIP_GPTQ) {
        qd_put_double(object, "damping", weight->moments.damping);
        qd_put_bool(object, "signed_scales", weight->signed_scales);
    }
    if (weight->moments.is_known) {
        qd_put_int(object, "rows", (int64_t)weight->moments.rows);
        qd_put_int(object, "dead_inputs", (int64_t)weight->moments.dead_inputs);
    }
}

void qd_put_weight_report(qd_value *object, const qd_weight *weight)
{
    qd_value *report = qd_put_report(object, &weight->report);
    const qd_output_error *output = &weight->moments.output;
    if (weight->moments.is_known)
        qd_put_double(report, "output_sqnr_db", qd_decibels(output->signal, output->noise));
}

void qd_put_weight(qd_value *object, const qd_weight *weight)
{
    const qd_shape shape = qd_opaque_shape(weight->opaque_dtype, &weight->shape);
    qd_put_shape(object, "shape", &shape);
    qd_put_text(object, "original_dtype",
                weight->opaque_dtype ? qd_opaque_dtypes[weight->opaque_dtype].name : qd_element_name(weight->element));
    qd_put_bool(object, "kept", weight->kept);
    if (!weight->kept) {
        qd_put_format(object, &weight->format);
        if (qd_dtype_has_global_scale(weight->format.scheme.dtype))
            qd_put_float(object, "global_scale", weight->format.blocks.global_scale);
        qd_put_weight_method(object, weight);
        if (weight->has_scale_dtype)
            qd_put_text(object, "scale_dtype", qd_element_name(weight->format.scale_element));
        if (weight->is_linear)
            qd_put_bool(object, "linear", true);
        if (weight->has_input_mode)
            qd_put_text(object, "activations", qd_input_mode_names[weight->input_mode]);
    }
    qd_put_weight_sizes(object, weight, 1);
    if (!weight->kept)
        qd_put_weight_report(object, weight);
}
