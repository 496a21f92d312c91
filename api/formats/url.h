/* Percent-decodes paths and query strings. Decoded text that contains a NUL or is not UTF-8 is refused. */
#ifndef QD_API_FORMATS_URL_H
#define QD_API_FORMATS_URL_H

#include "api/formats/body.h"

/* Decodes `text`, and puts a NUL after the result. Each + is replaced by the byte `plus`: pass ' ' for a query string,
 * and '+' for a path. */
qd_status qd_url_decode(qd_arena *arena, qd_bytes text, uint8_t plus, const char *field, qd_bytes *out, qd_error *err);

/* Decodes the text after the `?` into QD_ENTRY_TEXT entries. A `+` becomes a space, a name with no `=` gets empty text,
 * and names may repeat. */
qd_status qd_url_read_query(qd_arena *arena, qd_bytes query, qd_entries *out, qd_error *err);

#endif
