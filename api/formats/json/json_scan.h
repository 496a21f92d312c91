/* Helpers that the JSON readers share, for scanning text and for wording syntax errors. */
#ifndef QD_API_FORMATS_JSON_JSON_SCAN_H
#define QD_API_FORMATS_JSON_JSON_SCAN_H

#include <jansson.h>

#include "api/formats/text/text.h"

static inline const char *qd_json_skip_space(const char *at, const char *end)
{
    while (at < end && qd_is_space(*at))
        at++;
    return at;
}

/* qd_parse_float accepts spellings that JSON forbids: 1., .5, +1 and 01. Given a number in [at, end) that it has
 * accepted, this returns false for those spellings. NaN and the infinities are allowed. */
static inline bool qd_is_json_number(const char *at, const char *end)
{
    at += *at == '-';
    if (!qd_is_digit(*at))
        return *at > '9';
    /* Most numbers have one digit before the point. Handling them here avoids the unpredictable test for a 0 below. */
    if (end - at > 2 && at[1] == '.')
        return qd_is_digit(at[2]);
    if (*at++ != '0')
        while (at < end && qd_is_digit(*at))
            at++;
    return at == end || (*at == '.' ? at + 1 < end && qd_is_digit(at[1]) : !qd_is_digit(*at));
}

/* Returns the word or the punctuation mark at `at`, for quoting in an error. */
qd_excerpt qd_json_token(const char *at, const char *end);

/* Returns advice for the text at `at` if it is a known mistake, such as Python's None, or else `otherwise`. */
const char *qd_json_advice(const char *at, const char *end, const char *otherwise);

/* Parses a small `text` with jansson's `flags`, and sets `*out` to NULL if it is not JSON. The result lives in
 * `scratch`, and so counts against the budget: never pass it to json_decref. The call fails only if memory runs out. */
qd_status qd_json_parse(qd_arena *scratch, qd_bytes text, size_t flags, const json_t **out, qd_error *err);

#endif
