/* Reads the value of a QD_ENTRY_JSON. Numbers go straight from text to float; NaN and infinities are values.
 * `field` names the value in errors. */
#ifndef QD_API_FORMATS_JSON_JSON_READ_H
#define QD_API_FORMATS_JSON_JSON_READ_H

#include "api/formats/body.h"

/* A number, nested arrays, or {"data": [...], "shape": [...]}, as QD_F32 or, to keep 32-bit codes whole, QD_F64. */
qd_status qd_json_read_tensor(qd_arena *arena, qd_bytes text, qd_element element, const char *field, qd_tensor *out,
                              qd_error *err);

/* The members of an object, as QD_ENTRY_JSON entries whose `text` has no space around it. Names may repeat. */
qd_status qd_json_read_members(qd_arena *arena, qd_bytes text, const char *field, qd_entries *out, qd_error *err);

/* The items of an array, likewise, with no names. */
qd_status qd_json_read_items(qd_arena *arena, qd_bytes text, const char *field, qd_entries *out, qd_error *err);

/* A string, as UTF-8 without NUL. */
qd_status qd_json_read_string(qd_arena *arena, qd_bytes text, const char *field, const char **out, qd_error *err);

#endif
