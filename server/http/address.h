/* Parses the address of --listen, and opens the listening socket. */
#ifndef QD_SERVER_HTTP_ADDRESS_H
#define QD_SERVER_HTTP_ADDRESS_H

#include <netinet/in.h>

#include "core/common.h"

typedef struct qd_address {
    char host[256]; /* As the user wrote it, including the brackets of an IPv6 address. */
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } socket;
    socklen_t size;
} qd_address;

/* Reads HOST:PORT or [HOST]:PORT. If a name resolves to several addresses, the first IPv4 address is preferred. */
qd_status qd_address_read(const char *text, qd_address *out, qd_error *err);

unsigned qd_address_port(const qd_address *address);
bool qd_address_is_loopback(const qd_address *address);

/* Opens a listening socket. If the port in `address` is 0, it is replaced by the port that the kernel chose. */
qd_status qd_address_listen(qd_address *address, int *descriptor, qd_error *err);

#endif
