/* The vector types that let one set of loops serve every instruction set.
 *
 * The loops in this folder are written in the compiler's vector extension, which gives arithmetic, comparisons and
 * shifts. An instruction set's ops.h defines LANES, the number of floats in a vector, includes this file, and adds the
 * few operations that the extension lacks (avx2/ops.h describes them). Its table.c then includes vector/table.h. */
#ifndef QD_CORE_KERNELS_VECTOR_TYPES_H
#define QD_CORE_KERNELS_VECTOR_TYPES_H

#include "core/kernels/scalar/scalar.h"

typedef float floats __attribute__((vector_size(LANES * 4)));
typedef double doubles __attribute__((vector_size(LANES * 4)));
typedef int32_t ints __attribute__((vector_size(LANES * 4))); /* Also masks: -1 for true, 0 for false. */
typedef uint32_t uints __attribute__((vector_size(LANES * 4)));
typedef int16_t shorts __attribute__((vector_size(LANES * 4)));
typedef uint8_t bytes __attribute__((vector_size(LANES * 4)));

/* The loops take BLOCK elements, which is VECTORS vectors, at each step, so that a branch on the plan is taken once for
 * all of those vectors. */
enum { BLOCK = QD_SHORT_ROW, VECTORS = BLOCK / LANES };

enum { CACHE_LINE = 64 };

#define INLINE static inline __attribute__((always_inline))
#define EACH(index) _Pragma("GCC unroll 8") for (size_t index = 0; (index) < VECTORS; (index)++)

/* Subtracting 0 changes no value, whereas adding it would turn -0 into +0. */
INLINE floats broadcast(float value)
{
    return value - (floats){0};
}

#endif
