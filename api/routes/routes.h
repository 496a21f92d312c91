/* Every route, by resource. */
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
extern const qd_route qd_weight_routes[];
extern const qd_route qd_linear_routes[];
extern const qd_route qd_status_routes[];

/* Walks the table: `for (qd_route_cursor cursor = {0}; qd_route_next(&cursor);)` visits each `cursor.route`. */
typedef struct qd_route_cursor {
    size_t resource;
    const qd_route *route;
} qd_route_cursor;

bool qd_route_next(qd_route_cursor *cursor);

#endif
