/* Counts of requests, and Prometheus' text format. No label holds anything that a client wrote. */
#ifndef QD_SERVER_METRICS_H
#define QD_SERVER_METRICS_H

#include <pthread.h>

#include "core/arena.h"

/* Start from `{.lock = PTHREAD_MUTEX_INITIALIZER}`. Shared by all threads. */
typedef struct qd_metrics {
    pthread_mutex_t lock;
    struct qd_route_series *series;
} qd_metrics;

typedef struct qd_request_record {
    const char *route;  /* A route's pattern, which lasts for ever; NULL if none matched. */
    const char *method; /* As it was sent. */
    int status;
    double seconds;
    uint64_t received_bytes;
    uint64_t sent_bytes;
} qd_request_record;

void qd_metrics_count(qd_metrics *metrics, const qd_request_record *record);
void qd_metrics_clear(qd_metrics *metrics);

qd_status qd_metrics_write(qd_metrics *metrics, qd_buffer *out, qd_error *err);

/* A metric with one value. It is a counter if its name ends in _total, and else a gauge. */
typedef struct qd_metric {
    const char *name;
    const char *help;
    double value;
    const char *labels; /* Between the braces; may be NULL. */
} qd_metric;

qd_status qd_metric_write(const qd_metric *metric, qd_buffer *out, qd_error *err);

#endif
