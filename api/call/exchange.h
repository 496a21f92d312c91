/* The whole state of a call, which the files of api/call/ share. Routes see only the qd_call at its start. */
#ifndef QD_API_CALL_EXCHANGE_H
#define QD_API_CALL_EXCHANGE_H

#include "api/call/router.h"
#include "api/params/bind.h"
#include "api/route.h"

typedef enum qd_reply_format { QD_REPLY_JSON, QD_REPLY_NPY, QD_REPLY_SAFETENSORS } qd_reply_format;

/* The parameters that every route takes. */
typedef struct qd_common_args {
    qd_int_arg format; /* A qd_reply_format, from `?format=` or else from Accept. */
} qd_common_args;

extern const qd_field qd_common_fields[];

typedef struct qd_retry_key qd_retry_key;

typedef struct qd_exchange {
    qd_call call;
    void *args;
    qd_common_args common;
    qd_int_arg accepted_format;
    qd_body_reader *reader;
    bool is_streamed;        /* The route's sink took the body as it arrived. */
    bool is_previewed;       /* The route's preview is given the body as it arrives. */
    qd_retry_key *retry_key; /* NULL without an Idempotency-Key. */
    qd_response response;    /* `response.content_type` is NULL until the response has a body. */
    qd_binder binder;
    char allow[QD_ALLOW_SIZE];
    qd_error error;
    qd_problem problem;
} qd_exchange;

static inline qd_exchange *qd_exchange_of(const qd_call *call)
{
    return (qd_exchange *)call;
}

/* Defined in reply.c. */

/* The reply format that an Accept header prefers, if it names one. `accept` may be NULL. */
qd_int_arg qd_read_accept(const char *accept);

/* Defined in commit.c. */

qd_status qd_retry_key_new(qd_arena *arena, const qd_request *request, qd_retry_key **out, qd_error *err);

/* Adds a piece of the body to the fingerprint by which a retry is known. */
void qd_retry_key_feed(qd_retry_key *key, qd_bytes piece);

#endif
