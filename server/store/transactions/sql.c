#include "server/store/transactions/sql.h"

#include <assert.h>

static qd_status remember_failure(qd_txn *txn, qd_status status, const qd_error *err)
{
    if (status != QD_OK)
        txn->breakage = *err;
    return status;
}

qd_status qd_sql_check_unbroken(const qd_txn *txn, qd_error *err)
{
    if (txn->breakage.status == QD_OK)
        return QD_OK;
    *err = txn->breakage;
    return qd_failure(err);
}

qd_status qd_injected_fault(const qd_txn *txn, qd_error *err)
{
    qd_txn_context *context = txn->context;
    const qd_status fault = context->fault;
    if (fault == QD_OK || txn->is_background || txn->connection->access == QD_ACCESS_READ)
        return QD_OK;
    const int64_t left = --context->steps_to_fault;
    if (left > 0 || (left < 0 && !context->fault_persists))
        return QD_OK;
    return qd_fail(err, fault, NULL, "a test made the store fail");
}

qd_status qd_sql_run(qd_txn *txn, const qd_statement *statement, qd_error *err)
{
    QD_TRY(qd_sql_check_unbroken(txn, err));
    QD_TRY(remember_failure(txn, qd_injected_fault(txn, err), err));
    for (size_t i = 0; i < statement->argument_count; i++)
        txn->sent_bytes += statement->arguments[i].bytes.size;
    for (size_t i = 0; i < statement->row_count * statement->row_width; i++)
        txn->sent_bytes += statement->rows[i].bytes.size;
    return remember_failure(txn, txn->connection->driver->run(txn->connection, statement, err), err);
}

qd_status qd_sql_next_row(qd_txn *txn, qd_error *err)
{
    return remember_failure(txn, txn->connection->driver->next_row(txn->connection, err), err);
}

qd_status qd_sql_new_ids(qd_txn *txn, int64_t *ids, size_t count, qd_error *err)
{
    QD_TRY(qd_sql_check_unbroken(txn, err));
    return remember_failure(txn, txn->connection->driver->new_ids(txn->connection, ids, count, err), err);
}

/* How many rows, from `first` on, to send in one statement. The driver and libpq each copy them outside the memory
 * budget, and libpq keeps its largest buffer for as long as the connection lasts. */
static size_t rows_to_send(const qd_sql_batch *batch, size_t first)
{
    enum { ENOUGH_BYTES = 1 << 20 };
    size_t end = first;
    for (size_t bytes = 0; end < batch->row_count && bytes < ENOUGH_BYTES; end++)
        for (size_t column = 0; column < batch->row_width; column++)
            bytes += batch->rows[end * batch->row_width + column].bytes.size;
    return end - first;
}

static qd_status run_for_all(qd_txn *txn, const qd_sql_batch *batch, qd_error *err)
{
    qd_statement statement = {batch->for_all, batch->arguments, batch->argument_count, .row_width = batch->row_width};
    for (size_t first = 0; first < batch->row_count; first += statement.row_count) {
        statement.rows = batch->rows + first * batch->row_width;
        statement.row_count = rows_to_send(batch, first);
        QD_TRY(qd_sql_run(txn, &statement, err));
        for (size_t i = 0; batch->take && i < statement.row_count && qd_sql_has_row(txn); i++) {
            if (qd_column_int(txn, 0) != 0)
                QD_TRY(batch->take(txn, first + i, batch->state, err));
            QD_TRY(qd_sql_next_row(txn, err));
        }
    }
    return QD_OK;
}

qd_status qd_sql_run_batch(qd_txn *txn, const qd_sql_batch *batch, qd_error *err)
{
    if (txn->context->database->is_shared && batch->row_count > 1)
        return run_for_all(txn, batch, err);
    qd_sql_argument arguments[QD_SQL_MAX_ARGUMENTS];
    const qd_statement statement = {batch->for_one, arguments,
                                    .argument_count = batch->argument_count + batch->row_width};
    assert(statement.argument_count <= QD_COUNT(arguments));
    for (size_t i = 0; i < batch->argument_count; i++)
        arguments[i] = batch->arguments[i];
    for (size_t place = 0; place < batch->row_count; place++) {
        memcpy(arguments + batch->argument_count, batch->rows + place * batch->row_width,
               batch->row_width * sizeof *arguments);
        QD_TRY(qd_sql_run(txn, &statement, err));
        if (batch->take && qd_sql_has_row(txn))
            QD_TRY(batch->take(txn, place, batch->state, err));
    }
    return QD_OK;
}

int64_t qd_column_int(qd_txn *txn, int column)
{
    return txn->connection->driver->integer(txn->connection, column);
}

qd_status qd_column_view(qd_txn *txn, int column, qd_bytes *out, qd_error *err)
{
    return remember_failure(txn, txn->connection->driver->bytes(txn->connection, column, out, err), err);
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

qd_status qd_found_damage(const qd_txn *txn, const char *what, qd_error *err)
{
    const qd_store_options *options = &txn->context->options;
    qd_set_error(err, QD_INTERNAL, NULL,
                 "%s is damaged in the store; delete what quantd --verify lists and send it again, or restore a backup",
                 what);
    if (options->warn)
        options->warn(options->warn_state, err->detail);
    return qd_failure(err);
}
