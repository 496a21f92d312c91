#include "server/http/request.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "api/clock.h"
#include "api/formats/text/number_text.h"
#include "api/route.h"
#include "server/host.h"
#include "server/http/head.h"
#include "server/http/send.h"

/* Many clients read no reply until they have sent their whole body. So that they see why a request was refused, up to
 * this much of its body is read and discarded. take_head allows more for a longer body that it has accepted. */
#define MAX_DISCARDED ((uint64_t)2 << 30)

enum { LONGEST_ID = 64, STATUS_CLIENT_LEFT = 499 };

typedef struct http_request {
    qd_server *server;
    struct MHD_Connection *http;
    qd_connection *connection;
    double started;
    char id[LONGEST_ID + 1];
    char method[16]; /* Empty until the headers have come. */
    const qd_route *route;
    qd_grant grant; /* Zeroed unless the request has a known token. */

    qd_account account;
    qd_allocator allocator;
    qd_probe probe;
    qd_caller caller;
    qd_service service;
    qd_call *call;

    uint64_t length; /* The body's Content-Length, or 0 if it is not known. */
    uint64_t received;
    uint64_t discardable; /* How many more bytes of the body may be discarded after a failure. */
    qd_error error;       /* Its status is QD_OK until the request fails. */
    qd_problem problem;
    qd_sender reply;
    int status; /* The reply's HTTP status, or 0 until a reply has been queued. */
    char target[];
} http_request;

/* Strips "http://host" from a target. A client sends that absolute form when it takes the daemon for a proxy. */
static const char *origin_form(const char *target)
{
    if (strncasecmp(target, "http://", 7) != 0 && strncasecmp(target, "https://", 8) != 0)
        return target;
    const char *authority = strchr(target, ':') + 3;
    const char *path = authority + strcspn(authority, "/?");
    return *path == '/' ? path : "/";
}

void *qd_http_request_new(void *state, const char *target, struct MHD_Connection *http)
{
    qd_server *server = state;
    qd_connection *connection = MHD_get_connection_info(http, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    target = origin_form(target ? target : "");
    const size_t size = strlen(target) + 1;
    http_request *request = connection ? calloc(1, sizeof *request + size) : NULL;
    if (!request)
        return NULL;
    request->server = server;
    request->http = http;
    request->connection = connection;
    request->started = qd_seconds();
    memcpy(request->target, target, size);
    *qd_print_unsigned(++server->next_id, stpcpy(request->id, server->id_prefix)) = '\0';
    server->requests++;
    qd_connection_expect(connection, 0);
    return request;
}

/* Handling the headers. */

/* Uses the request's own X-Request-Id, so that the client's or the proxy's log can be matched with ours. An id that is
 * too long or has unusual characters is ignored. */
static void adopt_id(http_request *request, const char *id)
{
    const size_t length = id ? strspn(id, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.") : 0;
    if (length > 0 && length <= LONGEST_ID && !id[length])
        memcpy(request->id, id, length + 1);
}

static bool try_count_call(qd_server *server)
{
    size_t calls = server->calls;
    while (calls < server->options.max_connections)
        if (atomic_compare_exchange_weak(&server->calls, &calls, calls + 1))
            return true;
    return false;
}

/* Counts the call against --max-connections. At the limit it retries for 100 ms before refusing: a call stays counted
 * for a moment after its reply is sent, and that client may already be calling again on another connection. */
static qd_status count_call(http_request *request, qd_error *err)
{
    enum { RETRIES = 20, RETRY_MICROSECONDS = 5000 };
    qd_server *server = request->server;
    for (int retries = 0; !try_count_call(server); retries++) {
        if (retries == RETRIES)
            return qd_fail(err, QD_BUSY, NULL,
                           "%" PRIu64 " other calls are in progress; retry shortly, or raise --max-connections",
                           server->options.max_connections);
        usleep(RETRY_MICROSECONDS);
    }
    request->connection->has_call = true;
    return QD_OK;
}

static qd_status admit(http_request *request, const qd_head *head, bool is_never_shed, qd_error *err)
{
    qd_server *server = request->server;
    if (!server->options.token_file)
        QD_TRY(qd_check_site(&head->site, server->address.host, server->options.allow_hosts, err));
    else if (!request->route || !(request->route->flags & QD_ROUTE_OPEN))
        QD_TRY(qd_tokens_check(&server->tokens, head->authorization, &request->grant, err));
    if (is_never_shed) {
        /* Health checks and the like skip the limits on load, so bodies sent to them could fill the memory. */
        if (head->request.content_length != 0)
            return qd_fail(err, QD_INVALID, NULL, "%s takes no body; send none", request->route->path);
        return QD_OK;
    }
    if (server->phase == QD_CLOSED)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the daemon is stopping; retry shortly");
    return count_call(request, err);
}

static qd_status begin_call(http_request *request, const qd_head *head, qd_error *err)
{
    const bool is_never_shed = request->route && (request->route->flags & (QD_ROUTE_OPEN | QD_ROUTE_NEVER_SHED));
    QD_TRY(admit(request, head, is_never_shed, err));
    request->account.memory = &request->server->memory;
    request->account.is_exempt = is_never_shed;
    request->allocator = qd_account_allocator(&request->account);
    request->service = request->server->service;
    request->service.allocator = &request->allocator;
    request->service.rights = &request->grant.rights;
    request->caller =
        (qd_caller){request->server, request->connection, request->id, &request->account, &request->probe};
    request->service.host = qd_caller_host(&request->caller);
    request->call = qd_call_begin(&request->service, &head->request, err);
    return request->call ? QD_OK : qd_failure(err);
}

static bool has_failed(const http_request *request)
{
    return request->error.status != QD_OK;
}

/* Copies the call's error, if it has one, since the call is freed before the request is logged. */
static void note_call_failure(http_request *request)
{
    const qd_error *error = request->call ? qd_call_error(request->call) : NULL;
    if (error)
        request->error = *error;
}

static enum MHD_Result answer(http_request *request)
{
    qd_server *server = request->server;
    qd_connection_pause(request->connection);
    const qd_response *response =
        request->call ? qd_call_finish(request->call) : qd_problem_response(&request->error, &request->problem);
    note_call_failure(request);
    request->status = response->status;
    request->reply = (qd_sender){
        .response = response,
        .http = request->http,
        .connection = request->connection,
        .request_id = request->id,
        .closes_connection = server->phase != QD_SERVING || server->connections.count > server->options.max_connections,
        .err = &request->error,
    };
    return qd_sender_queue(&request->reply);
}

/* Checks the headers and begins the call. libmicrohttpd accepts a reply either now or after the whole body, and
 * replying now closes the connection. So a refusal waits for the body, unless qd_head_read refused the headers, the
 * client is waiting for permission to send (Expect), or the body is too long to discard. */
static enum MHD_Result take_head(http_request *request, const char *method, const char *version)
{
    strncat(request->method, *method ? method : "-", sizeof request->method - 1);
    qd_head head;
    const qd_status framing = qd_head_read(request->http, &head, &request->error);
    adopt_id(request, head.request_id);
    head.request.method = method;
    head.request.target = request->target;
    request->route = qd_route_find(request->server->service.routes, head.request.method, request->target);
    if (framing != QD_OK)
        return answer(request);

    request->probe =
        (qd_probe){request->connection, strcmp(version, MHD_HTTP_VERSION_1_0) != 0, .started = request->started};
    qd_connection_pause(request->connection);
    if (begin_call(request, &head, &request->error) == QD_OK)
        note_call_failure(request);
    const uint64_t length = head.request.content_length > 0 ? (uint64_t)head.request.content_length : 0;
    if (has_failed(request) && (head.expect || length > MAX_DISCARDED))
        return answer(request);

    request->length = length;
    /* A body longer than MAX_DISCARDED gets here only if nothing has failed yet. All of it may then be discarded, so
     * that the client still gets the error for, say, a NaN near its start. */
    request->discardable = length > MAX_DISCARDED ? length : MAX_DISCARDED;
    qd_connection_expect(request->connection, 0);
    return MHD_YES;
}

/* Handling the body. */

static enum MHD_Result take_piece(http_request *request, qd_bytes piece)
{
    const double seconds_left = qd_connection_pause(request->connection);
    request->received += piece.size;
    if (has_failed(request)) {
        if (piece.size > request->discardable)
            return MHD_NO;
        request->discardable -= piece.size;
    } else {
        qd_call_feed(request->call, piece);
        note_call_failure(request);
        if (has_failed(request)) {
            /* The call's memory is freed now, since the rest of the body may take a long time to arrive. */
            qd_call_free(request->call);
            request->call = NULL;
        }
    }
    qd_connection_resume_upload(request->connection, seconds_left, piece.size);
    return MHD_YES;
}

/* Returns how many bytes to leave unread at the end of a piece, so that later pieces are aligned in memory and their
 * elements can be used without a copy.
 *
 * libmicrohttpd reads each piece to the address where the headers ended, which has no particular alignment, and moves
 * unread bytes back to that address. Leaving the right number makes each later byte's address equal to its offset in
 * the body, modulo 64. Nothing is left of the last piece, because libmicrohttpd calls again only when more arrives. */
static size_t bytes_to_leave(const http_request *request, qd_bytes piece)
{
    enum { ALIGNMENT = 64, LARGE_PIECE = 4096 };
    const uint64_t end = request->received + piece.size;
    return piece.size >= LARGE_PIECE && end < request->length ? (end - (uintptr_t)piece.data) % ALIGNMENT : 0;
}

enum MHD_Result qd_http_request_advance(void *state, struct MHD_Connection *http, const char *decoded_path,
                                        const char *method, const char *version, const char *data, size_t *size,
                                        void **context)
{
    (void)state, (void)http, (void)decoded_path;
    http_request *request = *context;
    if (!request)
        return MHD_NO;
    qd_bytes piece = {(const uint8_t *)data, *size};
    *size = bytes_to_leave(request, piece);
    piece.size -= *size;
    if (request->status)
        return MHD_NO; /* We are called after queueing a reply only if libmicrohttpd is stopping and dropped it. */
    if (!request->method[0])
        return take_head(request, method, version);
    return piece.size > 0 ? take_piece(request, piece) : answer(request);
}

/* Ending the request. */

/* Chooses the status that the log and the metrics show for a request to which we sent no reply. */
static int unanswered_status(http_request *request, enum MHD_RequestTerminationCode how)
{
    if (has_failed(request))
        return qd_problem_response(&request->error, &request->problem)->status;
    if (request->connection->was_cut)
        return MHD_HTTP_REQUEST_TIMEOUT;
    if (how == MHD_REQUEST_TERMINATED_DAEMON_SHUTDOWN || request->server->phase == QD_CLOSED)
        return MHD_HTTP_SERVICE_UNAVAILABLE;
    /* An error before the headers reached us means that libmicrohttpd could not parse them, and sent 400 itself. A
     * later error means that the client reset the connection. */
    return how == MHD_REQUEST_TERMINATED_WITH_ERROR && !request->method[0] ? MHD_HTTP_BAD_REQUEST : STATUS_CLIENT_LEFT;
}

static const char *interruption(const http_request *request, enum MHD_RequestTerminationCode how)
{
    if (how == MHD_REQUEST_TERMINATED_COMPLETED_OK)
        return NULL;
    if (request->connection->was_cut)
        return "stalled";
    if (request->server->phase == QD_CLOSED)
        return "stopped";
    return how == MHD_REQUEST_TERMINATED_WITH_ERROR ? "broken" : "disconnected";
}

static uint64_t count_sent(const http_request *request, enum MHD_RequestTerminationCode how)
{
    if (strcmp(request->method, "HEAD") == 0 || request->status == MHD_HTTP_NOT_MODIFIED)
        return 0;
    return how == MHD_REQUEST_TERMINATED_COMPLETED_OK ? request->reply.size : qd_sender_count_written(&request->reply);
}

static void log_request(http_request *request, const qd_request_stats *stats, const char *cut_short)
{
    const qd_log *log = &request->server->log;
    const bool stream_failed = stats->status < 400 && has_failed(request);
    const qd_log_level level = stats->status >= 500 || stream_failed ? QD_LOG_ERROR : QD_LOG_INFO;
    if (level < log->level)
        return;
    /* The query string is left out: it can hold thousands of numbers, or a token that a client put there. */
    request->target[strcspn(request->target, "?")] = '\0';

    qd_log_line line;
    qd_log_begin(&line, log, level, "request");
    qd_log_text(&line, "id", request->id);
    qd_log_text(&line, "client", request->connection->client);
    qd_log_text(&line, "token_name", request->grant.name[0] ? request->grant.name : NULL);
    qd_log_text(&line, "method", stats->method);
    qd_log_text(&line, "path", request->target);
    qd_log_number(&line, "status", stats->status, 0);
    qd_log_number(&line, "ms", stats->seconds * 1000, 3);
    qd_log_number(&line, "bytes_in", (double)stats->received_bytes, 0);
    qd_log_number(&line, "bytes_out", (double)stats->sent_bytes, 0);
    qd_log_text(&line, "cut_short", cut_short);
    if (has_failed(request)) {
        qd_log_text(&line, "code", qd_problem_code(request->error.status));
        qd_log_text(&line, "detail", request->error.detail);
    }
    qd_log_end(&line);
}

void qd_http_request_end(void *state, struct MHD_Connection *http, void **context, enum MHD_RequestTerminationCode how)
{
    (void)state, (void)http;
    http_request *request = *context;
    if (!request)
        return;
    *context = NULL;
    qd_server *server = request->server;
    qd_connection_pause(request->connection);
    request->connection->is_replying = false;
    /* The call is released before logging, since the client has its reply and may already need the room for its next
     * call. */
    qd_call_free(request->call);
    if (request->connection->has_call)
        server->calls--;
    const qd_request_stats stats = {
        .route = request->route ? request->route->path : NULL,
        .method = request->method[0] ? request->method : "-",
        .status = request->status ? request->status : unanswered_status(request, how),
        .seconds = qd_seconds() - request->started,
        .received_bytes = request->received,
        .sent_bytes = count_sent(request, how),
    };
    qd_metrics_count(&server->metrics, &stats);
    log_request(request, &stats, interruption(request, how));

    request->connection->has_call = false;
    qd_connection_expect(request->connection, 0);
    free(request);
    server->requests--;
}
