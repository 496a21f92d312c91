/* Counts requests, and writes metrics in Prometheus' text format. No label holds text that a client chose, so clients
 * cannot make the number of series grow without bound. */
#ifndef QD_SERVER_METRICS_H
#define QD_SERVER_METRICS_H

#include <pthread.h>

#include "core/arena.h"

/* Start from `{.lock = PTHREAD_MUTEX_INITIALIZER}`. All threads share it. */
typedef struct qd_metrics {
    pthread_mutex_t lock;
    struct qd_route_series *series;
} qd_metrics;

typedef struct qd_request_stats {
    const char *route;  /* The route's pattern, a static string; NULL if no route matched. */
    const char *method; /* As the client sent it. All but GET, HEAD, POST, PUT and DELETE are counted as "other". */
    int status;
    double seconds;
    uint64_t received_bytes;
    uint64_t sent_bytes;
} qd_request_stats;

void qd_metrics_count(qd_metrics *metrics, const qd_request_stats *stats);
void qd_metrics_clear(qd_metrics *metrics);

qd_status qd_metrics_write(qd_metrics *metrics, qd_buffer *out, qd_error *err);

/* A metric with a single value. It is typed as a counter if its name ends in _total, and as a gauge otherwise. */
typedef struct qd_metric {
    const char *name;
    const char *help;
    double value;
    const char *labels; /* The text between the braces, such as store="sqlite"; NULL for no labels. */
} qd_metric;

qd_status qd_metric_write(const qd_metric *metric, qd_buffer *out, qd_error *err);

#endif
