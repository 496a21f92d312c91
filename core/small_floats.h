/* The float dtypes of one byte or less. Their names, their cases in the kernels, their types in tensor files and the
 * tests all follow from the one list here, so that a new dtype is one row. docs/contributing.md has the steps. */
#ifndef QD_CORE_SMALL_FLOATS_H
#define QD_CORE_SMALL_FLOATS_H

#include "core/float_bits.h"
#include "quantd/scheme.h"

/* A code is a sign bit, an exponent and a mantissa, from the highest bit down, with subnormals as in IEEE 754.
 * The columns are the element, the dtype's kind, its name, a shorter name that is also accepted, its type in a
 * safetensors file, and then the members of qd_small_float in order. safetensors packs floats of under 8 bits, while
 * quantd keeps one to a byte, so those are written as U8. So is a float that safetensors has no type for. */
#define QD_SMALL_FLOATS(ROW)                                                                                           \
    ROW(QD_F8_E4M3, QD_DTYPE_FLOAT8_E4M3FN, "float8_e4m3fn", "f8_e4m3", "F8_E4M3", 8, 3, 7, 0x7e, 448)                 \
    ROW(QD_F8_E5M2, QD_DTYPE_FLOAT8_E5M2, "float8_e5m2", "f8_e5m2", "F8_E5M2", 8, 2, 15, 0x7b, 57344)                  \
    ROW(QD_F4_E2M1, QD_DTYPE_FLOAT4_E2M1FN, "float4_e2m1fn", "f4_e2m1", "U8", 4, 1, 1, 0x7, 6)

typedef struct qd_small_float {
    int bits;
    int mantissa_bits;
    int bias;
    int largest_code; /* The code of the largest finite value. Magnitudes with higher codes are infinite or NaN. */
    float largest;    /* The value of `largest_code`. */
} qd_small_float;

/* The two 16-bit floats, described in the same way. */
#define QD_FLOAT16_FORMAT ((qd_small_float){16, 10, 15, 0x7bff, 65504})
#define QD_BFLOAT16_FORMAT ((qd_small_float){16, 7, 127, 0x7f7f, 0x1.fep127F})

/* The value of `format` that is nearest to `magnitude`, which is from 0 to 2^100. Ties go to even, and the result may
 * be above the format's largest. Adding a power of two at which float32's spacing equals the format's does the
 * rounding. */
static inline float qd_round_magnitude(qd_small_float format, float magnitude)
{
    const float power = qd_float_from_bits(qd_float_bits(magnitude) & QD_F32_EXPONENT);
    const float least = qd_power_of_two(1 - format.bias);
    const float large = (power > least ? power : least) * qd_power_of_two(QD_F32_MANTISSA_BITS - format.mantissa_bits);
    return (magnitude + large) - large;
}

#define QD_RETURN_SMALL_FLOAT(element, kind, name, short_name, safetensors, ...)                                       \
    case element:                                                                                                      \
        return (qd_small_float){__VA_ARGS__};

/* All zeros for an element that is no small float. It is inline so that the kernels see the numbers as constants. */
static inline qd_small_float qd_small_float_of(qd_element element)
{
    switch (element) {
        QD_SMALL_FLOATS(QD_RETURN_SMALL_FLOAT)
    default:
        return (qd_small_float){0};
    }
}

#endif
