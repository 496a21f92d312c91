/* What the server sees of the API: a request goes in, its body follows in pieces, and a response comes out. */
#ifndef QD_API_API_H
#define QD_API_API_H

#include "api/formats/body.h"
#include "api/formats/write.h"
#include "api/limits.h"
#include "api/store.h"

typedef struct qd_route qd_route;
typedef struct qd_rights qd_rights;
typedef struct qd_calibrator_locks qd_calibrator_locks;
typedef struct qd_long_calls qd_long_calls;
typedef struct qd_weight_cache qd_weight_cache;
typedef struct qd_threshold_cache qd_threshold_cache;

/* What the routes need from the process that runs them. Any function may be NULL, and is then skipped, except that
 * `take_work_slot` needs `release_work_slot`. */
typedef struct qd_host {
    /* A call does heavy work between these two, so that only a bounded number of calls compute at once. Taking a slot
     * may wait, and fails with QD_BUSY if the wait is too long. */
    qd_status (*take_work_slot)(void *state, qd_error *err);
    void (*release_work_slot)(void *state);
    qd_status (*check_ready)(void *state, qd_error *err);                   /* Fails once the process is stopping. */
    qd_status (*write_metrics)(void *state, qd_buffer *out, qd_error *err); /* Writes Prometheus' text format. */
    void (*put_limits)(void *state, qd_value *limits);                      /* Adds the process's limits to /info. */
    /* Fails once the client has gone, or the process can wait no longer for the call. Any thread may ask.
     * A client that has gone looks at first like one that has closed only its sending side, and still waits for the
     * reply. With `stops_in_doubt` this fails for both, and does not take the time to tell them apart. */
    qd_status (*check_wanted)(void *state, bool stops_in_doubt, qd_error *err);
    qd_body_filling note_filling; /* Lets the process lend out the memory that a slow body has not reached. */
    void *state;
    const char *request_id; /* As in the log. May be NULL. */
} qd_host;

/* The resources that calls share. The struct does not change while a call runs. */
typedef struct qd_service {
    const qd_route *const *routes; /* The route table: qd_routes of api/routes/routes.h. */
    const qd_kernels *kernels;
    const qd_workers *workers;     /* May be NULL. */
    const qd_allocator *allocator; /* May be NULL. Every call's arena takes its memory from it. */
    qd_store *store;
    qd_calibrator_locks *calibrator_locks;
    qd_weight_cache *weight_cache;
    qd_weight_cache *factor_cache; /* For the solver's factors, which would crowd weights out of the other. */
    qd_long_calls *long_calls;
    qd_threshold_cache *threshold_cache; /* May be NULL. */
    qd_limits limits;
    qd_host host;
    const qd_rights *rights; /* The caller's. NULL allows everything. */
    qd_bytes page;           /* The HTML at /. */
    const char *page_policy; /* The page's Content-Security-Policy, or NULL. */
} qd_service;

/* The headers with which a client resumes a download, or asks whether its copy is current. */
typedef struct qd_conditions {
    const char *range, *if_range, *if_match, *if_none_match;
} qd_conditions;

/* The strings are borrowed only during qd_call_begin. An absent header is NULL. */
typedef struct qd_request {
    const char *method;
    const char *target; /* The path and query string as sent, not decoded. */
    const char *accept;
    const char *content_type;
    const char *content_encoding;
    const char *idempotency_key;
    const char *idempotency_keep;
    qd_conditions conditions;
    int64_t content_length; /* -1 if the body is chunked. */
    bool expects_continue;  /* The client sends its body only once qd_call_begin has accepted the call. */
} qd_request;

typedef struct qd_digest {
    uint64_t high, low;
} qd_digest;

/* A body that is made as it is sent. */
typedef struct qd_stream {
    uint64_t size;
    /* Writes the next 1 to `capacity` bytes. Never called once `size` bytes have been read. */
    qd_status (*read)(void *state, uint8_t *out, size_t capacity, size_t *written, qd_error *err);
    void *state;

    /* Only a route with QD_ROUTE_RESUMABLE needs these two. */
    /* Passes over the first `count` bytes, fewer than `size`, without making them all. It is called before any read. */
    qd_status (*skip)(void *state, uint64_t count, qd_error *err);
    qd_digest digest; /* A hash of all that the bytes are made from, in which a blob's id stands for its contents. */
} qd_stream;

typedef struct qd_header {
    const char *name;
    const char *value;
} qd_header;

enum { QD_MAX_RESPONSE_HEADERS = 6 };

typedef struct qd_response {
    int status;
    const char *content_type;
    qd_header headers[QD_MAX_RESPONSE_HEADERS]; /* Such as ETag, Allow and Retry-After. */
    size_t header_count;
    qd_pieces pieces; /* The body, unless `stream.read` is set. */
    qd_stream stream;
} qd_response;

/* Borrows `name` and `value`. The response must have fewer than QD_MAX_RESPONSE_HEADERS headers. */
void qd_response_add_header(qd_response *response, const char *name, const char *value);

/* Returns the route for a request, or NULL. It allocates nothing, so the server can decide on access before it begins a
 * call. */
const qd_route *qd_route_find(const qd_route *const *routes, const char *method, const char *target);

typedef struct qd_call qd_call; /* Use from one thread at a time. */

/* Returns NULL, after filling `err`, only if there is no memory for a call. Any other failure is kept in the call: see
 * qd_call_error. */
qd_call *qd_call_begin(const qd_service *service, const qd_request *request, qd_error *err);

/* Takes the next piece of the body. Once the call has failed, pieces are discarded. */
void qd_call_feed(qd_call *call, qd_bytes piece);

/* Why the call has failed, or NULL while it has not. */
const qd_error *qd_call_error(const qd_call *call);

/* Runs the handler and returns its response, or an error response if the call has failed. A failed call may be finished
 * before its body has ended. The response lasts until the call is freed. */
const qd_response *qd_call_finish(qd_call *call);

void qd_call_free(qd_call *call); /* The call need not be finished. Accepts NULL. */

/* Room for an RFC 9457 error response, which can thus be made when memory has run out. `response` points into the
 * struct, so do not move it. */
typedef struct qd_problem {
    qd_response response;
    qd_bytes piece;
    char text[QD_DETAIL_SIZE * 6 + 256];
} qd_problem;

const qd_response *qd_problem_response(const qd_error *err, qd_problem *storage);
const char *qd_problem_code(qd_status status); /* The `code` member of a problem, which clients branch on. */

#endif
