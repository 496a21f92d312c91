#include "server/store/transactions/totals.h"

#include <inttypes.h>

enum { SHARDS = 16 }; /* Each count is the sum over this many rows of `totals`, at most. */

static qd_status read_totals(qd_txn *txn, uint64_t *sessions, uint64_t *bytes, qd_error *err)
{
    QD_TRY(QD_SQL_PLAIN(txn, err,
                        "SELECT CAST(coalesce(sum(sessions), 0) AS bigint), CAST(coalesce(sum(size), 0) AS bigint) "
                        "FROM totals"));
    *sessions = (uint64_t)qd_column_int(txn, 0);
    *bytes = (uint64_t)qd_column_int(txn, 1);
    return QD_OK;
}

qd_status qd_measure_totals(qd_txn *txn, void *state, qd_error *err)
{
    (void)state;
    uint64_t sessions = 0, bytes = 0;
    QD_TRY(read_totals(txn, &sessions, &bytes, err));
    txn->context->stats.sessions = sessions;
    txn->context->stats.stored_bytes = bytes;
    return QD_OK;
}

qd_status qd_update_totals(qd_txn *txn, qd_error *err)
{
    if (txn->added_sessions == 0 && txn->added_bytes == 0)
        return QD_OK;
    qd_txn_context *context = txn->context;
    const qd_store_options *quotas = &context->options;
    const bool checks_sessions = quotas->max_sessions > 0 && txn->added_sessions > 0;
    const bool checks_bytes =
        quotas->max_stored_bytes > 0 && txn->added_bytes > 0 && txn->connection->access != QD_ACCESS_REMOVE;

    /* PostgreSQL keeps an updated row locked until the commit, so writers spread over several rows to avoid waiting.
     * Writers that must check a quota all update row 0 instead: its lock makes each see what the previous one added. */
    const bool spreads = context->database->is_shared && !checks_sessions && !checks_bytes;
    const uint64_t shard = spreads ? context->next_totals_shard++ % SHARDS : 0;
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
