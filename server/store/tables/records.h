/* The table `records`. records.c implements the record functions of api/store.h, and histories.c builds on these. All
 * of them work in the session that the transaction has entered. */
#ifndef QD_SERVER_STORE_TABLES_RECORDS_H
#define QD_SERVER_STORE_TABLES_RECORDS_H

#include "server/store/transactions/sql.h"

/* What a write must know of the record that it replaces. All is 0 if there is no such record. */
typedef struct qd_footprint {
    int64_t version;
    int64_t blob;
    int64_t size; /* The stored bytes, with those of the blob. */
} qd_footprint;

/* Finds the stored records that have the names of `records`. `*out` gets a footprint for each. */
qd_status qd_find_footprints(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const qd_record *records, size_t count,
                             qd_footprint **out, qd_error *err);

/* Deletes the record, if there is one. */
qd_status qd_remove_record(qd_txn *txn, qd_record_kind kind, const char *name, bool *existed, qd_error *err);

/* Fails because the record's bytes are not those that were stored. */
qd_status qd_record_is_damaged(const qd_txn *txn, qd_record_kind kind, const char *name, qd_error *err);

#endif
