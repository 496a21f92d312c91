#include "server/http/http.h"

#include <netdb.h>
#include <string.h>
#include <unistd.h>

#include "server/http/head.h"
#include "server/http/request.h"

enum { STACK_SIZE = 2 << 20 };

/* libmicrohttpd cannot replace its certificate. It does tell us of a connection before the handshake, so each session
 * is given the current one here. If GnuTLS has no memory for that, the session keeps the first. */
static void use_current_certificate(qd_server *server, struct MHD_Connection *http, qd_connection *connection)
{
    gnutls_session_t session = MHD_get_connection_info(http, MHD_CONNECTION_INFO_GNUTLS_SESSION)->tls_session;
    connection->tls_session = session;
    connection->certificate = qd_tls_hold(&server->tls);
    gnutls_credentials_set(session, GNUTLS_CRD_CERTIFICATE, connection->certificate->credentials);
}

static void on_connection(void *state, struct MHD_Connection *http, void **context,
                          enum MHD_ConnectionNotificationCode event)
{
    qd_server *server = state;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        qd_connection *closed = *context;
        qd_certificate_release(closed ? closed->certificate : NULL);
        qd_connections_remove(closed);
        return;
    }
    const int descriptor = MHD_get_connection_info(http, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    const struct sockaddr *client = MHD_get_connection_info(http, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
    qd_connection *connection = qd_connections_add(&server->connections, descriptor);
    if (connection)
        getnameinfo(client, server->address.size, connection->client, sizeof connection->client, NULL, 0,
                    NI_NUMERICHOST);
    else
        shutdown(descriptor, SHUT_RDWR);
    if (connection && server->options.tls_cert)
        use_current_certificate(server, http, connection);
    *context = connection;
}

/* libmicrohttpd's messages are logged at debug level only, since most report a client that hung up, and the request's
 * own log line says that already. */
QD_PRINTF(2, 0) static void on_library_message(void *log, const char *format, va_list arguments)
{
    /* This warning comes for nearly every piece of a large body, because bytes_to_leave in request.c leaves a few bytes
     * unread on purpose. */
    if (strstr(format, "incomplete upload processing"))
        return;
    char message[512];
    vsnprintf(message, sizeof message, format, arguments);
    message[strcspn(message, "\n")] = '\0';
    qd_log_say(log, QD_LOG_DEBUG, "libmicrohttpd: %s", message);
}

qd_status qd_http_open(qd_http *http, qd_server *server, qd_error *err)
{
    if (server->options.tls_cert) {
        QD_TRY(qd_tls_load(&server->tls, err));
        http->certificate = qd_tls_hold(&server->tls);
    }
    return qd_address_listen(&server->address, &http->listener, err);
}

qd_status qd_http_start(qd_http *http, qd_server *server, qd_error *err)
{
    struct MHD_OptionItem settings[] = {
        {MHD_OPTION_LISTEN_SOCKET, http->listener, NULL},
        {MHD_OPTION_CONNECTION_LIMIT, (intptr_t)server->socket_limit, NULL},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, QD_CONNECTION_MEMORY, NULL},
        {MHD_OPTION_THREAD_STACK_SIZE, STACK_SIZE, NULL},
        {MHD_OPTION_SIGPIPE_HANDLED_BY_APP, 1, NULL},
        /* Without a certificate the list ends here, before the TLS options. */
        {http->certificate ? MHD_OPTION_HTTPS_MEM_CERT : MHD_OPTION_END, 0,
         http->certificate ? http->certificate->chain : NULL},
        {MHD_OPTION_HTTPS_MEM_KEY, 0, http->certificate ? http->certificate->key : NULL},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-ALL:+VERS-TLS1.3:+VERS-TLS1.2"},
        {MHD_OPTION_END, 0, NULL},
    };
    const unsigned flags = MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC |
                           MHD_USE_ERROR_LOG | (http->certificate ? MHD_USE_TLS : 0);
    // clang-format off
    http->daemon = MHD_start_daemon(flags, 0, NULL, NULL, qd_http_request_advance, NULL,
                                    MHD_OPTION_EXTERNAL_LOGGER, on_library_message, &server->log,
                                    MHD_OPTION_NOTIFY_CONNECTION, on_connection, server,
                                    MHD_OPTION_URI_LOG_CALLBACK, qd_http_request_new, server,
                                    MHD_OPTION_NOTIFY_COMPLETED, qd_http_request_end, NULL,
                                    MHD_OPTION_ARRAY, settings,
                                    MHD_OPTION_END);
    // clang-format on
    http->listener = -1; /* libmicrohttpd owns the socket now. */
    if (!http->daemon)
        return qd_fail(err, QD_INTERNAL, NULL, "libmicrohttpd did not start; --log-level debug shows why");
    return QD_OK;
}

void qd_http_stop_accepting(qd_http *http)
{
    http->listener = MHD_quiesce_daemon(http->daemon);
    /* Without the shutdown, the kernel would go on accepting connections that nobody serves. libmicrohttpd forbids
     * closing the socket before MHD_stop_daemon. */
    if (http->listener >= 0)
        shutdown(http->listener, SHUT_RDWR);
}

void qd_http_close(qd_http *http)
{
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    if (http->listener >= 0)
        close(http->listener);
    qd_certificate_release(http->certificate);
}
