/* Helpers for text that a client sent: slicing it, checking and converting its encoding, and quoting it in errors. */
#ifndef QD_API_FORMATS_TEXT_TEXT_H
#define QD_API_FORMATS_TEXT_TEXT_H

#include <string.h>

#include "core/arena.h"

static inline bool qd_is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static inline bool qd_is_space(char c)
{
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

static inline qd_bytes qd_bytes_of(const char *text)
{
    return (qd_bytes){(const uint8_t *)text, strlen(text)};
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
bool qd_bytes_spell(qd_bytes bytes, const char *text); /* Whether the bytes equal `text`. */
qd_bytes qd_bytes_trim(qd_bytes text);                 /* Drops the white space at both ends. */

/* Returns the length of the first of `prefixes` that `bytes` starts with, or 0. The list ends with NULL. */
size_t qd_known_prefix(qd_bytes bytes, const char *const *prefixes);

/* Returns the part of `text` before the first `mark`, or all of it, and moves `text` past that part and the mark. */
qd_bytes qd_take_until(qd_bytes *text, char mark);

/* Returns the length in bytes of the first character of `text`, or 0 if that is NUL or not valid UTF-8. */
size_t qd_utf8_length(qd_bytes text);

/* Whether `text` is valid UTF-8 and contains no NUL. */
bool qd_is_clean_text(qd_bytes text);

/* Whether `text` starts with the byte order mark of UTF-16, in either byte order. */
bool qd_has_utf16_mark(qd_bytes text);

/* Removes any byte order mark, and converts the text to UTF-8 if the mark is that of UTF-16. */
qd_status qd_text_decode(qd_arena *arena, qd_bytes text, qd_bytes *out, qd_error *err);

/* For qsort: orders structs whose first member is a name, as a `const char *`. */
int qd_compare_names(const void *a, const void *b);

/* Sets `*out` to a name that occurs twice in `items`, or to NULL. `items` is `count` structs of `size` bytes each,
 * whose first member is the name. */
qd_status qd_find_repeated_name(qd_arena *arena, const void *items, size_t count, size_t size, const char **out,
                                qd_error *err);

/* The start of a client's text, safe to quote in an error. It ends in "..." if it was cut. Control characters and
 * bytes that are not UTF-8 are written in hexadecimal, as in \x1b. */
typedef struct qd_excerpt {
    char text[56];
} qd_excerpt;

qd_excerpt qd_excerpt_of(qd_bytes text);

#endif
