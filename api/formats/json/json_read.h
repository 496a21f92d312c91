/* Reads the text of a QD_ENTRY_JSON entry. Numbers are converted straight from text, and NaN and Infinity are accepted.
 * In every function, `field` is the name that an error gives the value. */
#ifndef QD_API_FORMATS_JSON_JSON_READ_H
#define QD_API_FORMATS_JSON_JSON_READ_H

#include "api/formats/body.h"

/* Reads a number, nested arrays, or {"data": [...], "shape": [...]}. `element` is QD_F32, or QD_F64 where the numbers
 * may be 32-bit codes, which a float32 would round. */
qd_status qd_json_read_tensor(qd_arena *arena, qd_bytes text, qd_element element, const char *field, qd_tensor *out,
                              qd_error *err);

/* Splits an object into a QD_ENTRY_JSON entry for each member, with no space around its `text`. Names may repeat. */
qd_status qd_json_read_members(qd_arena *arena, qd_bytes text, const char *field, qd_entries *out, qd_error *err);

/* Splits an array into an unnamed QD_ENTRY_JSON entry for each item. */
qd_status qd_json_read_items(qd_arena *arena, qd_bytes text, const char *field, qd_entries *out, qd_error *err);

/* Reads a string and decodes its escapes. Fails if the string contains a NUL or is not UTF-8. */
qd_status qd_json_read_string(qd_arena *arena, qd_bytes text, const char *field, const char **out, qd_error *err);

#endif
