/* Running counts of sessions and bytes, so that a quota costs the same to check however much is stored. */
#include <inttypes.h>

#include "server/store/internal.h"
#include "server/store/schema.h"

static qd_status read_totals(qd_txn *txn, uint64_t *sessions, uint64_t *bytes, qd_error *err)
{
    QD_TRY(QD_SQL_PLAIN(txn, err,
                        "SELECT CAST(coalesce(sum(sessions), 0) AS bigint), CAST(coalesce(sum(size), 0) AS bigint) "
                        "FROM totals"));
    *sessions = (uint64_t)qd_column_int(txn, 0);
    *bytes = (uint64_t)qd_column_int(txn, 1);
    return QD_OK;
}

qd_status qd_measure_totals(qd_txn *txn, qd_error *err)
{
    uint64_t sessions = 0, bytes = 0;
    QD_TRY(read_totals(txn, &sessions, &bytes, err));
    txn->store->sessions = sessions;
    txn->store->stored_bytes = bytes;
    return QD_OK;
}

qd_status qd_update_totals(qd_txn *txn, qd_error *err)
{
    if (txn->added_sessions == 0 && txn->added_bytes == 0)
        return QD_OK;
    qd_store *store = txn->store;
    const qd_store_options *quotas = &store->options;
    const bool checks_sessions = quotas->max_sessions > 0 && txn->added_sessions > 0;
    const bool checks_bytes = quotas->max_stored_bytes > 0 && txn->added_bytes > 0 && txn->access != QD_ACCESS_REMOVE;

    /* A row stays locked until the commit. Writers spread over several so as not to wait for each other, but those
     * under a quota all take the first, so that each sees what the one before has added. */
    const bool spreads = store->database->is_shared && !checks_sessions && !checks_bytes;
    const uint64_t shard = spreads ? store->next_shard++ % QD_TOTALS_SHARDS : 0;
    QD_TRY(QD_SQL(txn, err,
                  "INSERT INTO totals (shard, sessions, size) VALUES ($1, $2, $3) "
                  "ON CONFLICT (shard) DO UPDATE SET sessions = totals.sessions + $2, size = totals.size + $3",
                  qd_sql_int((int64_t)shard), qd_sql_int(txn->added_sessions), qd_sql_int(txn->added_bytes)));
    if (!checks_sessions && !checks_bytes)
        return QD_OK;

    uint64_t sessions = 0, bytes = 0;
    QD_TRY(read_totals(txn, &sessions, &bytes, err));
    if (checks_sessions && sessions > quotas->max_sessions)
        return qd_fail(err, QD_FULL, NULL,
                       "the store's quota of %" PRIu64 " sessions is full; delete one, or raise --max-sessions",
                       quotas->max_sessions);
    if (checks_bytes && bytes > quotas->max_stored_bytes)
        return qd_fail(err, QD_FULL, NULL,
                       "the store's quota of %" PRIu64 " bytes is too full for this call; delete sessions or weights, "
                       "or raise --max-stored",
                       quotas->max_stored_bytes);
    return QD_OK;
}
