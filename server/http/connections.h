/* The open connections, and the deadline of each. libmicrohttpd's own timeout starts again with every byte, so it
 * cannot end a client that trickles; here a client earns time only by the bytes that it moves. */
#ifndef QD_SERVER_HTTP_CONNECTIONS_H
#define QD_SERVER_HTTP_CONNECTIONS_H

#include <netinet/in.h>
#include <pthread.h>
#include <sys/queue.h>

#include "core/common.h"

typedef struct qd_connection {
    TAILQ_ENTRY(qd_connection) link;
    struct qd_connections *all;
    int descriptor;
    char client[INET6_ADDRSTRLEN + 16]; /* Its address as text, once a request has been logged. */
    _Atomic double deadline;            /* 0 while it is the client that waits. */
    _Atomic bool has_call;              /* Without one, it may be closed to make room. */
    _Atomic bool was_cut;               /* We have shut its socket down. */
    /* A reply's deadline allows for all of it at the slowest rate, so a client that stops reading is cut sooner. */
    _Atomic bool is_replying;
    uint64_t delivered; /* Bytes, and when they were last seen to grow. Both are under the list's lock. */
    double delivered_at;
} qd_connection;

typedef struct qd_connections {
    pthread_mutex_t lock;
    TAILQ_HEAD(, qd_connection) list;
    size_t room;     /* Past this many, each new one closes the one without a call that has waited longest. */
    double patience; /* The most seconds that a client can have in hand. */
    double min_rate; /* The bytes that earn it one more. */
    size_t closing;  /* Cut, and still in the list. */
    _Atomic size_t count;
    _Atomic uint64_t cut_count;
} qd_connections;

void qd_connections_init(qd_connections *all, size_t room, double patience, double min_rate);

/* Returns NULL if there is no memory. Remove a connection before its socket is closed. */
qd_connection *qd_connections_add(qd_connections *all, int descriptor);
void qd_connections_remove(qd_connection *connection); /* Accepts NULL. */

/* Shuts down the sockets whose deadline is before `now` or whose reply is stuck, which wakes their threads. */
void qd_connections_cut_late(qd_connections *all, double now);

/* Whether the client has closed the connection, or its sending side. */
bool qd_connection_has_hung_up(const qd_connection *connection);

/* Gives the client the full time, and beyond it what `bytes` take at the slowest rate. */
void qd_connection_expect(qd_connection *connection, uint64_t bytes);

/* Stops the clock while the daemon works, and returns the seconds that the client has left. */
double qd_connection_pause(qd_connection *connection);
void qd_connection_resume(qd_connection *connection, double seconds_left);

/* What `seconds_left` becomes once the client has sent `bytes` more. */
double qd_connection_earn(const qd_connection *connection, double seconds_left, size_t bytes);

#endif
