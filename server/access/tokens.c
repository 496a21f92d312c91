#include "server/access/tokens.h"

#include <gnutls/crypto.h>
#include <gnutls/gnutls.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "api/formats/text/text.h"
#include "server/resources/system.h"

#define FLAG "--token-file"

static qd_status hash_token(qd_bytes token, qd_token_digest *out, qd_error *err)
{
    if (gnutls_hash_fast(GNUTLS_DIG_SHA256, token.data, token.size, out->bytes) < 0)
        return qd_fail(err, QD_INTERNAL, NULL, "GnuTLS cannot compute SHA-256");
    return QD_OK;
}

static qd_status add_token(qd_token_list *list, qd_bytes text, size_t line, qd_error *err)
{
    qd_token added;
    qd_bytes secret;
    QD_TRY(qd_token_line_read(text, line, &secret, &added.grant, err));
    QD_TRY(hash_token(secret, &added.digest, err));
    for (const qd_token *earlier = list->items; earlier && earlier < list->items + list->count; earlier++)
        if (memcmp(&earlier->digest, &added.digest, sizeof added.digest) == 0 &&
            !qd_grants_equal(&earlier->grant, &added.grant))
            return qd_fail(err, QD_INVALID, FLAG,
                           "line %zu repeats an earlier token with another name or other rights; keep one of the lines",
                           line);
    qd_token *grown = reallocarray(list->items, list->count + 1, sizeof *grown);
    if (!grown)
        return qd_fail(err, QD_NO_MEMORY, FLAG, "there is no memory for the tokens");
    list->items = grown;
    list->items[list->count++] = added;
    return QD_OK;
}

static qd_status add_tokens(qd_token_list *list, qd_bytes text, qd_error *err)
{
    if (qd_bytes_start_with(text, "\xef\xbb\xbf")) /* A byte order mark. */
        text = qd_bytes_after(text, 3);
    for (size_t line = 1; text.size > 0; line++) {
        const qd_bytes token = qd_bytes_trim(qd_take_until(&text, '\n'));
        if (token.size > 0 && token.data[0] != '#')
            QD_TRY(add_token(list, token, line, err));
    }
    if (list->count == 0)
        return qd_fail(err, QD_INVALID, FLAG, "the file holds no token; make one with: openssl rand -hex 32");
    return QD_OK;
}

qd_status qd_tokens_load(qd_tokens *tokens, qd_error *err)
{
    char *text = NULL;
    QD_TRY(qd_read_small_file(tokens->path, FLAG, &text, err));
    qd_token_list list = {0};
    const qd_status status = add_tokens(&list, qd_bytes_of(text), err);
    explicit_bzero(text, strlen(text));
    free(text);
    if (status == QD_OK) {
        QD_HOLD(&tokens->lock);
        free(tokens->known.items);
        tokens->known = list;
    } else {
        free(list.items);
    }
    return status;
}

qd_status qd_tokens_check(qd_tokens *tokens, const char *authorization, qd_grant *out, qd_error *err)
{
    static const char scheme[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return qd_fail(err, QD_UNAUTHORIZED, "Authorization",
                       "this daemon needs a token; send the header 'Authorization: Bearer TOKEN'");
    qd_token_digest given;
    QD_TRY(hash_token(qd_bytes_trim(qd_bytes_of(authorization + strlen(scheme))), &given, err));

    const qd_token *found = NULL;
    QD_HOLD(&tokens->lock);
    for (size_t i = 0; i < tokens->known.count; i++)
        if (gnutls_memcmp(&given, &tokens->known.items[i].digest, sizeof given) == 0)
            found = &tokens->known.items[i];
    if (!found)
        return qd_fail(err, QD_UNAUTHORIZED, "Authorization",
                       "the token is not known; send one from the daemon's --token-file");
    *out = found->grant;
    return QD_OK;
}
