#include "tests/core/fixture.h"

#include <pthread.h>
#include <stdatomic.h>

#include "core/convert.h"

qd_context context;
qd_error err;
test_random generator = {1};

typedef struct task_list {
    atomic_size_t taken;
    size_t count;
    void (*task)(void *argument, size_t index);
    void *argument;
} task_list;

static void *take_tasks(void *argument)
{
    task_list *list = argument;
    for (size_t taken = list->taken++; taken < list->count; taken = list->taken++)
        list->task(list->argument, list->count - 1 - taken); /* Last first, so that nothing leans on the order. */
    return NULL;
}

static void run_on_threads(void *state, size_t count, void (*task)(void *argument, size_t index), void *argument)
{
    (void)state;
    task_list list = {0, count, task, argument};
    pthread_t threads[2];
    for (size_t i = 0; i < QD_COUNT(threads); i++)
        cr_assert(pthread_create(&threads[i], NULL, take_tasks, &list) == 0);
    take_tasks(&list);
    for (size_t i = 0; i < QD_COUNT(threads); i++)
        pthread_join(threads[i], NULL);
}

const qd_workers three_threads = {3, run_on_threads, NULL};

void set_up(void)
{
    context = (qd_context){qd_kernels_best(), qd_arena_new(NULL, &err), NULL};
    cr_assert(context.arena);
}

void tear_down(void)
{
    qd_arena_free(context.arena);
}

void expect_refusal(qd_status got, qd_status wanted, const char *words, int line)
{
    cr_expect(got == wanted && err.status == wanted && strstr(err.detail, words),
              "line %d: wanted status %d and '%s', got %d and '%s'", line, wanted, words, got, got ? err.detail : "");
    err = (qd_error){0};
}

void expect_same(const qd_tensor *actual, const qd_tensor *expected, int line)
{
    cr_assert(actual->element == expected->element && qd_shape_equal(&actual->shape, &expected->shape),
              "line %d: wanted %s %s, got %s %s", line, qd_element_name(expected->element),
              qd_shape_text(&expected->shape).text, qd_element_name(actual->element),
              qd_shape_text(&actual->shape).text);
    const size_t size = qd_element_size(actual->element), count = qd_tensor_count(actual);
    for (size_t at = 0; at < count; at++) {
        if (memcmp((const char *)actual->data + at * size, (const char *)expected->data + at * size, size) != 0)
            cr_assert_fail("line %d: element %zu is %.9g, not %.9g", line, at, floats_of(actual)[at],
                           floats_of(expected)[at]);
    }
}

void *room(size_t count, size_t size)
{
    void *memory = qd_arena_zeroed(context.arena, count, size, &err);
    if (!memory)
        abort();
    return memory;
}

qd_scheme scheme_of(const char *dtype, qd_convention convention)
{
    qd_dtype parsed;
    SUCCEEDS(qd_dtype_parse(dtype, &parsed, &err));
    return qd_scheme_default(parsed, convention);
}

qd_tensor gaussian_tensor(qd_shape shape)
{
    const size_t count = qd_shape_count(&shape);
    float *x = room(count, sizeof *x);
    for (size_t at = 0; at < count; at++)
        x[at] = random_gaussian(&generator);
    return (qd_tensor){QD_F32, shape, x};
}

const float *floats_of(const qd_tensor *tensor)
{
    qd_tensor floats;
    SUCCEEDS(qd_tensor_to_floats(&context, tensor, &floats, &err));
    return floats.data;
}

qd_shape random_grouping(qd_scheme *scheme)
{
    static const size_t lengths[] = {1, 2, 2, 3, 4, 5, 8, 17, 32, 49, 130, 700, 4200};
    qd_shape shape = {.rank = 1 + random_below(&generator, 5)};
    do {
        for (size_t i = 0; i < shape.rank; i++)
            shape.dims[i] = lengths[random_below(&generator, QD_COUNT(lengths))];
    } while (qd_shape_count(&shape) > 20000);

    scheme->axis_count = scheme->block_size = 0;
    if (random_below(&generator, 3) == 0) {
        scheme->block_size = lengths[random_below(&generator, QD_COUNT(lengths) - 2)];
        scheme->axes[scheme->axis_count++] = (int)random_below(&generator, shape.rank);
        return shape;
    }
    for (size_t i = shape.rank; i-- > 0;) {
        if (random_below(&generator, 2))
            scheme->axes[scheme->axis_count++] = (int)i;
    }
    return shape;
}

size_t group_by_coordinates(const qd_scheme *scheme, const qd_shape *shape, size_t at)
{
    size_t group = 0, stride = 1;
    for (size_t i = shape->rank; i-- > 0;) {
        const size_t length = shape->dims[i], coordinate = at % length;
        at /= length;
        bool listed = false;
        for (size_t k = 0; k < scheme->axis_count; k++)
            listed = listed || scheme->axes[k] == (int)i;
        if (!listed && !scheme->block_size)
            continue;
        const size_t block = listed && scheme->block_size ? scheme->block_size : 1;
        group += coordinate / block * stride;
        stride *= (length + block - 1) / block;
    }
    return group;
}
