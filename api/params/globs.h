/* Matches names against the globs of the parameters `include` and `exclude`. */
#ifndef QD_API_PARAMS_GLOBS_H
#define QD_API_PARAMS_GLOBS_H

#include <fnmatch.h>
#include <string.h>

#include "api/params/fields.h"

/* The default of an upload's `exclude`. It leaves embeddings and the output layer unquantized, because model loaders
 * expect them as floats. */
#define QD_DEFAULT_EXCLUDE "*embed*,*lm_head*,*wte.weight,*wpe.weight,*shared.weight"

/* A glob also matches its own text, so a name such as "layers[0]" can be given without escaping its brackets. */
static inline bool qd_glob_matches(const char *glob, const char *name)
{
    return strcmp(glob, name) == 0 || fnmatch(glob, name, 0) == 0;
}

/* The first glob that matches `name`, or NULL. */
static inline const char *qd_globs_match(const qd_texts_arg *globs, const char *name)
{
    for (size_t i = 0; i < globs->count; i++)
        if (qd_glob_matches(globs->values[i], name))
            return globs->values[i];
    return NULL;
}

#endif
