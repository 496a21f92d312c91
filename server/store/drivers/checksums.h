/* The checksums that are stored with chunks, records and receipts: 64 bits of XXH3. Each also covers the key of its
 * row, so that sound bytes in the wrong place are noticed too. Stores hold these numbers, so their definitions must not
 * change. */
#ifndef QD_SERVER_STORE_DRIVERS_CHECKSUMS_H
#define QD_SERVER_STORE_DRIVERS_CHECKSUMS_H

#include "core/common.h"

int64_t qd_chunk_checksum(int64_t blob, int64_t number, qd_bytes bytes);

/* The SQL for the stored checksum of a row of `chunks`. schema.c says why it has two places. */
#define QD_STORED_CHUNK_CHECKSUM                                                                                       \
    "coalesce(chunks.checksum, (SELECT migrated.checksum FROM migrated_checksums AS migrated "                         \
    "WHERE migrated.blob = chunks.blob AND migrated.number = chunks.number))"

typedef struct qd_record_identity {
    int64_t session, kind;
    qd_bytes name;
    int64_t blob;
} qd_record_identity;

/* A record has one checksum for its header and one for its state, because most reads leave out the state. */
int64_t qd_record_checksum(qd_record_identity record, qd_bytes part);

typedef struct qd_receipt_row {
    int64_t session, status;
    qd_bytes key, content_type, fingerprint, body;
} qd_receipt_row;

int64_t qd_receipt_checksum(const qd_receipt_row *receipt);

#endif
