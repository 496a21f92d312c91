/* What the tests of core share. Criterion gives each test a process of its own, and so its own copy of these. */
#ifndef QD_TESTS_CORE_FIXTURE_H
#define QD_TESTS_CORE_FIXTURE_H

#include <criterion/criterion.h>
#include <string.h>

#include "core/schemes/scheme.h"
#include "tests/support/random.h"

extern qd_context context; /* On the best kernels, with no workers. */
extern qd_error err;
extern test_random generator;
extern const qd_workers three_threads;

void set_up(void);
void tear_down(void);

#define SHAPE(...) ((qd_shape){QD_COUNT(((size_t[]){__VA_ARGS__})), {__VA_ARGS__}})
#define VECTOR(element, type, ...)                                                                                     \
    (&(qd_tensor){element, {1, {QD_COUNT(((type[]){__VA_ARGS__}))}}, (type[]){__VA_ARGS__}})
#define FLOATS(...) VECTOR(QD_F32, float, __VA_ARGS__)

#define SUCCEEDS(call) cr_assert((call) == QD_OK, "%s", err.detail)

/* The call gives `status`, and a detail that holds `words`. */
#define REFUSES(call, status, words) expect_refusal((call), (status), (words), __LINE__)
void expect_refusal(qd_status got, qd_status wanted, const char *words, int line);

/* Both have the same element, shape and bits. */
#define SAME(actual, expected) expect_same((actual), (expected), __LINE__)
void expect_same(const qd_tensor *actual, const qd_tensor *expected, int line);

void *room(size_t count, size_t size);
qd_scheme scheme_of(const char *dtype, qd_convention convention);
qd_tensor gaussian_tensor(qd_shape shape);
const float *floats_of(const qd_tensor *tensor);

/* A random shape, and `scheme` with random axes or blocks for it. */
qd_shape random_grouping(qd_scheme *scheme);

/* The group of one element, from its coordinates alone. */
size_t group_by_coordinates(const qd_scheme *scheme, const qd_shape *shape, size_t at);

#endif
