/* Writes calibrators' ranges as files that other tools load. A calibrator that the file cannot hold is refused with
 * QD_CONFLICT, by name. */
#ifndef QD_API_EXPORTS_RANGES_H
#define QD_API_EXPORTS_RANGES_H

#include "api/calibration/calibrator_record.h"
#include "core/calibrate/threshold.h"

typedef struct qd_exported_range {
    const qd_calibrator_record *record;
    qd_chosen_range range;
} qd_exported_range;

typedef struct qd_exported_ranges {
    qd_exported_range *items;
    size_t count;
} qd_exported_ranges;

/* Each of these makes the reply to `call`. */
qd_status qd_export_onnxruntime(qd_call *call, const qd_exported_ranges *ranges, const char *model_dtype,
                                qd_error *err);
qd_status qd_export_tensorrt(qd_call *call, const qd_exported_ranges *ranges, int64_t version, qd_error *err);
qd_status qd_export_pytorch_quantization(qd_call *call, const qd_exported_ranges *ranges, qd_error *err);

#endif
