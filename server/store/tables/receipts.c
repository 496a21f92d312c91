/* The table `receipts`: implements the receipt functions of api/store.h.
 *
 * The table has no column for a reply's HTTP headers, since few replies have any. They are stored as the body of a
 * second row, whose key is a newline followed by the receipt's key, which no client can send. */
#include <stdio.h>

#include "server/store/drivers/checksums.h"
#include "server/store/tables/sessions.h"

/* A key is stored as bytes, because an HTTP header need not be UTF-8, and PostgreSQL's text must be. */
static qd_sql_argument key_bytes(const char *key)
{
    return qd_sql_bytes((qd_bytes){(const uint8_t *)key, strlen(key)});
}

typedef struct headers_key {
    char text[1 + QD_MAX_KEY_BYTES + 1];
} headers_key;

static headers_key key_of_headers(const char *key)
{
    headers_key out;
    snprintf(out.text, sizeof out.text, "\n%s", key);
    return out;
}

/* A receipt from before the store had checksums has none. */
static qd_status check_row(qd_txn *txn, const char *key, qd_error *err)
{
    qd_receipt_row row = {txn->session.id, qd_column_int(txn, 1), .key = key_bytes(key).bytes};
    QD_TRY(qd_column_view(txn, 2, &row.content_type, err));
    QD_TRY(qd_column_view(txn, 3, &row.fingerprint, err));
    QD_TRY(qd_column_view(txn, 4, &row.body, err));
    if (qd_column_int(txn, 6) && qd_receipt_checksum(&row) != qd_column_int(txn, 5))
        return qd_found_damage(txn, "the first reply to this call, which has counted,", err);
    return QD_OK;
}

/* Selects the key's row, or gives QD_NOT_FOUND if it is missing or has expired. */
static qd_status find_row(qd_txn *txn, const char *key, qd_error *err)
{
    QD_TRY(QD_SQL(txn, err,
                  "SELECT expires_ms, status, content_type, fingerprint, body, checksum, "
                  "CASE WHEN checksum IS NULL THEN 0 ELSE 1 END FROM receipts WHERE session = $1 AND key = $2",
                  qd_sql_int(txn->session.id), key_bytes(key)));
    if (!qd_sql_has_row(txn) || qd_column_int(txn, 0) <= txn->now_ms)
        return qd_fail(err, QD_NOT_FOUND, "Idempotency-Key",
                       "has not been used in this session, or its receipt has expired");
    return check_row(txn, key, err);
}

qd_status qd_store_get_receipt(qd_txn *txn, qd_arena *arena, const char *session, const char *key, qd_receipt *out,
                               qd_error *err)
{
    QD_TRY(qd_enter_session(txn, session, false, err));
    QD_TRY(find_row(txn, key, err));
    txn->context->stats.found_receipts++;
    out->status = (int)qd_column_int(txn, 1);
    QD_TRY(qd_column_text(txn, 2, arena, &out->content_type, err));
    QD_TRY(qd_column_bytes(txn, 3, arena, &out->fingerprint, err));
    QD_TRY(qd_column_bytes(txn, 4, arena, &out->body, err));
    out->headers = NULL;
    const qd_status status = find_row(txn, key_of_headers(key).text, err);
    if (status != QD_OK)
        return status == QD_NOT_FOUND ? QD_OK : status;
    return qd_column_text(txn, 4, arena, &out->headers, err);
}

static qd_status put_row(qd_txn *txn, const char *key, const qd_receipt *receipt, qd_error *err)
{
    QD_TRY(QD_SQL(txn, err, "SELECT id, size FROM receipts WHERE session = $1 AND key = $2",
                  qd_sql_int(txn->session.id), key_bytes(key)));
    /* When a key is used again after its receipt has expired, the sweeper may not yet have deleted the row. */
    if (qd_sql_has_row(txn)) {
        qd_resize_receipts(txn, -qd_column_int(txn, 1));
        QD_TRY(QD_SQL(txn, err, "DELETE FROM receipts WHERE id = $1", qd_sql_int(qd_column_int(txn, 0))));
    }
    int64_t id = 0;
    QD_TRY(qd_sql_new_ids(txn, &id, 1, err));
    const int64_t size = (int64_t)(strlen(key) + receipt->fingerprint.size + receipt->body.size);
    qd_resize_receipts(txn, size);
    const qd_sql_argument content_type = qd_sql_text(receipt->content_type ? receipt->content_type : "");
    const qd_receipt_row row = {txn->session.id,    receipt->status,      key_bytes(key).bytes,
                                content_type.bytes, receipt->fingerprint, receipt->body};
    return QD_SQL(txn, err,
                  "INSERT INTO receipts (id, session, key, expires_ms, size, status, content_type, fingerprint, body, "
                  "checksum) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
                  qd_sql_int(id), qd_sql_int(txn->session.id), key_bytes(key),
                  qd_sql_int(txn->now_ms + txn->context->options.receipt_ms), qd_sql_int(size),
                  qd_sql_int(receipt->status), content_type, qd_sql_bytes(receipt->fingerprint),
                  qd_sql_bytes(receipt->body), qd_sql_int(qd_receipt_checksum(&row)));
}

qd_status qd_store_put_receipt(qd_txn *txn, const char *session, const char *key, const qd_receipt *receipt,
                               qd_error *err)
{
    QD_TRY(qd_enter_session(txn, session, true, err));
    QD_TRY(put_row(txn, key, receipt, err));
    if (!receipt->headers)
        return QD_OK;
    const qd_receipt headers = {.body = {(const uint8_t *)receipt->headers, strlen(receipt->headers)}};
    return put_row(txn, key_of_headers(key).text, &headers, err);
}
