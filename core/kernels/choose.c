/* Which tables this build has, and which of them this CPU runs. */
#include "core/kernels/kernels.h"

#include <stdio.h>
#include <string.h>

static const qd_kernels *scalar_table(void)
{
    return &qd_kernels_scalar;
}

static const qd_kernels *avx2_table(void)
{
#ifdef __x86_64__
    /* Every CPU with AVX2 has F16C too. */
    if (__builtin_cpu_supports("avx2"))
        return &qd_kernels_avx2;
#endif
    return NULL;
}

/* Slowest first. */
static const struct {
    const char *name;
    const qd_kernels *(*if_it_runs)(void);
} tables[] = {
    {"scalar", scalar_table},
    {"avx2", avx2_table},
};

const char *qd_kernels_known(size_t index)
{
    return index < QD_COUNT(tables) ? tables[index].name : NULL;
}

const qd_kernels *qd_kernels_best(void)
{
    size_t index = QD_COUNT(tables) - 1;
    while (index > 0 && !tables[index].if_it_runs())
        index--;
    return tables[index].if_it_runs();
}

qd_status qd_kernels_find(const char *name, const qd_kernels **out, qd_error *err)
{
    char choices[128] = "";
    size_t length = 0;
    const char *cause = "there is no table called";
    for (size_t i = 0; i < QD_COUNT(tables); i++) {
        const qd_kernels *table = tables[i].if_it_runs();
        if (strcmp(name, tables[i].name) == 0) {
            if (table) {
                *out = table;
                return QD_OK;
            }
            cause = "this CPU cannot run";
        }
        if (table)
            length += (size_t)snprintf(choices + length, sizeof choices - length, i ? ", %s" : "%s", tables[i].name);
    }
    return qd_fail(err, QD_INVALID, "kernels", "%s '%.64s'; choose from %s", cause, name, choices);
}

const char *qd_kernels_name(const qd_kernels *kernels)
{
    return kernels->name;
}
