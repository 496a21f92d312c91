/* One set of loops for every instruction set.
 *
 * The loops in this folder are written in the compiler's vector extension, which gives arithmetic, comparisons and
 * shifts. An instruction set defines LANES, includes this file, and adds the few operations that the extension lacks
 * (avx2/ops.h lists them). Its table then includes vector/table.h. */
#ifndef QD_CORE_KERNELS_VECTOR_TYPES_H
#define QD_CORE_KERNELS_VECTOR_TYPES_H

#include "core/kernels/scalar/scalar.h"

typedef float floats __attribute__((vector_size(LANES * 4)));
typedef double doubles __attribute__((vector_size(LANES * 4)));
typedef int32_t ints __attribute__((vector_size(LANES * 4))); /* Also masks: -1 for true, 0 for false. */
typedef uint32_t uints __attribute__((vector_size(LANES * 4)));
typedef uint8_t bytes __attribute__((vector_size(LANES * 4)));

/* Loops take a block of vectors at a time, so that a branch on the plan is paid once for them all. */
enum { BLOCK = QD_SHORT_ROW, VECTORS = BLOCK / LANES };

enum { CACHE_LINE = 64 };

#define INLINE static inline __attribute__((always_inline))
#define EACH(index) _Pragma("GCC unroll 8") for (size_t index = 0; (index) < VECTORS; (index)++)

#endif
