/* Turns an error into an HTTP response, as an RFC 9457 problem. */
#include <assert.h>
#include <stdio.h>

#include "api/api.h"
#include "api/formats/write.h"

typedef struct problem_kind {
    int http_status;
    const char *code;
    const char *title;
} problem_kind;

static const problem_kind kinds[] = {
    [QD_OK] = {500, "internal", "Internal error"},
    [QD_INVALID] = {400, "invalid_parameter", "Invalid parameter"},
    [QD_NOT_FINITE] = {422, "not_finite", "Value is not finite"},
    [QD_UNUSABLE] = {422, "unusable_value", "Unusable value"},
    [QD_CONFLICT] = {409, "conflict", "Conflict with stored state"},
    [QD_TOO_LARGE] = {413, "too_large", "Too large"},
    [QD_NO_MEMORY] = {503, "out_of_memory", "Out of memory"},
    [QD_INTERNAL] = {500, "internal", "Internal error"},
    [QD_UNREADABLE] = {400, "unreadable", "Unreadable request"},
    [QD_UNKNOWN_PARAMETER] = {400, "unknown_parameter", "Unknown parameter"},
    [QD_UNSUPPORTED] = {415, "unsupported_format", "Unsupported format"},
    [QD_UNAUTHORIZED] = {401, "unauthorized", "Token needed"},
    [QD_FORBIDDEN] = {403, "forbidden", "Forbidden"},
    [QD_NOT_FOUND] = {404, "not_found", "Not found"},
    [QD_WRONG_METHOD] = {405, "method_not_allowed", "Method not allowed"},
    [QD_FROZEN] = {409, "frozen", "Calibrator is frozen"},
    [QD_KEY_REUSED] = {422, "idempotency_key_reused", "Idempotency key reused"},
    [QD_BUSY] = {429, "busy", "Busy"},
    [QD_UNAVAILABLE] = {503, "unavailable", "Unavailable"},
    [QD_OUTCOME_UNKNOWN] = {503, "outcome_unknown", "Outcome unknown"},
    [QD_FULL] = {507, "store_full", "Store is full"},
    [QD_PRECONDITION_FAILED] = {412, "precondition_failed", "Precondition failed"},
    [QD_RANGE_PAST_END] = {416, "range_not_satisfiable", "Range not satisfiable"},
};

const char *qd_problem_code(qd_status status)
{
    return kinds[status].code;
}

void qd_response_add_header(qd_response *response, const char *name, const char *value)
{
    assert(response->header_count < QD_MAX_RESPONSE_HEADERS);
    response->headers[response->header_count++] = (qd_header){name, value};
}

const qd_response *qd_problem_response(const qd_error *err, qd_problem *storage)
{
    const problem_kind *kind = &kinds[err->status];
    char *end = storage->text;
    end += sprintf(end, "{\"status\":%d,\"title\":\"%s\",\"code\":\"%s\",\"detail\":", kind->http_status, kind->title,
                   kind->code);
    end = qd_print_json_string(err->detail, end);
    end += sprintf(end, "}\n");

    storage->piece = (qd_bytes){(const uint8_t *)storage->text, (size_t)(end - storage->text)};
    storage->response = (qd_response){
        .status = kind->http_status,
        .content_type = "application/problem+json",
        .pieces = {&storage->piece, 1},
    };
    if (kind->http_status == 429 || kind->http_status == 503)
        qd_response_add_header(&storage->response, "Retry-After", "1");
    if (kind->http_status == 401)
        qd_response_add_header(&storage->response, "WWW-Authenticate", "Bearer");
    return &storage->response;
}
