/* A loop to unroll in full, whose count is a constant once its function has been inlined. */
#ifndef QD_CORE_KERNELS_UNROLLED_H
#define QD_CORE_KERNELS_UNROLLED_H

/* Given a number, clang unrolls before it has inlined and knows the count, and the sums then stay in memory. */
#ifdef __clang__
#define UNROLLED(index, count) _Pragma("clang loop unroll(full)") for (size_t index = 0; (index) < (count); (index)++)
#else
#define UNROLLED(index, count) _Pragma("GCC unroll 24") for (size_t index = 0; (index) < (count); (index)++)
#endif

#endif
