/* Appends JSON to a buffer piece by piece. The safetensors writer builds its header with these functions. */
#ifndef QD_API_FORMATS_JSON_JSON_WRITE_H
#define QD_API_FORMATS_JSON_JSON_WRITE_H

#include "api/formats/value.h"

qd_status qd_json_append_raw(qd_buffer *out, const char *text, qd_error *err);
qd_status qd_json_append_string(qd_buffer *out, const char *text, qd_error *err);
qd_status qd_json_append_value(qd_buffer *out, const qd_kernels *kernels, const qd_value *value, qd_error *err);

/* Writes `text` escaped and in quotes, with U+FFFD in place of each byte that is not UTF-8, and returns where the
 * output ends. `out` needs room for 6 * strlen(text) + 2 bytes. No NUL is written. Nothing is allocated, so that an
 * error can be reported even when memory has run out. */
char *qd_print_json_string(const char *text, char *out);

#endif
