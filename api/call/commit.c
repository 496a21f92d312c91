/* Commits a call's write to a session. If the request has an Idempotency-Key, the same transaction stores a receipt.
 * A retry changes nothing, and gets the reply from that receipt, or from the route's `recall` if the client had only
 * the fact of the call kept. */
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include "api/call/exchange.h"

struct qd_retry_key {
    /* This hash tells a retry from a different request. It need not be cryptographic, because a client that forged a
     * collision could only affect a session that it may write to anyway. */
    XXH3_state_t request_hash;
    const char *text;
    bool asks_for_fact;
};

qd_status qd_retry_key_new(qd_arena *arena, const qd_request *request, qd_retry_key **out, qd_error *err)
{
    const char *text = request->idempotency_key;
    const char *keep = request->idempotency_keep ? request->idempotency_keep : "reply";
    if (strcmp(keep, "reply") != 0 && strcmp(keep, "fact") != 0)
        return qd_fail(err, QD_INVALID, "Idempotency-Keep", "must be reply or fact");
    if (!text)
        return qd_fail(err, QD_INVALID, "Idempotency-Keep",
                       "does nothing without an Idempotency-Key; add one, such as a UUID");
    const size_t length = strlen(text);
    bool is_valid = length > 0 && length <= QD_MAX_KEY_BYTES;
    for (size_t i = 0; is_valid && i < length; i++)
        is_valid = text[i] >= ' ' && text[i] <= '~';
    if (!is_valid)
        return qd_fail(err, QD_INVALID, "Idempotency-Key", "must be 1 to %d printable ASCII characters; use a UUID",
                       QD_MAX_KEY_BYTES);

    qd_retry_key *key = QD_TRY_NEW(qd_arena_zeroed(arena, 1, sizeof *key, err));
    key->text = QD_TRY_NEW(qd_arena_text(arena, text, length, err));
    key->asks_for_fact = strcmp(keep, "fact") == 0;
    XXH3_128bits_reset(&key->request_hash);
    const char *const parts[] = {text, request->method, request->target};
    for (size_t i = 0; i < QD_COUNT(parts); i++)
        XXH3_128bits_update(&key->request_hash, parts[i], strlen(parts[i]) + 1);
    *out = key;
    return QD_OK;
}

void qd_retry_key_feed(qd_retry_key *key, qd_bytes piece)
{
    XXH3_128bits_update(&key->request_hash, piece.data, piece.size);
}

static XXH128_canonical_t fingerprint(const qd_retry_key *key)
{
    XXH128_canonical_t bytes;
    XXH128_canonicalFromHash(&bytes, XXH3_128bits_digest(&key->request_hash));
    return bytes;
}

qd_status qd_call_new_session_id(qd_call *call, const char **out, qd_error *err)
{
    /* A receipt is stored in its session, so a retry must find the session that the first try created. With a key, the
     * id is therefore the request's hash, and not random. */
    const qd_retry_key *key = qd_exchange_of(call)->retry_key;
    XXH128_canonical_t id;
    if (key)
        id = fingerprint(key);
    else if (getentropy(id.digest, sizeof id.digest) != 0)
        return qd_fail(err, QD_INTERNAL, "session", "the system gave no random bytes for an id; name the session");

    char text[2 * sizeof id.digest + 1];
    for (size_t i = 0; i < sizeof id.digest; i++)
        snprintf(text + 2 * i, 3, "%02x", id.digest[i]);
    *out = qd_arena_text(call->context.arena, text, strlen(text), err);
    return *out ? QD_OK : qd_failure(err);
}

/* A receipt keeps headers as lines: a name, its value, the next name, and so on. `*out` is NULL if there are none. */
static qd_status encode_headers(qd_arena *arena, const qd_response *response, const char **out, qd_error *err)
{
    *out = NULL;
    for (const qd_header *header = response->headers; header < response->headers + response->header_count; header++)
        *out = QD_TRY_NEW(qd_arena_format(arena, err, "%s%s\n%s\n", *out ? *out : "", header->name, header->value));
    return QD_OK;
}

static qd_status decode_headers(qd_arena *arena, const char *lines, qd_response *response, qd_error *err)
{
    char *rest = QD_TRY_NEW(qd_arena_text(arena, lines, strlen(lines), err));
    while (rest && strchr(rest, '\n') && response->header_count < QD_MAX_RESPONSE_HEADERS) {
        const char *name = strsep(&rest, "\n");
        qd_response_add_header(response, name, strsep(&rest, "\n"));
    }
    return QD_OK;
}

static qd_status replay(qd_exchange *exchange, const char *session, const qd_receipt *receipt, qd_error *err)
{
    const XXH128_canonical_t ours = fingerprint(exchange->retry_key);
    if (receipt->fingerprint.size != sizeof ours.digest ||
        memcmp(receipt->fingerprint.data, ours.digest, sizeof ours.digest) != 0)
        return qd_fail(err, QD_KEY_REUSED, "Idempotency-Key",
                       "'%s' was already used in this session for another request; a retry must repeat the same URL "
                       "and bytes, and a new request needs a new key",
                       exchange->retry_key->text);

    exchange->response.status = receipt->status != 0 ? receipt->status : 200;
    exchange->response.header_count = 0; /* The handler may already have added headers for a fresh reply. */
    qd_response_add_header(&exchange->response, "Idempotent-Replayed", "true");
    if (receipt->status == 0) {
        exchange->recalled_session = session;
        return QD_OK;
    }
    if (receipt->headers)
        QD_TRY(decode_headers(exchange->call.context.arena, receipt->headers, &exchange->response, err));
    return qd_call_send_bytes(&exchange->call, receipt->content_type, receipt->body, err);
}

qd_status qd_recall_if_needed(qd_exchange *exchange, qd_error *err)
{
    qd_call *call = &exchange->call;
    if (!exchange->recalled_session)
        return QD_OK;
    QD_TRY(qd_call_restart_reply(call, err));
    const qd_status status = call->route->recall(call, call->args, exchange->recalled_session, err);
    if (status != QD_OK)
        qd_prefix_error(err, "this call has counted already, and only its reply could not be made again");
    return status;
}

typedef struct receipt_search {
    qd_exchange *exchange;
    const char *session;
} receipt_search;

/* QD_NOT_FOUND if the call's key has no receipt. */
static qd_status replay_receipt(qd_txn *txn, void *state, qd_error *err)
{
    const receipt_search *search = state;
    qd_exchange *exchange = search->exchange;
    qd_receipt receipt;
    QD_TRY(qd_store_get_receipt(txn, exchange->call.context.arena, search->session, exchange->retry_key->text, &receipt,
                                err));
    return replay(exchange, search->session, &receipt, err);
}

qd_status qd_call_replay(qd_call *call, const char *session, bool *is_answered, qd_error *err)
{
    receipt_search search = {qd_exchange_of(call), session};
    const qd_status status =
        search.exchange->retry_key ? qd_store_read(call->service->store, replay_receipt, &search, err) : QD_NOT_FOUND;
    *is_answered = status == QD_OK;
    return status == QD_NOT_FOUND ? QD_OK : status;
}

qd_status qd_call_refuse_unless_retried(qd_call *call, const char *session, qd_error *err)
{
    const qd_error refusal = *err;
    bool is_answered = false;
    QD_TRY(qd_call_replay(call, session, &is_answered, err));
    *err = refusal;
    return is_answered ? QD_OK : qd_failure(err);
}

static qd_status put_reply(const qd_exchange *exchange, qd_receipt *receipt, qd_error *err)
{
    const qd_response *response = &exchange->response;
    size_t size = 0;
    for (size_t i = 0; i < response->pieces.count; i++)
        size += response->pieces.items[i].size;
    if (size > QD_MAX_RECEIPT_BYTES)
        return qd_fail(err, QD_TOO_LARGE, "Idempotency-Key",
                       "the reply has %zu bytes, and at most %d are kept for a retry; add the header "
                       "'Idempotency-Keep: fact', or send less in a call",
                       size, QD_MAX_RECEIPT_BYTES);

    qd_buffer body = {.arena = exchange->call.context.arena};
    QD_TRY(qd_buffer_reserve(&body, size, err));
    for (size_t i = 0; i < response->pieces.count; i++)
        QD_TRY(qd_buffer_append(&body, response->pieces.items[i].data, response->pieces.items[i].size, err));

    receipt->status = response->status;
    receipt->content_type = response->content_type;
    receipt->body = qd_buffer_bytes(&body);
    return encode_headers(body.arena, response, &receipt->headers, err);
}

/* A route without `recall` has a short reply about the call itself, which the session could not give again. That reply
 * is kept whatever the client asks. */
static qd_status keep_receipt(const qd_exchange *exchange, qd_txn *txn, const char *session, qd_error *err)
{
    const XXH128_canonical_t ours = fingerprint(exchange->retry_key);
    qd_receipt receipt = {.fingerprint = {ours.digest, sizeof ours.digest}};
    if (!exchange->retry_key->asks_for_fact || !exchange->call.route->recall)
        QD_TRY(put_reply(exchange, &receipt, err));
    return qd_store_put_receipt(txn, session, exchange->retry_key->text, &receipt, err);
}

static qd_status run_write(qd_txn *txn, void *state, qd_error *err)
{
    qd_exchange *exchange = state;
    const qd_write *write = exchange->write;
    const qd_retry_key *key = exchange->retry_key;

    if (exchange->visit)
        QD_TRY(qd_store_check_visit(txn, exchange->visit, err));
    qd_session session;
    QD_TRY(qd_store_lock_session(txn, write->session, write->kind == QD_WRITE_CREATING, write->ttl_seconds, &session,
                                 err));
    const qd_status replayed = key ? replay_receipt(txn, &(receipt_search){exchange, session.id}, err) : QD_NOT_FOUND;
    if (replayed != QD_NOT_FOUND)
        return replayed;

    QD_TRY(write->work(&exchange->call, txn, &session, write->state, err));
    QD_TRY(qd_call_encode_reply(&exchange->call, err));
    if (!key)
        return QD_OK;
    if (write->kind == QD_WRITE_REMOVING) {
        /* If the work deleted the session itself, there is nowhere to store a receipt. */
        const qd_status remains = qd_store_get_session(txn, write->session, &session, err);
        if (remains != QD_OK)
            return remains == QD_NOT_FOUND ? QD_OK : remains;
    }
    return keep_receipt(exchange, txn, write->session, err);
}

/* On a full disk, the store may release its reserved space only after a removal has failed, so this tries twice. */
static qd_status run_removal(qd_exchange *exchange, qd_error *err)
{
    qd_call *call = &exchange->call;
    const char *session = exchange->write->session;
    const qd_response untouched = exchange->response;
    const qd_status status = qd_store_remove(call->service->store, session, run_write, exchange, err);
    if (status != QD_FULL)
        return status;
    exchange->response = untouched;
    QD_TRY(qd_call_restart_reply(call, err));
    return qd_store_remove_again(call->service->store, session, run_write, exchange, err);
}

qd_status qd_call_write(qd_call *call, const qd_write *write, qd_error *err)
{
    qd_exchange *exchange = qd_exchange_of(call);
    exchange->write = write;
    if (write->kind == QD_WRITE_REMOVING)
        return run_removal(exchange, err);
    const qd_status status = qd_store_write(call->service->store, write->session, run_write, exchange, err);
    /* A retry needs no room, but it may have shared its commit with a call that found none. */
    return status == QD_FULL ? qd_call_refuse_unless_retried(call, write->session, err) : status;
}

qd_status qd_handle_write(qd_call *call, const void *args, qd_error *err)
{
    qd_write write = *(const qd_write *)call->route->variant;
    write.session = ((const qd_text_arg *)args)->value;
    write.state = (void *)args;
    return qd_call_write(call, &write, err);
}
