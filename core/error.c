/* Writes the message of a qd_error. */
#include "core/common.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void qd_set_error(qd_error *err, qd_status status, const char *field, const char *format, ...)
{
    /* The message is made in a buffer of its own, since one of the arguments may be `err->detail` itself. */
    char message[QD_DETAIL_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    err->status = status;
    memcpy(err->detail, message, strlen(message) + 1);
    if (field)
        qd_prefix_error(err, "%s", field);
}

void qd_prefix_error(qd_error *err, const char *format, ...)
{
    /* The prefix gets at most half of the room, so that a long name cannot push the cause out. */
    char context[QD_DETAIL_SIZE / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);

    const qd_error cause = *err;
    const int room = (int)(sizeof err->detail - strlen(context) - sizeof ": ");
    snprintf(err->detail, sizeof err->detail, "%s: %.*s", context, room, cause.detail);
}
