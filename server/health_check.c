#include "server/health_check.h"

#include <errno.h>
#include <gnutls/gnutls.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "server/http/address.h"

enum { TIMEOUT_SECONDS = 4 };

static const char request[] = "GET /readyz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
static const char ready[] = "HTTP/1.1 200";

/* The next two functions send `request`, and read the first strlen(ready) bytes of the reply into `answer`. They report
 * no error, since after a failure `answer` does not match `ready`. */

static void ask_plainly(int descriptor, char *answer)
{
    if (send(descriptor, request, strlen(request), MSG_NOSIGNAL) > 0)
        recv(descriptor, answer, strlen(ready), MSG_WAITALL);
}

/* The certificate is not verified, since it names the public host and not this local address. Nothing secret is
 * sent. */
static void ask_over_tls(int descriptor, char *answer)
{
    gnutls_certificate_credentials_t credentials = NULL;
    gnutls_session_t session = NULL;
    if (gnutls_certificate_allocate_credentials(&credentials) < 0)
        return;
    if (gnutls_init(&session, GNUTLS_CLIENT | GNUTLS_NO_SIGNAL | GNUTLS_NO_TICKETS) == 0) {
        gnutls_set_default_priority(session);
        gnutls_credentials_set(session, GNUTLS_CRD_CERTIFICATE, credentials);
        gnutls_transport_set_int(session, descriptor);
        if (gnutls_handshake(session) == 0 && gnutls_record_send(session, request, strlen(request)) > 0)
            gnutls_record_recv(session, answer, strlen(ready));
        gnutls_deinit(session);
    }
    gnutls_certificate_free_credentials(credentials);
}

qd_status qd_health_check(const char *host_and_port, bool uses_tls, qd_error *err)
{
    qd_address address;
    QD_TRY(qd_address_read(host_and_port, &address, err));
    const int descriptor = socket(address.socket.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (descriptor < 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "cannot open a socket: %s", strerror(errno));
    const struct timeval timeout = {.tv_sec = TIMEOUT_SECONDS};
    setsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);

    /* A daemon that listens on 0.0.0.0 or :: is reached too, since Linux connects those addresses to loopback. */
    const int failure = connect(descriptor, &address.socket.any, address.size) == 0 ? 0 : errno;
    char answer[sizeof ready] = {0};
    if (failure == 0)
        (uses_tls ? ask_over_tls : ask_plainly)(descriptor, answer);
    close(descriptor);
    if (failure != 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the daemon at %s cannot be reached: %s", host_and_port,
                       strerror(failure));
    if (strcmp(answer, ready) != 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the daemon at %s is not ready: /readyz did not answer 200",
                       host_and_port);
    return QD_OK;
}
