/* The life of the process, from its command line to its exit code. The main thread keeps the deadlines. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "server/health_check.h"
#include "server/http/http.h"
#include "server/resources/system.h"
#include "server/signals.h"
#include "server/store/open.h"

enum { EXIT_USAGE = 2, TICK_MILLISECONDS = 250, DRAIN_TICK_MILLISECONDS = 5 };

/* How long the calls that began as the drain ended get, to send their refusal or their reply. */
static const double last_seconds = 1;

static void reload_tokens(qd_server *server)
{
    qd_error err;
    if (!server->tokens)
        qd_log_say(&server->log, QD_LOG_INFO, "SIGHUP changes nothing without --token-file");
    else if (qd_tokens_reload(server->tokens, &err) == QD_OK)
        qd_log_say(&server->log, QD_LOG_INFO, "read the tokens again");
    else
        qd_log_say(&server->log, QD_LOG_ERROR, "kept the earlier tokens: %s", err.detail);
}

/* Waits a little and does the chores. Returns false if it was told to stop. */
static bool tick(qd_server *server, int milliseconds)
{
    const int caught = qd_signals_wait(milliseconds);
    if (caught == SIGHUP)
        reload_tokens(server);
    const double now = qd_seconds();
    qd_connections_cut_late(&server->connections, now);
    qd_memory_release_idle(server->memory, now);
    return caught != SIGTERM && caught != SIGINT;
}

/* Another signal to stop ends the wait. */
static void wait_for_requests(qd_server *server, double seconds)
{
    const double deadline = qd_seconds() + seconds;
    while (server->requests > 0 && qd_seconds() < deadline && tick(server, DRAIN_TICK_MILLISECONDS))
        continue;
}

static void drain(qd_server *server, qd_http *http)
{
    server->phase = QD_DRAINING;
    qd_http_stop_accepting(http);
    qd_log_say(&server->log, QD_LOG_INFO, "stopping; requests in progress: %zu", (size_t)server->requests);
    wait_for_requests(server, server->options.drain_timeout);

    server->phase = QD_CLOSED;
    qd_work_slots_close(&server->gate);
    wait_for_requests(server, last_seconds);
    const size_t unfinished = server->requests;
    if (unfinished > 0)
        qd_log_say(&server->log, QD_LOG_WARNING, "dropping the requests that have not ended: %zu", unfinished);
}

/* Written at any log level, since scripts wait for it. */
static void log_start(const qd_server *server)
{
    char message[sizeof server->address.host + 64];
    snprintf(message, sizeof message, "listening on %s://%s:%u", server->options.tls_cert ? "https" : "http",
             server->address.host, qd_address_port(&server->address));
    qd_log_line line;
    qd_log_begin(&line, &server->log, QD_LOG_INFO, message);
    qd_log_text(&line, "version", QD_VERSION);
    qd_log_text(&line, "kernels", qd_kernels_name(server->service.kernels));
    qd_log_number(&line, "threads", (double)server->options.threads, 0);
    qd_log_text(&line, "store", qd_store_kind(server->service.store));
    qd_log_text(&line, "access", server->tokens ? "token" : "open");
    qd_log_end(&line);
}

static qd_status start(qd_server *server, qd_http *http, const qd_options *options, qd_error *err)
{
    QD_TRY(qd_server_open(server, options, err));
    QD_TRY(qd_signals_catch(err));
    /* The port comes first, so that a start that fails on it leaves no new store behind. */
    QD_TRY(qd_http_open(http, server, err));
    QD_TRY(qd_server_open_store(server, err));
    return qd_http_start(http, server, err);
}

static qd_status serve(const qd_options *options, qd_error *err)
{
    qd_server server;
    qd_http http = {.listener = -1};
    const qd_status status = start(&server, &http, options, err);
    if (status == QD_OK) {
        log_start(&server);
        while (tick(&server, TICK_MILLISECONDS))
            continue;
        drain(&server, &http);
    }
    qd_http_close(&http);
    qd_server_close(&server);
    if (status == QD_OK)
        qd_log_say(&server.log, QD_LOG_INFO, "stopped");
    return status;
}

static qd_status check_health(const qd_options *options, qd_error *err)
{
    qd_address address;
    QD_TRY(qd_address_read(options->listen, &address, err));
    return qd_health_check(&address, options->tls_cert != NULL, err);
}

static qd_status run(const qd_options *options, qd_error *err)
{
    if (options->help)
        qd_options_print_help(stdout);
    else if (options->version)
        puts("quantd " QD_VERSION);
    else if (options->health_check)
        return check_health(options, err);
    else if (options->backup)
        return qd_store_backup(options->store, options->backup, err);
    else
        return serve(options, err);
    return QD_OK;
}

static void report(const qd_options *options, const qd_error *err)
{
    if (options->log_format == QD_LOG_JSON)
        qd_log_say(&(qd_log){.descriptor = STDERR_FILENO, .format = QD_LOG_JSON}, QD_LOG_ERROR, "%s", err->detail);
    else
        fprintf(stderr, "quantd: %s\n", err->detail);
}

int main(int argc, char **argv)
{
    qd_options options;
    qd_error err;
    if (qd_options_read(argc, argv, &options, &err) != QD_OK) {
        report(&options, &err);
        return EXIT_USAGE;
    }
    if (run(&options, &err) != QD_OK) {
        report(&options, &err);
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
