/* Prints a JSON string without allocating, so that an error can be reported even when memory has run out. */
#ifndef QD_API_FORMATS_JSON_JSON_STRING_H
#define QD_API_FORMATS_JSON_JSON_STRING_H

/* Writes `text` escaped and in quotes, with U+FFFD in place of each byte that is not UTF-8, and returns where the
 * output ends. `out` needs room for 6 * strlen(text) + 2 bytes. No NUL is written. */
char *qd_print_json_string(const char *text, char *out);

#endif
