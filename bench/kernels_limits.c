#include "bench/kernels_limits.h"

#include <string.h>

typedef uint64_t words __attribute__((vector_size(32)));

static inline __attribute__((always_inline)) uint64_t read_words(const uint8_t *data, size_t size)
{
    words sums[4] = {0};
    for (size_t at = 0; at < size; at += sizeof sums) {
        for (size_t i = 0; i < 4; i++) {
            words next;
            memcpy(&next, data + at + i * sizeof next, sizeof next);
            sums[i] ^= next;
        }
    }
    const words sum = sums[0] ^ sums[1] ^ sums[2] ^ sums[3];
    return sum[0] ^ sum[1] ^ sum[2] ^ sum[3];
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static uint64_t read_avx2(const uint8_t *data, size_t size)
{
    return read_words(data, size);
}
#endif

uint64_t plain_read(const void *data, size_t size)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return read_avx2(data, size);
#endif
    return read_words(data, size);
}
