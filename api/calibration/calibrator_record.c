#include "api/calibration/calibrator_record.h"

qd_status qd_check_not_frozen(const qd_stored_calibrator *stored, qd_error *err)
{
    if (stored->frozen)
        return qd_fail(err, QD_FROZEN, NULL, "is frozen; to change it, first call the session's /freeze?frozen=false");
    return QD_OK;
}

qd_status qd_check_not_empty(const qd_stored_calibrator *stored, const char *way_out, qd_error *err)
{
    if (stored->summary.count == 0)
        return qd_fail(err, QD_CONFLICT, NULL, "is empty, so it has no range; %s", way_out);
    return QD_OK;
}

static qd_status read_amaxs(qd_txn *txn, const qd_calibrator_query *query, qd_calibrator_record *record, qd_error *err)
{
    const qd_summary *summary = &record->stored.summary;
    QD_TRY(qd_store_read_history(txn, query->arena, query->session, record->name, &record->amaxs, err));
    size_t size = 0;
    if (__builtin_mul_overflow(summary->batches, qd_summary_groups(summary) * sizeof(float), &size) ||
        size != record->amaxs.size)
        return qd_fail(err, QD_INTERNAL, "amaxs", "the stored history is damaged; reset the calibrator");
    return QD_OK;
}

static qd_status open_record(qd_txn *txn, const qd_calibrator_query *query, const qd_record *record,
                             qd_calibrator_record *out, qd_error *err)
{
    *out = (qd_calibrator_record){.name = record->name, .version = record->version};
    const qd_bytes *state = query->depth >= QD_READ_SUMMARY ? &record->state : NULL;
    out->blob = state ? record->blob : 0;
    qd_status status = qd_calibrator_decode(query->arena, record->header, state, &out->stored, err);
    if (status == QD_OK && query->depth == QD_READ_AMAXS && out->stored.track_amax)
        status = read_amaxs(txn, query, out, err);
    return qd_about_calibrator(record->name, status, err);
}

static qd_status get_calibrator(qd_txn *txn, const qd_calibrator_query *query, const char *name,
                                qd_calibrator_record *out, qd_error *err)
{
    qd_record record;
    QD_TRY(qd_store_get_record(txn, query->arena, QD_RECORD_CALIBRATOR, query->session, name,
                               query->depth >= QD_READ_SUMMARY, &record, err));
    record.name = name;
    return open_record(txn, query, &record, out, err);
}

qd_status qd_find_calibrators(qd_txn *txn, const qd_calibrator_query *query, qd_calibrator_record *records,
                              size_t count, qd_error *err)
{
    qd_record *raw = QD_TRY_NEW(qd_arena_alloc(query->arena, count, sizeof *raw, err));
    for (size_t i = 0; i < count; i++) {
        raw[i].name = records[i].name;
        records[i] = (qd_calibrator_record){.name = raw[i].name};
    }
    const qd_status status = qd_store_find_records(txn, query->arena, QD_RECORD_CALIBRATOR, query->session,
                                                   query->depth >= QD_READ_SUMMARY, raw, count, err);
    for (size_t i = 0; status == QD_OK && i < count; i++)
        if (raw[i].version != 0)
            QD_TRY(open_record(txn, query, &raw[i], &records[i], err));
    return status == QD_NOT_FOUND ? QD_OK : status;
}

enum { SLICE_BYTES = 1 << 20 };

/* `sizes` must hold zeros. It is left so if the whole session fits in one slice, which saves a statement. */
static qd_status measure_calibrators(qd_txn *txn, qd_arena *arena, const char *session, const char *const *names,
                                     size_t count, size_t *sizes, qd_error *err)
{
    qd_session whole;
    const qd_status status = qd_store_get_session(txn, session, &whole, err);
    if (status != QD_OK)
        return status == QD_NOT_FOUND ? QD_OK : status;
    if (count == 1 || whole.stored_bytes - whole.receipt_bytes <= SLICE_BYTES)
        return QD_OK;
    qd_record *records = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *records, err));
    for (size_t i = 0; i < count; i++)
        records[i] = (qd_record){.name = names[i]};
    return qd_store_measure_records(txn, arena, QD_RECORD_CALIBRATOR, session, records, count, sizes, err);
}

qd_status qd_for_each_slice(qd_txn *txn, qd_arena *arena, const char *session, const char *const *names, size_t count,
                            qd_slice_work work, void *state, qd_error *err)
{
    size_t *sizes = QD_TRY_NEW(qd_arena_zeroed(arena, count, sizeof *sizes, err));
    QD_TRY(measure_calibrators(txn, arena, session, names, count, sizes, err));
    for (size_t first = 0, length = 0; first < count; first += length) {
        size_t bytes = 0;
        for (length = 0; first + length < count && bytes < SLICE_BYTES; length++)
            bytes += sizes[first + length];
        qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(arena, err));
        qd_calibrator_record *records = QD_TRY_NEW(qd_arena_alloc(scratch, length, sizeof *records, err));
        for (size_t i = 0; i < length; i++)
            records[i].name = names[first + i];
        QD_TRY(
            qd_find_calibrators(txn, &(qd_calibrator_query){scratch, session, QD_READ_SUMMARY}, records, length, err));
        QD_TRY(work(txn, scratch, records, first, length, state, err));
    }
    return QD_OK;
}

qd_status qd_lease_calibrator(qd_lease *lease, qd_arena *arena, const char *session, const char *name,
                              qd_calibrator_record *out, qd_error *err)
{
    qd_record record;
    QD_TRY(qd_store_lease_record(lease, arena, QD_RECORD_CALIBRATOR, session, name, true, &record, err));
    return open_record(NULL, &(qd_calibrator_query){arena, session, QD_READ_SUMMARY}, &record, out, err);
}

qd_status qd_put_calibrators(qd_txn *txn, qd_arena *arena, const char *session, qd_calibrator_record *records,
                             size_t count, qd_error *err)
{
    qd_record *raw = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *raw, err));
    for (size_t i = 0; i < count; i++) {
        raw[i] = (qd_record){.name = records[i].name, .blob = records[i].blob};
        QD_TRY(qd_calibrator_encode(arena, &records[i].stored, &raw[i].header, &raw[i].state, err));
    }
    QD_TRY(qd_store_put_records(txn, arena, QD_RECORD_CALIBRATOR, session, raw, count, err));
    for (size_t i = 0; i < count; i++)
        records[i].version = raw[i].version;
    return QD_OK;
}

qd_status qd_list_calibrators(qd_txn *txn, const qd_calibrator_query *query, const char *name, qd_calibrator_list *out,
                              qd_error *err)
{
    qd_record *records = NULL;
    out->count = 1;
    if (!name)
        QD_TRY(qd_store_list_records(txn, query->arena, QD_RECORD_CALIBRATOR, query->session,
                                     query->depth >= QD_READ_SUMMARY, &records, &out->count, err));
    out->items = QD_TRY_NEW(qd_arena_alloc(query->arena, out->count, sizeof *out->items, err));
    if (name)
        return get_calibrator(txn, query, name, out->items, err);
    for (size_t i = 0; i < out->count; i++)
        QD_TRY(open_record(txn, query, &records[i], &out->items[i], err));
    return QD_OK;
}

typedef struct snapshot {
    qd_calibrator_query query;
    const char *name;
    qd_calibrator_list *out;
} snapshot;

static qd_status read_snapshot(qd_txn *txn, void *state, qd_error *err)
{
    const snapshot *wanted = state;
    QD_TRY(qd_store_use_session(txn, wanted->query.session, err));
    return qd_list_calibrators(txn, &wanted->query, wanted->name, wanted->out, err);
}

qd_status qd_read_calibrators(qd_call *call, const char *session, const char *name, qd_depth depth,
                              qd_calibrator_list *out, qd_error *err)
{
    snapshot wanted = {{call->context.arena, session, depth}, name, out};
    return qd_store_read(call->service->store, read_snapshot, &wanted, err);
}

static qd_status read_named(qd_txn *txn, void *state, qd_error *err)
{
    const snapshot *wanted = state;
    return qd_find_calibrators(txn, &wanted->query, wanted->out->items, wanted->out->count, err);
}

qd_status qd_read_named_calibrators(qd_call *call, const char *session, qd_depth depth, qd_calibrator_record *records,
                                    size_t count, qd_error *err)
{
    snapshot wanted = {{call->context.arena, session, depth}, NULL, &(qd_calibrator_list){records, count}};
    return qd_store_read(call->service->store, read_named, &wanted, err);
}
