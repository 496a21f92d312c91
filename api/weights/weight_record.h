/* How a weight is stored. Every number is little-endian.
 *
 * The record's header is a run of 64-bit words, laid out in weight_record.c. The blob's chunks follow the tensor's
 * slabs (core/weights/tiling.h), which can be worked out from the header alone:
 *
 *     chunk 2 * slab       the slab's codes, those of 4 bits and fewer packed as ONNX does (3 bits as 4);
 *                          or, for a kept tensor, its elements as they came
 *     chunk 2 * set + 1    the slab set's float32 scales, then its zero points unless the scheme's are always 0;
 *                          or, for a block-scaled dtype, one byte for each scale (core/schemes/block_scales.h) */
#ifndef QD_API_WEIGHTS_WEIGHT_RECORD_H
#define QD_API_WEIGHTS_WEIGHT_RECORD_H

#include "api/formats/value.h"
#include "api/store.h"
#include "core/solver/solve.h"
#include "core/weights/slab_quantize.h"

/* The most elements in a slab. A slab fits in one chunk even as float64, and so do its scales and zero points. */
enum { QD_SLAB_ELEMENTS = QD_CHUNK_BYTES / 8 };

/* What a calibrator's moments showed about a weight. It is stored as it is, so every member has 64 bits. */
typedef struct qd_weight_moments {
    uint64_t is_known; /* The upload named a calibrator. If that had seen nothing but zeros, `output` is zero. */
    uint64_t rows;
    uint64_t dead_inputs; /* How many inputs were always 0. */
    double damping;
    qd_output_error output;
} qd_weight_moments;

/* How an export has the loader quantize a layer's input. The numbers are stored, so they are append-only. */
typedef enum qd_input_mode {
    QD_INPUT_FLOAT,
    QD_INPUT_PER_TOKEN,
    QD_INPUT_DYNAMIC, /* With scales found while the model runs: one for each token, or each block if the weight has
                         them. */
    QD_INPUT_STATIC,  /* With a scale from a calibrator. */
} qd_input_mode;

typedef struct qd_weight {
    const char *name; /* It comes first, for qd_compare_names. */
    int64_t blob;
    qd_element element; /* The element that the tensor was sent in. */
    qd_shape shape;
    bool kept; /* A kept tensor is stored as it came, and is not quantized. */

    /* These describe a kept tensor. */
    const char *excluded_by; /* The glob that kept it, if the caller gave `exclude`. Otherwise NULL. */
    size_t opaque_dtype;     /* An index into qd_opaque_dtypes. If not 0, `element` only carries the bytes. */
    bool has_non_finite;     /* Its upload met a NaN or an infinity. This goes in the reply, and is not stored. */

    /* These describe a quantized weight. */
    qd_quant_format format;
    bool has_scale_dtype; /* The caller chose `format.scale_element`, so an export writes scales in that type. */
    bool is_linear;       /* The caller has vouched that it is the weight of a Linear layer. */
    bool has_input_mode;  /* The caller chose `input_mode`, so an export's own choice does not apply. */
    qd_input_mode input_mode;
    float amax; /* Under a global scale, its largest magnitude, which its partners need (api/weights/partners.h). */
    qd_clip_method method;
    bool signed_scales; /* Its scales may be negative. */
    qd_report report;
    qd_weight_moments moments;
} qd_weight;

/* Each ends with NULL. */
extern const char *const qd_clip_method_names[];
extern const char *const qd_input_mode_names[];

/* Why loaders cannot quantize inputs in this mode beside a matrix of this format, and what to do. NULL if they can. */
const char *qd_input_mode_fault(const qd_quant_format *format, qd_input_mode mode);

qd_status qd_weight_encode(qd_arena *arena, const qd_weight *weight, qd_record *out, qd_error *err);

/* QD_CONFLICT if a newer release wrote the record, and QD_INTERNAL if it is damaged. `out` borrows its texts from the
 * record. */
qd_status qd_weight_decode(const qd_record *record, qd_weight *out, qd_error *err);
qd_status qd_weight_decode_all(qd_arena *arena, const qd_record *records, size_t count, qd_weight **out, qd_error *err);

/* Gives the weight's slabs, and fails if its scheme does not fit its shape. The functions below assume that this has
 * succeeded, as it has for any weight that was decoded. */
qd_status qd_weight_tiling(const qd_weight *weight, qd_tiling *out, qd_error *err);

static inline int64_t qd_codes_chunk(size_t slab)
{
    return 2 * (int64_t)slab;
}

static inline int64_t qd_scales_chunk(size_t set)
{
    return 2 * (int64_t)set + 1;
}

qd_element qd_weight_code_element(const qd_weight *weight); /* The element of unpacked codes, or of a kept tensor. */
unsigned qd_weight_packed_bits(const qd_weight *weight);    /* 2 or 4, or 0 if it is not packed. */
/* How many bytes one zero point takes in the blob. The result is 0 if the scheme's zero points are not stored. */
size_t qd_weight_zero_point_size(const qd_weight *weight);
size_t qd_weight_scale_size(const qd_weight *weight); /* How many bytes one scale takes in the blob. */
size_t qd_weight_codes_size(const qd_weight *weight, size_t count);

/* The shape of the scales for `shape`, which is the weight's or a slab's. */
qd_shape qd_weight_scale_shape(const qd_weight *weight, const qd_shape *shape);

typedef struct qd_weight_sizes {
    uint64_t original;
    uint64_t stored; /* Codes, scales and zero points. */
} qd_weight_sizes;

qd_weight_sizes qd_weight_measure(const qd_weight *weight);

/* Each adds members to `object`. */
void qd_put_weight_sizes(qd_value *object, const qd_weight *weights, size_t count); /* The totals. */
void qd_put_weight(qd_value *object, const qd_weight *weight);
/* Adds `method`, the solver's settings for gptq, and `rows` and `dead_inputs` if the upload named a calibrator. */
void qd_put_weight_method(qd_value *object, const qd_weight *weight);
void qd_put_weight_report(qd_value *object, const qd_weight *weight);

#endif
