/* Writes calibrators' ranges as files that other tools load. A calibrator that the file cannot hold is refused with
 * QD_CONFLICT, by name. */
#ifndef QD_API_EXPORTS_RANGES_H
#define QD_API_EXPORTS_RANGES_H

#include "api/calibration/calibrator_record.h"
#include "core/calibrate/threshold.h"

/* Each of these makes the reply to `call`. `ranges` has one for each calibrator of `list`. */
qd_status qd_export_onnxruntime(qd_call *call, const qd_calibrator_list *list, const qd_chosen_range *ranges,
                                const qd_calibrator_list *left_out, const char *model_dtype, qd_error *err);
qd_status qd_export_tensorrt(qd_call *call, const qd_calibrator_list *list, const qd_chosen_range *ranges,
                             int64_t version, qd_error *err);
qd_status qd_export_pytorch_quantization(qd_call *call, const qd_calibrator_list *list, const qd_chosen_range *ranges,
                                         qd_error *err);

#endif
