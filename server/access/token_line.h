/* Reads one line of --token-file: a token, and then perhaps `name=`, `access=` and `sessions=`. */
#ifndef QD_SERVER_ACCESS_TOKEN_LINE_H
#define QD_SERVER_ACCESS_TOKEN_LINE_H

#include "api/call/rights.h"

enum { QD_MAX_TOKEN_NAME_BYTES = 64 };

/* What a line says of its token. */
typedef struct qd_grant {
    char name[QD_MAX_TOKEN_NAME_BYTES + 1]; /* Empty for none. */
    qd_rights rights;
} qd_grant;

bool qd_grants_equal(const qd_grant *one, const qd_grant *other);

/* `text` is line number `line`, trimmed and not empty. `*token` borrows from it. An error never quotes the line, since
 * any word of it may be a secret. */
qd_status qd_token_line_read(qd_bytes text, size_t line, qd_bytes *token, qd_grant *out, qd_error *err);

#endif
