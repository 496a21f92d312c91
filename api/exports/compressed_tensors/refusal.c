/* Writes the error that refuses a checkpoint: its causes, and the `exclude` with which it should be sent again. */
#include <stdio.h>
#include <string.h>

#include "api/exports/compressed_tensors/checkpoint.h"
#include "api/params/globs.h"

/* The globs take at most this many bytes, so that an error's detail has room for its causes too. */
enum { ADVICE_SIZE = 1000 };

/* How many tensors one glob stands for: h.0.attn.weight, h.*.attn.weight or *.attn.weight. */
typedef enum glob_reach { ONE_TENSOR, EVERY_BLOCK, EVERY_MODULE } glob_reach;

/* Appends a glob, with `?` for each character that is in `special`, or would end the glob, the advice or a URL. */
static bool add_glob(char *globs, const char *glob, const char *special)
{
    size_t length = strlen(globs);
    if (length + 1 + strlen(glob) >= ADVICE_SIZE)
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
static size_t count_spared(const qd_checkpoint *checkpoint, const char *globs)
{
    size_t count = 0;
    for (size_t i = 0; i < checkpoint->count; i++)
        count += !checkpoint->weights[i].kept && !checkpoint->faults[i] &&
                 !qd_matches_any(globs, checkpoint->weights[i].name);
    return count;
}

static bool write_globs(const qd_checkpoint *checkpoint, glob_reach reach, char *globs)
{
    /* Giving `exclude` replaces its default, so the advice repeats the default's globs. It leaves out any that matches
     * a weight which was quantized and has no fault. */
    char defaults[] = QD_DEFAULT_EXCLUDE, *position;
    const size_t sound = count_spared(checkpoint, "");
    globs[0] = '\0';
    for (const char *glob = strtok_r(defaults, ",", &position); glob; glob = strtok_r(NULL, ",", &position))
        if (count_spared(checkpoint, glob) == sound)
            add_glob(globs, glob, "");

    for (size_t i = 0; i < checkpoint->count; i++) {
        const qd_weight *weight = &checkpoint->weights[i];
        if (weight->excluded_by && !qd_matches_any(globs, weight->name) && !add_glob(globs, weight->excluded_by, ""))
            return false;
        const bool was_excluded = weight->kept && weight->shape.rank >= 2 &&
                                  (weight->excluded_by || qd_matches_any(QD_DEFAULT_EXCLUDE, weight->name));
        if ((checkpoint->faults[i] || was_excluded) && !qd_matches_any(globs, weight->name) &&
            !add_glob_for(globs, weight, reach))
            return false;
    }
    return true;
}

/* Writes a value for `exclude`, safe in a URL, that matches the faulty weights and all that the upload's globs left
 * unquantized. Returns false if the globs do not fit, or would leave nothing to quantize. */
static bool advise_exclude(const qd_checkpoint *checkpoint, char globs[ADVICE_SIZE])
{
    static const glob_reach preferred[] = {EVERY_BLOCK, ONE_TENSOR, EVERY_MODULE};
    const size_t sound = count_spared(checkpoint, "");
    for (size_t i = 0; i < QD_COUNT(preferred) && sound > 0; i++)
        if (write_globs(checkpoint, preferred[i], globs) && count_spared(checkpoint, globs) == sound)
            return true;
    /* The last resort also excludes weights without a fault, if their name differs from an excluded one's only in its
     * block numbers. */
    return write_globs(checkpoint, EVERY_BLOCK, globs) && count_spared(checkpoint, globs) > 0;
}

/* Writes each kind of fault once, with the first weight that has it. A kind that does not fit is left out. */
static void write_causes(const qd_checkpoint *checkpoint, char *causes, size_t room)
{
    const char *const *faults = checkpoint->faults;
    for (size_t i = 0; i < checkpoint->count; i++) {
        size_t earlier = i;
        while (faults[i] && earlier > 0 && faults[earlier - 1] != faults[i])
            earlier--;
        if (!faults[i] || earlier > 0)
            continue;
        size_t others = 0;
        for (size_t k = i + 1; k < checkpoint->count; k++)
            others += faults[k] == faults[i];
        char more[48] = "";
        if (others > 0)
            snprintf(more, sizeof(more), " and %zu more", others);
        const size_t length = strlen(causes);
        if ((size_t)snprintf(causes + length, room - length, "%.120s%s: %s; ", checkpoint->weights[i].name, more,
                             faults[i]) >= room - length)
            causes[length] = '\0';
    }
}

qd_status qd_refuse_faults(const qd_checkpoint *checkpoint, const qd_weight *harmed, qd_error *err)
{
    enum { FIXED_WORDS = 200 };
    char globs[ADVICE_SIZE] = "", causes[QD_DETAIL_SIZE] = "";
    bool has_fault = false, has_sound = false, has_expert = false;
    for (size_t i = 0; i < checkpoint->count; i++) {
        has_fault |= checkpoint->faults[i] != NULL;
        has_expert |= checkpoint->faults[i] && qd_is_expert(&checkpoint->weights[i]);
        has_sound |= !checkpoint->faults[i] && !checkpoint->weights[i].kept;
    }
    if (!has_fault && !harmed)
        return QD_OK;
    const bool has_advice = !has_fault || (!has_expert && advise_exclude(checkpoint, globs));
    if (harmed)
        snprintf(causes, sizeof(causes), "%.120s: its scales are too small to be rounded to float16 afterwards; ",
                 harmed->name);
    write_causes(checkpoint, causes, sizeof(causes) - FIXED_WORDS - (has_advice ? strlen(globs) : 0));
    if (!has_advice)
        return qd_fail(err, QD_CONFLICT, "compressed-tensors",
                       "%s%s, or use quantd-model, which reads the model itself", causes,
                       has_expert ? "experts do not load in float either, so quantize them all under a scheme that fits"
                       : has_sound ? "the globs to exclude are too many to list, so write your own"
                                   : "that rules out every quantized weight, so change the scheme if it is at fault");
    const char *scale_dtype = !harmed ? "" : harmed->element == QD_F16 ? "scale_dtype=original" : "scale_dtype=float16";
    return qd_fail(err, QD_CONFLICT, "compressed-tensors", "%ssend the checkpoint again with %s%s%s%s", causes,
                   has_fault ? "exclude=" : "", globs, has_fault && harmed ? " and " : "", scale_dtype);
}
