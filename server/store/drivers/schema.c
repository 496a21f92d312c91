#include "server/store/drivers/driver.h"

/* The tables that both databases have. The macro's arguments are a database's names for three types: a 64-bit integer,
 * text that sorts by its bytes, and raw bytes. Large columns come last, so that SQLite can read the other columns
 * without reading those. */

// clang-format off
#define FIRST_TABLES(INTEGER, TEXT, BYTES)                                                                             \
    "CREATE TABLE sessions ("                                                                                          \
    "  id " INTEGER " PRIMARY KEY,"                                                                                    \
    "  name " TEXT " UNIQUE,"                                                                                          \
    "  created_ms " INTEGER " NOT NULL,"                                                                               \
    "  ttl_seconds " INTEGER " NOT NULL,"                                                                              \
    "  expires_ms " INTEGER " NOT NULL,"                                                                               \
    "  calibrators " INTEGER " NOT NULL,"                                                                              \
    "  weights " INTEGER " NOT NULL,"                                                                                  \
    "  size " INTEGER " NOT NULL);"                                                                                    \
    "CREATE INDEX sessions_by_expiry ON sessions (expires_ms) WHERE expires_ms > 0;"                                   \
    "CREATE TABLE records ("                                                                                           \
    "  session " INTEGER " NOT NULL,"                                                                                  \
    "  kind " INTEGER " NOT NULL,"                                                                                     \
    "  name " TEXT " NOT NULL,"                                                                                        \
    "  version " INTEGER " NOT NULL,"                                                                                  \
    "  blob " INTEGER " NOT NULL,"                                                                                     \
    "  size " INTEGER " NOT NULL,"                                                                                     \
    "  header " BYTES " NOT NULL,"                                                                                     \
    "  state " BYTES " NOT NULL,"                                                                                      \
    "  PRIMARY KEY (session, kind, name));"                                                                            \
    "CREATE TABLE blobs ("                                                                                             \
    "  id " INTEGER " PRIMARY KEY,"                                                                                    \
    "  stage " INTEGER " NOT NULL,"                                                                                    \
    "  records " INTEGER " NOT NULL,"                                                                                  \
    "  size " INTEGER " NOT NULL);"                                                                                    \
    "CREATE INDEX loose_blobs ON blobs (id) WHERE records = 0;"                                                        \
    "CREATE TABLE chunks ("                                                                                            \
    "  blob " INTEGER " NOT NULL,"                                                                                     \
    "  number " INTEGER " NOT NULL,"                                                                                   \
    "  bytes " BYTES " NOT NULL,"                                                                                      \
    "  PRIMARY KEY (blob, number));"                                                                                   \
    "CREATE TABLE receipts ("                                                                                          \
    "  id " INTEGER " PRIMARY KEY,"                                                                                    \
    "  session " INTEGER " NOT NULL,"                                                                                  \
    "  key " BYTES " NOT NULL,"                                                                                        \
    "  expires_ms " INTEGER " NOT NULL,"                                                                               \
    "  size " INTEGER " NOT NULL,"                                                                                     \
    "  status " INTEGER " NOT NULL,"                                                                                   \
    "  content_type " TEXT " NOT NULL,"                                                                                \
    "  fingerprint " BYTES " NOT NULL,"                                                                                \
    "  body " BYTES " NOT NULL,"                                                                                       \
    "  UNIQUE (session, key));"                                                                                        \
    "CREATE INDEX receipts_by_expiry ON receipts (expires_ms);"                                                        \
    "CREATE TABLE totals ("                                                                                            \
    "  shard " INTEGER " PRIMARY KEY,"                                                                                 \
    "  sessions " INTEGER " NOT NULL,"                                                                                 \
    "  size " INTEGER " NOT NULL);"

/* The table `holds` stores leases, and its column `hold` is a lease's id. Renaming them would take a migration. */
#define LEASES_TABLE(TABLE, INTEGER)                                                                                   \
    "CREATE " TABLE " holds ("                                                                                         \
    "  blob " INTEGER " NOT NULL,"                                                                                     \
    "  hold " INTEGER " NOT NULL,"                                                                                     \
    "  expires_ms " INTEGER " NOT NULL,"                                                                               \
    "  PRIMARY KEY (blob, hold));"                                                                                     \
    "CREATE INDEX holds_by_owner ON holds (hold);"

/* Version 2 adds checksums. Filling a column of `chunks` would make SQLite write the whole store again, so the chunks
 * from before keep a NULL there, and have their checksums in `migrated_checksums`. The receipts from before get none,
 * since they soon expire. */
#define CHECKSUMS(INTEGER)                                                                                             \
    "ALTER TABLE records ADD header_checksum " INTEGER " NOT NULL DEFAULT 0;"                                          \
    "ALTER TABLE records ADD state_checksum " INTEGER " NOT NULL DEFAULT 0;"                                           \
    "ALTER TABLE chunks ADD checksum " INTEGER ";"                                                                     \
    "ALTER TABLE receipts ADD checksum " INTEGER ";"                                                                   \
    "CREATE TABLE migrated_checksums ("                                                                                \
    "  blob " INTEGER " NOT NULL,"                                                                                     \
    "  number " INTEGER " NOT NULL,"                                                                                   \
    "  checksum " INTEGER " NOT NULL,"                                                                                 \
    "  PRIMARY KEY (blob, number));"

/* Version 2 also counts how much of each `size` is receipts. */
#define RECEIPT_SIZES(INTEGER)                                                                                         \
    "ALTER TABLE sessions ADD receipt_size " INTEGER " NOT NULL DEFAULT 0;"                                            \
    "ALTER TABLE totals ADD receipt_size " INTEGER " NOT NULL DEFAULT 0;"                                              \
    "UPDATE sessions SET receipt_size = (SELECT sum(size) FROM receipts WHERE session = sessions.id)"                  \
    "  WHERE id IN (SELECT session FROM receipts);"                                                                    \
    "UPDATE totals SET receipt_size = (SELECT coalesce(sum(receipt_size), 0) FROM sessions WHERE name IS NOT NULL)"    \
    "  WHERE shard = (SELECT min(shard) FROM totals);"

const qd_migration qd_migrations[QD_SCHEMA_VERSION] = {
    {
        .sqlite = FIRST_TABLES("INTEGER", "TEXT", "BLOB")
                  "CREATE TABLE ids (ceiling INTEGER NOT NULL);"
                  "INSERT INTO ids VALUES (0);",
        .postgres = FIRST_TABLES("bigint", "text COLLATE \"C\"", "bytea")
                    LEASES_TABLE("TABLE", "bigint")
                    "CREATE SEQUENCE ids INCREMENT BY 64;"
                    /* `reserve` takes up space that is released on a full disk. It has no index and no variable-length
                     * column, because with either even TRUNCATE would need free space. */
                    "CREATE TABLE reserve (filler bigint NOT NULL) WITH (fillfactor = 10);"
                    /* These rows change often. Spare room in each page lets an update fit without new disk space. */
                    "ALTER TABLE sessions SET (fillfactor = 70);"
                    "ALTER TABLE records SET (fillfactor = 70);"
                    "ALTER TABLE blobs SET (fillfactor = 70);"
                    /* EXTERNAL turns compression off: codes hardly compress, and trying is several times slower. */
                    "ALTER TABLE chunks ALTER bytes SET STORAGE EXTERNAL;",
    },
    {
        .sqlite = CHECKSUMS("INTEGER") RECEIPT_SIZES("INTEGER"),
        .postgres = CHECKSUMS("bigint") RECEIPT_SIZES("bigint")
                    /* An older replica that is still connected must fail, or its rows would look damaged. */
                    "ALTER TABLE records ALTER header_checksum DROP DEFAULT, ALTER state_checksum DROP DEFAULT;"
                    "ALTER TABLE chunks ADD CONSTRAINT has_checksum CHECK (checksum IS NOT NULL) NOT VALID;",
        .finish = qd_add_first_checksums,
    },
};
// clang-format on

/* Only one process uses a SQLite store, so its leases can stay in memory and end with that process. */
const char qd_sqlite_temporary_tables[] = LEASES_TABLE("TEMPORARY TABLE", "INTEGER");
