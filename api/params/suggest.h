/* Finds the known name that is nearest to a misspelt one, for the "did you mean" of an error. */
#ifndef QD_API_PARAMS_SUGGEST_H
#define QD_API_PARAMS_SUGGEST_H

#include <stddef.h>

/* Start from `{.word = word}`, offer each known name, then read `nearest` and `list`. */
typedef struct qd_suggestion {
    const char *word;
    const char *nearest; /* NULL if none was offered. */
    size_t distance;
    char list[640]; /* The names offered, with commas between, as far as they fit. */
} qd_suggestion;

void qd_suggestion_offer(qd_suggestion *suggestion, const char *name);

#endif
