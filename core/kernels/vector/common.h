/* Helpers for all the vector loops, built on the operations in an instruction set's ops.h. */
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

#ifndef HAS_STORE_SIGNED_BYTES
/* Stores the low byte of each lane of a block, with bit number `sign_bit` set where `signs` has its sign bit set. */
INLINE void store_signed_bytes(void *out, const ints v[VECTORS], const floats signs[VECTORS], int sign_bit)
{
    const int32_t sign_mask = 1 << sign_bit;
    ints codes[VECTORS];
    EACH (i)
        codes[i] = (v[i] & 0xff) | (((ints)signs[i] >> 31) & sign_mask);
    store_bytes(out, codes);
}
#endif

/* `v` where `mask` is true, and +0 elsewhere. */
INLINE floats keep(ints mask, floats v)
{
    return (floats)(mask & (ints)v);
}

/* Records in `alarm` whether any value is NaN or infinite. Zero times a finite number is zero, and zero times anything
 * else is NaN, so one multiplication for each vector is enough. is_silent reads the alarm once, after the loop. */
INLINE void watch(ints *alarm, const floats v[VECTORS])
{
    floats product = broadcast(0);
    EACH (i)
        product *= v[i];
    *alarm |= (ints)product;
}

/* Whether every value that `watch` saw was finite. */
INLINE bool is_silent(ints alarm)
{
    return mask_bits((alarm & QD_F32_EXPONENT) != 0) == 0;
}

/* Returns `at`, unless a step from there would pass the end of the row. That last step is moved back to end exactly
 * with the row. It repeats a few elements, but no scalar loop is needed for the remainder. */
INLINE size_t step_start(size_t at, size_t step, size_t length)
{
    return qd_min_size(at, length - step);
}

/* The address is an integer because it may lie beyond the array, where pointer arithmetic is undefined. */
INLINE void prefetch_line(uintptr_t address)
{
    __builtin_prefetch((const void *)address); // NOLINT(performance-no-int-to-ptr)
}

/* Prefetches the cache line that lies one tile after `x`. It takes fewer instructions than prefetch_ahead, so it suits
 * loops that have much else to do. */
INLINE void prefetch_next_tile(const float *x)
{
    prefetch_line((uintptr_t)x + QD_TILE * sizeof *x);
}

/* Prefetches for a loop that reads memory in order. Reading from several pages at once is faster than reading one page
 * after another. So while the loop works through four pages, successive calls fetch from each of the next four pages in
 * rotation. A block smaller than a cache line fetches nothing. */
INLINE void prefetch_ahead(const void *block, size_t block_bytes)
{
    enum { PAGE = 4096, PAGES = 4, GROUP = PAGES * PAGE };
    const uintptr_t address = (uintptr_t)block;
    const uintptr_t index = address % GROUP / block_bytes;
    const uintptr_t target = address - address % GROUP + GROUP + index % PAGES * PAGE + index / PAGES * block_bytes;
    for (uintptr_t line = 0; line + CACHE_LINE <= block_bytes; line += CACHE_LINE)
        prefetch_line(target + line);
}

/* On the CPU that AVX-512 was timed on, a loop that mostly reads is faster if it fetches the pages in order, and only
 * as far as the second cache. This does so for the cache line that lies some way after `x`. */
INLINE void prefetch_in_order(const float *x)
{
    enum { DISTANCE = 8192, SECOND_CACHE = 2 };
    __builtin_prefetch((const void *)((uintptr_t)x + DISTANCE), 0, SECOND_CACHE); // NOLINT(performance-no-int-to-ptr)
}

/* These two prefetch for a loop that mostly reads floats: a block at a time, or a cache line at a time. */
#ifdef PREFETCHES_IN_ORDER
INLINE void prefetch_after(const float *block)
{
    for (size_t at = 0; at < BLOCK; at += CACHE_LINE / sizeof *block)
        prefetch_in_order(block + at);
}

INLINE void prefetch_after_line(const float *line)
{
    prefetch_in_order(line);
}
#else
INLINE void prefetch_after(const float *block)
{
    prefetch_ahead(block, BLOCK * sizeof *block);
}

INLINE void prefetch_after_line(const float *line)
{
    prefetch_ahead(line, CACHE_LINE);
}
#endif

#endif
