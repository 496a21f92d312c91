#include "server/store/verify.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "api/limits.h"
#include "api/store.h"
#include "server/store/drivers/checksums.h"

enum { FIRST_VERSION_WITH_CHECKSUMS = 2, LINE_BYTES = 1024 };

/* Each row is fetched by a statement of its own, because PostgreSQL would send a whole table at once. */
typedef struct walk {
    qd_sql_connection *connection;
    qd_verification *found;
    int64_t now_ms;
    char first_damage[LINE_BYTES];
} walk;

typedef struct record_place {
    int64_t session, kind;
    char name[QD_MAX_NAME_BYTES + 1];
    char session_name[QD_MAX_SESSION_BYTES + 1];
} record_place;

__attribute__((format(printf, 2, 3))) static void report(walk *current, const char *format, ...)
{
    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    /* A name may hold a newline, or a terminal's control codes. */
    for (char *letter = line; *letter; letter++)
        if ((unsigned char)*letter < ' ')
            *letter = ' ';
    if (current->found->damaged++ == 0)
        memcpy(current->first_damage, line, strlen(line) + 1);
    if (current->found->report)
        current->found->report(line);
}

static int64_t integer(const walk *current, int column)
{
    return current->connection->driver->integer(current->connection, column);
}

static qd_status view(const walk *current, int column, qd_bytes *out, qd_error *err)
{
    return current->connection->driver->bytes(current->connection, column, out, err);
}

static qd_status copy_text(const walk *current, int column, char *out, size_t capacity, qd_error *err)
{
    qd_bytes text;
    QD_TRY(view(current, column, &text, err));
    snprintf(out, capacity, "%.*s", (int)qd_min_size(text.size, capacity), (const char *)text.data);
    return QD_OK;
}

/* The checksums cover what rows hold. This covers the pages and indexes that lead to them. */
static qd_status check_structure(walk *current, qd_error *err)
{
    char verdict[256];
    QD_TRY(qd_run_plain(current->connection, "PRAGMA integrity_check(1)", err));
    QD_TRY(copy_text(current, 0, verdict, sizeof verdict, err));
    if (strcmp(verdict, "ok") != 0)
        report(current, "the file's structure (%s)", verdict);
    return QD_OK;
}

/* A chunk that is lost altogether shows in the sum of the sizes. */
static qd_status check_blob(walk *current, int64_t blob, int64_t size, bool *is_sound, qd_error *err)
{
    for (int64_t number = INT64_MIN; *is_sound;) {
        QD_TRY(QD_RUN(current->connection, err,
                      "SELECT number, bytes, " QD_STORED_CHUNK_CHECKSUM
                      " FROM chunks WHERE blob = $1 AND number > $2 ORDER BY number LIMIT 1",
                      qd_sql_int(blob), qd_sql_int(number)));
        if (!current->connection->has_row)
            break;
        qd_bytes bytes;
        QD_TRY(view(current, 1, &bytes, err));
        *is_sound =
            integer(current, 0) > number && qd_chunk_checksum(blob, integer(current, 0), bytes) == integer(current, 2);
        number = integer(current, 0);
        size -= (int64_t)bytes.size;
        current->found->bytes += bytes.size;
    }
    *is_sound &= size == 0;
    return QD_OK;
}

static qd_status check_record(walk *current, const record_place *place, bool *is_sound, qd_error *err)
{
    QD_TRY(QD_RUN(current->connection, err,
                  "SELECT blob, size, header, state, header_checksum, state_checksum FROM records "
                  "WHERE session = $1 AND kind = $2 AND name = $3",
                  qd_sql_int(place->session), qd_sql_int(place->kind), qd_sql_text(place->name)));
    if (!current->connection->has_row)
        return QD_OK;
    const qd_record_identity record = {place->session, place->kind, qd_sql_text(place->name).bytes,
                                       integer(current, 0)};
    qd_bytes header, state;
    QD_TRY(view(current, 2, &header, err));
    QD_TRY(view(current, 3, &state, err));
    const int64_t size = integer(current, 1), own_size = (int64_t)(record.name.size + header.size + state.size);
    current->found->bytes += (uint64_t)own_size;
    *is_sound = size >= own_size && qd_record_checksum(record, header) == integer(current, 4) &&
                qd_record_checksum(record, state) == integer(current, 5);
    return *is_sound ? check_blob(current, record.blob, size - own_size, is_sound, err) : QD_OK;
}

static bool follows(const record_place *place, const record_place *earlier)
{
    if (place->session != earlier->session)
        return place->session > earlier->session;
    return place->kind != earlier->kind ? place->kind > earlier->kind : strcmp(place->name, earlier->name) > 0;
}

/* Moves `place` to the next record. Its session is 0 after the last. */
static qd_status next_record(walk *current, record_place *place, qd_error *err)
{
    const record_place earlier = *place;
    QD_TRY(QD_RUN(current->connection, err,
                  "SELECT session, kind, name, (SELECT name FROM sessions WHERE id = records.session) AS owner "
                  "FROM records "
                  "WHERE (session, kind, name) > ($1, $2, $3) ORDER BY session, kind, name LIMIT 1",
                  qd_sql_int(earlier.session), qd_sql_int(earlier.kind), qd_sql_text(earlier.name)));
    *place = (record_place){0};
    if (!current->connection->has_row)
        return QD_OK;
    place->session = integer(current, 0);
    place->kind = integer(current, 1);
    QD_TRY(copy_text(current, 2, place->name, sizeof place->name, err));
    QD_TRY(copy_text(current, 3, place->session_name, sizeof place->session_name, err));
    if (!follows(place, &earlier)) {
        report(current, "the index of the records");
        place->session = 0;
    }
    return QD_OK;
}

static qd_status check_records(walk *current, qd_error *err)
{
    for (record_place place = {0};;) {
        QD_TRY(next_record(current, &place, err));
        if (place.session == 0)
            return QD_OK;
        if (!place.session_name[0])
            continue; /* The session has been deleted, and the sweep will remove this record. */
        bool is_sound = false;
        const qd_status status = check_record(current, &place, &is_sound, err);
        /* SQLite can go on after a row that it cannot read, so that every damaged record is named. */
        if (status != QD_OK && (status != QD_UNAVAILABLE || current->connection->database->is_shared))
            return status;
        current->found->records++;
        if (status != QD_OK || !is_sound)
            report(current, "%s '%s' of session '%s'", place.kind == QD_RECORD_WEIGHT ? "weight" : "calibrator",
                   place.name, place.session_name);
    }
}

static qd_status check_receipts(walk *current, qd_error *err)
{
    for (int64_t id = 0;;) {
        QD_TRY(QD_RUN(current->connection, err,
                      "SELECT id, session, status, key, content_type, fingerprint, body, checksum, "
                      "(SELECT name FROM sessions WHERE sessions.id = receipts.session), expires_ms FROM receipts "
                      "WHERE id > $1 AND checksum IS NOT NULL ORDER BY id LIMIT 1",
                      qd_sql_int(id)));
        if (!current->connection->has_row || integer(current, 0) <= id)
            return QD_OK;
        id = integer(current, 0);
        qd_receipt_row receipt = {.session = integer(current, 1), .status = integer(current, 2)};
        char session[QD_MAX_SESSION_BYTES + 1];
        QD_TRY(view(current, 3, &receipt.key, err));
        QD_TRY(view(current, 4, &receipt.content_type, err));
        QD_TRY(view(current, 5, &receipt.fingerprint, err));
        QD_TRY(view(current, 6, &receipt.body, err));
        QD_TRY(copy_text(current, 8, session, sizeof session, err));
        if (!session[0] || integer(current, 9) <= current->now_ms)
            continue;
        current->found->receipts++;
        current->found->bytes += receipt.body.size;
        if (qd_receipt_checksum(&receipt) != integer(current, 7))
            report(current, "a receipt of session '%s', until it expires", session);
    }
}

static qd_status check_snapshot(walk *current, qd_error *err)
{
    qd_sql_connection *connection = current->connection;
    const bool is_sqlite = !connection->database->is_shared;
    connection->access = QD_ACCESS_READ;
    QD_TRY(connection->driver->begin(connection, &current->now_ms, err));
    QD_TRY(qd_run_plain(connection, is_sqlite ? "PRAGMA user_version" : "SELECT version FROM quantd_schema", err));
    const int64_t version = integer(current, 0);
    if (version > QD_SCHEMA_VERSION)
        return qd_fail(err, QD_CONFLICT, NULL, "the store was written by a newer quantd; use that one");
    current->found->has_checksums = version >= FIRST_VERSION_WITH_CHECKSUMS;
    if (is_sqlite)
        QD_TRY(check_structure(current, err));
    if (!current->found->has_checksums)
        return QD_OK;
    QD_TRY(check_records(current, err));
    return check_receipts(current, err);
}

qd_status qd_verify(qd_database *database, qd_verification *verification, qd_error *err)
{
    walk current = {.found = verification};
    if (qd_connect(database, false, &current.connection, err) != QD_OK)
        return qd_failure(err);
    const qd_status status = check_snapshot(&current, err);
    qd_disconnect(&current.connection);
    if (status != QD_OK || verification->damaged == 0)
        return status;
    return qd_fail(err, QD_INTERNAL, NULL,
                   "the store is damaged (items: %" PRIu64
                   "; the first is %.200s); delete what --verify lists and send "
                   "it again, or restore an earlier backup",
                   verification->damaged, current.first_damage);
}
