/* The bearer tokens of --token-file. Only their SHA-256 digests are kept, and they are compared in constant time, so
 * that the time of a refusal tells nothing about a token. */
#ifndef QD_SERVER_ACCESS_TOKENS_H
#define QD_SERVER_ACCESS_TOKENS_H

#include <pthread.h>

#include "server/access/token_line.h"

typedef struct qd_token_digest {
    uint8_t bytes[32];
} qd_token_digest;

typedef struct qd_token {
    qd_token_digest digest;
    qd_grant grant;
} qd_token;

typedef struct qd_token_list {
    qd_token *items;
    size_t count;
} qd_token_list;

/* Start from `{.path = path, .lock = PTHREAD_MUTEX_INITIALIZER}`. All threads share it. When none uses it any more,
 * free `known.items`. */
typedef struct qd_tokens {
    const char *path;
    pthread_mutex_t lock;
    qd_token_list known;
} qd_tokens;

/* Replaces the known tokens with those in the file, or keeps them if that fails. The file has one token a line; blank
 * lines and lines that begin with # are skipped. */
qd_status qd_tokens_load(qd_tokens *tokens, qd_error *err);

/* Copies the grant of the token in `authorization`, the Authorization header or NULL, to `out`. Returns QD_UNAUTHORIZED
 * if that holds no known token. */
qd_status qd_tokens_check(qd_tokens *tokens, const char *authorization, qd_grant *out, qd_error *err);

#endif
