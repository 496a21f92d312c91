/* The float formats of one byte or less. */
#ifndef QD_CORE_KERNELS_SMALL_FLOAT_H
#define QD_CORE_KERNELS_SMALL_FLOAT_H

#include "core/float_bits.h"
#include "core/tensor.h"

typedef struct qd_small_float {
    int bits; /* The sign is the highest. */
    int mantissa_bits;
    int bias;
    int largest_code; /* Magnitudes above it are infinite or NaN. */
    float largest;
} qd_small_float;

static inline bool qd_element_is_small_float(qd_element element)
{
    return element == QD_F8_E4M3 || element == QD_F8_E5M2 || element == QD_F4_E2M1;
}

static inline qd_small_float qd_small_float_of(qd_element element)
{
    if (element == QD_F8_E4M3)
        return (qd_small_float){8, 3, 7, 0x7e, 448};
    if (element == QD_F8_E5M2)
        return (qd_small_float){8, 2, 15, 0x7b, 57344};
    return (qd_small_float){4, 1, 1, 0x7, 6};
}

#endif
