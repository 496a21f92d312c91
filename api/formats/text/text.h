/* Encodings, and the quoting of a client's text in errors. */
#ifndef QD_API_FORMATS_TEXT_TEXT_H
#define QD_API_FORMATS_TEXT_TEXT_H

#include "core/arena.h"

static inline bool qd_is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static inline bool qd_is_space(char c)
{
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

static inline qd_bytes qd_bytes_between(const char *first, const char *last)
{
    return (qd_bytes){(const uint8_t *)first, (size_t)(last - first)};
}

static inline qd_bytes qd_bytes_after(qd_bytes bytes, size_t skipped)
{
    return (qd_bytes){bytes.data + skipped, bytes.size - skipped};
}

bool qd_bytes_start_with(qd_bytes bytes, const char *prefix);
bool qd_bytes_spell(qd_bytes bytes, const char *text);
qd_bytes qd_bytes_trim(qd_bytes text); /* Without the white space at either end. */

/* The length of the well-formed UTF-8 character that `text`, which is not empty, starts with; or 0. */
size_t qd_utf8_length(qd_bytes text);

/* Whether `text` is UTF-8 without NUL. */
bool qd_is_clean_text(qd_bytes text);

/* `text` without its byte order mark, and converted to UTF-8 if that says UTF-16. */
qd_status qd_text_decode(qd_arena *arena, qd_bytes text, qd_bytes *out, qd_error *err);

/* For messages: the start of `text`, with "..." if there is more, and control or stray bytes spelt as \x00. */
typedef struct qd_excerpt {
    char text[56];
} qd_excerpt;

qd_excerpt qd_excerpt_of(qd_bytes text);

#endif
