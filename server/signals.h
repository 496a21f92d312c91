/* Passes signals to the main thread through a pipe. The usual way, to block them and call sigwait, does not work here:
 * OpenBLAS starts threads before main with no signal blocked, and the kernel could deliver to those. */
#ifndef QD_SERVER_SIGNALS_H
#define QD_SERVER_SIGNALS_H

#include "core/common.h"

/* Starts catching SIGTERM, SIGINT and SIGHUP. Also ignores SIGPIPE and SIGXFSZ, so that a write to a closed socket or
 * past the limit on file size fails instead of ending the process. */
qd_status qd_signals_catch(qd_error *err);

/* Returns the number of the next signal that was caught, or 0 if none comes within `milliseconds`. */
int qd_signals_wait(int milliseconds);

#endif
