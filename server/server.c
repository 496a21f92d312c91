#include "server/server.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "api/calibration/calibrator_locks.h"
#include "api/calibration/threshold_cache.h"
#include "api/call/long_calls.h"
#include "api/routes/routes.h"
#include "api/weights/cache.h"
#include "core/kernels/self_check.h"
#include "core/weights/blas.h"
#include "server/resources/system.h"
#include "server/resources/workers.h"
#include "server/store/open.h"

enum {
    WAITING_SOCKETS = 128, /* Spare sockets for idle connections, health checks and refused calls. */
    CLOSING_SOCKETS = 128, /* Sockets that we have shut down, but whose threads have not yet closed them. */
    OTHER_FILES = 128,     /* Descriptors that are not client sockets, such as standard error. */
};

/* The size of the cache for GPTQ's factored moments. Layers that share an input reuse its factor one after another, and
 * then never again, so a larger cache would only fill with stale ones. This size holds the factor for 8,192 inputs, as
 * in the attention of a 70B model. */
enum { FACTOR_CACHE_BYTES = 192 << 20 };

/* Past this many sockets, each new connection makes the daemon close one that has no call in progress. */
static size_t soft_socket_limit(const qd_options *options)
{
    return 2 * options->max_connections + WAITING_SOCKETS;
}

/* If clients used up the file descriptors, the store could not open its files either. So where the limit on open files
 * cannot be raised far enough, --max-connections is lowered to fit. */
static void fit_file_limit(qd_server *server)
{
    qd_options *options = &server->options;
    const uint64_t wanted = soft_socket_limit(options) + CLOSING_SOCKETS + OTHER_FILES + 3 * options->store_connections;
    const uint64_t limit = qd_raise_file_limit(wanted);
    if (limit >= wanted)
        return;
    options->max_connections -= qd_min_size(qd_divide_up(wanted - limit, 2), options->max_connections - 1);
    qd_log_say(&server->log, QD_LOG_WARNING,
               "only %" PRIu64 " files may be open, so --max-connections is %" PRIu64 "; raise ulimit -n to %" PRIu64,
               limit, options->max_connections, wanted);
}

static qd_status open_access(qd_server *server, qd_error *err)
{
    const qd_options *options = &server->options;
    QD_TRY(qd_address_read(options->listen, &server->address, err));
    if (options->token_file)
        return qd_tokens_load(&server->tokens, err);
    if (!qd_address_is_loopback(&server->address) && !options->allow_no_token)
        return qd_fail(err, QD_INVALID, NULL,
                       "on %s anyone who can reach this machine could read and delete every session; give "
                       "--token-file FILE, or --allow-no-token (QUANTD_ALLOW_NO_TOKEN=true) if that is meant",
                       options->listen);
    return QD_OK;
}

qd_status qd_server_check_kernels(const qd_log *log, const qd_kernels **kernels, qd_error *err)
{
    for (;;) {
        const char *wrong = NULL;
        QD_TRY(qd_kernels_self_check(*kernels, &wrong, err));
        if (!wrong)
            return QD_OK;
        const qd_kernels *slower = qd_kernels_slower(*kernels);
        qd_log_say(log, QD_LOG_WARNING,
                   "the kernel table %s differs from scalar in %s, so %s takes its place; please report this with "
                   "the CPU's model",
                   qd_kernels_name(*kernels), wrong, qd_kernels_name(slower));
        *kernels = slower;
    }
}

static qd_status open_service(qd_server *server, qd_error *err)
{
    const qd_options *options = &server->options;
    qd_service *service = &server->service;
    service->routes = qd_routes;
    service->limits = (qd_limits){options->max_body, options->max_stream};
    service->page = qd_page_html;
    service->page_policy = qd_page_policy;
    service->kernels = qd_kernels_best();
    if (options->kernels)
        QD_TRY(qd_kernels_find(options->kernels, &service->kernels, err));
    QD_TRY(qd_server_check_kernels(&server->log, &service->kernels, err));
    qd_blas_start();

    QD_TRY(qd_workers_start(options->threads, &service->workers, err));
    if (!(service->calibrator_locks = qd_calibrator_locks_new(err)) ||
        !(service->threshold_cache = qd_threshold_cache_new(err)) || !(service->long_calls = qd_long_calls_new(err)) ||
        !(service->factor_cache =
              qd_weight_cache_new(qd_min_size(options->weight_cache, FACTOR_CACHE_BYTES), QD_EVICT_OLDEST, err)) ||
        !(service->weight_cache = qd_weight_cache_new(options->weight_cache, QD_EVICT_FOR_CYCLES, err)))
        return qd_failure(err);
    return QD_OK;
}

qd_status qd_server_open(qd_server *server, const qd_options *options, qd_error *err)
{
    *server = (qd_server){
        .options = *options,
        .log = {STDERR_FILENO, (qd_log_format)options->log_format, (qd_log_level)options->log_level, NULL},
        .tokens = {.path = options->token_file, .lock = PTHREAD_MUTEX_INITIALIZER},
        .tls = {options->tls_cert, options->tls_key, .lock = PTHREAD_MUTEX_INITIALIZER},
        .memory = {.budget = options->max_memory, .lock = PTHREAD_MUTEX_INITIALIZER},
        .connections = {.lock = PTHREAD_MUTEX_INITIALIZER,
                        .timeout = options->client_timeout,
                        .min_rate = (double)options->min_rate},
        .metrics = {.lock = PTHREAD_MUTEX_INITIALIZER},
        .start_time = time(NULL),
    };
    uint64_t bits = 0;
    if (getentropy(&bits, sizeof bits) != 0)
        return qd_fail(err, QD_INTERNAL, NULL, "cannot get random bytes from the kernel: %s", strerror(errno));
    snprintf(server->id_prefix, sizeof server->id_prefix, "%012" PRIx64 "-", bits >> 16);
    QD_TRY(open_access(server, err));
    fit_file_limit(server);
    qd_work_slots_init(&server->work_slots, options->max_work, options->queue_timeout);
    server->connections.soft_limit = soft_socket_limit(&server->options);
    server->socket_limit = server->connections.soft_limit + CLOSING_SOCKETS;
    return open_service(server, err);
}

/* Gives libpq the password through PGPASSWORD. That keeps it out of the store's URL, which an error could quote. */
static qd_status pass_on_password(const char *path, qd_error *err)
{
    char *text = NULL;
    QD_TRY(qd_read_small_file(path, "--store-password-file", &text, err));
    text[strcspn(text, "\r\n")] = '\0';
    const bool is_set = *text && setenv("PGPASSWORD", text, 1) == 0;
    free(text);
    if (!is_set)
        return qd_fail(err, QD_INVALID, "--store-password-file", "%s has no password on its first line", path);
    return QD_OK;
}

static void log_store_warning(void *log, const char *message)
{
    qd_log_say(log, QD_LOG_WARNING, "store: %s", message);
}

qd_status qd_server_open_store(qd_server *server, qd_error *err)
{
    const qd_options *options = &server->options;
    if (options->store_password_file)
        QD_TRY(pass_on_password(options->store_password_file, err));
    const qd_store_options store_options = {
        .location = options->store,
        .connections = options->store_connections,
        .max_sessions = options->max_sessions,
        .max_calibrators = options->max_calibrators,
        .max_stored_bytes = options->max_stored,
        .receipt_ms = (int64_t)(options->receipt_ttl * 1000),
        .warn = log_store_warning,
        .warn_state = &server->log,
    };
    return qd_store_open(&store_options, &server->service.store, err);
}

void qd_server_close(qd_server *server)
{
    qd_store_close(server->service.store);
    free(server->service.calibrator_locks);
    free(server->service.threshold_cache);
    free(server->service.long_calls);
    qd_weight_cache_free(server->service.factor_cache);
    qd_weight_cache_free(server->service.weight_cache);
    qd_workers_stop(server->service.workers);
    qd_memory_release_idle(&server->memory, INFINITY);
    free(server->tokens.known.items);
    qd_certificate_release(server->tls.current);
    qd_metrics_clear(&server->metrics);
}
