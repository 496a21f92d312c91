/* Tracks the open connections, and cuts (shuts down) those whose client is too slow. libmicrohttpd's own timeout
 * restarts with every byte, so a client could stay for ever by sending a byte now and then. Here each connection has a
 * deadline, which moves only in proportion to the bytes transferred. */
#ifndef QD_SERVER_HTTP_CONNECTIONS_H
#define QD_SERVER_HTTP_CONNECTIONS_H

#include <netinet/in.h>
#include <pthread.h>
#include <sys/queue.h>

#include "core/common.h"

typedef struct qd_connection {
    LIST_ENTRY(qd_connection) link;
    struct qd_connections *all;
    int descriptor;
    struct qd_certificate *certificate; /* The one that its TLS session uses, or NULL. */
    void *tls_session;                  /* Its gnutls_session_t, or NULL. */
    char client[INET6_ADDRSTRLEN + 16]; /* The client's IP address, for the log. */
    _Atomic double deadline;            /* In qd_seconds; 0 while the daemon works and the client waits. */
    _Atomic bool has_call;              /* A connection with no call in progress may be cut to make room. */
    _Atomic bool was_cut;               /* We have shut the socket down. */
    /* A large reply has a distant deadline, which allows for sending all of it at --min-rate. To notice sooner that a
     * client has stopped reading, the bytes that it acknowledges are watched while `is_replying` is set. */
    _Atomic bool is_replying;
    uint64_t delivered; /* The bytes acknowledged so far. The list's lock guards this and `delivered_at`. */
    double delivered_at;
} qd_connection;

/* Set `lock`, `soft_limit`, `timeout` and `min_rate`, and zero the rest. */
typedef struct qd_connections {
    pthread_mutex_t lock;
    LIST_HEAD(, qd_connection) list;
    size_t soft_limit; /* From this many connections on, each new one causes an idle one to be cut. */
    double timeout;    /* --client-timeout, in seconds. */
    double min_rate;   /* --min-rate: every so many bytes move a deadline by one second. */
    size_t closing;    /* How many connections have been cut but are still in the list. */
    _Atomic size_t count;
    _Atomic uint64_t cut_count;
} qd_connections;

/* Returns NULL if there is no memory. Remove a connection before its socket is closed. */
qd_connection *qd_connections_add(qd_connections *all, int descriptor);
void qd_connections_remove(qd_connection *connection); /* Accepts NULL. */

/* Cuts each connection whose deadline is before `now`, or whose client has stopped reading its reply. The connection's
 * thread then wakes and ends the request. */
void qd_connections_cut_late(qd_connections *all, double now);

/* Whether the client has closed the connection, or its sending side. */
bool qd_connection_has_hung_up(const qd_connection *connection);

/* Whether the connection was reset, so that no reply can arrive. */
bool qd_connection_is_broken(const qd_connection *connection);

/* The bytes that have been written to the socket since it was opened. */
uint64_t qd_connection_count_written(const qd_connection *connection);

/* Sets the deadline to the timeout from now, plus the time that `bytes` take at the minimum rate. */
void qd_connection_expect(qd_connection *connection, uint64_t bytes);

/* Suspends the deadline while the daemon works. Returns the seconds that the client had left, for resuming. */
double qd_connection_pause(qd_connection *connection);
void qd_connection_resume(qd_connection *connection, double seconds_left);

/* Resumes after `bytes` of a body have arrived. They add time at the minimum rate, but only up to the timeout, so that
 * a fast start does not pay for a long stall. */
void qd_connection_resume_upload(qd_connection *connection, double seconds_left, size_t bytes);

#endif
