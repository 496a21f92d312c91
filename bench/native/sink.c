/* A server that does no work, so its times are the least that a request to quantd could take. It sets up libmicrohttpd
 * as the daemon does, discards each body, and answers /N with N bytes. Its standard input is the listening socket. */
#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "server/http/head.h"

static char filler[8 << 20];

static enum MHD_Result on_request(void *state, struct MHD_Connection *http, const char *path, const char *method,
                                  const char *version, const char *data, size_t *size, void **request)
{
    (void)state, (void)method, (void)version, (void)data;
    if (!*request || *size > 0) {
        *request = filler;
        *size = 0;
        return MHD_YES;
    }
    const size_t wanted = qd_min_size(strtoul(path + 1, NULL, 10), sizeof filler);
    struct MHD_Response *response = MHD_create_response_from_buffer(wanted, filler, MHD_RESPMEM_PERSISTENT);
    if (!response)
        return MHD_NO;
    const enum MHD_Result result = MHD_queue_response(http, MHD_HTTP_OK, response);
    MHD_destroy_response(response);
    return result;
}

int main(void)
{
    memset(filler, 1, sizeof filler);
    if (!MHD_start_daemon(MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD, 0, NULL, NULL, on_request, NULL,
                          MHD_OPTION_LISTEN_SOCKET, STDIN_FILENO, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
                          (size_t)QD_CONNECTION_MEMORY, MHD_OPTION_END))
        return EXIT_FAILURE;
    pause();
    return EXIT_SUCCESS;
}
