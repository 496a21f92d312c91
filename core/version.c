#include "quantd/version.h"

const char *qd_version(void)
{
    return QD_VERSION;
}
