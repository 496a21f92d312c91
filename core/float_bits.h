/* Reads a float32 as its bits, and makes one from bits. */
#ifndef QD_CORE_FLOAT_BITS_H
#define QD_CORE_FLOAT_BITS_H

#include <stdint.h>
#include <string.h>

enum { QD_F32_MANTISSA_BITS = 23, QD_F32_BIAS = 127, QD_F32_EXPONENT = 0x7f800000, QD_F32_MAGNITUDE = 0x7fffffff };

static inline uint32_t qd_float_bits(float value)
{
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float qd_float_from_bits(uint32_t bits)
{
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* 2 to the power of `exponent`, which must be from -126 to 127. */
static inline float qd_power_of_two(int exponent)
{
    return qd_float_from_bits((uint32_t)(exponent + QD_F32_BIAS) << QD_F32_MANTISSA_BITS);
}

/* Drops the lowest `count` bits, rounding to nearest and a tie to even. */
static inline uint32_t qd_round_off(uint32_t bits, unsigned count)
{
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

/* The bits of the bfloat16 that is nearest to a finite `value`. The very largest values become infinite. */
static inline uint16_t qd_bfloat16_bits(float value)
{
    return (uint16_t)qd_round_off(qd_float_bits(value), 16);
}

#endif
