#include "tests/core/fixture.h"

#include "quantd/quantize.h"

TestSuite(arena, .init = set_up, .fini = tear_down);

/* An allocator that counts, and refuses from its Nth block on. */
typedef struct ledger {
    size_t held, taken, refuse_from;
} ledger;

static void *take(void *state, size_t size, qd_error *error)
{
    ledger *books = state;
    void *block = NULL;
    if (books->taken++ >= books->refuse_from || posix_memalign(&block, 64, size) != 0) {
        qd_set_error(error, QD_NO_MEMORY, NULL, "refused");
        return NULL;
    }
    books->held += size;
    return block;
}

static void give_back(void *state, void *block, size_t size)
{
    ((ledger *)state)->held -= size;
    free(block);
}

Test(arena, allocations_are_aligned_and_apart)
{
    enum { COUNT = 3000 }; /* Enough for shared blocks of both sizes. */
    uint8_t *blocks[COUNT];
    size_t sizes[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        sizes[i] = random_below(&generator, (size_t)1 << random_below(&generator, 16));
        blocks[i] = room(sizes[i], 1);
        cr_assert_eq((uintptr_t)blocks[i] % (sizes[i] >= 256 ? 64 : 16), 0);
        memset(blocks[i], (int)i, sizes[i]);
    }
    size_t overwritten = 0;
    for (size_t i = 0; i < COUNT; i++) {
        for (size_t at = 0; at < sizes[i]; at++)
            overwritten += blocks[i][at] != (uint8_t)i;
    }
    cr_assert_eq(overwritten, 0);
}

Test(arena, a_size_that_overflows_is_refused)
{
    cr_assert_null(qd_arena_alloc(context.arena, SIZE_MAX / 2 + 2, 2, &err));
    REFUSES(err.status, QD_TOO_LARGE, "cannot fit");
    qd_buffer buffer = {.arena = context.arena};
    SUCCEEDS(qd_buffer_append(&buffer, "ab", 2, &err));
    REFUSES(qd_buffer_reserve(&buffer, SIZE_MAX - 1, &err), QD_TOO_LARGE, "cannot fit");
}

Test(arena, text_is_copied_and_formatted)
{
    cr_assert_str_eq(qd_arena_text(context.arena, "scale", 3, &err), "sca");
    cr_assert_str_eq(qd_arena_format(context.arena, &err, "values.%d", 12), "values.12");
}

Test(arena, a_buffer_keeps_its_bytes_and_gives_old_blocks_back)
{
    enum { COUNT = 1 << 18 };
    ledger books = {.refuse_from = SIZE_MAX};
    qd_buffer buffer = {.arena = qd_arena_new(&(qd_allocator){take, give_back, &books}, &err)};
    size_t wrong = 0;
    for (uint32_t i = 0; i < COUNT; i++)
        wrong += qd_buffer_append(&buffer, &i, sizeof i, &err) != QD_OK;
    for (uint32_t i = 0; i < COUNT; i++)
        wrong += memcmp(buffer.data + i * sizeof i, &i, sizeof i) != 0;
    cr_assert_eq(wrong, 0);
    cr_assert_lt(books.held, buffer.capacity + 100000);
    qd_arena_free(buffer.arena);
    cr_assert_eq(books.held, 0);
}

static char released[4];

static void release(void *letter)
{
    released[strlen(released)] = *(char *)letter;
}

Test(arena, deferred_releases_run_last_first_or_at_once_on_failure)
{
    qd_arena *arena = qd_arena_sibling(context.arena, &err);
    SUCCEEDS(qd_arena_defer(arena, release, qd_arena_text(arena, "a", 1, &err), &err));
    SUCCEEDS(qd_arena_defer(arena, release, qd_arena_text(arena, "b", 1, &err), &err));
    cr_assert_str_eq(released, "");
    qd_arena_free(arena);
    cr_assert_str_eq(released, "ba");

    ledger books = {.refuse_from = 1};
    arena = qd_arena_new(&(qd_allocator){take, give_back, &books}, &err);
    REFUSES(qd_arena_defer(arena, release, "c", &err), QD_NO_MEMORY, "refused");
    qd_arena_free(arena);
    cr_assert_str_eq(released, "bac");
}

static qd_status use_every_function(const qd_context *tight, const qd_tensor *input, qd_convention convention)
{
    qd_scheme scheme = scheme_of(convention == QD_ONNX ? "uint4" : "int4", convention);
    scheme.axis_count = 1;
    qd_quantized quantized;
    qd_tensor output;
    qd_gradients gradients;
    QD_TRY(qd_quantize(tight, input, &scheme, NULL, &(qd_quantize_options){.packed = true}, &quantized, &err));
    QD_TRY(qd_dequantize(tight, &quantized, &output, &err));
    QD_TRY(qd_fake_quantize(tight, input, &scheme, &(qd_range){.amax = &quantized.scale}, NULL, &output, &err));
    return qd_fake_quantize_gradient(tight, input, input, &scheme, &(qd_range){.scale = &quantized.scale},
                                     convention != QD_PYTORCH_QUANTIZATION, &gradients, &err);
}

Test(arena, every_failed_allocation_is_reported_and_nothing_leaks)
{
    /* Enough groups for each array to have a block of its own, and enough elements to be split. */
    const qd_tensor input = gaussian_tensor(SHAPE(8200, 64));
    for (qd_convention convention = QD_ONNX; convention <= QD_PYTORCH_QUANTIZATION; convention++) {
        qd_status status = QD_NO_MEMORY;
        size_t blocks = 0;
        while (status == QD_NO_MEMORY) {
            ledger books = {.refuse_from = ++blocks};
            const qd_context tight = {context.kernels, qd_arena_new(&(qd_allocator){take, give_back, &books}, &err),
                                      &three_threads};
            status = use_every_function(&tight, &input, convention);
            qd_arena_free(tight.arena);
            cr_assert_eq(books.held, 0);
            cr_assert_eq(status == QD_OK, books.taken <= blocks, "%s", err.detail);
        }
        SUCCEEDS(status);
        cr_assert_gt(blocks, 15);
    }
}
