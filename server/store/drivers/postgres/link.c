#include "server/store/drivers/postgres/link.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/store/drivers/postgres/arguments.h"

/* The timeouts keep a call from waiting for ever. Sequential scans are off because every lookup has an index, and a
 * scan planned while a table was small would stay in use after it grew. synchronous_commit is turned on if the server
 * has it off, or a crash could lose a commit that a client was told of. */
static const char session_settings[] =
    "SET search_path = quantd; SET client_min_messages = error;"
    "SET lock_timeout = '20s'; SET statement_timeout = '30s'; SET idle_in_transaction_session_timeout = '30s';"
    "SET enable_seqscan = off; SET jit = off;"
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static qd_status failure(qd_postgres_link *link, qd_error *err)
{
    const char *code = PQresultErrorField(link->result, PG_DIAG_SQLSTATE);
    const char *cause = PQresultErrorField(link->result, PG_DIAG_MESSAGE_PRIMARY);
    if (!cause)
        cause = PQerrorMessage(link->handle);
    const int length = (int)strcspn(cause, "\n");
    /* 25006 means that the server has become a read-only standby. That counts as a lost connection, because connecting
     * again may reach the new primary. */
    if (!code || PQstatus(link->handle) != CONNECTION_OK || starts_with(code, "08") || starts_with(code, "57P") ||
        starts_with(code, "25006")) {
        link->base.is_lost = true;
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the connection to PostgreSQL was lost (%.*s); try again shortly",
                       length, cause);
    }
    if (starts_with(code, "53100")) {
        link->was_full = true;
        return qd_store_disk_full(err);
    }
    if (starts_with(code, "22021"))
        return qd_fail(err, QD_INVALID, NULL, "a name is not valid UTF-8; percent-encode its UTF-8 bytes");
    if (starts_with(code, "55P03") || starts_with(code, "40"))
        return qd_fail(err, QD_BUSY, NULL, "another call holds what this one needs (%.*s); try again", length, cause);
    if (starts_with(code, "22") || starts_with(code, "23"))
        return qd_fail(err, QD_INTERNAL, NULL, "PostgreSQL refused a statement: %.*s", length, cause);
    return qd_fail(err, QD_UNAVAILABLE, NULL, "PostgreSQL could not do its part (%.*s); see its log", length, cause);
}

void qd_postgres_clear(qd_postgres_link *link)
{
    PQclear(link->result);
    link->result = NULL;
    link->base.has_row = false;
}

/* Waits with poll and a timeout, because TCP's own timeouts never fire for a frozen server whose kernel still
 * answers. */
static qd_status await_result(qd_postgres_link *link, qd_error *err)
{
    for (int unsent = PQflush(link->handle); PQisBusy(link->handle); unsent = PQflush(link->handle)) {
        if (unsent < 0)
            return failure(link, err);
        struct pollfd socket = {.fd = PQsocket(link->handle), .events = unsent ? POLLIN | POLLOUT : POLLIN};
        const int ready = poll(&socket, 1, link->timeout_ms);
        if (ready == 0 || (ready < 0 && errno != EINTR))
            return qd_fail(err, QD_UNAVAILABLE, NULL, "PostgreSQL has not answered for %d seconds; try again shortly",
                           link->timeout_ms / 1000);
        if (!PQconsumeInput(link->handle))
            return failure(link, err);
    }
    return QD_OK;
}

/* Reads all the results of what was sent, and keeps the last. A failed statement ends a script, so an error is last. */
static qd_status receive(qd_postgres_link *link, bool was_sent, qd_error *err)
{
    qd_postgres_clear(link);
    while (was_sent) {
        if (await_result(link, err) != QD_OK) {
            link->base.is_lost = true;
            return qd_failure(err);
        }
        PGresult *result = PQgetResult(link->handle);
        if (!result)
            break;
        PQclear(link->result);
        link->result = result;
    }
    const ExecStatusType status = PQresultStatus(link->result);
    if (status != PGRES_COMMAND_OK && status != PGRES_TUPLES_OK)
        return failure(link, err);
    link->row = 0;
    link->base.has_row = PQntuples(link->result) > 0;
    link->base.changed_rows = strtoll(PQcmdTuples(link->result), NULL, 10);
    return QD_OK;
}

qd_status qd_postgres_script(qd_postgres_link *link, const char *script, qd_error *err)
{
    return receive(link, PQsendQuery(link->handle, script), err);
}

qd_status qd_postgres_number(qd_postgres_link *link, const char *script, int64_t *out, qd_error *err)
{
    QD_TRY(qd_postgres_script(link, script, err));
    *out = link->base.has_row ? strtoll(PQgetvalue(link->result, 0, 0), NULL, 10) : 0;
    return QD_OK;
}

static qd_status run_prepared(qd_postgres_link *link, const char *text, const qd_postgres_arguments *given,
                              qd_error *err)
{
    size_t slot = 0;
    QD_TRY(qd_find_statement(&link->base, text, &slot, err));
    char name[24];
    snprintf(name, sizeof name, "q%zu", slot);
    if (!link->base.prepared[slot]) {
        QD_TRY(receive(link, PQsendPrepare(link->handle, name, text, given->count, given->types), err));
        link->base.prepared[slot] = text;
    }
    return receive(link,
                   PQsendQueryPrepared(link->handle, name, given->count, given->values, given->sizes, given->formats,
                                       QD_POSTGRES_BINARY),
                   err);
}

qd_status qd_postgres_run(qd_sql_connection *connection, const qd_statement *statement, qd_error *err)
{
    qd_postgres_arguments arguments;
    QD_TRY(qd_postgres_encode(statement, &arguments, err));
    const qd_status status = run_prepared((qd_postgres_link *)connection, statement->text, &arguments, err);
    free(arguments.arrays);
    return status;
}

/* libpq lets later keys override earlier ones, so the URL, given as `dbname`, overrides the defaults listed before it.
 * Of several hosts only the primary will do, because a standby would pass /readyz and fail every write. */
qd_status qd_postgres_connect(qd_postgres_link *link, const char *url, qd_error *err)
{
    const char *target = getenv("PGTARGETSESSIONATTRS") ? NULL : "read-write";
    const char *const keys[] = {"connect_timeout",
                                "tcp_user_timeout",
                                "keepalives_idle",
                                "keepalives_interval",
                                "fallback_application_name",
                                "target_session_attrs",
                                "dbname",
                                "client_encoding",
                                NULL};
    const char *const values[] = {"5", "15000", "5", "5", "quantd", target, url, "UTF8", NULL};
    link->handle = PQconnectdbParams(keys, values, 1);
    link->timeout_ms = QD_POSTGRES_SHORT_TIMEOUT_MS;
    if (PQstatus(link->handle) == CONNECTION_OK && PQsetnonblocking(link->handle, 1) == 0)
        return qd_postgres_script(link, session_settings, err);
    const char *cause = PQerrorMessage(link->handle);
    return qd_fail(err, QD_UNAVAILABLE, NULL, "PostgreSQL cannot be reached (%.*s); try again once it is up",
                   (int)strcspn(cause, "\n"), cause);
}

/* A failed connection has no error code, and the server's words depend on its language. libpq's own words for a timeout
 * do not, because quantd sets no locale. */
bool qd_postgres_was_refused(const qd_postgres_link *link)
{
    return PQstatus(link->handle) == CONNECTION_BAD && !strstr(PQerrorMessage(link->handle), "timeout expired");
}

/* Refuses a bad URL before libpq can leak its password. libpq's errors quote the URL, and if a password contains @ or
 * /, libpq takes part of it for the host or the port, and prints that. */
qd_status qd_postgres_check_url(const char *url, qd_error *err)
{
    const char *authority = strstr(url, "://") + 3;
    const char *last_at = memrchr(authority, '@', strcspn(authority, "?"));
    const bool is_ambiguous = last_at && authority + strcspn(authority, "@/") != last_at;
    PQconninfoOption *options = PQconninfoParse(url, NULL);
    const bool is_readable = options != NULL;
    PQconninfoFree(options);
    if (is_readable && !is_ambiguous)
        return QD_OK;
    return qd_fail(err, QD_INVALID, NULL,
                   "the store's URL cannot be read; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any "
                   "of @ / ? %% in the password percent-encoded");
}
