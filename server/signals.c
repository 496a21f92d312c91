#include "server/signals.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

static int reading_end = -1;
static atomic_int writing_end = -1;

static void pass_on(int number)
{
    const int saved_errno = errno;
    const uint8_t byte = (uint8_t)number;
    const ssize_t written = write(writing_end, &byte, 1);
    (void)written; /* The write fails only if the pipe is full of unread signals, and then one more adds nothing. */
    errno = saved_errno;
}

qd_status qd_signals_catch(qd_error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0)
        return qd_fail(err, QD_INTERNAL, NULL, "cannot make a pipe: %s", strerror(errno));
    reading_end = ends[0];
    writing_end = ends[1];

    const struct sigaction action = {.sa_handler = pass_on, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGHUP, &action, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    return QD_OK;
}

int qd_signals_wait(int milliseconds)
{
    struct pollfd watched = {.fd = reading_end, .events = POLLIN};
    poll(&watched, 1, milliseconds);
    uint8_t byte = 0;
    return read(reading_end, &byte, 1) == 1 ? byte : 0;
}
