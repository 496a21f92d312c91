#include "server/metrics.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_STATUS = 100, STATUS_COUNT = 500, LONGEST_LINE = 512 };

static const double bucket_bounds[] = {0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 600};

/* The counts for one pair of route and method, allocated when the first such request ends. */
typedef struct qd_route_series {
    struct qd_route_series *next;
    const char *route;
    const char *method;
    char labels[160];
    uint64_t count;
    double seconds;
    uint64_t received_bytes;
    uint64_t sent_bytes;
    uint64_t within_bound[QD_COUNT(bucket_bounds)];
    uint64_t by_status[STATUS_COUNT];
} series;

/* Returns a static string, so that the results can be compared by address. */
static const char *known_method(const char *method)
{
    static const char *const methods[] = {"POST", "PUT", "GET", "HEAD", "DELETE"};
    for (size_t i = 0; i < QD_COUNT(methods); i++)
        if (strcmp(method, methods[i]) == 0)
            return methods[i];
    return "other";
}

static series *find_series(qd_metrics *metrics, const char *route, const char *method)
{
    series **link = &metrics->series;
    while (*link && ((*link)->method != method || strcmp((*link)->route, route) != 0))
        link = &(*link)->next;
    if (!*link && (*link = calloc(1, sizeof **link))) {
        (*link)->route = route;
        (*link)->method = method;
        snprintf((*link)->labels, sizeof(*link)->labels, "route=\"%s\",method=\"%s\"", route, method);
    }
    return *link;
}

void qd_metrics_count(qd_metrics *metrics, const qd_request_stats *stats)
{
    const char *method = known_method(stats->method);
    QD_HOLD(&metrics->lock);
    series *found = find_series(metrics, stats->route ? stats->route : "unmatched", method);
    if (found && stats->status >= FIRST_STATUS && stats->status < FIRST_STATUS + STATUS_COUNT) {
        found->count++;
        found->by_status[stats->status - FIRST_STATUS]++;
        found->seconds += stats->seconds;
        found->received_bytes += stats->received_bytes;
        found->sent_bytes += stats->sent_bytes;
        for (size_t i = 0; i < QD_COUNT(bucket_bounds); i++)
            found->within_bound[i] += stats->seconds <= bucket_bounds[i];
    }
}

void qd_metrics_clear(qd_metrics *metrics)
{
    while (metrics->series) {
        series *first = metrics->series;
        metrics->series = first->next;
        free(first);
    }
}

QD_PRINTF(3, 4) static qd_status append_format(qd_buffer *out, qd_error *err, const char *format, ...)
{
    char line[LONGEST_LINE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    return qd_buffer_append(out, line, strlen(line), err);
}

static qd_status print_heading(const char *name, const char *type, const char *help, qd_buffer *out, qd_error *err)
{
    return append_format(out, err, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static qd_status print_statuses(const series *first, qd_buffer *out, qd_error *err)
{
    const char *name = "quantd_requests_total";
    QD_TRY(print_heading(name, "counter", "Requests that have ended.", out, err));
    for (const series *each = first; each; each = each->next)
        for (int i = 0; i < STATUS_COUNT; i++)
            if (each->by_status[i])
                QD_TRY(append_format(out, err, "%s{%s,status=\"%d\"} %" PRIu64 "\n", name, each->labels,
                                     FIRST_STATUS + i, each->by_status[i]));
    return QD_OK;
}

static qd_status print_durations(const series *first, qd_buffer *out, qd_error *err)
{
    const char *name = "quantd_request_duration_seconds";
    QD_TRY(print_heading(name, "histogram", "From a request's first line to its reply's last byte.", out, err));
    for (const series *each = first; each; each = each->next) {
        for (size_t i = 0; i < QD_COUNT(bucket_bounds); i++)
            QD_TRY(append_format(out, err, "%s_bucket{%s,le=\"%g\"} %" PRIu64 "\n", name, each->labels,
                                 bucket_bounds[i], each->within_bound[i]));
        QD_TRY(append_format(out, err, "%s_bucket{%s,le=\"+Inf\"} %" PRIu64 "\n", name, each->labels, each->count));
        QD_TRY(append_format(out, err, "%s_sum{%s} %.6f\n", name, each->labels, each->seconds));
        QD_TRY(append_format(out, err, "%s_count{%s} %" PRIu64 "\n", name, each->labels, each->count));
    }
    return QD_OK;
}

qd_status qd_metrics_write(qd_metrics *metrics, qd_buffer *out, qd_error *err)
{
    QD_HOLD(&metrics->lock);
    const series *first = metrics->series;
    QD_TRY(print_statuses(first, out, err));
    QD_TRY(print_durations(first, out, err));
    QD_TRY(print_heading("quantd_request_bytes_total", "counter", "Bytes of request bodies.", out, err));
    for (const series *each = first; each; each = each->next)
        QD_TRY(append_format(out, err, "quantd_request_bytes_total{%s} %" PRIu64 "\n", each->labels,
                             each->received_bytes));
    QD_TRY(print_heading("quantd_response_bytes_total", "counter", "Bytes of reply bodies.", out, err));
    for (const series *each = first; each; each = each->next)
        QD_TRY(
            append_format(out, err, "quantd_response_bytes_total{%s} %" PRIu64 "\n", each->labels, each->sent_bytes));
    return QD_OK;
}

qd_status qd_metric_write(const qd_metric *metric, qd_buffer *out, qd_error *err)
{
    const char *last_word = strrchr(metric->name, '_');
    const bool is_counter = last_word && strcmp(last_word, "_total") == 0;
    QD_TRY(print_heading(metric->name, is_counter ? "counter" : "gauge", metric->help, out, err));
    if (metric->labels)
        return append_format(out, err, "%s{%s} %.16g\n", metric->name, metric->labels, metric->value);
    return append_format(out, err, "%s %.16g\n", metric->name, metric->value);
}
