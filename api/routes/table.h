/* Every route, by resource. */
#ifndef QD_API_ROUTES_TABLE_H
#define QD_API_ROUTES_TABLE_H

#include "api/route.h"

extern const qd_route qd_quantize_routes[];
extern const qd_route qd_tensorflow_routes[];
extern const qd_route qd_oneflow_routes[];
extern const qd_route qd_calibrate_routes[];
extern const qd_route qd_calibrator_routes[];
extern const qd_route qd_session_routes[];
extern const qd_route qd_export_routes[];
extern const qd_route qd_weight_routes[];
extern const qd_route qd_linear_routes[];
extern const qd_route qd_status_routes[];

/* Walks the table: the route at `index`, or NULL past its end. */
const qd_route *qd_route_at(size_t index);

#endif
