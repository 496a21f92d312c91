/* Unsigned LEB128: 7 bits a byte, lowest first, with the top bit set in every byte but the last. */
#ifndef QD_CORE_CALIBRATE_VARINT_H
#define QD_CORE_CALIBRATE_VARINT_H

#include "core/common.h"

enum { QD_VARINT_SIZE = 9 }; /* Enough for 63 bits. */

/* Writes `value`, which must be below 2^63, and returns the address after its last byte. */
static inline uint8_t *qd_varint_write(uint8_t *out, uint64_t value)
{
    for (; value > 127; value >>= 7)
        *out++ = (uint8_t)(value | 128);
    *out++ = (uint8_t)value;
    return out;
}

/* Takes one from the front of `bytes`. False if it is cut off, is not in its shortest form, or has over 63 bits. */
static inline bool qd_varint_read(qd_bytes *bytes, uint64_t *out)
{
    uint64_t value = 0;
    for (size_t i = 0; i < bytes->size && i < QD_VARINT_SIZE; i++) {
        const uint8_t byte = bytes->data[i];
        value |= (uint64_t)(byte & 127) << (7 * i);
        if (byte < 128) {
            *bytes = (qd_bytes){bytes->data + i + 1, bytes->size - i - 1};
            *out = value;
            return byte != 0 || i == 0;
        }
    }
    return false;
}

#endif
