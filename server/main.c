/* The life of the process, from its command line to its exit code. While other threads serve, the main thread handles
 * signals, closes connections that are past their deadline, and frees idle memory. */
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "api/clock.h"
#include "server/health_check.h"
#include "server/http/http.h"
#include "server/store/open.h"

enum { EXIT_USAGE = 2, TICK_MILLISECONDS = 250, DRAIN_TICK_MILLISECONDS = 5 };

/* At shutdown, once --drain-timeout has passed, calls get this much longer to send a last reply, such as the 503 of a
 * call that was still waiting for a work slot. */
static const double grace_seconds = 1;

static pthread_t main_thread;
static sigset_t awaited_signals;

static void pass_to_main_thread(int number)
{
    pthread_kill(main_thread, number);
}

/* The main thread blocks these signals, and takes them with sigtimedwait. They need a handler all the same, because the
 * kernel may deliver them to a thread that started earlier with none blocked, as OpenBLAS's threads do before main. */
static void catch_signals(void)
{
    static const int numbers[] = {SIGTERM, SIGINT, SIGHUP};
    main_thread = pthread_self();
    sigemptyset(&awaited_signals);
    for (size_t i = 0; i < QD_COUNT(numbers); i++)
        sigaddset(&awaited_signals, numbers[i]);
    pthread_sigmask(SIG_BLOCK, &awaited_signals, NULL);
    for (size_t i = 0; i < QD_COUNT(numbers); i++)
        sigaction(numbers[i], &(struct sigaction){.sa_handler = pass_to_main_thread, .sa_flags = SA_RESTART}, NULL);
    /* A write to a closed socket, or past the limit on file size, must fail instead of ending the process. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

static void log_reload(const qd_log *log, const char *what, qd_status status, const qd_error *err)
{
    if (status == QD_OK)
        qd_log_say(log, QD_LOG_INFO, "read the %s again", what);
    else
        qd_log_say(log, QD_LOG_ERROR, "kept the earlier %s: %s", what, err->detail);
}

static void reload(qd_server *server)
{
    qd_error err;
    if (server->options.token_file)
        log_reload(&server->log, "tokens", qd_tokens_load(&server->tokens, &err), &err);
    if (server->options.tls_cert)
        log_reload(&server->log, "certificate", qd_tls_load(&server->tls, &err), &err);
    if (!server->options.token_file && !server->options.tls_cert)
        qd_log_say(&server->log, QD_LOG_INFO, "SIGHUP changes nothing without --token-file or --tls-cert");
}

/* Waits up to `milliseconds` for a signal, and reloads the tokens and the certificate on SIGHUP. Then cuts late
 * connections and frees idle memory. Returns false on SIGTERM or SIGINT. */
static bool tick(qd_server *server, int milliseconds)
{
    const int caught = sigtimedwait(&awaited_signals, NULL, &(struct timespec){.tv_nsec = milliseconds * 1000000L});
    if (caught == SIGHUP)
        reload(server);
    const double now = qd_seconds();
    qd_connections_cut_late(&server->connections, now);
    qd_memory_trim_uploads(&server->memory, now);
    qd_memory_release_idle(&server->memory, now);
    return caught != SIGTERM && caught != SIGINT;
}

/* Waits until no request is in progress, `seconds` have passed, or another SIGTERM or SIGINT arrives. */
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
    qd_work_slots_close(&server->work_slots);
    wait_for_requests(server, grace_seconds);
    const size_t unfinished = server->requests;
    if (unfinished > 0)
        qd_log_say(&server->log, QD_LOG_WARNING, "dropping the requests that have not ended: %zu", unfinished);
}

/* This line is written at every log level, since scripts wait for it to learn that the daemon is serving. */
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
    qd_log_text(&line, "access", server->options.token_file ? "token" : "open");
    qd_log_end(&line);
}

static qd_status start(qd_server *server, qd_http *http, const qd_options *options, qd_error *err)
{
    QD_TRY(qd_server_open(server, options, err));
    catch_signals();
    QD_TRY(qd_log_start_queue(&server->log, err));
    /* The port is opened before the store, so that a start that finds the port taken leaves no new store file
     * behind. */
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
    qd_log_queue_stop(server.log.queue);
    return status;
}

static qd_status back_up(const qd_options *options, qd_error *err)
{
    signal(SIGXFSZ, SIG_IGN); /* Past the limit on file size, the write must fail and give its cause. */
    return qd_store_backup(options->store, options->backup, err);
}

static void print_damage(const char *damage)
{
    printf("damaged: %s\n", damage);
}

static qd_status verify(const qd_options *options, qd_error *err)
{
    qd_verification found = {.report = print_damage};
    QD_TRY(qd_store_verify(options->store, &found, err));
    if (found.has_checksums)
        printf("no damage in %" PRIu64 " records, %" PRIu64 " receipts and %" PRIu64 " bytes\n", found.records,
               found.receipts, found.bytes);
    else
        puts("the store has no checksums yet; it gets them when this quantd first serves it");
    return QD_OK;
}

static qd_status run(const qd_options *options, qd_error *err)
{
    if (options->help)
        qd_options_print_help(stdout);
    else if (options->version)
        puts("quantd " QD_VERSION);
    else if (options->health_check)
        return qd_health_check(options->listen, options->tls_cert != NULL, err);
    else if (options->backup)
        return back_up(options, err);
    else if (options->verify)
        return verify(options, err);
    else
        return serve(options, err);
    return QD_OK;
}

int main(int argc, char **argv)
{
    qd_options options;
    qd_error err;
    const bool has_options = qd_options_read(argc, argv, &options, &err) == QD_OK;
    if (has_options && run(&options, &err) == QD_OK)
        return EXIT_SUCCESS;
    if (options.log_format == QD_LOG_JSON)
        qd_log_say(&(qd_log){.descriptor = STDERR_FILENO, .format = QD_LOG_JSON}, QD_LOG_ERROR, "%s", err.detail);
    else
        fprintf(stderr, "quantd: %s\n", err.detail);
    return has_options ? EXIT_FAILURE : EXIT_USAGE;
}
