/* Statements and their rows, on whichever driver. */
#include "server/store/internal.h"

static const qd_driver *driver_of(const qd_txn *txn)
{
    return txn->store->database->driver;
}

static qd_status remember_failure(qd_txn *txn, qd_status status, const qd_error *err)
{
    if (status != QD_OK) {
        txn->is_broken = true;
        txn->breakage = *err;
    }
    return status;
}

static qd_status check_unbroken(const qd_txn *txn, qd_error *err)
{
    if (!txn->is_broken)
        return QD_OK;
    *err = txn->breakage;
    return qd_failure(err);
}

qd_status qd_find_statement(const qd_sql_connection *connection, const char *text, size_t *slot, qd_error *err)
{
    for (*slot = 0; *slot < QD_SQL_MAX_STATEMENTS; ++*slot)
        if (connection->prepared[*slot] == text || !connection->prepared[*slot])
            return QD_OK;
    return qd_fail(err, QD_INTERNAL, NULL, "the store has more statements than QD_SQL_MAX_STATEMENTS");
}

qd_status qd_sql_run(qd_txn *txn, const qd_statement *statement, qd_error *err)
{
    QD_TRY(check_unbroken(txn, err));
    QD_TRY(remember_failure(txn, qd_injected_fault(txn, err), err));
    for (size_t i = 0; i < statement->argument_count; i++)
        txn->sent_bytes += statement->arguments[i].bytes.size;
    return remember_failure(txn, driver_of(txn)->run(txn->connection, statement, err), err);
}

qd_status qd_sql_next_row(qd_txn *txn, qd_error *err)
{
    return remember_failure(txn, driver_of(txn)->next_row(txn->connection, err), err);
}

qd_status qd_sql_new_id(qd_txn *txn, int64_t *id, qd_error *err)
{
    QD_TRY(check_unbroken(txn, err));
    return remember_failure(txn, driver_of(txn)->new_id(txn->connection, id, err), err);
}

int64_t qd_column_int(qd_txn *txn, int column)
{
    return driver_of(txn)->integer(txn->connection, column);
}

qd_status qd_column_view(qd_txn *txn, int column, qd_bytes *out, qd_error *err)
{
    return remember_failure(txn, driver_of(txn)->bytes(txn->connection, column, out, err), err);
}

qd_status qd_column_bytes(qd_txn *txn, int column, qd_arena *arena, qd_bytes *out, qd_error *err)
{
    QD_TRY(qd_column_view(txn, column, out, err));
    out->data = qd_arena_copy(arena, out->data, out->size, 1, err);
    return out->data ? QD_OK : qd_failure(err);
}

qd_status qd_column_text(qd_txn *txn, int column, qd_arena *arena, const char **out, qd_error *err)
{
    qd_bytes text;
    QD_TRY(qd_column_view(txn, column, &text, err));
    *out = qd_arena_text(arena, text.data, text.size, err);
    return *out ? QD_OK : qd_failure(err);
}
