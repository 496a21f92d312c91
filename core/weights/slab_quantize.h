/* Quantizes one slab set (see tiling.h), with only one of its slabs in memory at a time. */
#ifndef QD_CORE_WEIGHTS_SLAB_QUANTIZE_H
#define QD_CORE_WEIGHTS_SLAB_QUANTIZE_H

#include "core/schemes/quant_format.h"
#include "core/weights/tiling.h"

/* Where a group's range comes from. The numbers are stored, so they are append-only. */
typedef enum qd_clip_method {
    QD_CLIP_MAX, /* The group's own least and greatest value. */
    /* Those extremes times whichever of some ratios gives the least squared error. One ratio is 1, so the error is
     * never above that of QD_CLIP_MAX. */
    QD_CLIP_MSE,
    QD_CLIP_GPTQ, /* The solver chose the scales and the codes. qd_quantize_slab_set does not do this. */
} qd_clip_method;

typedef struct qd_slab_job {
    const qd_quant_format *format; /* With its global scale, if the dtype has one. */
    const qd_tiling *tiling;
    qd_element element;
    qd_clip_method method;
    /* Points `elements` at a slab's elements, which must stay valid until the next call. Each slab is read twice, or
     * up to four times with QD_CLIP_MSE. */
    qd_status (*read)(void *state, size_t slab, const void **elements, qd_error *err);
    /* Receives each slab's codes, not packed, with the set's scales. They are valid only during the call. */
    qd_status (*write)(void *state, size_t slab, const qd_quantized *quantized, qd_error *err);
    void *state;
} qd_slab_job;

/* Adds the set's quantization error to `report`, and leaves nothing in the context's arena. */
qd_status qd_quantize_slab_set(const qd_context *context, const qd_slab_job *job, size_t set, qd_report *report,
                               qd_error *err);

#endif
