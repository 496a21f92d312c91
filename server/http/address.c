#include "server/http/address.h"

#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_port(const char *text)
{
    const size_t digits = strspn(text, "0123456789");
    return digits > 0 && digits <= 5 && !text[digits] && strtol(text, NULL, 10) <= 65535;
}

qd_status qd_address_read(const char *text, qd_address *out, qd_error *err)
{
    *out = (qd_address){0};
    const char *colon = strrchr(text, ':');
    const size_t length = colon ? (size_t)(colon - text) : 0;
    const bool is_bracketed = length > 2 && text[0] == '[' && text[length - 1] == ']';
    if (length == 0 || length >= sizeof out->host || !is_port(colon + 1) ||
        (!is_bracketed && memchr(text, ':', length)))
        return qd_fail(err, QD_INVALID, "--listen",
                       "'%s' is not HOST:PORT; write it like 127.0.0.1:8080, 0.0.0.0:8080 or [::1]:8080", text);
    memcpy(out->host, text, length);
    char name[sizeof out->host] = {0};
    memcpy(name, text + is_bracketed, is_bracketed ? length - 2 : length);

    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    const int failure = getaddrinfo(name, colon + 1, &hints, &found);
    if (failure)
        return qd_fail(err, QD_INVALID, "--listen", "cannot find the host '%s': %s", name, gai_strerror(failure));
    const struct addrinfo *chosen = found;
    while (chosen->ai_family != AF_INET && chosen->ai_next)
        chosen = chosen->ai_next;
    out->size = (socklen_t)qd_min_size(chosen->ai_addrlen, sizeof out->socket);
    memcpy(&out->socket, chosen->ai_addr, out->size);
    freeaddrinfo(found);
    return QD_OK;
}

unsigned qd_address_port(const qd_address *address)
{
    return ntohs(address->socket.any.sa_family == AF_INET ? address->socket.v4.sin_port : address->socket.v6.sin6_port);
}

bool qd_address_is_loopback(const qd_address *address)
{
    if (address->socket.any.sa_family == AF_INET)
        return ntohl(address->socket.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&address->socket.v6.sin6_addr);
}

static bool bind_and_listen(int descriptor, qd_address *address)
{
    const int on = 1;
    const int off = 0;
    /* SO_REUSEADDR lets a restarted daemon take the port while the old connections are still in TIME_WAIT. */
    setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (address->socket.any.sa_family == AF_INET6)
        setsockopt(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    return bind(descriptor, &address->socket.any, address->size) == 0 && listen(descriptor, SOMAXCONN) == 0 &&
           getsockname(descriptor, &address->socket.any, &address->size) == 0;
}

qd_status qd_address_listen(qd_address *address, int *descriptor, qd_error *err)
{
    const int opened = socket(address->socket.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (opened >= 0 && bind_and_listen(opened, address)) {
        *descriptor = opened;
        return QD_OK;
    }
    const char *cause = errno == EADDRINUSE ? "the port is already in use" : strerror(errno);
    if (opened >= 0)
        close(opened);
    return qd_fail(err, QD_UNAVAILABLE, NULL, "cannot listen on %s:%u: %s; choose another address with --listen",
                   address->host, qd_address_port(address), cause);
}
