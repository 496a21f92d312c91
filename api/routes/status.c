/* The routes that describe the daemon itself: health, limits, metrics, the reference and the page. */
#include "api/call/long_calls.h"
#include "api/routes/routes.h"
#include "core/calibrate/summary.h"
#include "core/layout.h"
#include "core/solver/triangle.h"
#include "core/weights/blas.h"

static qd_status handle_health(qd_call *call, const void *args, qd_error *err)
{
    (void)args;
    (void)err;
    qd_put_text(call->reply, "status", "ok");
    return QD_OK;
}

static qd_status handle_readiness(qd_call *call, const void *args, qd_error *err)
{
    const qd_host *host = &call->service->host;
    if (host->check_ready)
        QD_TRY(host->check_ready(host->state, err));
    /* The store's own error is not passed on, because it may name the database's host and user, and this route needs no
     * token. The store's sweeper meets the same error and logs it. */
    if (qd_store_ping(call->service->store, err) != QD_OK)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store (%s) does not answer; the daemon's log has the cause",
                       qd_store_kind(call->service->store));
    return handle_health(call, args, err);
}

static void put_limits(qd_value *limits, const qd_service *service)
{
    qd_put_int(limits, "max_body", (int64_t)service->limits.max_body);
    qd_put_int(limits, "max_stream", (int64_t)service->limits.max_stream);
    qd_put_int(limits, "max_json_weight", (int64_t)qd_max_json_weight(&service->limits));
    qd_put_int(limits, "max_gzip_ratio", QD_MAX_GZIP_RATIO);
    qd_put_int(limits, "gzip_ratio_from_bytes", QD_GZIP_RATIO_FROM_BYTES);
    qd_put_int(limits, "binary_ratio_from_bytes", QD_BINARY_RATIO_FROM_BYTES);
    qd_put_int(limits, "max_query_parameters", QD_MAX_QUERY_PARAMETERS);
    qd_put_int(limits, "max_parameter_bytes", QD_MAX_PARAMETER_BYTES);
    qd_put_int(limits, "max_file_header_bytes", QD_MAX_HEADER_BYTES);
    qd_put_int(limits, "max_description_bytes", QD_MAX_DESCRIPTION_BYTES);
    qd_put_int(limits, "max_nesting", QD_MAX_NESTING);
    qd_put_int(limits, "max_rank", QD_MAX_RANK);
    qd_put_int(limits, "max_tensors", QD_MAX_TENSORS);
    qd_put_int(limits, "max_channels", QD_MAX_CHANNELS);
    qd_put_int(limits, "max_call_channels", QD_MAX_CALL_CHANNELS);
    qd_put_int(limits, "max_inputs", QD_MAX_INPUTS);
    qd_put_int(limits, "max_call_moments", QD_MAX_CALL_MOMENTS);
    qd_put_int(limits, "max_empty_extent", QD_MAX_EMPTY_EXTENT);
    qd_put_int(limits, "max_empty_groups", QD_MAX_EMPTY_GROUPS);
    qd_put_int(limits, "max_empty_arrays", QD_MAX_EMPTY_ARRAYS);
    qd_put_int(limits, "max_receipt_bytes", QD_MAX_RECEIPT_BYTES);
    qd_put_int(limits, "max_name_bytes", QD_MAX_NAME_BYTES);
    qd_put_int(limits, "max_session_bytes", QD_MAX_SESSION_BYTES);
    qd_put_int(limits, "max_key_bytes", QD_MAX_KEY_BYTES);
    qd_put_int(limits, "max_page", QD_MAX_PAGE);
    qd_put_int(limits, "max_ttl_seconds", QD_MAX_TTL_SECONDS);
    qd_put_int(limits, "max_count", QD_MAX_COUNT);
    if (service->host.put_limits)
        service->host.put_limits(service->host.state, limits);
}

static qd_status handle_info(qd_call *call, const void *args, qd_error *err)
{
    (void)args;
    (void)err;
    const qd_service *service = call->service;
    qd_put_text(call->reply, "version", QD_VERSION);
    qd_put_text(call->reply, "kernels", qd_kernels_name(service->kernels));
    qd_put_text(call->reply, "blas", qd_blas_core_name());
    qd_put_int(call->reply, "threads", service->workers ? (int64_t)service->workers->threads : 1);
    qd_put_text(call->reply, "store", qd_store_kind(service->store));
    put_limits(qd_put_object(call->reply, "limits"), service);
    return QD_OK;
}

static qd_status handle_metrics(qd_call *call, const void *args, qd_error *err)
{
    (void)args;
    const qd_host *host = &call->service->host;
    qd_buffer text = {.arena = call->context.arena};
    if (host->write_metrics)
        QD_TRY(host->write_metrics(host->state, &text, err));
    return qd_call_send_bytes(call, "text/plain; version=0.0.4; charset=utf-8", qd_buffer_bytes(&text), err);
}

static qd_status handle_calls(qd_call *call, const void *args, qd_error *err)
{
    (void)args;
    return qd_put_long_calls(call, err);
}

static qd_status handle_reference(qd_call *call, const void *args, qd_error *err)
{
    (void)args;
    return qd_call_send_bytes(call, "application/json", qd_openapi_json, err);
}

static qd_status handle_page(qd_call *call, const void *args, qd_error *err)
{
    (void)args;
    if (call->service->page_policy)
        QD_TRY(qd_call_add_header(call, "Content-Security-Policy", call->service->page_policy, err));
    return qd_call_send_bytes(call, "text/html; charset=utf-8", call->service->page, err);
}

const qd_route qd_status_routes[] = {
    {.methods = QD_GET,
     .path = "/",
     .access = QD_READS_NOTHING,
     .summary = "The page for people. It holds no data, and asks for the token itself",
     .flags = QD_ROUTE_OPEN,
     .handle = handle_page},
    {.methods = QD_GET,
     .path = "/openapi.json",
     .access = QD_READS_NOTHING,
     .summary = "This reference",
     .handle = handle_reference},
    {.methods = QD_GET,
     .path = "/healthz",
     .access = QD_READS_NOTHING,
     .summary = "Whether the process answers",
     .flags = QD_ROUTE_OPEN,
     .handle = handle_health},
    {.methods = QD_GET,
     .path = "/readyz",
     .access = QD_READS_NOTHING,
     .summary = "Whether the store answers and the process takes work",
     .flags = QD_ROUTE_OPEN,
     .handle = handle_readiness},
    {.methods = QD_GET,
     .path = "/info",
     .access = QD_READS_NOTHING,
     .summary = "The version, kernels and limits",
     .handle = handle_info},
    {.methods = QD_GET,
     .path = "/metrics",
     .access = QD_READS_DAEMON,
     .summary = "Metrics for Prometheus",
     .flags = QD_ROUTE_NEVER_SHED,
     .handle = handle_metrics},
    {.methods = QD_GET,
     .path = "/calls",
     .access = QD_LISTS_SESSIONS,
     .summary = "The solves that this process is running, with their progress",
     .flags = QD_ROUTE_NEVER_SHED,
     .handle = handle_calls},
    {0},
};
