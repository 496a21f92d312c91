/* UNROLLED is a for loop that the compiler unrolls completely. Its count must be a constant after inlining. */
#ifndef QD_CORE_KERNELS_UNROLLED_H
#define QD_CORE_KERNELS_UNROLLED_H

/* clang needs "full" and not a number. With a number it unrolls before inlining has revealed the count, and arrays of
 * sums then stay in memory instead of registers. */
#ifdef __clang__
#define UNROLLED(index, count) _Pragma("clang loop unroll(full)") for (size_t index = 0; (index) < (count); (index)++)
#else
#define UNROLLED(index, count) _Pragma("GCC unroll 24") for (size_t index = 0; (index) < (count); (index)++)
#endif

#endif
