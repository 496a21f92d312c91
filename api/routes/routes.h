/* The route table: one list of routes for each resource. */
#ifndef QD_API_ROUTES_ROUTES_H
#define QD_API_ROUTES_ROUTES_H

#include "api/route.h"

extern const qd_route qd_quantize_routes[];
extern const qd_route qd_tensorflow_routes[];
extern const qd_route qd_oneflow_routes[];
extern const qd_route qd_calibrate_routes[];
extern const qd_route qd_calibrator_routes[];
extern const qd_route qd_session_routes[];
extern const qd_route qd_export_routes[];
extern const qd_route qd_upload_routes[];
extern const qd_route qd_weight_routes[];
extern const qd_route qd_linear_routes[];
extern const qd_route qd_status_routes[];

/* All of those lists, and then NULL: the value for qd_service.routes. */
extern const qd_route *const qd_routes[];

extern const qd_bytes qd_openapi_json; /* The text of api/openapi.json, which the build embeds in the program. */

#endif
