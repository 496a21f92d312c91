#include "api/routes/routes.h"

const qd_route *const qd_routes[] = {
    qd_quantize_routes, qd_calibrate_routes,  qd_linear_routes,  qd_calibrator_routes,
    qd_session_routes,  qd_export_routes,     qd_upload_routes,  qd_weight_routes,
    qd_status_routes,   qd_tensorflow_routes, qd_oneflow_routes, NULL,
};
