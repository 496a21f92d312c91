/* Finds the known name that a word is a near miss of, for the "did you mean" of an error. */
#ifndef QD_API_PARAMS_SUGGEST_H
#define QD_API_PARAMS_SUGGEST_H

#include <stdbool.h>
#include <stddef.h>

/* Start from `{.word = word}`, offer each known name, then read `nearest` and `list`. */
typedef struct qd_suggestion {
    const char *word;
    const char *nearest; /* NULL if no name that was offered is a near miss. */
    size_t distance;
    char list[640]; /* The names offered, with commas between, as far as they fit. */
} qd_suggestion;

/* Returns whether `name` has become `nearest`, which borrows it. */
bool qd_suggestion_offer(qd_suggestion *suggestion, const char *name);

#endif
