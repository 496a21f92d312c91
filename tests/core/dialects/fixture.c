#include "tests/core/dialects/fixture.h"

#include <string.h>

qd_context context;
qd_error error;

void open_context(void)
{
    context = (qd_context){.kernels = qd_kernels_best(), .arena = qd_arena_new(NULL, &error)};
    cr_assert_not_null(context.arena);
}

void close_context(void)
{
    qd_arena_free(context.arena);
}

bool same_tensor(qd_tensor got, qd_tensor want)
{
    return got.element == want.element && qd_shape_equal(&got.shape, &want.shape) &&
           memcmp(got.data, want.data, qd_tensor_size(&want)) == 0;
}
