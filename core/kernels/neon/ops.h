/* The vector operations in NEON, which every 64-bit Arm CPU has. avx2/ops.h describes each of them. */
#ifndef QD_CORE_KERNELS_NEON_OPS_H
#define QD_CORE_KERNELS_NEON_OPS_H

#include <arm_neon.h>

#define LANES 4
#define REGISTERS 32
#define NARROWER_TABLE qd_kernels_scalar
#include "core/kernels/vector/types.h"

INLINE floats choose(ints mask, floats if_true, floats if_false)
{
    return vbslq_f32((uint32x4_t)mask, if_true, if_false);
}

/* vminq_f32 and vmaxq_f32 would not match the scalar kernels, since they propagate NaN and order -0 below +0. */
INLINE floats lesser(floats a, floats b)
{
    return choose(a < b, a, b);
}

INLINE floats greater(floats a, floats b)
{
    return choose(a > b, a, b);
}

INLINE floats multiply_add(floats a, floats b, floats c)
{
    return vfmaq_f32(c, a, b);
}

INLINE doubles greater_doubles(doubles a, doubles b)
{
    return vbslq_f64(vcgtq_f64(a, b), a, b);
}

INLINE ints greater_ints(ints a, ints b)
{
    return vmaxq_s32(a, b);
}

INLINE ints greater_of_pairs(ints a, ints b)
{
    return vpmaxq_s32(a, b);
}

INLINE uint32_t mask_bits(ints mask)
{
    return vaddvq_u32((uints)mask & (uints){1, 2, 4, 8});
}

INLINE void fold_range(floats low, floats high, float *least, float *greatest)
{
    *least = vminvq_f32(low);
    *greatest = vmaxvq_f32(high);
}

INLINE floats round_even(floats v)
{
    return vrndnq_f32(v);
}

INLINE floats round_down(floats v)
{
    return vrndmq_f32(v);
}

INLINE floats round_toward_zero(floats v)
{
    return vrndq_f32(v);
}

INLINE ints to_ints(floats v)
{
    return vcvtnq_s32_f32(v);
}

/* Loads `size` bytes into the start of a 64-bit vector, without reading past them. */
INLINE uint8x8_t load_narrow(const void *source, size_t size)
{
    uint64_t bits = 0;
    memcpy(&bits, source, size);
    return vcreate_u8(bits);
}

INLINE ints load_i8(const void *source)
{
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_narrow(source, LANES)))));
}

INLINE ints load_u8(const void *source)
{
    return (ints)vmovl_u16(vget_low_u16(vmovl_u8(load_narrow(source, LANES))));
}

INLINE ints load_i16(const void *source)
{
    return vmovl_s16(vreinterpret_s16_u8(vld1_u8(source)));
}

INLINE ints load_u16(const void *source)
{
    return (ints)vmovl_u16(vreinterpret_u16_u8(vld1_u8(source)));
}

INLINE floats load_f16(const void *source)
{
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(source)));
}

INLINE floats load_f64(const double *source)
{
    return vcvt_high_f32_f64(vcvt_f32_f64(vld1q_f64(source)), vld1q_f64(source + 2));
}

INLINE doubles load_as_doubles(const float *source)
{
    return vcvt_f64_f32(vld1_f32(source));
}

/* A plain store is enough, since Arm cores notice when whole cache lines are written in order, and bypass the
 * caches. */
INLINE void stream(float *out, floats v)
{
    vst1q_f32(out, v);
}

INLINE void end_streaming(void)
{
}

/* Packs the low two bytes of each lane of two vectors into one vector. */
INLINE uint8x16_t low_words(const ints v[2])
{
    return vreinterpretq_u8_u16(vuzp1q_u16((uint16x8_t)v[0], (uint16x8_t)v[1]));
}

INLINE void store_bytes(void *out, const ints v[VECTORS])
{
    for (size_t i = 0; i < VECTORS; i += 4)
        vst1q_u8((uint8_t *)out + i * LANES, vuzp1q_u8(low_words(v + i), low_words(v + i + 2)));
}

INLINE void store_words(void *out, const ints v[VECTORS])
{
    for (size_t i = 0; i < VECTORS; i += 2)
        vst1q_u8((uint8_t *)out + i * LANES * sizeof(uint16_t), low_words(v + i));
}

#endif
