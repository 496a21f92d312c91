/* A minimal HTTP client, for a server that runs in the test's own process. */
#ifndef QD_TESTS_SERVER_ASK_H
#define QD_TESTS_SERVER_ASK_H

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "server/http/address.h"

typedef struct http_answer {
    int status;
    qd_bytes body; /* Valid until ask is called again. */
} http_answer;

static inline http_answer ask(const qd_address *address, const char *method, const char *path, const char *headers)
{
    static char text[2 << 20];
    const int client = socket(AF_INET, SOCK_STREAM, 0);
    cr_assert_eq(connect(client, &address->socket.any, address->size), 0);
    dprintf(client, "%s %s HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n%s\r\n", method, path, headers);
    const ssize_t size = recv(client, text, sizeof text - 1, MSG_WAITALL);
    close(client);
    cr_assert_gt(size, 0);
    text[size] = '\0';
    const char *body = strstr(text, "\r\n\r\n") + 4;
    return (http_answer){(int)strtol(text + strlen("HTTP/1.1 "), NULL, 10),
                         {(const uint8_t *)body, (size_t)(text + size - body)}};
}

#endif
