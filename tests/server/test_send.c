#include "server/http/send.h"
#include "tests/server/ask.h"

enum { BODY_SIZE = 1000000 };

static uint8_t body[BODY_SIZE];
static qd_error err;

static enum MHD_Result send_reply(void *state, struct MHD_Connection *http, const char *path, const char *method,
                                  const char *version, const char *data, size_t *size, void **request)
{
    (void)path, (void)method, (void)version, (void)data, (void)size, (void)request;
    qd_sender *reply = state;
    reply->http = http;
    return qd_sender_queue(reply);
}

/* Sends `response` to a client, checks that what arrives is the start of `body`, and returns its size. */
static size_t received_size(qd_response response)
{
    for (size_t i = 0; i < BODY_SIZE; i++)
        body[i] = (uint8_t)(i % 251);
    response.status = 200;
    qd_connections all = {.timeout = 60, .min_rate = 1};
    qd_connection connection = {.all = &all};
    qd_sender reply = {.response = &response, .connection = &connection, .err = &err};

    qd_address address;
    int listener = -1;
    cr_assert_eq(qd_address_read("127.0.0.1:0", &address, &err), QD_OK);
    cr_assert_eq(qd_address_listen(&address, &listener, &err), QD_OK);
    struct MHD_Daemon *daemon =
        MHD_start_daemon(MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD, 0, NULL, NULL, send_reply,
                         &reply, MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_END);
    const http_answer answer = ask(&address, "GET", "/", "");
    MHD_stop_daemon(daemon);
    cr_assert_eq(answer.status, 200);
    cr_assert_arr_eq(answer.body.data, body, answer.body.size);
    return answer.body.size;
}

Test(reply, any_number_of_pieces_arrives_whole)
{
    static qd_bytes pieces[100000];
    static const size_t counts[] = {1, 2, 256, 257, QD_COUNT(pieces)};
    for (size_t i = 0; i < QD_COUNT(counts); i++) {
        /* The pieces' ends grow quadratically, so with many pieces the first ones are empty. */
        const size_t count = counts[i];
        for (size_t j = 0, start = 0; j < count; start += pieces[j++].size)
            pieces[j] = (qd_bytes){body + start, BODY_SIZE * (j + 1) * (j + 1) / (count * count) - start};
        cr_assert_eq(received_size((qd_response){.pieces = {pieces, count}}), BODY_SIZE);
    }
    cr_assert_eq(received_size((qd_response){0}), 0);
}

typedef struct source {
    size_t position;
    size_t fails_at;
} source;

static qd_status read_some(void *state, uint8_t *out, size_t capacity, size_t *written, qd_error *read_err)
{
    source *from = state;
    if (from->position >= from->fails_at)
        return qd_fail(read_err, QD_UNAVAILABLE, NULL, "the store went away");
    *written = qd_min_size(capacity, 70000);
    memcpy(out, body + from->position, *written);
    from->position += *written;
    return QD_OK;
}

Test(reply, a_stream_is_read_to_its_size_and_no_further)
{
    source whole = {.fails_at = BODY_SIZE};
    cr_assert_eq(received_size((qd_response){.stream = {.size = BODY_SIZE, .read = read_some, .state = &whole}}),
                 BODY_SIZE);
    cr_assert_eq(err.status, QD_OK);
}

Test(reply, a_stream_that_fails_is_cut_short_and_says_why)
{
    source broken = {.fails_at = 140000};
    cr_assert_eq(received_size((qd_response){.stream = {.size = BODY_SIZE, .read = read_some, .state = &broken}}),
                 140000);
    cr_assert_str_eq(err.detail, "the store went away");
}
