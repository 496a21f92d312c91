/* Which release of libquantd a program is running with. */
#ifndef QUANTD_VERSION_H
#define QUANTD_VERSION_H

#include "quantd/export.h"

/* The release as "MAJOR.MINOR.PATCH", in static storage. It may be later than the one a program was compiled with. */
QD_API const char *qd_version(void);

#endif
