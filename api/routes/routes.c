#include "api/routes/routes.h"

static const qd_route *const resources[] = {
    qd_quantize_routes, qd_calibrate_routes, qd_linear_routes, qd_calibrator_routes, qd_session_routes,
    qd_export_routes,   qd_weight_routes,    qd_status_routes, qd_tensorflow_routes, qd_oneflow_routes,
};

bool qd_route_next(qd_route_cursor *cursor)
{
    cursor->route = cursor->route ? cursor->route + 1 : resources[0];
    while (!cursor->route->path) {
        if (++cursor->resource == QD_COUNT(resources))
            return false;
        cursor->route = resources[cursor->resource];
    }
    return true;
}
