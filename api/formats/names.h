/* Finds a name that occurs twice in a list. */
#ifndef QD_API_FORMATS_NAMES_H
#define QD_API_FORMATS_NAMES_H

#include <stdlib.h>
#include <string.h>

static inline int qd_compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Sorts `names`, and returns one that is repeated, or NULL if all differ. */
static inline const char *qd_repeated_name(const char **names, size_t count)
{
    qsort(names, count, sizeof *names, qd_compare_names);
    for (size_t i = 1; i < count; i++)
        if (strcmp(names[i - 1], names[i]) == 0)
            return names[i];
    return NULL;
}

#endif
