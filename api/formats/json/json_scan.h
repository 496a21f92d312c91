/* What the readers of JSON share. */
#ifndef QD_API_FORMATS_JSON_JSON_SCAN_H
#define QD_API_FORMATS_JSON_JSON_SCAN_H

#include "api/formats/text/text.h"

static inline const char *qd_json_skip_space(const char *at, const char *end)
{
    while (at < end && qd_is_space(*at))
        at++;
    return at;
}

/* Whether the number in [at, end) is spelt as JSON allows. Words, which are NaN and the infinities, pass. */
static inline bool qd_is_json_number(const char *at, const char *end)
{
    at += *at == '-';
    if (!qd_is_digit(*at))
        return *at > '9';
    /* The usual form comes first, since whether its one digit is 0 is unpredictable. */
    if (end - at > 2 && at[1] == '.')
        return qd_is_digit(at[2]);
    if (*at++ != '0')
        while (at < end && qd_is_digit(*at))
            at++;
    return at == end || (*at == '.' ? at + 1 < end && qd_is_digit(at[1]) : !qd_is_digit(*at));
}

/* The word or the one mark at `at`, to quote in an error. */
qd_excerpt qd_json_token(const char *at, const char *end);

/* What to do about the unexpected text at `at`, judging by the tools that write such text; or `otherwise`. */
const char *qd_json_advice(const char *at, const char *end, const char *otherwise);

#endif
