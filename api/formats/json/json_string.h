/* Text as a JSON string, with no allocation. */
#ifndef QD_API_FORMATS_JSON_JSON_STRING_H
#define QD_API_FORMATS_JSON_JSON_STRING_H

/* Writes `text` with its quotes, and U+FFFD for each byte that is not UTF-8, and returns where that ends. `out` has
 * room for 6 bytes for each of `text`, and 2 more; no NUL is written. */
char *qd_print_json_string(const char *text, char *out);

#endif
