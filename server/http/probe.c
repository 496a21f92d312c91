#include "server/http/probe.h"

#include <gnutls/gnutls.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "api/clock.h"

/* A shorter call is not worth stopping, and a script that reads its reply raw then sees nothing before it. */
#define UNPROBED_SECONDS 1.0

/* A closed socket answers keepalives too, but only until its kernel forgets it, which takes Linux a minute. This finds
 * the clients that an interim reply cannot: those of HTTP/1.0, and those that close after they have read it. */
static void send_keepalives(int descriptor)
{
    const int on = 1, idle_seconds = 1, retry_seconds = 10;
    setsockopt(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, &idle_seconds, sizeof idle_seconds);
    setsockopt(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, &retry_seconds, sizeof retry_seconds);
    setsockopt(descriptor, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
}

/* HTTP/1.1 has a client skip any 1xx, but Python's http.client skips only 100. */
static void send_interim_reply(const qd_connection *connection)
{
    static const char reply[] = "HTTP/1.1 100 Continue\r\n\r\n";
    const size_t size = sizeof reply - 1;
    const ssize_t sent = connection->tls_session ? gnutls_record_send(connection->tls_session, reply, size)
                                                 : send(connection->descriptor, reply, size, MSG_NOSIGNAL);
    /* Half of it would garble the real reply. An empty socket has room, so this takes a kernel that is out of memory,
     * or a connection that is broken anyway. */
    if (sent != (ssize_t)size)
        shutdown(connection->descriptor, SHUT_RDWR);
}

/* While a reply is on its way, the socket may have no room for more, and those bytes are a probe themselves. */
static bool is_sending(const qd_connection *connection)
{
    int queued = 0;
    return connection->is_replying || ioctl(connection->descriptor, SIOCOUTQ, &queued) != 0 || queued > 0;
}

bool qd_probe_finds_client_gone(qd_probe *probe)
{
    const qd_connection *connection = probe->connection;
    if (!qd_connection_has_hung_up(connection))
        return false;
    const bool is_due = !probe->is_sent && qd_seconds() - probe->started >= UNPROBED_SECONDS;
    if (is_due && !is_sending(connection) && !atomic_exchange(&probe->is_sent, true)) {
        send_keepalives(connection->descriptor);
        if (probe->takes_interim_reply)
            send_interim_reply(connection);
    }
    return qd_connection_is_broken(connection);
}
