/* Gives each test a context, and a short way to write a tensor as a literal. */
#ifndef QD_TESTS_CORE_DIALECTS_FIXTURE_H
#define QD_TESTS_CORE_DIALECTS_FIXTURE_H

#include <criterion/criterion.h>

#include "core/tensor.h"

extern qd_context context;
extern qd_error error;

void open_context(void);
void close_context(void);

#define VECTOR_OF(element, type, ...)                                                                                  \
    ((qd_tensor){(element), {1, {sizeof((type[]){__VA_ARGS__}) / sizeof(type)}}, (type[]){__VA_ARGS__}})
#define FLOATS(...) VECTOR_OF(QD_F32, float, __VA_ARGS__)
#define SCALAR(value) ((qd_tensor){QD_F32, {0}, &(float){(value)}})

#define ASSERT_OK(call) cr_assert_eq((call), QD_OK, "%s", error.detail)
#define ASSERT_SAME(got, want) cr_assert(same_tensor((got), (want)), "%s is not %s", #got, #want)

/* Whether two tensors have the same element type, shape and bytes. */
bool same_tensor(qd_tensor got, qd_tensor want);

#endif
