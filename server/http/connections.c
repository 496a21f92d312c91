#include "server/http/connections.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <math.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#include "api/clock.h"

static void cut(qd_connection *connection)
{
    connection->was_cut = true;
    connection->all->closing++;
    connection->all->cut_count++;
    shutdown(connection->descriptor, SHUT_RDWR);
}

/* Cuts the connection that has no call and is nearest to its deadline. At its connection limit libmicrohttpd resets
 * every new connection, even a health check, so idle connections must not be allowed to reach that limit. */
static void make_room(qd_connections *all)
{
    qd_connection *chosen = NULL;
    double earliest = INFINITY;
    for (qd_connection *each = LIST_FIRST(&all->list); each; each = LIST_NEXT(each, link)) {
        const double deadline = each->deadline;
        if (!each->has_call && !each->was_cut && deadline > 0 && deadline < earliest) {
            earliest = deadline;
            chosen = each;
        }
    }
    if (chosen)
        cut(chosen);
}

qd_connection *qd_connections_add(qd_connections *all, int descriptor)
{
    qd_connection *connection = malloc(sizeof *connection);
    if (!connection)
        return NULL;
    *connection = (qd_connection){.all = all, .descriptor = descriptor, .deadline = qd_seconds() + all->timeout};
    QD_HOLD(&all->lock);
    if (all->count - all->closing >= all->soft_limit)
        make_room(all);
    LIST_INSERT_HEAD(&all->list, connection, link);
    all->count++;
    return connection;
}

void qd_connections_remove(qd_connection *connection)
{
    if (!connection)
        return;
    qd_connections *all = connection->all;
    pthread_mutex_lock(&all->lock);
    LIST_REMOVE(connection, link);
    all->count--;
    all->closing -= connection->was_cut;
    pthread_mutex_unlock(&all->lock);
    free(connection);
}

/* Returns the bytes that the client has acknowledged, or 0 if the kernel does not count them. */
static uint64_t count_delivered(const qd_connection *connection)
{
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    return getsockopt(connection->descriptor, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 ? info.tcpi_bytes_acked : 0;
}

uint64_t qd_connection_count_written(const qd_connection *connection)
{
    /* Bytes that are acknowledged between the two questions would be counted twice, so both are then asked again. */
    uint64_t delivered = count_delivered(connection), before = 0;
    int queued = 0;
    do {
        before = delivered;
        if (ioctl(connection->descriptor, SIOCOUTQ, &queued) != 0)
            queued = 0;
        delivered = count_delivered(connection);
    } while (delivered != before);
    return delivered + (uint64_t)queued;
}

/* Whether the client has acknowledged no byte of its reply for the whole timeout. The kernel is asked because
 * libmicrohttpd does not report a reply's progress, and from version 1.0 ignores a timeout set on one connection. */
static bool is_stuck(qd_connection *connection, bool is_waiting_for_client, double now)
{
    const uint64_t delivered = is_waiting_for_client && connection->is_replying ? count_delivered(connection) : 0;
    if (delivered == 0 || delivered != connection->delivered)
        connection->delivered_at = now;
    connection->delivered = delivered;
    return now - connection->delivered_at > connection->all->timeout;
}

void qd_connections_cut_late(qd_connections *all, double now)
{
    QD_HOLD(&all->lock);
    for (qd_connection *each = LIST_FIRST(&all->list); each; each = LIST_NEXT(each, link)) {
        const double deadline = each->deadline;
        const bool is_late = deadline > 0 && deadline < now;
        if (!each->was_cut && (is_late || is_stuck(each, deadline > 0, now)))
            cut(each);
    }
}

bool qd_connection_has_hung_up(const qd_connection *connection)
{
    struct pollfd watched = {.fd = connection->descriptor, .events = POLLRDHUP};
    return poll(&watched, 1, 0) > 0;
}

bool qd_connection_is_broken(const qd_connection *connection)
{
    struct pollfd watched = {.fd = connection->descriptor}; /* poll reports POLLERR and POLLHUP unasked. */
    return poll(&watched, 1, 0) > 0;
}

void qd_connection_expect(qd_connection *connection, uint64_t bytes)
{
    qd_connection_resume(connection, connection->all->timeout + (double)bytes / connection->all->min_rate);
}

double qd_connection_pause(qd_connection *connection)
{
    return atomic_exchange(&connection->deadline, 0) - qd_seconds();
}

void qd_connection_resume(qd_connection *connection, double seconds_left)
{
    connection->deadline = qd_seconds() + seconds_left;
}

void qd_connection_resume_upload(qd_connection *connection, double seconds_left, size_t bytes)
{
    const qd_connections *all = connection->all;
    qd_connection_resume(connection, fmin(seconds_left + (double)bytes / all->min_rate, all->timeout));
}
