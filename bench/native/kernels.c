#include "bench/native/kernels.h"

#include <string.h>

#include "core/kernels/kernels.h"
#include "core/schemes/extremes.h"
#include "core/schemes/scheme.h"
#include "core/weights/blas.h"
#include "core/weights/grouped_matmul.h"
#include "core/weights/int8_matmul.h"
#include "quantd/blocks.h"

struct bench_case {
    qd_tensor input;
    qd_scheme scheme;
    qd_tensor scale;
};

static qd_error error;
static qd_context context;
static qd_arena *lasting; /* For cases and weights. */
static struct {
    uint8_t *start;
    size_t size, used;
} scratch;

static void *take(void *state, size_t size, qd_error *err)
{
    (void)state;
    const size_t start = qd_divide_up(scratch.used, 64) * 64;
    if (start + size > scratch.size) {
        qd_set_error(err, QD_NO_MEMORY, NULL, "a call needs more than the %zu bytes given at the start", scratch.size);
        return NULL;
    }
    scratch.used = start + size;
    return scratch.start + start;
}

static void give_back(void *state, void *block, size_t size)
{
    (void)state, (void)block, (void)size;
}

static bool begin_call(void)
{
    qd_arena_free(context.arena);
    scratch.used = 0;
    context.arena = qd_arena_new(&(qd_allocator){take, give_back, NULL}, &error);
    return context.arena != NULL;
}

bool bench_start(const char *table, void *memory, size_t size)
{
    scratch.start = memory;
    scratch.size = size;
    context.kernels = qd_kernels_best();
    lasting = qd_arena_new(NULL, &error);
    return lasting && (!table || qd_kernels_find(table, &context.kernels, &error) == QD_OK);
}

const char *bench_error(void)
{
    return error.detail;
}

const char *bench_table_name(void)
{
    return qd_kernels_name(context.kernels);
}

const char *bench_blas_name(void)
{
    return qd_blas_core_name();
}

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

uint64_t bench_read(const void *data, size_t size)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return read_avx2(data, size);
#endif
    return read_words(data, size);
}

const bench_case *bench_case_new(const void *data, size_t side, const char *dtype, int axis, size_t block_size,
                                 const float *scale)
{
    bench_case *made = qd_arena_alloc(lasting, 1, sizeof *made, &error);
    qd_dtype parsed;
    if (!made || qd_dtype_parse(dtype, &parsed, &error) != QD_OK)
        return NULL;
    *made = (bench_case){
        {QD_F32, {2, {side, side}}, data}, qd_scheme_default(parsed, QD_ONNX), {.element = QD_F32, .data = scale}};
    made->scheme.axis_count = axis >= 0;
    made->scheme.axes[0] = axis;
    made->scheme.block_size = block_size;
    return qd_scheme_scale_shape(&made->scheme, &made->input.shape, &made->scale.shape, &error) ? NULL : made;
}

const float *const *bench_range(const bench_case *given)
{
    static const float *ends[2];
    qd_layout layout;
    qd_extremes range;
    if (!begin_call() || qd_scheme_layout(&given->scheme, &given->input.shape, &layout, &error) != QD_OK ||
        qd_extremes_of(&context, &layout, &given->input, "input", &range, &error) != QD_OK)
        return NULL;
    ends[0] = range.min;
    ends[1] = range.max;
    return ends;
}

const void *bench_quantize(const bench_case *given)
{
    const qd_range range = {.scale = &given->scale};
    const qd_quantize_options options = {.packed = given->scheme.dtype.bits == 4};
    qd_quantized out;
    if (!begin_call() || qd_quantize(&context, &given->input, &given->scheme, &range, &options, &out, &error) != QD_OK)
        return NULL;
    return out.values.data;
}

const void *bench_dequantize(const bench_case *given)
{
    const qd_quantized quantized = {
        .scheme = given->scheme, .values = {QD_I8, given->input.shape, given->input.data}, .scale = given->scale};
    qd_tensor out;
    return begin_call() && qd_dequantize(&context, &quantized, &out, &error) == QD_OK ? out.data : NULL;
}

const void *bench_fake_quantize(const bench_case *given)
{
    const qd_range range = {.scale = &given->scale};
    qd_tensor out;
    if (!begin_call() || qd_fake_quantize(&context, &given->input, &given->scheme, &range, NULL, &out, &error) != QD_OK)
        return NULL;
    return out.data;
}

const uint32_t *bench_histogram(const bench_case *given)
{
    uint32_t *counts = begin_call() ? qd_arena_zeroed(context.arena, QD_BUCKET_SLOTS, sizeof *counts, &error) : NULL;
    if (!counts)
        return NULL;
    const size_t zeros = context.kernels->count_buckets(qd_tensor_count(&given->input), given->input.data, counts);
    counts[0] += (uint32_t)zeros;
    return counts;
}

const void *bench_quantize_blocks(const float *data, size_t side, const char *dtype, int convention)
{
    qd_dtype parsed;
    if (!begin_call() || qd_dtype_parse(dtype, &parsed, &error) != QD_OK)
        return NULL;
    const qd_tensor input = {QD_F32, {2, {side, side}}, data};
    const qd_scheme scheme = qd_scheme_default(parsed, (qd_convention)convention);
    const qd_blocks tiles = {.tile = {2, {128, 128}}};
    const qd_quantize_options options = {.packed = parsed.bits == 4};
    qd_quantized out;
    float global_scale = 0;
    if (qd_quantize_blocks(&context, &input, &scheme, scheme.block_size ? NULL : &tiles, NULL, &options, &out,
                           &global_scale, &error) != QD_OK)
        return NULL;
    return out.values.data;
}

const void *bench_weights_new(const int8_t *codes, size_t side, const float *scales)
{
    qd_panels *panels = qd_arena_alloc(lasting, 1, sizeof *panels, &error);
    if (!panels || qd_panels_new(lasting, side, side, panels, &error) != QD_OK)
        return NULL;
    for (size_t column = 0; column < side; column++)
        qd_panels_set_column(panels, column, codes + column * side, scales[column], 0);
    return panels;
}

const float *bench_linear(const void *weights, const float *input, size_t rows)
{
    const qd_panels *panels = weights;
    const qd_tensor tensor = {QD_F32, {2, {rows, panels->depth}}, input};
    float *output = begin_call() ? qd_arena_alloc(context.arena, rows * panels->columns, sizeof *output, &error) : NULL;
    qd_activations activations;
    if (!output || qd_quantize_activations(&context, &tensor, false, &activations, &error) != QD_OK)
        return NULL;
    return qd_integer_product(&context, &activations, panels, output, panels->columns, &error) == QD_OK ? output : NULL;
}

const void *bench_groups_new(const int8_t *codes, size_t side, size_t group_size, const float *scales)
{
    const size_t groups = qd_divide_up(side, group_size);
    qd_grouped_weights *weights = qd_arena_alloc(lasting, 1, sizeof *weights, &error);
    const int8_t *zero_points = qd_arena_zeroed(lasting, QD_COLUMNS_AT_ONCE, groups, &error);
    if (!weights || !zero_points)
        return NULL;
    *weights = (qd_grouped_weights){side, side, group_size, {QD_DTYPE_INT, 4}, NULL};
    if (qd_grouped_reserve(lasting, weights, &error) != QD_OK)
        return NULL;
    for (size_t column = 0; column < side; column += QD_COLUMNS_AT_ONCE)
        qd_grouped_set_columns(weights, column, codes + column * side, scales + column * groups, zero_points);
    return weights;
}

const float *bench_grouped_linear(const void *groups, const float *input, size_t rows, bool per_block)
{
    const qd_grouped_weights *weights = groups;
    const qd_tensor tensor = {QD_F32, {2, {rows, weights->depth}}, input};
    float *output =
        begin_call() ? qd_arena_alloc(context.arena, rows * weights->columns, sizeof *output, &error) : NULL;
    if (!output)
        return NULL;
    const qd_status status = (per_block ? qd_grouped_integer_product : qd_grouped_float_product)(
        &context, &tensor, weights, output, weights->columns, &error);
    return status == QD_OK ? output : NULL;
}
