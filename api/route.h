/* What a route is, and what its handler can do with a call. */
#ifndef QD_API_ROUTE_H
#define QD_API_ROUTE_H

#include "api/api.h"
#include "api/params/fields.h"

typedef enum qd_method { QD_GET = 1, QD_POST = 2, QD_PUT = 4, QD_DELETE = 8 } qd_method;

typedef enum qd_route_flag {
    /* The route needs no token, and also has all the effects of QD_ROUTE_NEVER_SHED. */
    QD_ROUTE_OPEN = 1,
    /* A safetensors body may hold types that quantd cannot compute with, such as complex64, which other routes refuse.
     */
    QD_ROUTE_TAKES_OPAQUE = 2,
    /* The reply has tensors, the main one first, so it may be sent as .npy or safetensors. */
    QD_ROUTE_TENSORS = 4,
    /* The handler reads `call->body` itself, as a file. The route's fields come from the URL alone. */
    QD_ROUTE_READS_FILE = 8,
    /* The work grows with what is stored, so even a call with a small body takes a work slot. */
    QD_ROUTE_ALWAYS_HEAVY = 16,
    /* The route takes no body, and is answered even when other calls are refused for load. */
    QD_ROUTE_NEVER_SHED = 32,
    /* The sink is only a preview, which starts work on a large binary body while it arrives. The body is still
     * buffered, so the handler must work with or without the preview. `begin` gets no `tensors`, and reads
     * `call->body`; its `args` hold only the fields from the URL, without defaults. */
    QD_ROUTE_PREVIEWS = 64,
    /* The reply is a file with an ETag, of which a client may ask for a part: see api/call/byte_ranges.h. */
    QD_ROUTE_RESUMABLE = 128,
} qd_route_flag;

/* What a route reads and writes, from which api/call/rights.h decides who may call it. "The session" is the value of
 * the route's QD_FIELD_SESSION field. */
typedef enum qd_route_access {
    QD_ACCESS_UNDECLARED,   /* A mistake. Only a caller with all rights is served. */
    QD_READS_NOTHING,       /* The reply depends on nothing that callers have stored or done. */
    QD_READS_SESSION,       /* Reads the session, if one is given. */
    QD_WRITES_SESSION,      /* Changes the session, or makes one if none is given. */
    QD_WRITES_IF_OBSERVING, /* Reads the session, and changes it if the field `observe` is true. */
    QD_LISTS_SESSIONS,      /* The handler must leave out each session that fails qd_call_may_see. */
    QD_READS_DAEMON,        /* Gives totals over all sessions and callers. */
} qd_route_access;

/* A sink lets a route take tensors that are too large for memory. `begin` is called first, then `elements` for the
 * pieces of each tensor in order (never for an empty tensor), and then the route's handler. Bodies that had to be
 * buffered, such as JSON, reach the route in the same way. The first member of the route's arguments must be its
 * session. These last two rules do not apply to a sink that is only a preview. */
typedef struct qd_route_sink {
    /* `tensors` are those of the QD_FIELD_NAMED field, or else the main tensor with a NULL name. A route that reads a
     * file gets all of the file's. Their `data` must not be read. */
    qd_status (*begin)(qd_call *call, const void *args, const qd_tensors_arg *tensors, qd_error *err);
    qd_status (*elements)(qd_call *call, size_t tensor, const void *elements, size_t count, qd_error *err);
    /* Optional. Once `elements` has given QD_FULL, this gets the rest, and keeps what the route's `recall` needs. */
    qd_status (*elements_once_full)(qd_call *call, size_t tensor, const void *elements, size_t count, qd_error *err);
} qd_route_sink;

/* A list of routes ends with `{0}`. */
struct qd_route {
    unsigned methods; /* qd_method bits. A POST that takes tensors has QD_PUT too, which `curl -T` sends. */
    unsigned flags;   /* qd_route_flag bits. */
    qd_route_access access;
    const char *path; /* A `{field}` stands for one segment. */
    const char *summary;
    const qd_field *fields;
    size_t args_size;
    const qd_route_sink *sink;
    /* The handler puts its answer in `call->reply`, or passes a file to qd_call_send_bytes or qd_call_stream. */
    qd_status (*handle)(qd_call *call, const void *args, qd_error *err);
    /* For a write whose reply may be large. A client may then ask that its receipt keep only the fact of the call. This
     * answers a retry of such a call from `session` as it now is, and changes nothing. It runs after the handler. */
    qd_status (*recall)(qd_call *call, const void *args, const char *session, qd_error *err);
    const void *variant; /* Tells apart routes that share a handler. Only that handler knows its type. */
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
    qd_context context; /* The context's arena lasts until the response is sent. */
    qd_body body;
    const void *args; /* The struct that the handler is given. */
    void *state;      /* Whatever the route's sink leaves for its handler. */
    qd_value *reply;  /* An object, to which the handler adds members. */
};

/* Heavy work goes between these two. The call takes a work slot for it, unless it holds one already, as a call with a
 * large buffered body does in its handler. Beginning may wait, and fails with QD_BUSY if the wait is too long. With a
 * slot in hand, it fails as qd_call_check_wanted does. */
qd_status qd_call_begin_work(qd_call *call, qd_error *err);
void qd_call_end_work(qd_call *call);

/* Work that can take many seconds asks this between its steps, and ends if it fails: the client has gone, or
 * the process can wait no longer. */
qd_status qd_call_check_wanted(const qd_call *call, qd_error *err);

/* Adds a header to the response. `value` is copied, and `name` is borrowed. */
qd_status qd_call_add_header(qd_call *call, const char *name, const char *value, qd_error *err);

/* A handler calls one of these two to make a file the response's body, and `call->reply` is then not sent. The file is
 * given as bytes in memory, or as a stream that is read while the response is sent. Nothing is copied, so the memory
 * must last as long as the call's arena. A stream's cleanup belongs in qd_arena_defer. */
qd_status qd_call_send_bytes(qd_call *call, const char *content_type, qd_bytes bytes, qd_error *err);
void qd_call_stream(qd_call *call, const char *content_type, qd_stream stream);

/* Encodes `call->reply` as the body of the response, unless there is a body already. This happens by itself after the
 * handler, or inside its write. A handler with a large reply calls it before writing, so that other writers do not wait
 * for the encoding. */
qd_status qd_call_encode_reply(qd_call *call, qd_error *err);

typedef enum qd_reply_format { QD_REPLY_JSON, QD_REPLY_NPY, QD_REPLY_SAFETENSORS, QD_REPLY_ANY } qd_reply_format;

/* Encodes `call->reply` in this format, whichever the client prefers, and adds no metadata of its own. */
qd_status qd_call_encode_as(qd_call *call, qd_reply_format format, qd_error *err);

/* Discards the reply, even an encoded one, and makes `call->reply` an empty object. */
qd_status qd_call_restart_reply(qd_call *call, qd_error *err);

/* Whether the client wants tensors as .npy or safetensors: it asked for one, or it asked for no format and sent a
 * binary body. Only a route with QD_ROUTE_TENSORS heeds that. */
bool qd_call_wants_binary(const qd_call *call);

typedef struct qd_binary_header {
    const char *content_type;
    qd_bytes bytes;
    bool main_only; /* The file is .npy, so only the first tensor's bytes follow the header. */
} qd_binary_header;

/* Encodes just the file header of a binary `call->reply`, for a handler that streams the tensors' bytes after it. The
 * reply's tensors need no data. */
qd_status qd_call_binary_header(qd_call *call, qd_binary_header *out, qd_error *err);

typedef enum qd_write_kind {
    QD_WRITE_EXISTING, /* Fails with QD_NOT_FOUND unless the session exists. */
    QD_WRITE_CREATING, /* Makes the session if need be. */
    QD_WRITE_REMOVING, /* The session must exist, and `work` only deletes. On a full disk it is tried twice. */
} qd_write_kind;

typedef struct qd_write {
    qd_write_kind kind;
    const char *session;
    int64_t ttl_seconds; /* Applies only if this write makes the session. */
    /* Changes the locked session and fills `call->reply`. The reply is encoded before the commit, so a call that cannot
     * answer changes nothing. A retry whose Idempotency-Key has a receipt is answered from the receipt, and `work` is
     * not called. */
    qd_status (*work)(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err);
    void *state;
} qd_write;

/* Runs `write` as one transaction. Routes change a session in no other way, and a handler returns as soon as its write
 * has succeeded. */
qd_status qd_call_write(qd_call *call, const qd_write *write, qd_error *err);

/* If the call is a retry whose first try succeeded, answers it from the receipt and sets `*is_answered`. qd_call_write
 * does so anyway, so this is only for a handler that would first do long work in vain. */
qd_status qd_call_replay(qd_call *call, const char *session, bool *is_answered, qd_error *err);

/* Fails with the error in `err`, unless the call is a retry whose first try succeeded: that call is answered as such.
 * A batch that was once accepted may be refused later, for instance after its calibrator is frozen. */
qd_status qd_call_refuse_unless_retried(qd_call *call, const char *session, qd_error *err);

/* Makes an id for a session that the client did not name. A retry with the same Idempotency-Key gets the same id, which
 * depends on the whole body, so call this from the handler and not from a sink. */
qd_status qd_call_new_session_id(qd_call *call, const char **out, qd_error *err);

/* Handlers for a route that is one transaction. For qd_handle_read, the route's `variant` points to a qd_store_work,
 * which gets the call as its `state`. For qd_handle_write it points to a qd_write with only `kind` and `work` set. That
 * `work` gets `args` as its `state`, and the first member of `args` must be the session. */
qd_status qd_handle_read(qd_call *call, const void *args, qd_error *err);
qd_status qd_handle_write(qd_call *call, const void *args, qd_error *err);

#endif
