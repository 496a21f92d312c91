/* The steps of a call: find the route, bind the URL, read the body, and run the handler. */
#include <string.h>
#include <strings.h>

#include "api/call/byte_ranges.h"
#include "api/call/exchange.h"
#include "api/call/rights.h"
#include "api/formats/binary/opaque.h"
#include "api/formats/text/text.h"
#include "api/formats/url.h"

/* A body of up to this size usually arrives at once. */
enum { SHORT_BODY_BYTES = 16384 };

static qd_status bind_url(qd_exchange *exchange, const char *target, qd_error *err)
{
    QD_TRY(qd_route_bind_path(&exchange->binder, exchange->call.route, target, err));
    const char *query = strchr(target, '?');
    if (!query)
        return QD_OK;
    qd_entries entries;
    QD_TRY(qd_url_read_query(exchange->call.context.arena, qd_bytes_of(query + 1), &entries, err));
    return qd_bind_entries(&exchange->binder, &entries, err);
}

/* Every call passes through here before its sink or handler runs, so none escapes the check of rights. */
static qd_status bind_body(qd_exchange *exchange, qd_error *err)
{
    const qd_entries *entries = &exchange->call.body.entries;
    for (size_t i = 0; i < entries->count && !(exchange->call.route->flags & QD_ROUTE_TAKES_OPAQUE); i++)
        QD_TRY(qd_check_not_opaque(entries->items[i].opaque_dtype, entries->items[i].name, err));
    if (!(exchange->call.route->flags & QD_ROUTE_READS_FILE))
        QD_TRY(qd_bind_body(&exchange->binder, &exchange->call.body, err));
    QD_TRY(qd_check_rights(&exchange->call, &exchange->binder, true, err));
    QD_TRY(qd_bind_finish(&exchange->binder, err));
    return qd_visit_if_long(exchange, err);
}

static qd_status open_sink(qd_exchange *exchange, qd_error *err)
{
    qd_call *call = &exchange->call;
    if (call->route->flags & QD_ROUTE_READS_FILE) {
        const qd_entries *entries = &call->body.entries;
        exchange->tensors.items = entries->items;
        for (size_t i = 0; i < entries->count; i++)
            exchange->tensors.count += entries->items[i].kind == QD_ENTRY_TENSOR;
    } else {
        QD_TRY(qd_bound_tensors(&exchange->binder, &exchange->tensors, err));
    }
    return call->route->sink->begin(call, call->args, &exchange->tensors, err);
}

static qd_status begin_streamed_body(void *state, const qd_body *body, qd_error *err)
{
    qd_exchange *exchange = state;
    qd_call *call = &exchange->call;
    call->body = *body;
    if (call->route->flags & QD_ROUTE_PREVIEWS)
        return call->route->sink->begin(call, call->args, NULL, err);
    exchange->is_streamed = true;
    QD_TRY(bind_body(exchange, err));
    return open_sink(exchange, err);
}

static qd_status take_streamed_elements(void *state, size_t tensor, const void *elements, size_t count, qd_error *err)
{
    qd_call *call = state;
    qd_exchange *exchange = state;
    const qd_route_sink *sink = call->route->sink;
    if (count == 0)
        return QD_OK;
    if (exchange->is_store_full)
        return sink->elements_once_full ? sink->elements_once_full(call, tensor, elements, count, err) : QD_OK;
    const qd_status status = sink->elements(call, tensor, elements, count, err);
    if (status != QD_FULL || !exchange->retry_key)
        return status;
    /* The store is full, but a retry can still be answered from its receipt. Only the whole body shows whether this
     * call is a retry, so the error is kept until then, and the remaining elements are not stored. */
    exchange->is_store_full = true;
    exchange->store_full = *err;
    return QD_OK;
}

/* A sink also takes the formats that cannot stream, so that its route needs no second code path for them. */
static qd_status feed_buffered_body(qd_exchange *exchange, qd_error *err)
{
    QD_TRY(open_sink(exchange, err));
    for (size_t i = 0; i < exchange->tensors.count; i++) {
        const qd_tensor *tensor = &exchange->tensors.items[i].tensor;
        QD_TRY(take_streamed_elements(exchange, i, tensor->data, qd_tensor_count(tensor), err));
    }
    return QD_OK;
}

static qd_status open_body(qd_exchange *exchange, const qd_request *request, qd_error *err)
{
    if (request->content_type && strncasecmp(request->content_type, "multipart/", strlen("multipart/")) == 0)
        return qd_fail(err, QD_UNSUPPORTED, "body",
                       "is a multipart form, as curl -F sends; send the file itself, with curl -T or --data-binary");
    const char *encoding = request->content_encoding ? request->content_encoding : "identity";
    const bool is_gzip = strcasecmp(encoding, "gzip") == 0 || strcasecmp(encoding, "x-gzip") == 0;
    if (!is_gzip && strcasecmp(encoding, "identity") != 0)
        return qd_fail(err, QD_UNSUPPORTED, "Content-Encoding", "'%.40s' is not read; use gzip, or none", encoding);

    qd_call *call = &exchange->call;
    const qd_body_options options = {
        .limits = call->service->limits,
        .declared_size = request->content_length,
        .declared_gzip = is_gzip,
        .sink = {call->route->sink ? begin_streamed_body : NULL, take_streamed_elements, exchange},
        .is_preview = call->route->flags & QD_ROUTE_PREVIEWS,
        .note_filling = call->service->host.note_filling,
        .filling_state = call->service->host.state,
    };
    return qd_body_reader_new(&call->context, &options, &exchange->reader, err);
}

static qd_status begin(qd_exchange *exchange, const qd_request *request, qd_error *err)
{
    qd_call *call = &exchange->call;
    qd_arena *arena = call->context.arena;
    call->route = qd_route_find(call->service->routes, request->method, request->target);
    if (!call->route) {
        const qd_status status =
            qd_route_explain_miss(call->service->routes, request->method, request->target, exchange->allow, err);
        if (status == QD_WRONG_METHOD)
            exchange->refusal_header = (qd_header){"Allow", exchange->allow};
        return status;
    }

    QD_TRY(qd_call_restart_reply(call, err));
    void *args = QD_TRY_NEW(qd_arena_zeroed(arena, 1, call->route->args_size, err));
    call->args = args;
    exchange->binder.context = &call->context;
    qd_binder_add(&exchange->binder, call->route->fields, args);
    qd_binder_add(&exchange->binder, qd_common_fields, &exchange->format);
    exchange->format.value = qd_read_accept(request->accept);

    QD_TRY(bind_url(exchange, request->target, err));
    /* What the URL already rules out is refused before the body is sent. */
    QD_TRY(qd_check_rights(call, &exchange->binder, false, err));
    if (request->idempotency_key || request->idempotency_keep)
        QD_TRY(qd_retry_key_new(arena, request, &exchange->retry_key, err));
    if (call->route->flags & QD_ROUTE_RESUMABLE)
        QD_TRY(qd_copy_conditions(arena, request, &exchange->conditions, err));
    QD_TRY(open_body(exchange, request, err));
    exchange->body_size = request->content_length;
    exchange->is_long = exchange->body_size < 0 || exchange->body_size > SHORT_BODY_BYTES;
    /* A client that is told to go on can rely on its session from then on. */
    return request->expects_continue ? qd_visit_if_long(exchange, err) : qd_start_visit_if_long(exchange, err);
}

qd_call *qd_call_begin(const qd_service *service, const qd_request *request, qd_error *err)
{
    qd_arena *arena = qd_arena_new(service->allocator, err);
    qd_exchange *exchange = arena ? qd_arena_alloc(arena, 1, sizeof *exchange, err) : NULL;
    if (!exchange) {
        qd_arena_free(arena);
        return NULL;
    }
    /* The members from `error` on are large, and are written before they are read, so they need no clearing. */
    memset(exchange, 0, offsetof(qd_exchange, error));
    exchange->call = (qd_call){.service = service, .context = {service->kernels, arena, service->workers}};
    exchange->response.status = 200;
    exchange->error.status = begin(exchange, request, &exchange->error);
    return &exchange->call;
}

const qd_error *qd_call_error(const qd_call *call)
{
    const qd_error *error = &qd_exchange_of(call)->error;
    return error->status == QD_OK ? NULL : error;
}

static qd_status feed(qd_exchange *exchange, qd_bytes piece, qd_error *err)
{
    exchange->is_long |= (int64_t)piece.size < exchange->body_size;
    QD_TRY(qd_start_visit_if_long(exchange, err));
    return qd_body_reader_feed(exchange->reader, piece, err);
}

void qd_call_feed(qd_call *call, qd_bytes piece)
{
    qd_exchange *exchange = qd_exchange_of(call);
    if (qd_call_error(call))
        return;
    if (exchange->retry_key)
        qd_retry_key_feed(exchange->retry_key, piece);
    exchange->error.status = feed(exchange, piece, &exchange->error);
}

static qd_status handle(qd_exchange *exchange, qd_error *err)
{
    qd_call *call = &exchange->call;
    if (exchange->is_store_full)
        *err = exchange->store_full;
    const qd_status status = exchange->is_store_full ? QD_FULL : call->route->handle(call, call->args, err);
    if (status != QD_FULL || !call->route->sink || (call->route->flags & QD_ROUTE_PREVIEWS))
        return status;
    const qd_text_arg *given = call->args;
    const char *session = given->value;
    if (!given->given)
        QD_TRY(qd_call_new_session_id(call, &session, err));
    return qd_call_refuse_unless_retried(call, session, err);
}

static qd_status answer(qd_exchange *exchange, qd_error *err)
{
    qd_call *call = &exchange->call;
    QD_TRY(qd_body_reader_finish(exchange->reader, &call->body, err));
    if (!exchange->is_streamed) {
        QD_TRY(bind_body(exchange, err));
        if (call->route->sink && !(call->route->flags & QD_ROUTE_PREVIEWS))
            QD_TRY(feed_buffered_body(exchange, err));
    }
    QD_TRY(handle(exchange, err));
    QD_TRY(qd_recall_if_needed(exchange, err));
    QD_TRY(qd_call_encode_reply(call, err));
    if (!(call->route->flags & QD_ROUTE_RESUMABLE))
        return QD_OK;
    return qd_apply_conditions(call->context.arena, &exchange->conditions, &exchange->response,
                               &exchange->refusal_header, err);
}

qd_status qd_call_check_wanted(const qd_call *call, qd_error *err)
{
    const qd_host *host = &call->service->host;
    return host->check_wanted ? host->check_wanted(host->state, false, err) : QD_OK;
}

qd_status qd_call_begin_work(qd_call *call, qd_error *err)
{
    const qd_host *host = &call->service->host;
    qd_exchange *exchange = qd_exchange_of(call);
    exchange->is_long = true;
    QD_TRY(qd_start_visit_if_long(exchange, err));
    if (exchange->work_depth > 0)
        QD_TRY(qd_call_check_wanted(call, err));
    else if (host->take_work_slot)
        QD_TRY(host->take_work_slot(host->state, err));
    exchange->work_depth++;
    const qd_status status = qd_visit_if_long(exchange, err);
    if (status != QD_OK)
        qd_call_end_work(call);
    return status;
}

void qd_call_end_work(qd_call *call)
{
    const qd_host *host = &call->service->host;
    if (--qd_exchange_of(call)->work_depth == 0 && host->take_work_slot)
        host->release_work_slot(host->state);
}

/* A call takes a work slot here if its route is always heavy, or its buffered body is large or an .npz file. It does so
 * before the body is parsed, since parsing a large text is much of a call's work. */
static qd_status finish(qd_exchange *exchange, qd_error *err)
{
    qd_call *call = &exchange->call;
    if (!qd_body_reader_has_much_work(exchange->reader) && !(call->route->flags & QD_ROUTE_ALWAYS_HEAVY))
        return answer(exchange, err);
    QD_TRY(qd_call_begin_work(call, err));
    const qd_status status = answer(exchange, err);
    qd_call_end_work(call);
    return status;
}

const qd_response *qd_call_finish(qd_call *call)
{
    qd_exchange *exchange = qd_exchange_of(call);
    if (!qd_call_error(call))
        exchange->error.status = finish(exchange, &exchange->error);
    if (!qd_call_error(call))
        return &exchange->response;

    qd_problem_response(&exchange->error, &exchange->problem);
    if (exchange->refusal_header.name)
        qd_response_add_header(&exchange->problem.response, exchange->refusal_header.name,
                               exchange->refusal_header.value);
    return &exchange->problem.response;
}

void qd_call_free(qd_call *call)
{
    if (call)
        qd_arena_free(call->context.arena);
}

qd_status qd_handle_read(qd_call *call, const void *args, qd_error *err)
{
    (void)args;
    return qd_store_read(call->service->store, *(const qd_store_work *)call->route->variant, call, err);
}
