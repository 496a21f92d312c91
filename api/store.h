/* The storage that routes use. The store keeps opaque bytes under names, and only the routes know what they mean.
 *
 * Any function may fail with QD_UNAVAILABLE, and any write with QD_FULL. Bytes that do not match their checksum give
 * QD_INTERNAL. Results are copied into `arena`. Lists are sorted by the bytes of their names. An expired session, with
 * all its contents, is treated as missing. */
#ifndef QD_API_STORE_H
#define QD_API_STORE_H

#include "core/arena.h"

typedef struct qd_store qd_store; /* All threads may share a store. */
typedef struct qd_txn qd_txn;     /* A transaction is valid only during one call of a qd_store_work. */

/* The body of a transaction. The store calls it at most once, perhaps on another thread while the caller waits. It must
 * not start another transaction. */
typedef qd_status (*qd_store_work)(qd_txn *txn, void *state, qd_error *err);

/* Runs `work` on a snapshot: it sees no write that commits after its first read. */
qd_status qd_store_read(qd_store *store, qd_store_work work, void *state, qd_error *err);

/* Runs `work`, and commits all of its writes or none. QD_OK means that they are durable, QD_OUTCOME_UNKNOWN that they
 * may or may not be, and any other status that nothing changed. Other writers wait for `work`, so keep it short.
 * `session` is the one that `work` locks, or NULL if it locks none. */
qd_status qd_store_write(qd_store *store, const char *session, qd_store_work work, void *state, qd_error *err);

/* Like qd_store_write, for work that deletes, and so must succeed on a full disk. If the first function gives
 * QD_FULL, call the second, for which PostgreSQL's driver releases its reserved space. */
qd_status qd_store_remove(qd_store *store, const char *session, qd_store_work work, void *state, qd_error *err);
qd_status qd_store_remove_again(qd_store *store, const char *session, qd_store_work work, void *state, qd_error *err);

qd_status qd_store_ping(qd_store *store, qd_error *err);
const char *qd_store_kind(const qd_store *store); /* "sqlite", "memory" or "postgresql". */

/* Sessions. Times are milliseconds since 1970. */

typedef struct qd_session {
    const char *id;
    int64_t created_ms;
    int64_t ttl_seconds; /* The session expires this long after its last use; 0 for never. */
    int64_t expires_ms;  /* 0 for never. */
    bool is_new;         /* True if this call of qd_store_lock_session created the session. */
    int64_t calibrator_count;
    int64_t weight_count;
    int64_t stored_bytes;  /* What counts against the quota. */
    int64_t receipt_bytes; /* The part of that which is receipts. */
} qd_session;

/* Every write to a session begins with this call, which makes the session's other writers wait, and postpones its
 * expiry. A missing session is created with `ttl_seconds` if `create` is set, and otherwise gives QD_NOT_FOUND.
 * `out->id` borrows `id`. */
qd_status qd_store_lock_session(qd_txn *txn, const char *id, bool create, int64_t ttl_seconds, qd_session *out,
                                qd_error *err);

/* Postpones the session's expiry, even from a read: the store saves the new time shortly afterwards. A missing session
 * gives QD_NOT_FOUND. */
qd_status qd_store_use_session(qd_txn *txn, const char *id, qd_error *err);

qd_status qd_store_get_session(qd_txn *txn, const char *id, qd_session *out, qd_error *err);
/* Lists the sessions whose ids sort after `after`, or from the first if `after` is NULL. */
qd_status qd_store_list_sessions(qd_txn *txn, qd_arena *arena, const char *after, size_t limit, qd_session **out,
                                 size_t *count, qd_error *err);
qd_status qd_store_set_session_ttl(qd_txn *txn, const char *id, int64_t ttl_seconds, qd_error *err);
qd_status qd_store_delete_session(qd_txn *txn, const char *id, qd_error *err);

/* A visit is a long call's use of a session. Until it ends the session does not expire, and its end counts as a use.
 * The session need not exist yet. Do not begin a visit inside a transaction. */
typedef struct qd_visit qd_visit;

qd_status qd_store_begin_visit(qd_store *store, const char *session, qd_visit **out, qd_error *err);
void qd_store_end_visit(qd_visit *visit);

/* Call this in a write, before qd_store_lock_session. It gives QD_NOT_FOUND if the visited session has been deleted,
 * even if another now has its name. */
qd_status qd_store_check_visit(qd_txn *txn, const qd_visit *visit, qd_error *err);

/* Records: the named things in a session. Each kind has its own names. */

/* These numbers are stored, so add new kinds at the end. Each kind has a row in server/store/tables/records.c. */
typedef enum qd_record_kind {
    QD_RECORD_CALIBRATOR,
    QD_RECORD_WEIGHT,
    QD_RECORD_HISTORY, /* Use this kind only through the history functions below. */
    QD_RECORD_KINDS,
} qd_record_kind;

typedef struct qd_record {
    const char *name;
    int64_t version; /* Every put gives a new version, which is never used again, even after a delete. */
    qd_bytes header; /* A small description, such as settings. Every read returns it. */
    qd_bytes state;  /* Larger data, such as a calibrator's summary. It is read only if `with_state` is set. */
    int64_t blob;    /* The id of the blob that has the record's bulk data, or 0. */
} qd_record;

/* Get and delete give QD_NOT_FOUND, with a detail fit for the client, for a missing record. */
qd_status qd_store_get_record(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session, const char *name,
                              bool with_state, qd_record *out, qd_error *err);
qd_status qd_store_list_records(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session, bool with_state,
                                qd_record **out, size_t *count, qd_error *err);
qd_status qd_store_delete_record(qd_txn *txn, qd_record_kind kind, const char *session, const char *name,
                                 qd_error *err);

/* These two take records with different names. On PostgreSQL, each of their statements serves many records. The first
 * fills in each record from its `name`, and leaves `version` at 0 for a missing one. The second adds the records, or
 * replaces those with the same names, and sets their versions. No two records of a session may share a blob. */
qd_status qd_store_find_records(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session, bool with_state,
                                qd_record *records, size_t count, qd_error *err);
qd_status qd_store_put_records(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session,
                               qd_record *records, size_t count, qd_error *err);

/* `sizes` gets the stored bytes of each record that `records` names, with those of its blob, or 0 for a missing one. */
qd_status qd_store_measure_records(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session,
                                   const qd_record *records, size_t count, size_t *sizes, qd_error *err);

/* Histories: a calibrator's list of `amaxs`. Appending costs the same however long the history is. Deleting a
 * calibrator deletes its history. */

/* Appends the `state` of each addition to the history with its `name`. The names must differ. */
qd_status qd_store_append_histories(qd_txn *txn, qd_arena *arena, const char *session, const qd_record *additions,
                                    size_t count, qd_error *err);
/* Gives all the appended bytes, joined in order. */
qd_status qd_store_read_history(qd_txn *txn, qd_arena *arena, const char *session, const char *name, qd_bytes *out,
                                qd_error *err);
qd_status qd_store_clear_history(qd_txn *txn, const char *session, const char *name, qd_error *err);

/* Blobs: bulk data in numbered chunks, written and read over many transactions. A blob never changes once a record
 * points to it, and its id is never used again. The store deletes a blob that has neither a record nor a lease. */

enum { QD_CHUNK_BYTES = 1 << 20 }; /* The largest size of a chunk. */

/* A lease keeps its blobs from being deleted, until it is ended or its process dies. */
typedef struct qd_lease qd_lease;

qd_status qd_store_begin_lease(qd_store *store, qd_lease **out, qd_error *err);
void qd_store_end_lease(qd_lease *lease); /* Accepts NULL. Do not call it inside a transaction. */

/* Like qd_store_get_record and qd_store_list_records, but these also add the records' blobs to `lease`, and postpone
 * the session's expiry. Each runs its own transaction. If the lease cannot be stored, as on a full disk, they still
 * give the records. A blob may then be deleted while it is read, which shows as a missing chunk. */
qd_status qd_store_lease_record(qd_lease *lease, qd_arena *arena, qd_record_kind kind, const char *session,
                                const char *name, bool with_state, qd_record *out, qd_error *err);
qd_status qd_store_lease_records(qd_lease *lease, qd_arena *arena, qd_record_kind kind, const char *session,
                                 bool with_state, qd_record **out, size_t *count, qd_error *err);

/* Creates an empty blob, and adds it to `lease`. */
qd_status qd_store_create_blob(qd_txn *txn, qd_lease *lease, int64_t *blob, qd_error *err);
qd_status qd_store_put_chunk(qd_txn *txn, int64_t blob, int64_t index, qd_bytes bytes, qd_error *err);
/* Copies a chunk into `out`. A chunk that is missing, or does not have `size` bytes, gives QD_INTERNAL. */
qd_status qd_store_get_chunk(qd_txn *txn, int64_t blob, int64_t index, void *out, size_t size, qd_error *err);

/* Receipts: what is kept of a request that had an Idempotency-Key, until it expires or its session is gone. */

typedef struct qd_receipt {
    qd_bytes fingerprint; /* A hash of the request, which tells a retry from another request with the same key. */
    int status;           /* That of the first reply. It is 0 if only the fact of the request is kept, and no reply. */
    const char *content_type;
    qd_bytes body;
    const char *headers; /* The reply's other headers, as text that the store does not interpret. NULL for none. */
} qd_receipt;

qd_status qd_store_get_receipt(qd_txn *txn, qd_arena *arena, const char *session, const char *key, qd_receipt *out,
                               qd_error *err); /* Gives QD_NOT_FOUND if the key has no receipt. */
/* `key` has at most QD_MAX_KEY_BYTES, and no newline. */
qd_status qd_store_put_receipt(qd_txn *txn, const char *session, const char *key, const qd_receipt *receipt,
                               qd_error *err);

#endif
