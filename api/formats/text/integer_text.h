#ifndef QD_API_FORMATS_TEXT_INTEGER_TEXT_H
#define QD_API_FORMATS_TEXT_INTEGER_TEXT_H

#include <stdint.h>
#include <string.h>

/* Writes up to 20 digits and no NUL, and returns where they end. Much quicker than printf. */
static inline char *qd_print_unsigned(uint64_t value, char *out)
{
    char digits[20];
    size_t first = sizeof digits;
    do
        digits[--first] = (char)('0' + value % 10);
    while (value /= 10);
    return mempcpy(out, digits + first, sizeof digits - first);
}

#endif
