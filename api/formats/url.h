/* Percent-decoding of paths and query strings. Both refuse NUL and what is not UTF-8. */
#ifndef QD_API_FORMATS_URL_H
#define QD_API_FORMATS_URL_H

#include "api/formats/body.h"

/* One segment of a path, in which `+` is itself. */
qd_status qd_url_read_segment(qd_arena *arena, qd_bytes segment, const char *field, const char **out, qd_error *err);

/* What follows the `?`, as QD_ENTRY_TEXT entries. `+` is a space, a bare key has empty text, and names may repeat. */
qd_status qd_url_read_query(qd_arena *arena, qd_bytes query, qd_entries *out, qd_error *err);

#endif
