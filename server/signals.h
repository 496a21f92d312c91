/* Signals, delivered to the main thread through a pipe. OpenBLAS starts threads before main with no signal blocked,
 * so blocking them and waiting for them would not work. */
#ifndef QD_SERVER_SIGNALS_H
#define QD_SERVER_SIGNALS_H

#include "core/common.h"

/* Catches SIGTERM, SIGINT and SIGHUP from now on. A closed pipe or a file past its size limit becomes an error. */
qd_status qd_signals_catch(qd_error *err);

/* The next signal that was caught, or 0 if none comes in time. */
int qd_signals_wait(int milliseconds);

#endif
