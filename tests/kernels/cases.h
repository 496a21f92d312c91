/* Random inputs for the kernels, rich in the values where vector code goes wrong. */
#ifndef QD_TESTS_KERNELS_CASES_H
#define QD_TESTS_KERNELS_CASES_H

#include "core/kernels/kernels.h"
#include "tests/support/random.h"

typedef struct test_case {
    qd_arena *arena;
    qd_patch patch;
    size_t n;
    size_t groups;
    qd_plan plan; /* Has no `pass_low`. */
    const float *pass_low, *pass_high;
    const float *x; /* In one case of eight, one of these is not finite. */
    const float *g;
    const float *byte_ties; /* Each scales to a tie in or near the range of a byte, or to within two floats of one. */
    const void *raw;        /* Random bits, enough for `n` of any element. */
} test_case;

test_case make_case(qd_arena *arena, test_random *random, size_t length);

/* Room that is aligned to `alignment`, and most often to nothing more. */
void *unaligned_room(qd_arena *arena, test_random *random, size_t size, size_t alignment);

#endif
