#include "server/store/transactions/pending_records.h"

#include <search.h>

#include "server/store/drivers/checksums.h"

/* Pending rows are outside the memory budget, so a transaction copies no more than this. */
enum { MOST_PENDING_BYTES = 2 << 20 };

/* An item of the tree. `key` comes first, so that a bare row can be compared with it. */
typedef struct qd_record_slot {
    qd_record_row key;
    const qd_record_row *row; /* NULL if nothing is pending for the key. */
    struct qd_record_slot *next;
} slot;

struct qd_record_change {
    slot *slot;
    const qd_record_row *replaced;
    const qd_record_change *earlier;
};

static int compare(const void *left, const void *right)
{
    const qd_record_row *a = left, *b = right;
    if (a->session != b->session)
        return a->session < b->session ? -1 : 1;
    return a->kind != b->kind ? (int)a->kind - (int)b->kind : strcmp(a->record.name, b->record.name);
}

static slot *find_slot(const qd_txn *txn, const qd_record_row *key)
{
    slot *const *found = tfind(key, &txn->pending.tree, compare);
    return found ? *found : NULL;
}

const qd_record_row *qd_find_pending_record(const qd_txn *txn, qd_record_kind kind, const char *name)
{
    const slot *found = find_slot(txn, &(qd_record_row){txn->session.id, kind, .record.name = name});
    return found ? found->row : NULL;
}

static qd_status change(qd_pending_records *pending, slot *changed, const qd_record_row *row, qd_error *err)
{
    qd_record_change *entry = QD_TRY_NEW(qd_arena_alloc(pending->arena, 1, sizeof *entry, err));
    *entry = (qd_record_change){changed, changed->row, pending->last_change};
    pending->last_change = entry;
    changed->row = row;
    return QD_OK;
}

void qd_undo_pending_records(qd_txn *txn, const qd_record_change *last_kept)
{
    for (qd_pending_records *pending = &txn->pending; pending->last_change != last_kept;
         pending->last_change = pending->last_change->earlier)
        pending->last_change->slot->row = pending->last_change->replaced;
}

static qd_status drop(qd_txn *txn, const qd_record_row *key, qd_error *err)
{
    slot *found = find_slot(txn, key);
    return found && found->row ? change(&txn->pending, found, NULL, err) : QD_OK;
}

static qd_status add_slot(qd_pending_records *pending, const qd_record_row *key, slot **out, qd_error *err)
{
    const char *name = QD_TRY_NEW(qd_arena_text(pending->arena, key->record.name, strlen(key->record.name), err));
    *out = QD_TRY_NEW(qd_arena_alloc(pending->arena, 1, sizeof **out, err));
    **out = (slot){{key->session, key->kind, .record.name = name}, NULL, NULL};
    if (!tsearch(*out, &pending->tree, compare))
        return qd_store_out_of_memory(err);
    *(pending->last_slot ? &pending->last_slot->next : &pending->first_slot) = *out;
    pending->last_slot = *out;
    pending->slot_count++;
    return QD_OK;
}

static qd_status keep(qd_txn *txn, const qd_record_row *row, qd_error *err)
{
    qd_pending_records *pending = &txn->pending;
    if (!pending->arena)
        pending->arena = QD_TRY_NEW(qd_arena_new(NULL, err));
    slot *found = find_slot(txn, row);
    if (!found)
        QD_TRY(add_slot(pending, row, &found, err));
    qd_record_row *copy = QD_TRY_NEW(qd_arena_copy(pending->arena, row, 1, sizeof *row, err));
    qd_record *record = &copy->record;
    record->name = found->key.record.name;
    record->header.data = QD_TRY_NEW(qd_arena_copy(pending->arena, record->header.data, record->header.size, 1, err));
    record->state.data = QD_TRY_NEW(qd_arena_copy(pending->arena, record->state.data, record->state.size, 1, err));
    return change(pending, found, copy, err);
}

enum { COLUMNS = 10 };

static void put_columns(const qd_record_row *row, qd_sql_argument *out)
{
    const qd_record *record = &row->record;
    const qd_sql_argument name = qd_sql_text(record->name);
    const qd_record_identity identity = {row->session, row->kind, name.bytes, record->blob};
    const qd_sql_argument columns[COLUMNS] = {qd_sql_int(row->session),
                                              qd_sql_int(row->kind),
                                              name,
                                              qd_sql_int(record->version),
                                              qd_sql_int(record->blob),
                                              qd_sql_int(row->size),
                                              qd_sql_bytes(record->header),
                                              qd_sql_bytes(record->state),
                                              qd_sql_int(qd_record_checksum(identity, record->header)),
                                              qd_sql_int(qd_record_checksum(identity, record->state))};
    memcpy(out, columns, sizeof columns);
}

#define INSERT_RECORDS(rows)                                                                                           \
    "INSERT INTO records (session, kind, name, version, blob, size, header, state, header_checksum, "                  \
    "state_checksum) " rows                                                                                            \
    " ON CONFLICT (session, kind, name) DO UPDATE SET version = excluded.version, blob = excluded.blob, "              \
    "size = excluded.size, header = excluded.header, state = excluded.state, "                                         \
    "header_checksum = excluded.header_checksum, state_checksum = excluded.state_checksum"

static qd_status insert(qd_txn *txn, const qd_sql_argument *columns, size_t count, qd_error *err)
{
    const qd_sql_batch batch = {INSERT_RECORDS("VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"),
                                INSERT_RECORDS("SELECT * FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"),
                                .rows = columns, count, COLUMNS};
    return qd_sql_run_batch(txn, &batch, err);
}

qd_status qd_write_records(qd_txn *txn, qd_arena *arena, const qd_record_row *rows, size_t count, qd_error *err)
{
    size_t bytes = count * (sizeof *rows + sizeof(qd_record_change));
    for (size_t i = 0; i < count; i++)
        bytes += rows[i].record.header.size + rows[i].record.state.size;
    if (txn->pending.bytes + bytes <= MOST_PENDING_BYTES) {
        txn->pending.bytes += bytes;
        for (size_t i = 0; i < count; i++)
            QD_TRY(keep(txn, &rows[i], err));
        return QD_OK;
    }
    qd_sql_argument *columns = QD_TRY_NEW(qd_arena_alloc(arena, count, COLUMNS * sizeof *columns, err));
    for (size_t i = 0; i < count; i++) {
        put_columns(&rows[i], &columns[i * COLUMNS]);
        QD_TRY(drop(txn, &rows[i], err));
    }
    return insert(txn, columns, count, err);
}

qd_status qd_settle_pending_record(qd_txn *txn, qd_record_kind kind, const char *name, qd_error *err)
{
    const qd_record_row *row = qd_find_pending_record(txn, kind, name);
    if (!row)
        return QD_OK;
    qd_sql_argument columns[COLUMNS];
    put_columns(row, columns);
    QD_TRY(insert(txn, columns, 1, err));
    return drop(txn, row, err);
}

qd_status qd_save_pending_records(qd_txn *txn, qd_error *err)
{
    if (txn->pending.slot_count == 0)
        return QD_OK;
    qd_sql_argument *columns = malloc(txn->pending.slot_count * COLUMNS * sizeof *columns);
    if (!columns)
        return qd_store_out_of_memory(err);
    size_t count = 0;
    for (const slot *each = txn->pending.first_slot; each; each = each->next)
        if (each->row)
            put_columns(each->row, &columns[count++ * COLUMNS]);
    const qd_status status = insert(txn, columns, count, err);
    free(columns);
    return status;
}

static void leave_to_arena(void *item)
{
    (void)item;
}

void qd_free_pending_records(qd_txn *txn)
{
    tdestroy(txn->pending.tree, leave_to_arena);
    qd_arena_free(txn->pending.arena);
    txn->pending = (qd_pending_records){0};
}
