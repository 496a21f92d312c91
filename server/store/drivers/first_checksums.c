/* The part of the migration to version 2 that SQL cannot do: computing the checksums of what is already stored. Each
 * row is fetched by a statement of its own, because a write ends the rows of the statement before it, and because
 * PostgreSQL would send a whole table at once. */
#include <string.h>

#include "api/limits.h"
#include "server/store/drivers/checksums.h"
#include "server/store/drivers/driver.h"

static qd_status damaged_tables(qd_error *err)
{
    return qd_fail(err, QD_UNAVAILABLE, NULL, "the store's tables are damaged; restore a backup");
}

static qd_status add_to_chunks(qd_sql_connection *connection, qd_error *err)
{
    const qd_driver *driver = connection->driver;
    for (int64_t blob = 0, number = 0;;) {
        QD_TRY(QD_RUN(
            connection, err,
            "SELECT blob, number, bytes FROM chunks WHERE (blob, number) > ($1, $2) ORDER BY blob, number LIMIT 1",
            qd_sql_int(blob), qd_sql_int(number)));
        if (!connection->has_row)
            return QD_OK;
        blob = driver->integer(connection, 0);
        number = driver->integer(connection, 1);
        qd_bytes bytes;
        QD_TRY(driver->bytes(connection, 2, &bytes, err));
        QD_TRY(QD_RUN(connection, err, "INSERT INTO migrated_checksums (blob, number, checksum) VALUES ($1, $2, $3)",
                      qd_sql_int(blob), qd_sql_int(number), qd_sql_int(qd_chunk_checksum(blob, number, bytes))));
    }
}

static qd_status add_to_records(qd_sql_connection *connection, qd_error *err)
{
    const qd_driver *driver = connection->driver;
    char name[QD_MAX_NAME_BYTES + 1] = "";
    for (qd_record_identity record = {0};;) {
        QD_TRY(QD_RUN(connection, err,
                      "SELECT session, kind, name, blob, header, state FROM records "
                      "WHERE (session, kind, name) > ($1, $2, $3) ORDER BY session, kind, name LIMIT 1",
                      qd_sql_int(record.session), qd_sql_int(record.kind), qd_sql_text(name)));
        if (!connection->has_row)
            return QD_OK;
        record = (qd_record_identity){driver->integer(connection, 0), driver->integer(connection, 1),
                                      .blob = driver->integer(connection, 3)};
        qd_bytes header, state;
        QD_TRY(driver->bytes(connection, 2, &record.name, err));
        QD_TRY(driver->bytes(connection, 4, &header, err));
        QD_TRY(driver->bytes(connection, 5, &state, err));
        if (record.name.size > QD_MAX_NAME_BYTES)
            return damaged_tables(err);
        memcpy(name, record.name.data, record.name.size);
        name[record.name.size] = '\0';
        /* The last condition makes a damaged index end the walk, which could otherwise meet the same row for ever. */
        QD_TRY(QD_RUN(connection, err,
                      "UPDATE records SET header_checksum = $4, state_checksum = $5 "
                      "WHERE session = $1 AND kind = $2 AND name = $3 AND header_checksum = 0",
                      qd_sql_int(record.session), qd_sql_int(record.kind), qd_sql_text(name),
                      qd_sql_int(qd_record_checksum(record, header)), qd_sql_int(qd_record_checksum(record, state))));
        if (connection->changed_rows != 1)
            return damaged_tables(err);
    }
}

qd_status qd_add_first_checksums(qd_sql_connection *connection, qd_error *err)
{
    QD_TRY(add_to_chunks(connection, err));
    return add_to_records(connection, err);
}
