/* What routes need of storage. The store keeps opaque bytes under names; their meaning belongs to the routes.
 *
 * Any function may fail with QD_UNAVAILABLE, and any write with QD_FULL. What is read is copied into `arena`. Lists
 * come in the order of their names' bytes. An expired session, and all in it, is absent. */
#ifndef QD_API_STORE_H
#define QD_API_STORE_H

#include "core/arena.h"

typedef struct qd_store qd_store; /* Shared by all threads. */
typedef struct qd_txn qd_txn;     /* Valid inside one call of a qd_store_work. */

/* Is called at most once, perhaps on another thread, while its caller waits. It must not start another transaction. */
typedef qd_status (*qd_store_work)(qd_txn *txn, void *state, qd_error *err);

/* Runs `work` on one snapshot. */
qd_status qd_store_read(qd_store *store, qd_store_work work, void *state, qd_error *err);

/* Runs `work`, and keeps all that it wrote or nothing. QD_OK means durable; only QD_OUTCOME_UNKNOWN leaves it open.
 * Other writers wait, so do slow things before. */
qd_status qd_store_write(qd_store *store, qd_store_work work, void *state, qd_error *err);

/* The same for work that only deletes, which must succeed on a full disk too: at the second try, if not the first. */
qd_status qd_store_remove(qd_store *store, qd_store_work work, void *state, qd_error *err);

qd_status qd_store_ping(qd_store *store, qd_error *err);
const char *qd_store_kind(const qd_store *store); /* "sqlite", "memory" or "postgresql". */

/* Sessions. Times are milliseconds since 1970. */

typedef struct qd_session {
    const char *id;
    int64_t created_ms;
    int64_t ttl_seconds; /* It expires this long after its last use; 0 for never. */
    int64_t expires_ms;  /* 0 for never. */
    bool is_new;         /* qd_store_lock_session has just made it. */
    /* Filled by qd_store_get_session and qd_store_list_sessions alone. */
    int64_t calibrator_count;
    int64_t weight_count;
} qd_session;

/* Every write to a session begins here: it excludes the session's other writers, and counts as a use.
 * A missing session is made with `ttl_seconds` if `create`, and is QD_NOT_FOUND if not. `out->id` is `id`. */
qd_status qd_store_lock_session(qd_txn *txn, const char *id, bool create, int64_t ttl_seconds, qd_session *out,
                                qd_error *err);

/* QD_NOT_FOUND if it is missing. Counts as a use, which the store records soon after, even from a read. */
qd_status qd_store_use_session(qd_txn *txn, const char *id, qd_error *err);

qd_status qd_store_get_session(qd_txn *txn, const char *id, qd_session *out, qd_error *err);
qd_status qd_store_list_sessions(qd_txn *txn, qd_arena *arena, const char *after, size_t limit, qd_session **out,
                                 size_t *count, qd_error *err); /* `after` may be NULL. */
qd_status qd_store_set_session_ttl(qd_txn *txn, const char *id, int64_t ttl_seconds, qd_error *err);
qd_status qd_store_delete_session(qd_txn *txn, const char *id, qd_error *err);

/* Records: a session's calibrators and weights. */

typedef enum qd_record_kind { QD_RECORD_CALIBRATOR, QD_RECORD_WEIGHT } qd_record_kind;

typedef struct qd_record {
    const char *name;
    int64_t version; /* Changes with every put, and is never used again, even after a delete. */
    qd_bytes header; /* Small: settings, or a description. */
    qd_bytes state;  /* Larger: a calibrator's summary. Read only on request. */
    int64_t blob;    /* Its bulk data, or 0. */
} qd_record;

/* Get and delete give QD_NOT_FOUND, with a detail fit for the client, for a missing record. */
qd_status qd_store_get_record(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session, const char *name,
                              bool with_state, qd_record *out, qd_error *err);
qd_status qd_store_list_records(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session, bool with_state,
                                qd_record **out, size_t *count, qd_error *err);
/* Adds or replaces, and sets `record->version`. */
qd_status qd_store_put_record(qd_txn *txn, qd_record_kind kind, const char *session, qd_record *record, qd_error *err);
qd_status qd_store_delete_record(qd_txn *txn, qd_record_kind kind, const char *session, const char *name,
                                 qd_error *err);

/* A calibrator's history, `amaxs`: appending costs the same however long it is. It goes when its calibrator does. */

qd_status qd_store_append_history(qd_txn *txn, const char *session, const char *name, qd_bytes bytes, qd_error *err);
/* All that was appended, joined in order. */
qd_status qd_store_read_history(qd_txn *txn, qd_arena *arena, const char *session, const char *name, qd_bytes *out,
                                qd_error *err);
qd_status qd_store_clear_history(qd_txn *txn, const char *session, const char *name, qd_error *err);

/* Blobs: bulk data in numbered chunks, written and read over many transactions. A blob never changes once a record
 * points to it, and its id is never used again. The store sweeps away those that no record and no hold keeps. */

enum { QD_CHUNK_BYTES = 1 << 20 }; /* The most that a chunk holds. */

typedef struct qd_lease qd_lease; /* Keeps blobs until it is ended, or its process dies. */

qd_status qd_store_begin_lease(qd_store *store, qd_lease **out, qd_error *err);
void qd_store_end_lease(qd_lease *hold); /* Accepts NULL. Not inside a transaction. */

/* Lists a session's weights and holds their blobs, as one step. Works on a full disk. Not inside a transaction. */
qd_status qd_store_lease_weights(qd_lease *hold, qd_arena *arena, const char *session, qd_record **out, size_t *count,
                                 qd_error *err);
/* The same for one weight, or QD_NOT_FOUND. */
qd_status qd_store_lease_weight(qd_lease *hold, qd_arena *arena, const char *session, const char *name, qd_record *out,
                                qd_error *err);

qd_status qd_store_create_blob(qd_txn *txn, qd_lease *hold, int64_t *blob, qd_error *err);
qd_status qd_store_put_chunk(qd_txn *txn, int64_t blob, int64_t index, qd_bytes bytes, qd_error *err);
/* Copies a chunk into `out`, which has room for `capacity` bytes. QD_NOT_FOUND if it is missing. */
qd_status qd_store_get_chunk(qd_txn *txn, int64_t blob, int64_t index, void *out, size_t capacity, size_t *size,
                             qd_error *err);

/* Receipts: the first reply to a request that had an Idempotency-Key. Each is kept for a day, or as its session is. */

typedef struct qd_receipt {
    qd_bytes fingerprint; /* Of the request. */
    int status;
    const char *content_type;
    qd_bytes body;
} qd_receipt;

qd_status qd_store_get_receipt(qd_txn *txn, qd_arena *arena, const char *session, const char *key, qd_receipt *out,
                               qd_error *err); /* QD_NOT_FOUND if there is none. */
qd_status qd_store_put_receipt(qd_txn *txn, const char *session, const char *key, const qd_receipt *receipt,
                               qd_error *err);

#endif
