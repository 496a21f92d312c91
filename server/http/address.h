/* The address of --listen, and the socket on it. */
#ifndef QD_SERVER_HTTP_ADDRESS_H
#define QD_SERVER_HTTP_ADDRESS_H

#include <netinet/in.h>

#include "core/common.h"

typedef struct qd_address {
    char host[256]; /* As it was given, with the brackets of an IPv6 address. */
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } socket;
    socklen_t size;
} qd_address;

/* Reads HOST:PORT or [HOST]:PORT. Of a name's addresses, one of IPv4 is preferred. */
qd_status qd_address_read(const char *text, qd_address *out, qd_error *err);

unsigned qd_address_port(const qd_address *address);
bool qd_address_is_loopback(const qd_address *address);

/* Opens a listening socket, and puts the port that it got into `address`. */
qd_status qd_address_listen(qd_address *address, int *descriptor, qd_error *err);

#endif
