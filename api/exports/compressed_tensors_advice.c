#include "api/exports/compressed_tensors_advice.h"

#include <stdio.h>
#include <string.h>

#include "api/params/globs.h"

/* How many tensors one glob stands for: h.0.attn.weight, h.*.attn.weight or *.attn.weight. */
typedef enum glob_reach { ONE_TENSOR, EVERY_BLOCK, EVERY_MODULE } glob_reach;

/* Appends a glob, with `?` for each character that is in `special`, or would end the glob, the advice or a URL. */
static bool add_glob(char *globs, const char *glob, const char *special)
{
    size_t length = strlen(globs);
    if (length + 1 + strlen(glob) >= QD_ADVICE_SIZE)
        return false;
    if (length > 0)
        globs[length++] = ',';
    for (; *glob; glob++)
        globs[length++] = (unsigned char)*glob <= ' ' || strchr(",&#%+", *glob) || strchr(special, *glob) ? '?' : *glob;
    globs[length] = '\0';
    return true;
}

static bool add_glob_for(char *globs, const qd_weight *weight, glob_reach reach)
{
    char glob[QD_MAX_NAME_BYTES + 2] = "", *end = glob;
    const char *rest = weight->name;
    if (reach == EVERY_MODULE && qd_module_length(weight) > 0 && qd_layer_name(weight) > rest) {
        rest = qd_layer_name(weight) - 1;
        *end++ = '*';
    }
    for (const char *number; reach != ONE_TENSOR && (number = qd_block_number(rest)); rest = strchr(number, '.'))
        end += sprintf(end, "%.*s*", (int)(number - rest), rest);
    stpcpy(end, rest);
    return add_glob(globs, glob, "[\\");
}

/* How many of the weights that may stay quantized are matched by none of `globs`. */
static size_t count_spared(const qd_checkpoint *checkpoint, const char *const *faults, const char *globs)
{
    size_t count = 0;
    for (size_t i = 0; i < checkpoint->count; i++)
        count += !checkpoint->weights[i].kept && !faults[i] && !qd_matches_any(globs, checkpoint->weights[i].name);
    return count;
}

static bool write_globs(const qd_checkpoint *checkpoint, const char *const *faults, glob_reach reach, char *globs)
{
    /* Giving `exclude` replaces its default, so the advice repeats that, but for what the caller chose to quantize. */
    char defaults[] = QD_DEFAULT_EXCLUDE, *position;
    const size_t sound = count_spared(checkpoint, faults, "");
    globs[0] = '\0';
    for (const char *glob = strtok_r(defaults, ",", &position); glob; glob = strtok_r(NULL, ",", &position))
        if (count_spared(checkpoint, faults, glob) == sound)
            add_glob(globs, glob, "");

    for (size_t i = 0; i < checkpoint->count; i++) {
        const qd_weight *weight = &checkpoint->weights[i];
        if (weight->excluded_by && !qd_matches_any(globs, weight->name) && !add_glob(globs, weight->excluded_by, ""))
            return false;
        const bool was_excluded = weight->kept && weight->shape.rank >= 2 &&
                                  (weight->excluded_by || qd_matches_any(QD_DEFAULT_EXCLUDE, weight->name));
        if ((faults[i] || was_excluded) && !qd_matches_any(globs, weight->name) && !add_glob_for(globs, weight, reach))
            return false;
    }
    return true;
}

bool qd_advise_exclude(const qd_checkpoint *checkpoint, const char *const *faults, char globs[QD_ADVICE_SIZE])
{
    static const glob_reach preferred[] = {EVERY_BLOCK, ONE_TENSOR, EVERY_MODULE};
    const size_t sound = count_spared(checkpoint, faults, "");
    for (size_t i = 0; i < QD_COUNT(preferred) && sound > 0; i++)
        if (write_globs(checkpoint, faults, preferred[i], globs) && count_spared(checkpoint, faults, globs) == sound)
            return true;
    /* The last resort also keeps the sound weights that have a faulty twin in another block. */
    return write_globs(checkpoint, faults, EVERY_BLOCK, globs) && count_spared(checkpoint, faults, globs) > 0;
}
