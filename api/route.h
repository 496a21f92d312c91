/* What a route is, and what its handler can do with a call. */
#ifndef QD_API_ROUTE_H
#define QD_API_ROUTE_H

#include "api/api.h"
#include "api/params/fields.h"

typedef enum qd_method { QD_GET = 1, QD_POST = 2, QD_PUT = 4, QD_DELETE = 8 } qd_method;

typedef enum qd_route_flag {
    /* See qd_route_is_open. */
    QD_ROUTE_OPEN = 1,
    /* Its work grows with its tensors. Unless they are small or were streamed, it waits for the host's take_work_slot.
     */
    QD_ROUTE_HEAVY = 2,
    /* Its reply's members include tensors, the main one first, so the reply may be .npy or safetensors. */
    QD_ROUTE_TENSORS = 4,
    /* Its body is a file for the handler, in `call->body`. Fields come from the URL alone. */
    QD_ROUTE_READS_FILE = 8,
    /* Its work grows with what is stored, so it waits for take_work_slot however small the request is. */
    QD_ROUTE_ALWAYS_HEAVY = 16,
    /* See qd_route_is_never_shed. An open route is vital without it. */
    QD_ROUTE_NEVER_SHED = 32,
} qd_route_flag;

/* For a route that takes tensors too large to hold. Every body comes this way, in any format, so there is one path:
 * `begin`, then all the elements of each tensor in turn (none for an empty one), then the route's handler. */
typedef struct qd_route_sink {
    /* The tensors are the QD_FIELD_NAMED field's, or else the main one with a NULL name. Do not read their `data`. */
    qd_status (*begin)(qd_call *call, const void *args, const qd_tensors_arg *tensors, qd_error *err);
    qd_status (*elements)(qd_call *call, size_t tensor, const void *elements, size_t count, qd_error *err);
} qd_route_sink;

/* For a route that can begin on a large tensor while it arrives. Only a binary body with one tensor may be shown, and
 * it is held for the handler all the same. */
typedef struct qd_route_onlooker {
    /* `args` has only what the URL gave, unchecked as a whole. `tensor` has no data. */
    qd_status (*begin)(qd_call *call, const void *args, const qd_tensor *tensor, qd_error *err);
    qd_status (*elements)(qd_call *call, const void *elements, size_t count, qd_error *err);
} qd_route_onlooker;

/* A list of routes ends with `{0}`. */
struct qd_route {
    unsigned methods; /* qd_method bits. A POST that takes tensors has QD_PUT too, which `curl -T` sends. */
    unsigned flags;   /* qd_route_flag bits. */
    const char *path; /* A `{field}` stands for one segment. */
    const char *summary;
    const qd_field *fields;
    size_t args_size;
    const qd_route_sink *sink;
    const qd_route_onlooker *onlooker; /* Not with a sink. */
    /* Puts its answer in `call->reply`, or hands it to qd_call_send or qd_call_stream. */
    qd_status (*handle)(qd_call *call, const void *args, qd_error *err);
    const void *variant; /* For routes that share a handler. */
};

/* Walks a route table: `for (qd_route_cursor cursor = {.lists = routes}; qd_route_next(&cursor);)` sets `cursor.route`
 * to each route. */
typedef struct qd_route_cursor {
    const qd_route *const *lists;
    const qd_route *route;
} qd_route_cursor;

bool qd_route_next(qd_route_cursor *cursor);

struct qd_call {
    const qd_service *service;
    const qd_route *route;
    qd_context context; /* Its arena lasts until the response is sent. */
    qd_body body;
    void *state;     /* The route's own, from its sink or onlooker to its handler. */
    qd_value *reply; /* An object. */
};

/* `value` is copied. */
qd_status qd_call_add_header(qd_call *call, const char *name, const char *value, qd_error *err);

/* Answer with a file in place of `call->reply`. What the stream needs is released through qd_arena_defer. */
void qd_call_send(qd_call *call, const char *content_type, qd_pieces pieces);
qd_status qd_call_send_bytes(qd_call *call, const char *content_type, qd_bytes bytes, qd_error *err);
void qd_call_stream(qd_call *call, const char *content_type, qd_stream stream);

/* Makes the response from `call->reply`, unless it has a body already. A handler need not call it, but one with a large
 * reply does so before its write, for which other writers wait. */
qd_status qd_call_encode_reply(qd_call *call, qd_error *err);

/* Starts over with an empty `call->reply`, even if it was encoded. */
qd_status qd_call_restart_reply(qd_call *call, qd_error *err);

/* Whether the reply will be binary, if it has tensors. */
bool qd_call_wants_binary(const qd_call *call);

typedef struct qd_binary_header {
    const char *content_type;
    qd_bytes bytes;
    bool main_only; /* The first tensor's bytes follow it, not those of each in turn. */
} qd_binary_header;

/* How a binary `call->reply` starts, for a handler that streams its tensors, which need no data. */
qd_status qd_call_binary_header(qd_call *call, qd_binary_header *out, qd_error *err);

typedef enum qd_write_kind {
    QD_WRITE_EXISTING, /* QD_NOT_FOUND unless the session exists. */
    QD_WRITE_CREATING, /* Makes the session if need be. */
    QD_WRITE_REMOVING, /* The session exists, and the work only deletes. On a full disk it is tried twice. */
} qd_write_kind;

typedef struct qd_write {
    qd_write_kind kind;
    const char *session;
    int64_t ttl_seconds; /* For a session that this write makes. */
    /* Changes the locked session and fills `call->reply`, which is encoded before the commit: a call that cannot answer
     * changes nothing. It is not called for a retry whose Idempotency-Key has a receipt, which is answered from that.
     */
    qd_status (*work)(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err);
    void *state;
} qd_write;

/* The one way in which a route changes a session, and the last thing that its handler does. */
qd_status qd_call_write(qd_call *call, const qd_write *write, qd_error *err);

/* An id for a session that the client did not name, from a handler. A retry with an Idempotency-Key gets the same. */
qd_status qd_call_new_session_id(qd_call *call, const char **out, qd_error *err);

#endif
