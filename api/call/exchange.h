/* The whole state of a call, which the files of api/call/ share. Routes see only the qd_call at its start. */
#ifndef QD_API_CALL_EXCHANGE_H
#define QD_API_CALL_EXCHANGE_H

#include "api/params/bind.h"
#include "api/route.h"

/* The parameter that every route takes, `format`. Its value goes into a lone qd_int_arg. */
extern const qd_field qd_common_fields[];

enum { QD_ALLOW_SIZE = 32 };

typedef struct qd_retry_key qd_retry_key;
typedef struct qd_visit_start qd_visit_start;

typedef struct qd_exchange {
    qd_call call;
    qd_int_arg format; /* A qd_reply_format: from `?format=` if that is given, and otherwise from Accept. */
    qd_body_reader *reader;
    qd_tensors_arg tensors; /* Those that the route's sink is given. */
    bool is_streamed;       /* The route's sink took the body as it arrived. */
    /* The sink failed with QD_FULL in a call with an Idempotency-Key. The error waits in `store_full`. */
    bool is_store_full;
    unsigned work_depth;         /* How many calls of qd_call_begin_work have not ended. */
    qd_retry_key *retry_key;     /* NULL without an Idempotency-Key. */
    const qd_write *write;       /* The write that qd_call_write is running. */
    int64_t body_size;           /* As the request declares it, or -1. */
    bool is_long;                /* The body is large or comes in pieces, or the call does heavy work. */
    qd_visit_start *visit_start; /* NULL until a long call's session is known. */
    qd_visit *visit;             /* NULL until qd_visit_if_long has waited for that start. */
    qd_response response;        /* `response.content_type` is NULL until the response has a body. */
    qd_conditions conditions;    /* All NULL unless the route is resumable. */
    qd_header refusal_header;    /* For the response if the call fails, unless its name is NULL. */
    /* The session in which the call's receipt was found, if that has no reply. The route's `recall` must make one. */
    const char *recalled_session;
    qd_binder binder;
    char allow[QD_ALLOW_SIZE];
    /* A step that recovers from an error may leave it written here. `error.status` is therefore overwritten with what
     * each step returns. */
    qd_error error;
    qd_error store_full;
    qd_problem problem;
} qd_exchange;

static inline qd_exchange *qd_exchange_of(const qd_call *call)
{
    return (qd_exchange *)call;
}

/* Defined in router.c. */

/* Fails with the reason why qd_route_find found no route. With QD_WRONG_METHOD it also writes the methods that the path
 * does take to `allow`. */
qd_status qd_route_explain_miss(const qd_route *const *routes, const char *method, const char *target,
                                char allow[QD_ALLOW_SIZE], qd_error *err);

/* Binds the segments of `target` that stand for the `{field}`s in the path of `route`, which `target` must match. */
qd_status qd_route_bind_path(qd_binder *binder, const qd_route *route, const char *target, qd_error *err);

/* Defined in reply.c. */

/* The reply format that an Accept header prefers, or QD_REPLY_ANY. `accept` may be NULL. */
qd_reply_format qd_read_accept(const char *accept);

/* Defined in visit.c. */

/* Begins the call's visit, once the call is known to be long and has named its session. Call it whenever either may
 * have become true. The visit lasts until the response has been sent. The first function may return before the store
 * has answered, so the second must be called before the route touches the session. */
qd_status qd_start_visit_if_long(qd_exchange *exchange, qd_error *err);
qd_status qd_visit_if_long(qd_exchange *exchange, qd_error *err);

/* Defined in commit.c. */

qd_status qd_retry_key_new(qd_arena *arena, const qd_request *request, qd_retry_key **out, qd_error *err);

/* Adds a piece of the body to the fingerprint by which a retry is known. */
void qd_retry_key_feed(qd_retry_key *key, qd_bytes piece);

/* Call this once the handler has succeeded. It makes the reply to a retry whose receipt has none. */
qd_status qd_recall_if_needed(qd_exchange *exchange, qd_error *err);

#endif
