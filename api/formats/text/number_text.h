/* Exact conversion between numbers and decimal text, whatever the locale. */
#ifndef QD_API_FORMATS_TEXT_NUMBER_TEXT_H
#define QD_API_FORMATS_TEXT_NUMBER_TEXT_H

#include <stdint.h>

/* Reads the number that starts at `first` and ends at or before `last`: a decimal, "nan", "inf" or "infinity", in any
 * letter case and with either sign. The value is rounded once; overflow gives an infinity and underflow a zero.
 * Returns where the number ends, or NULL if the text does not start with a number. */
const char *qd_parse_float(const char *first, const char *last, float *out);
const char *qd_parse_double(const char *first, const char *last, double *out);

enum { QD_NUMBER_TEXT_SIZE = 32 };

/* Writes the shortest decimal that reads back as `value`, which must be finite. The text always has a point or an
 * exponent, and no NUL. `out` needs room for QD_NUMBER_TEXT_SIZE bytes. Returns where the text ends. */
char *qd_print_float(float value, char *out);
char *qd_print_double(double value, char *out);

/* Writes up to 20 digits and no NUL, and returns where they end. */
char *qd_print_unsigned(uint64_t value, char *out);

#endif
