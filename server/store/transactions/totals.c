#include "server/store/transactions/totals.h"

#include <inttypes.h>

enum { SHARDS = 16 }; /* Each count is the sum over this many rows, at most. */

static qd_totals sum(qd_totals a, qd_totals b)
{
    return (qd_totals){a.sessions + b.sessions, a.bytes + b.bytes, a.receipt_bytes + b.receipt_bytes};
}

static qd_status read_totals(qd_txn *txn, qd_totals *out, qd_error *err)
{
    QD_TRY(QD_SQL_PLAIN(txn, err,
                        "SELECT CAST(coalesce(sum(sessions), 0) AS bigint), CAST(coalesce(sum(size), 0) AS bigint), "
                        "CAST(coalesce(sum(receipt_size), 0) AS bigint) FROM totals"));
    *out = (qd_totals){qd_column_int(txn, 0), qd_column_int(txn, 1), qd_column_int(txn, 2)};
    return QD_OK;
}

static void publish(qd_store_stats *stats, qd_totals totals)
{
    stats->sessions = (uint64_t)totals.sessions;
    stats->stored_bytes = (uint64_t)totals.bytes;
    stats->receipt_bytes = (uint64_t)totals.receipt_bytes;
}

qd_status qd_measure_totals(qd_txn *txn, void *state, qd_error *err)
{
    (void)state;
    qd_totals totals;
    QD_TRY(read_totals(txn, &totals, err));
    publish(&txn->context->stats, totals);
    return QD_OK;
}

static bool checks_sessions(const qd_txn *txn, qd_totals added)
{
    return txn->context->options.max_sessions > 0 && added.sessions > 0;
}

static bool checks_bytes(const qd_txn *txn, qd_totals added)
{
    return txn->context->options.max_stored_bytes > 0 && added.bytes > 0 && txn->connection->access != QD_ACCESS_REMOVE;
}

/* Checks whether `added` fits on top of the table's counts and `earlier`. */
static qd_status check_quotas(qd_txn *txn, qd_totals earlier, qd_totals added, qd_error *err)
{
    if (!checks_sessions(txn, added) && !checks_bytes(txn, added))
        return QD_OK;
    const qd_store_options *quotas = &txn->context->options;
    qd_totals stored;
    QD_TRY(read_totals(txn, &stored, err));
    const qd_totals before = sum(stored, earlier), after = sum(before, added);
    const bool has_too_many = checks_sessions(txn, added) && (uint64_t)after.sessions > quotas->max_sessions;
    const bool has_too_much = checks_bytes(txn, added) && (uint64_t)after.bytes > quotas->max_stored_bytes;
    publish(&txn->context->stats, has_too_many || has_too_much ? before : after);
    if (has_too_many) {
        txn->limit = QD_LIMIT_COUNT;
        return qd_fail(err, QD_FULL, NULL,
                       "the store's quota of %" PRIu64 " sessions is full; delete one, or raise --max-sessions",
                       quotas->max_sessions);
    }
    if (has_too_much) {
        txn->limit = QD_LIMIT_BYTES;
        return qd_fail(err, QD_FULL, NULL,
                       "the store's quota of %" PRIu64 " bytes is too full for this call; delete sessions or weights, "
                       "or raise --max-stored",
                       quotas->max_stored_bytes);
    }
    return QD_OK;
}

qd_status qd_accept_totals(qd_txn *txn, qd_error *err)
{
    QD_TRY(check_quotas(txn, txn->unsaved, txn->added, err));
    txn->unsaved = sum(txn->unsaved, txn->added);
    return QD_OK;
}

qd_status qd_save_totals(qd_txn *txn, qd_error *err)
{
    const qd_totals added = txn->unsaved;
    if (added.sessions == 0 && added.bytes == 0 && added.receipt_bytes == 0)
        return QD_OK;
    /* PostgreSQL keeps an updated row locked until the commit, so writers spread over several rows to avoid waiting.
     * Writers that must check a quota all update row 0 instead: its lock makes each see what the previous one added. */
    const bool is_shared = txn->context->database->is_shared;
    const bool spreads = is_shared && !checks_sessions(txn, added) && !checks_bytes(txn, added);
    const uint64_t shard = spreads ? txn->context->next_totals_shard++ % SHARDS : 0;
    QD_TRY(
        QD_SQL(txn, err,
               "INSERT INTO totals (shard, sessions, size, receipt_size) VALUES ($1, $2, $3, $4) ON CONFLICT (shard) "
               "DO UPDATE SET sessions = totals.sessions + $2, size = totals.size + $3, "
               "receipt_size = totals.receipt_size + $4",
               qd_sql_int((int64_t)shard), qd_sql_int(added.sessions), qd_sql_int(added.bytes),
               qd_sql_int(added.receipt_bytes)));
    const qd_totals undone = {-added.sessions, -added.bytes, -added.receipt_bytes};
    return is_shared ? check_quotas(txn, undone, added, err) : QD_OK;
}
