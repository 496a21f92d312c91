/* Lists the kernel tables in this build, and chooses one that this CPU can run. */
#include "core/kernels/kernels.h"

#include <stdio.h>
#include <string.h>

#include "core/kernels/cpu.h"

#ifdef __x86_64__
#define ON_X86(table) (&(table))
#else
#define ON_X86(table) NULL
#endif

#ifdef __aarch64__
#define ON_ARM(table) (&(table))
#else
#define ON_ARM(table) NULL
#endif

/* The slowest comes first, since qd_kernels_best takes the last table that the CPU can run. */
static const struct {
    const char *name;
    const qd_kernels *table;
    unsigned needs;
} tables[] = {
    {"scalar", &qd_kernels_scalar, 0},
    {"avx2", ON_X86(qd_kernels_avx2), QD_CPU_AVX2},
    {"avx2-vnni", ON_X86(qd_kernels_avx2_vnni), QD_CPU_AVX2 | QD_CPU_AVX_VNNI},
    {"avx512", ON_X86(qd_kernels_avx512), QD_CPU_AVX2 | QD_CPU_AVX512},
    {"avx512-vnni", ON_X86(qd_kernels_avx512_vnni), QD_CPU_AVX2 | QD_CPU_AVX512 | QD_CPU_AVX512_VNNI},
    {"neon", ON_ARM(qd_kernels_neon), QD_CPU_NEON},
    {"neon-dot", ON_ARM(qd_kernels_neon_dot), QD_CPU_NEON | QD_CPU_NEON_DOT},
};

static const qd_kernels *if_it_runs(size_t index, unsigned features)
{
    return (tables[index].needs & ~features) == 0 ? tables[index].table : NULL;
}

const char *qd_kernels_known(size_t index)
{
    return index < QD_COUNT(tables) ? tables[index].name : NULL;
}

static const qd_kernels *best_before(size_t end)
{
    const unsigned features = qd_cpu_features();
    size_t index = end - 1;
    while (index > 0 && !if_it_runs(index, features))
        index--;
    return if_it_runs(index, features);
}

const qd_kernels *qd_kernels_best(void)
{
    return best_before(QD_COUNT(tables));
}

const qd_kernels *qd_kernels_slower(const qd_kernels *table)
{
    for (size_t index = 1; index < QD_COUNT(tables); index++) {
        if (strcmp(tables[index].name, table->name) == 0)
            return best_before(index);
    }
    return &qd_kernels_scalar;
}

qd_status qd_kernels_find(const char *name, const qd_kernels **out, qd_error *err)
{
    const unsigned features = qd_cpu_features();
    char choices[128] = "";
    size_t length = 0;
    const char *cause = "there is no table called";
    for (size_t i = 0; i < QD_COUNT(tables); i++) {
        const qd_kernels *table = if_it_runs(i, features);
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
