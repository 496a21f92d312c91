#include "server/store/schema.h"

/* The databases differ only in how they spell a 64-bit integer, text that sorts by its bytes, and bytes.
 * Large columns come last, so that SQLite reaches the others without reading them. */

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

#define HOLDS_TABLE(TABLE, INTEGER)                                                                                    \
    "CREATE " TABLE " holds ("                                                                                         \
    "  blob " INTEGER " NOT NULL,"                                                                                     \
    "  hold " INTEGER " NOT NULL,"                                                                                     \
    "  expires_ms " INTEGER " NOT NULL,"                                                                               \
    "  PRIMARY KEY (blob, hold));"                                                                                     \
    "CREATE INDEX holds_by_owner ON holds (hold);"

const qd_migration qd_migrations[QD_SCHEMA_VERSION] = {
    {
        .sqlite = FIRST_TABLES("INTEGER", "TEXT", "BLOB")
                  "CREATE TABLE ids (ceiling INTEGER NOT NULL);"
                  "INSERT INTO ids VALUES (0);",
        .postgres = FIRST_TABLES("bigint", "text COLLATE \"C\"", "bytea")
                    HOLDS_TABLE("TABLE", "bigint")
                    "CREATE SEQUENCE ids INCREMENT BY 64;"
                    /* With an index, or a column that could need one, even TRUNCATE would want space. */
                    "CREATE TABLE reserve (filler bigint NOT NULL) WITH (fillfactor = 10);"
                    /* These rows change often, and a new version that fits in its page needs no new space. */
                    "ALTER TABLE sessions SET (fillfactor = 70);"
                    "ALTER TABLE records SET (fillfactor = 70);"
                    "ALTER TABLE blobs SET (fillfactor = 70);"
                    /* Codes hardly compress, and trying is several times slower. */
                    "ALTER TABLE chunks ALTER bytes SET STORAGE EXTERNAL;",
    },
};
// clang-format on

/* Where one process owns the store, holds need no disk, and end with it. */
const char qd_sqlite_temporary_tables[] = HOLDS_TABLE("TEMPORARY TABLE", "INTEGER");
