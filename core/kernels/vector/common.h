/* What follows from an instruction set's operations, and all the loops use. */
#ifndef QD_CORE_KERNELS_VECTOR_COMMON_H
#define QD_CORE_KERNELS_VECTOR_COMMON_H

#include <math.h>

#include "core/kernels/vector/types.h"

INLINE floats load(const void *source)
{
    floats v;
    memcpy(&v, source, sizeof v);
    return v;
}

INLINE void store(void *out, floats v)
{
    memcpy(out, &v, sizeof v);
}

INLINE void load_block(const float *source, floats v[VECTORS])
{
    EACH (i)
        v[i] = load(source + i * LANES);
}

INLINE void store_block(float *out, const floats v[VECTORS])
{
    EACH (i)
        store(out + i * LANES, v[i]);
}

INLINE floats to_floats(ints v)
{
    return __builtin_convertvector(v, floats);
}

INLINE floats magnitude_of(floats v)
{
    return (floats)((ints)v & QD_F32_MAGNITUDE);
}

INLINE floats with_sign_of(floats magnitude, floats sign)
{
    return (floats)((ints)magnitude | ((ints)sign & ~QD_F32_MAGNITUDE));
}

/* `v` where `mask` is true, and +0 elsewhere. */
INLINE floats keep(ints mask, floats v)
{
    return (floats)(mask & (ints)v);
}

/* Zero times a finite number is zero, and times any other is NaN. So one multiplication a vector is enough to watch for
 * what is not finite, and the alarm is read once, after the loop. */
INLINE void watch(ints *alarm, const floats v[VECTORS])
{
    floats product = broadcast(0);
    EACH (i)
        product *= v[i];
    *alarm |= (ints)product;
}

INLINE bool is_silent(ints alarm)
{
    return mask_bits((alarm & QD_F32_EXPONENT) != 0) == 0;
}

/* Where the step that should begin at `at` does begin. The last one moves back to end with the row, and repeats a few
 * elements, so there is no scalar tail. */
INLINE size_t step_start(size_t at, size_t step, size_t length)
{
    return qd_min_size(at, length - step);
}

/* Memory serves several pages at once faster than one after another. So while a loop reads one group of pages in order,
 * this asks for the next group across: a block from each page in turn. Blocks of less than a line are left alone. */
INLINE void prefetch_ahead(const void *block, size_t block_bytes)
{
    enum { PAGE = 4096, PAGES = 4, GROUP = PAGES * PAGE };
    const uintptr_t address = (uintptr_t)block; /* An integer, since the pages may lie beyond the array. */
    const uintptr_t turn = address % GROUP / block_bytes;
    const uintptr_t target = address - address % GROUP + GROUP + turn % PAGES * PAGE + turn / PAGES * block_bytes;
    for (uintptr_t line = 0; line + CACHE_LINE <= block_bytes; line += CACHE_LINE)
        __builtin_prefetch((const void *)(target + line)); // NOLINT(performance-no-int-to-ptr)
}

INLINE void prefetch_after(const float *block)
{
    prefetch_ahead(block, BLOCK * sizeof *block);
}

#endif
