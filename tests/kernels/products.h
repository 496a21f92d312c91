#ifndef QD_TESTS_KERNELS_PRODUCTS_H
#define QD_TESTS_KERNELS_PRODUCTS_H

#include "core/kernels/kernels.h"

/* Holds a table's integer product to the scalar one. Returns how many products agreed, or prints a fault and gives 0.
 */
size_t compare_products(const qd_kernels *kernels, uint64_t seed);

/* The same for its two products with weights in groups. */
size_t compare_grouped_products(const qd_kernels *kernels, uint64_t seed);

#endif
