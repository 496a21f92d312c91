/* What the names and shapes in a checkpoint tell about its layers. */
#include <stdio.h>
#include <stdlib.h>

#include "api/exports/compressed_tensors/checkpoint.h"
#include "api/formats/text/text.h"
#include "api/params/globs.h"

size_t qd_module_length(const qd_weight *weight)
{
    const bool is_matrix = weight->shape.rank == 2 && fnmatch("?*.weight", weight->name, 0) == 0;
    return is_matrix ? strlen(weight->name) - strlen(".weight") : 0;
}

const char *qd_layer_name(const qd_weight *weight)
{
    const char *start = weight->name + qd_module_length(weight);
    while (start > weight->name && start[-1] != '.')
        start--;
    return start;
}

const qd_weight *qd_checkpoint_find(const qd_checkpoint *checkpoint, const char *prefix, size_t length,
                                    const char *suffix)
{
    char name[2 * QD_MAX_NAME_BYTES];
    snprintf(name, sizeof(name), "%.*s%s", (int)length, prefix, suffix);
    return bsearch(&(const char *){name}, checkpoint->weights, checkpoint->count, sizeof(qd_weight), qd_compare_names);
}

bool qd_matches_any(const char *globs, const char *name)
{
    for (size_t length; *globs; globs += length + (globs[length] == ',')) {
        char glob[QD_DETAIL_SIZE];
        length = strcspn(globs, ",");
        snprintf(glob, sizeof(glob), "%.*s", (int)length, globs);
        if (qd_glob_matches(glob, name))
            return true;
    }
    return false;
}

const char *qd_block_number(const char *name)
{
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        const size_t digits = strspn(dot + 1, "0123456789");
        if (digits > 0 && dot[1 + digits] == '.')
            return dot + 1;
    }
    return NULL;
}

bool qd_is_router(const char *name)
{
    return qd_matches_any("*.gate.weight,*.gate.wg.weight,*.*router*,*_expert_gate.weight", name);
}

bool qd_is_expert(const qd_weight *weight)
{
    return qd_module_length(weight) > 0 && qd_matches_any("*.experts.[0-9]*", weight->name);
}
