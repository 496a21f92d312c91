#include "server/http/request.h"

#include <inttypes.h>
#include <netdb.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "api/formats/text/integer_text.h"
#include "server/http/head.h"
#include "server/http/send.h"
#include "server/resources/system.h"

/* Many clients read no reply until they have sent their whole body, so this much of a refused one is read. */
#define MOST_DISCARDED ((uint64_t)2 << 30)

enum { LONGEST_ID = 64, STATUS_CLIENT_LEFT = 499 };

struct qd_http_request {
    qd_server *server;
    struct MHD_Connection *http;
    qd_connection *connection;
    double started;
    char id[LONGEST_ID + 1];
    char method[16]; /* Empty until the headers have come. */
    const qd_route *route;
    bool is_counted; /* In the server's `calls`. */

    qd_account account;
    qd_allocator allocator;
    qd_caller caller;
    qd_service service;
    qd_call *call;

    uint64_t length; /* Of the body, or 0 if it is not known. */
    uint64_t received;
    uint64_t discardable; /* How much more is read once the request has failed. */
    bool has_failed;
    qd_error error;
    qd_problem problem;
    qd_sender reply;
    int status; /* 0 until there is a reply. */
    char target[];
};

/* A client that takes us for a proxy sends "http://host/path". */
static const char *origin_form(const char *target)
{
    if (strncasecmp(target, "http://", 7) != 0 && strncasecmp(target, "https://", 8) != 0)
        return target;
    const char *authority = strchr(target, ':') + 3;
    const char *path = authority + strcspn(authority, "/?");
    return *path == '/' ? path : "/";
}

qd_http_request *qd_http_request_new(qd_server *server, struct MHD_Connection *http, qd_connection *connection,
                                     const char *target)
{
    target = origin_form(target);
    const size_t size = strlen(target) + 1;
    qd_http_request *request = calloc(1, sizeof *request + size);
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

/* The headers. */

/* The client's or the proxy's own id is kept if it is plain, so that their logs and ours can be joined. */
static void adopt_id(qd_http_request *request, const char *id)
{
    const size_t length = id ? strspn(id, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.") : 0;
    if (length > 0 && length <= LONGEST_ID && !id[length])
        memcpy(request->id, id, length + 1);
}

static bool take_place(qd_server *server)
{
    size_t calls = server->calls;
    while (calls < server->options.max_connections)
        if (atomic_compare_exchange_weak(&server->calls, &calls, calls + 1))
            return true;
    return false;
}

/* A call keeps its place for a moment after its reply, by when its client may be back on another connection. */
static qd_status count_call(qd_http_request *request, qd_error *err)
{
    enum { NAPS = 20, NAP_MICROSECONDS = 5000 };
    qd_server *server = request->server;
    for (int naps = 0; !take_place(server); naps++) {
        if (naps == NAPS)
            return qd_fail(err, QD_BUSY, NULL,
                           "%" PRIu64 " other calls are in progress; retry shortly, or raise --max-connections",
                           server->options.max_connections);
        usleep(NAP_MICROSECONDS);
    }
    request->is_counted = true;
    request->connection->has_call = true;
    return QD_OK;
}

static qd_status admit(qd_http_request *request, const qd_head *head, bool is_never_shed, qd_error *err)
{
    qd_server *server = request->server;
    if (!server->tokens)
        QD_TRY(qd_check_site(&head->site, server->address.host, server->options.allow_hosts, err));
    else if (!request->route || !qd_route_is_open(request->route))
        QD_TRY(qd_tokens_check(server->tokens, head->authorization, err));
    if (is_never_shed) {
        /* No bound holds these calls back, so bodies could fill the memory. */
        if (head->request.content_length != 0)
            return qd_fail(err, QD_INVALID, NULL, "%s takes no body; send none", qd_route_path(request->route));
        return QD_OK;
    }
    if (server->phase == QD_CLOSED)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the daemon is stopping; retry shortly");
    return count_call(request, err);
}

static qd_status begin_call(qd_http_request *request, const qd_head *head, qd_error *err)
{
    const bool is_never_shed = request->route && qd_route_is_never_shed(request->route);
    QD_TRY(admit(request, head, is_never_shed, err));
    request->account.memory = request->server->memory;
    request->account.is_exempt = is_never_shed;
    request->allocator = qd_account_allocator(&request->account);
    request->service = request->server->service;
    request->service.allocator = &request->allocator;
    request->caller = (qd_caller){request->server, request->connection};
    request->service.host = qd_caller_host(&request->caller);
    request->call = qd_call_begin(&request->service, &head->request, err);
    return request->call ? QD_OK : qd_failure(err);
}

static bool note_call_failure(qd_http_request *request)
{
    const qd_error *error = request->call ? qd_call_error(request->call) : NULL;
    if (error) {
        request->error = *error;
        request->has_failed = true;
    }
    return error != NULL;
}

static enum MHD_Result answer(qd_http_request *request)
{
    qd_server *server = request->server;
    qd_connection_pause(request->connection);
    const qd_response *response =
        request->call ? qd_call_finish(request->call) : qd_problem_response(&request->error, &request->problem);
    if (!note_call_failure(request) && request->call)
        request->error.status = QD_OK;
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

/* A reply can be queued now or when the body has ended. One that is queued now closes the connection. */
static enum MHD_Result take_head(qd_http_request *request, const char *method)
{
    strncat(request->method, *method ? method : "-", sizeof request->method - 1);
    qd_head head;
    const qd_status framing = qd_head_read(request->http, &head, &request->error);
    adopt_id(request, head.request_id);
    head.request.method = method;
    head.request.target = request->target;
    request->route = qd_route_find(head.request.method, request->target);
    if (framing != QD_OK)
        return answer(request);

    qd_connection_pause(request->connection);
    request->has_failed = begin_call(request, &head, &request->error) != QD_OK;
    note_call_failure(request);
    const uint64_t length = head.request.content_length > 0 ? (uint64_t)head.request.content_length : 0;
    if (request->has_failed && (head.expect || length > MOST_DISCARDED))
        return answer(request);

    request->length = length;
    /* A length that was accepted is read to its end, so that a NaN early in a huge batch is still explained. */
    request->discardable = length > MOST_DISCARDED ? length : MOST_DISCARDED;
    qd_connection_expect(request->connection, 0);
    return MHD_YES;
}

/* The body. */

static enum MHD_Result take_piece(qd_http_request *request, qd_bytes piece)
{
    const double seconds_left = qd_connection_pause(request->connection);
    request->received += piece.size;
    if (request->has_failed) {
        if (piece.size > request->discardable)
            return MHD_NO;
        request->discardable -= piece.size;
    } else {
        qd_call_feed(request->call, piece);
        if (note_call_failure(request)) {
            /* The rest may take long to arrive, and other calls may be short of this one's memory. */
            qd_call_free(request->call);
            request->call = NULL;
        }
    }
    qd_connection_resume(request->connection, qd_connection_earn(request->connection, seconds_left, piece.size));
    return MHD_YES;
}

/* The library's buffer starts wherever the headers ended, so elements would be out of line in it, and need copying.
 * What we leave of a piece is moved to that start. So we leave the few bytes that put all later pieces in line, but
 * only if more are sure to come, since the library waits for them before it calls again. */
static size_t bytes_to_leave(const qd_http_request *request, qd_bytes piece)
{
    enum { LINE = 64, LARGE_PIECE = 4096 };
    const uint64_t end = request->received + piece.size;
    return piece.size >= LARGE_PIECE && end < request->length ? (end - (uintptr_t)piece.data) % LINE : 0;
}

enum MHD_Result qd_http_request_advance(qd_http_request *request, const char *method, qd_bytes piece, size_t *left)
{
    *left = bytes_to_leave(request, piece);
    piece.size -= *left;
    if (request->status)
        return MHD_NO; /* The library is stopping, and has dropped the reply. */
    if (!request->method[0])
        return take_head(request, method);
    return piece.size > 0 ? take_piece(request, piece) : answer(request);
}

/* The end. */

/* For the log and the metrics alone, where we sent no reply. */
static int unanswered_status(qd_http_request *request, enum MHD_RequestTerminationCode how)
{
    if (request->has_failed)
        return qd_problem_response(&request->error, &request->problem)->status;
    if (request->connection->was_cut)
        return MHD_HTTP_REQUEST_TIMEOUT;
    if (how == MHD_REQUEST_TERMINATED_DAEMON_SHUTDOWN || request->server->phase == QD_CLOSED)
        return MHD_HTTP_SERVICE_UNAVAILABLE;
    /* The library answers headers that it cannot parse by itself. Later on, an error is a reset. */
    return how == MHD_REQUEST_TERMINATED_WITH_ERROR && !request->method[0] ? MHD_HTTP_BAD_REQUEST : STATUS_CLIENT_LEFT;
}

static const char *interruption(const qd_http_request *request, enum MHD_RequestTerminationCode how)
{
    if (how == MHD_REQUEST_TERMINATED_COMPLETED_OK)
        return NULL;
    if (request->connection->was_cut)
        return "stalled";
    if (request->server->phase == QD_CLOSED)
        return "stopped";
    return how == MHD_REQUEST_TERMINATED_WITH_ERROR ? "broken" : "disconnected";
}

/* NULL if it is not known. */
static const char *client_address(const qd_http_request *request)
{
    qd_connection *connection = request->connection;
    if (connection->client[0])
        return connection->client;
    const union MHD_ConnectionInfo *info = MHD_get_connection_info(request->http, MHD_CONNECTION_INFO_CLIENT_ADDRESS);
    if (!info || !info->client_addr)
        return NULL;
    const socklen_t size =
        info->client_addr->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    if (getnameinfo(info->client_addr, size, connection->client, sizeof connection->client, NULL, 0, NI_NUMERICHOST) ==
        0)
        return connection->client;
    connection->client[0] = '\0';
    return NULL;
}

static void log_request(qd_http_request *request, const qd_request_record *record, const char *cut_short)
{
    const qd_log *log = &request->server->log;
    const bool stream_failed = record->status < 400 && request->error.status != QD_OK;
    const qd_log_level level = record->status >= 500 || stream_failed ? QD_LOG_ERROR : QD_LOG_INFO;
    if (level < log->level)
        return;
    /* The query string is left out: it can hold thousands of numbers, or a token that a client put there. */
    request->target[strcspn(request->target, "?")] = '\0';

    qd_log_line line;
    qd_log_begin(&line, log, level, "request");
    qd_log_text(&line, "id", request->id);
    qd_log_text(&line, "client", client_address(request));
    qd_log_text(&line, "method", record->method);
    qd_log_text(&line, "path", request->target);
    qd_log_number(&line, "status", record->status, 0);
    qd_log_number(&line, "ms", record->seconds * 1000, 3);
    qd_log_number(&line, "bytes_in", (double)record->received_bytes, 0);
    qd_log_number(&line, "bytes_out", (double)record->sent_bytes, 0);
    qd_log_text(&line, "cut_short", cut_short);
    if (request->error.status != QD_OK) {
        qd_log_text(&line, "code", qd_problem_code(request->error.status));
        qd_log_text(&line, "detail", request->error.detail);
    }
    qd_log_end(&line);
}

void qd_http_request_end(qd_http_request *request, enum MHD_RequestTerminationCode how)
{
    qd_server *server = request->server;
    qd_connection_pause(request->connection);
    request->connection->is_replying = false;
    /* Before the log, since the client has its reply and may already be calling again. */
    qd_call_free(request->call);
    if (request->is_counted)
        server->calls--;
    const qd_request_record record = {
        .route = request->route ? qd_route_path(request->route) : NULL,
        .method = request->method[0] ? request->method : "-",
        .status = request->status ? request->status : unanswered_status(request, how),
        .seconds = qd_seconds() - request->started,
        .received_bytes = request->received,
        .sent_bytes = strcmp(request->method, "HEAD") == 0 ? 0 : request->reply.size,
    };
    qd_metrics_count(&server->metrics, &record);
    log_request(request, &record, interruption(request, how));

    request->connection->has_call = false;
    qd_connection_expect(request->connection, 0);
    free(request);
    server->requests--;
}
