/* Bearer tokens. Only their SHA-256 digests are kept, and a check takes the same time whichever bytes differ. */
#ifndef QD_SERVER_ACCESS_TOKENS_H
#define QD_SERVER_ACCESS_TOKENS_H

#include "core/common.h"

typedef struct qd_tokens qd_tokens; /* Shared by all threads. */

/* The file has one token a line; blank lines and those that begin with # are skipped. `path` is borrowed. */
qd_tokens *qd_tokens_open(const char *path, qd_error *err);
void qd_tokens_free(qd_tokens *tokens); /* Accepts NULL. */

/* Reads the file again. On failure the earlier tokens stay. */
qd_status qd_tokens_reload(qd_tokens *tokens, qd_error *err);

/* QD_UNAUTHORIZED unless `authorization`, a header or NULL, holds one of the tokens. */
qd_status qd_tokens_check(qd_tokens *tokens, const char *authorization, qd_error *err);

#endif
