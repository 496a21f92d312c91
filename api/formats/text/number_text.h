/* Exact conversion between floats and decimal text, whatever the locale. */
#ifndef QD_API_FORMATS_TEXT_NUMBER_TEXT_H
#define QD_API_FORMATS_TEXT_NUMBER_TEXT_H

#include <stddef.h>

/* Each reads the decimal number, "nan", "inf" or "infinity" (any case, either sign) that starts at `first`, rounding
 * once. Overflow gives an infinity and underflow a zero. Returns where it ends, or NULL if there is none. */
const char *qd_parse_float(const char *first, const char *last, float *out);
const char *qd_parse_double(const char *first, const char *last, double *out);

enum { QD_NUMBER_TEXT_SIZE = 32 };

/* Each writes the shortest decimal that reads back as the finite `value`, always with a point or an exponent, and
 * returns where it ends. `out` has room for QD_NUMBER_TEXT_SIZE bytes; no NUL is written. */
char *qd_print_float(float value, char *out);
char *qd_print_double(double value, char *out);

#endif
