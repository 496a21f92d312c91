/* Quantizes the slabs that share groups (see tiling.h), with one of them in memory at a time. */
#ifndef QD_CORE_WEIGHTS_SLAB_QUANTIZE_H
#define QD_CORE_WEIGHTS_SLAB_QUANTIZE_H

#include "core/plan.h"
#include "core/weights/tiling.h"

/* Where a group's range comes from. The numbers are stored, so they are append-only. */
typedef enum qd_clip_method {
    QD_CLIP_MAX, /* Its extremes, as qd_quantize takes them. */
    QD_CLIP_MSE, /* Its extremes, shrunk by whichever of some ratios loses least. 1 is among them. */
} qd_clip_method;

typedef struct qd_slab_job {
    const qd_scheme *scheme;
    const qd_tiling *tiling;
    qd_element element;
    qd_clip_method method;
    /* Lends a slab's elements until the next call. Each slab is read two times, or four with QD_CLIP_MSE. */
    qd_status (*read)(void *state, size_t slab, const void **elements, qd_error *err);
    /* Takes each slab's codes, not packed, which last only for the call. */
    qd_status (*write)(void *state, size_t slab, const qd_quantized *quantized, qd_error *err);
    void *state;
} qd_slab_job;

/* Adds what was lost to `report`, and leaves nothing in the context's arena. */
qd_status qd_quantize_slab_set(const qd_context *context, const qd_slab_job *job, size_t set, qd_report *report,
                               qd_error *err);

#endif
