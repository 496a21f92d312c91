/* Seeded random numbers for tests, so that every failure can be replayed. The generator is SplitMix64. */
#ifndef QD_TESTS_SUPPORT_RANDOM_H
#define QD_TESTS_SUPPORT_RANDOM_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>

typedef struct test_random {
    uint64_t state; /* Start it at the seed. */
} test_random;

static inline uint64_t random_bits(test_random *random)
{
    uint64_t bits = random->state += 0x9E3779B97F4A7C15U;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31);
}

static inline size_t random_below(test_random *random, size_t bound)
{
    return (size_t)(random_bits(random) % bound);
}

/* In [0, 1). */
static inline double random_unit(test_random *random)
{
    return (double)(random_bits(random) >> 11) * 0x1p-53;
}

static inline float random_gaussian(test_random *random)
{
    const double radius = sqrt(-2 * log(1 - random_unit(random)));
    return (float)(radius * cos(2 * M_PI * random_unit(random)));
}

#endif
