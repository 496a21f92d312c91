/* The vector kernels that convert elements to float32, and that pack and unpack codes. */
#ifndef QD_CORE_KERNELS_VECTOR_ELEMENTS_H
#define QD_CORE_KERNELS_VECTOR_ELEMENTS_H

#include "core/kernels/vector/common.h"

INLINE floats decode(qd_small_float format, ints code)
{
    const int shift = QD_F32_MANTISSA_BITS - format.mantissa_bits;
    const int32_t magnitude_bits = (1 << (format.bits - 1)) - 1, least_normal = 1 << format.mantissa_bits;
    const ints magnitude = code & magnitude_bits;
    const ints normal = (magnitude << shift) + ((QD_F32_BIAS - format.bias) << QD_F32_MANTISSA_BITS);
    const floats subnormal = to_floats(magnitude) * qd_power_of_two(1 - format.bias - format.mantissa_bits);
    const floats value = choose(magnitude < least_normal, subnormal, (floats)normal);
    const ints not_finite = (magnitude > format.largest_code) & QD_F32_EXPONENT;
    return with_sign_of((floats)((ints)value | not_finite), (floats)((uints)code << (32 - format.bits)));
}

INLINE bool has_vector_load(qd_element element)
{
    return element != QD_U32 && element != QD_I64 && element != QD_U64 && element != QD_BOOL;
}

#define LOAD(type, expression)                                                                                         \
    prefetch_ahead((const type *)source + at, BLOCK * sizeof(type));                                                   \
    EACH (i) {                                                                                                         \
        const type *from = (const type *)source + at + i * LANES;                                                      \
        v[i] = (expression);                                                                                           \
    }                                                                                                                  \
    break

#define LOAD_SMALL_FLOAT(element, ...)                                                                                 \
    case element:                                                                                                      \
        LOAD(uint8_t, decode(qd_small_float_of(element), load_u8(from)));

/* Loads BLOCK elements, from index `at` on, and converts them to floats. */
INLINE void load_elements(qd_element element, const void *source, size_t at, floats v[VECTORS])
{
    switch (element) {
    case QD_F16:
        LOAD(uint16_t, load_f16(from));
    case QD_BF16:
        LOAD(uint16_t, (floats)((uints)load_u16(from) << 16));
    case QD_F64:
        LOAD(double, load_f64(from));
    case QD_I8:
        LOAD(int8_t, to_floats(load_i8(from)));
    case QD_U8:
        LOAD(uint8_t, to_floats(load_u8(from)));
    case QD_I16:
        LOAD(int16_t, to_floats(load_i16(from)));
    case QD_U16:
        LOAD(uint16_t, to_floats(load_u16(from)));
    case QD_I32:
        LOAD(int32_t, to_floats((ints)load(from)));
        QD_SMALL_FLOATS(LOAD_SMALL_FLOAT)
    default:
        LOAD(float, load(from));
    }
}

static void widen(qd_element element, size_t n, const void *source, float *out)
{
    if (n < BLOCK || !has_vector_load(element)) {
        qd_scalar_widen(element, n, source, out);
        return;
    }
    for (size_t next = 0; next < n; next += BLOCK) {
        const size_t at = step_start(next, BLOCK, n);
        floats v[VECTORS];
        load_elements(element, source, at, v);
        store_block(out + at, v);
    }
}

/* Each 32-bit lane holds four unpacked codes. They pack into two bytes at 4 bits, or into one byte at 2 bits. */
enum { CODES_PER_LANE = 4, EVERY_BYTE = 0x01010101, EVERY_WORD = 0x00010001 };

INLINE void pack_loop(unsigned bits, size_t n, const uint8_t *codes, uint8_t *packed)
{
    const size_t step = (size_t)BLOCK * CODES_PER_LANE;
    const uint32_t one = (1U << bits) - 1, two = (1U << 2 * bits) - 1;
    size_t at = 0;
    for (; at + step <= n; at += step) {
        ints v[VECTORS];
#ifndef PREFETCHES_IN_ORDER
        /* Fetching the output early helps with AVX2. With AVX-512 it makes NVFP4 slower. */
        prefetch_ahead(packed + at * bits / 8, step * bits / 8);
#endif
        EACH (i) {
            const uints singles = (uints)load(codes + at + i * sizeof(uints)) & one * EVERY_BYTE;
            const uints pairs = (singles | singles >> (8 - bits)) & two * EVERY_WORD;
            v[i] = (ints)((pairs | pairs >> (16 - 2 * bits)) & 0xffff);
        }
        if (bits == 4)
            store_words(packed + at / 2, v);
        else
            store_bytes(packed + at / 4, v);
    }
    qd_scalar_pack(bits, n - at, codes + at, packed + at * bits / 8);
}

static void pack(unsigned bits, size_t n, const uint8_t *codes, uint8_t *packed)
{
    if (bits == 4)
        pack_loop(4, n, codes, packed);
    else
        pack_loop(2, n, codes, packed);
}

static void unpack(unsigned bits, bool is_signed, size_t n, const uint8_t *packed, uint8_t *codes)
{
    const uint32_t one = (1U << bits) - 1, two = (1U << 2 * bits) - 1;
    const uint8_t sign = (uint8_t)(is_signed ? 1U << (bits - 1) : 0);
    size_t at = 0;
    for (; at + sizeof(bytes) <= n; at += sizeof(bytes)) {
        const uints fours = (uints)(bits == 4 ? load_u16(packed + at / 2) : load_u8(packed + at / 4));
        const uints pairs = (fours | fours << (16 - 2 * bits)) & two * EVERY_WORD;
        const bytes singles = (bytes)((pairs | pairs << (8 - bits)) & one * EVERY_BYTE);
        store(codes + at, (floats)((singles ^ sign) - sign));
    }
    qd_scalar_unpack(bits, is_signed, n - at, packed + at * bits / 8, codes + at);
}

static bool binarize(size_t n, const float *x, const float *thresholds, uint8_t *bits)
{
    ints alarm = {0};
    size_t at = 0;
    for (; at + BLOCK <= n; at += BLOCK) {
        floats v[VECTORS];
        prefetch_after(x + at);
        load_block(x + at, v);
        watch(&alarm, v);
        uint32_t word = 0;
        EACH (i)
            word |= mask_bits(v[i] > (thresholds ? load(thresholds + at + i * LANES) : broadcast(0))) << (i * LANES);
        /* The first element belongs in a byte's highest bit, so the bits of each byte are reversed. */
        word = (word & 0x55555555) << 1 | (word >> 1 & 0x55555555);
        word = (word & 0x33333333) << 2 | (word >> 2 & 0x33333333);
        word = (word & 0x0f0f0f0f) << 4 | (word >> 4 & 0x0f0f0f0f);
        memcpy(bits + at / 8, &word, sizeof word);
    }
    return qd_scalar_binarize(n - at, x + at, thresholds ? thresholds + at : NULL, bits + at / 8) && is_silent(alarm);
}

#endif
