#include <criterion/criterion.h>
#include <float.h>

#include "core/schemes/scheme.h"
#include "core/weights/clip_estimate.h"
#include "core/weights/slab_quantize.h"
#include "tests/support/random.h"

/* A tensor, and what its slabs came to when put together again. */
typedef struct assembly {
    qd_context context;
    qd_tensor input;
    qd_tiling tiling;
    qd_buffer scales, zero_points;
    uint8_t *codes;
    size_t written;
    qd_quantized result;
    qd_report report;
} assembly;

static qd_error err;
static qd_arena *arena;
static const qd_kernels *kernels;

static void set_up(void)
{
    arena = qd_arena_new(NULL, &err);
    kernels = qd_kernels_best();
}

static void tear_down(void)
{
    qd_arena_free(arena);
}

TestSuite(slab_quantize, .init = set_up, .fini = tear_down);

static qd_status read_slab(void *state, size_t slab, const void **elements, qd_error *error)
{
    (void)error;
    const assembly *whole = state;
    *elements = (const float *)whole->input.data + qd_tiling_slab(&whole->tiling, slab).start;
    return QD_OK;
}

static qd_status write_slab(void *state, size_t index, const qd_quantized *quantized, qd_error *error)
{
    assembly *whole = state;
    const qd_slab slab = qd_tiling_slab(&whole->tiling, index);
    memcpy(whole->codes + slab.start * qd_element_size(quantized->values.element), quantized->values.data,
           qd_tensor_size(&quantized->values));
    whole->written += slab.count;
    if (index != qd_tiling_member(&whole->tiling, slab.set, 0))
        return QD_OK;
    whole->result.zero_point.element = quantized->zero_point.element;
    QD_TRY(qd_buffer_append(&whole->scales, quantized->scale.data, qd_tensor_size(&quantized->scale), error));
    return qd_buffer_append(&whole->zero_points, quantized->zero_point.data, qd_tensor_size(&quantized->zero_point),
                            error);
}

static qd_status assemble(const qd_tensor *input, const qd_scheme *scheme, qd_clip_method method, size_t limit,
                          assembly *out)
{
    *out = (assembly){{kernels, arena, NULL}, *input, .scales = {.arena = arena}, .zero_points = {.arena = arena}};
    out->result.scheme = *scheme;
    out->codes = qd_tensor_new(arena, qd_dtype_element(scheme->dtype), &input->shape, &out->result.values, &err);
    QD_TRY(qd_tiling_new(&(qd_quant_format){.scheme = *scheme}, &input->shape, limit, &out->tiling, &err));
    const qd_quant_format format = qd_format_of(scheme);
    const qd_slab_job job = {&format, &out->tiling, QD_F32, method, read_slab, write_slab, out};
    for (size_t set = 0; set < out->tiling.set_count; set++)
        QD_TRY(qd_quantize_slab_set(&out->context, &job, set, &out->report, &err));
    QD_TRY(qd_scheme_scale_shape(scheme, &input->shape, &out->result.scale.shape, &err));
    out->result.zero_point.shape = out->result.scale.shape;
    out->result.scale.data = out->scales.data;
    out->result.zero_point.data = out->zero_points.data;
    return QD_OK;
}

static qd_tensor gaussian(test_random *random, qd_shape shape)
{
    qd_tensor tensor;
    float *x = qd_tensor_new(arena, QD_F32, &shape, &tensor, &err);
    for (size_t i = 0; i < qd_shape_count(&shape); i++)
        x[i] = random_gaussian(random);
    return tensor;
}

static qd_shape random_shape(test_random *random)
{
    qd_shape shape = {.rank = 1 + random_below(random, 4)};
    for (size_t i = 0; i < shape.rank; i++)
        shape.dims[i] = 1 + random_below(random, shape.rank > 2 ? 6 : 40);
    return shape;
}

static qd_scheme random_scheme(test_random *random, size_t rank)
{
    static const qd_dtype dtypes[] = {{QD_DTYPE_INT, 8},  {QD_DTYPE_INT, 4},          {QD_DTYPE_INT, 2},
                                      {QD_DTYPE_INT, 16}, {QD_DTYPE_UINT, 3},         {QD_DTYPE_FLOAT8_E4M3FN, 8},
                                      {QD_DTYPE_UINT, 9}, {QD_DTYPE_FLOAT4_E2M1FN, 4}};
    const qd_dtype dtype = dtypes[random_below(random, QD_COUNT(dtypes))];
    qd_scheme scheme =
        qd_scheme_default(dtype, (qd_convention)random_below(random, dtype.kind == QD_DTYPE_INT ? 3 : 2));
    if (random_below(random, 2)) {
        scheme.block_size = 1 + random_below(random, 12);
        scheme.axis_count = random_below(random, 2);
        scheme.axes[0] = (int)random_below(random, 2 * rank) - (int)rank;
        return scheme;
    }
    for (size_t axis = rank; axis-- > 0;)
        if (random_below(random, 3) == 0)
            scheme.axes[scheme.axis_count++] = (int)axis - (int)(rank * random_below(random, 2));
    return scheme;
}

static bool are_equal(const qd_tensor *a, const qd_tensor *b)
{
    return qd_shape_equal(&a->shape, &b->shape) && memcmp(a->data, b->data, qd_tensor_size(a)) == 0;
}

Test(slab_quantize, slabs_of_any_size_give_what_the_whole_tensor_does)
{
    for (uint64_t seed = 0; seed < 3000; seed++) {
        test_random random = {seed};
        const qd_tensor input = gaussian(&random, random_shape(&random));
        const qd_scheme scheme = random_scheme(&random, input.shape.rank);
        const size_t limit = 1 + random_below(&random, 100);
        assembly slabs;
        cr_assert_eq(assemble(&input, &scheme, QD_CLIP_MAX, limit, &slabs), QD_OK, "%s", err.detail);
        qd_quantized whole;
        qd_report report = {0};
        cr_assert_eq(qd_quantize(&slabs.context, &input, &scheme, &(qd_range){0},
                                 &(qd_quantize_options){.report = &report}, &whole, &err),
                     QD_OK);

        bool same = slabs.written == qd_tensor_count(&input) && slabs.scales.size == qd_tensor_size(&whole.scale) &&
                    are_equal(&whole.values, &slabs.result.values) && are_equal(&whole.scale, &slabs.result.scale) &&
                    are_equal(&whole.zero_point, &slabs.result.zero_point) && slabs.report.clipped == report.clipped &&
                    fabs(slabs.report.noise - report.noise) <= 1e-9 * report.noise;
        for (size_t i = 0, start = 0; i < slabs.tiling.slab_count; i++) {
            const qd_slab slab = qd_tiling_slab(&slabs.tiling, i);
            same = same && slab.start == start && slab.count > 0 && slab.count <= limit;
            start += slab.count;
        }
        cr_assert(same, "seed %llu", (unsigned long long)seed);
    }
}

static double *group_errors(const assembly *slabs, size_t *groups)
{
    qd_tensor output;
    qd_layout layout;
    cr_assert_eq(qd_dequantize(&slabs->context, &slabs->result, &output, &err), QD_OK, "%s", err.detail);
    cr_assert_eq(qd_scheme_layout(&slabs->result.scheme, &output.shape, &layout, &err), QD_OK);
    double *errors = qd_arena_zeroed(arena, layout.groups, sizeof(*errors), &err);
    for (size_t i = 0; i < layout.count; i++) {
        const double difference = (double)((const float *)slabs->input.data)[i] - ((const float *)output.data)[i];
        errors[qd_layout_patch(&layout, i, 1).group] += difference * difference;
    }
    *groups = layout.groups;
    return errors;
}

/* Checks each group, and gives both ratios of signal to noise, from what is read back. */
static void compare_methods(const qd_tensor *input, const qd_scheme *scheme, size_t limit, double decibels[2])
{
    assembly plain, searched;
    cr_assert_eq(assemble(input, scheme, QD_CLIP_MAX, limit, &plain), QD_OK, "%s", err.detail);
    cr_assert_eq(assemble(input, scheme, QD_CLIP_MSE, limit, &searched), QD_OK, "%s", err.detail);
    size_t groups, worse = 0;
    const double *before = group_errors(&plain, &groups), *after = group_errors(&searched, &groups);
    double noise[2] = {0};
    for (size_t group = 0; group < groups; group++) {
        worse += after[group] > before[group];
        noise[0] += before[group];
        noise[1] += after[group];
    }
    cr_assert_eq(worse, 0, "%s in %s", qd_dtype_name(scheme->dtype), qd_shape_text(&input->shape).text);
    for (size_t i = 0; i < 2; i++)
        decibels[i] = 10 * log10(plain.report.signal / noise[i]);
}

Test(slab_quantize, mse_reaches_19_8_db_on_gaussian_int4_groups)
{
    test_random random = {1};
    const qd_tensor input = gaussian(&random, (qd_shape){2, {256, 1024}});
    qd_scheme scheme = qd_scheme_default((qd_dtype){QD_DTYPE_INT, 4}, QD_ONNX);
    scheme.block_size = 128;
    double decibels[2];
    compare_methods(&input, &scheme, 1 << 17, decibels);
    cr_assert_float_eq(decibels[0], 18.6, 0.1);
    cr_assert_geq(decibels[1], 19.8);
}

Test(slab_quantize, mse_is_never_worse_in_any_group_of_any_scheme)
{
    size_t better = 0;
    for (uint64_t seed = 0; seed < 300; seed++) {
        test_random random = {seed};
        const qd_tensor input = gaussian(&random, random_shape(&random));
        const qd_scheme scheme = random_scheme(&random, input.shape.rank);
        double decibels[2];
        compare_methods(&input, &scheme, 10 + random_below(&random, 200), decibels);
        better += decibels[1] > decibels[0];
    }
    cr_assert_gt(better, 100);
}

/* The squared error of one group under its range times `ratio`, by the public functions alone. */
static double error_at(const qd_tensor *group, const qd_scheme *scheme, float ratio, float *scale)
{
    qd_arena *scratch QD_SCOPED = qd_arena_new(NULL, &err);
    const qd_context context = {kernels, scratch, NULL};
    const float *x = group->data;
    float min = INFINITY, max = -INFINITY;
    for (size_t i = 0; i < qd_tensor_count(group); i++) {
        min = fminf(min, x[i] * ratio);
        max = fmaxf(max, x[i] * ratio);
    }
    const qd_range range = {.min = &(qd_tensor){QD_F32, {0}, &min}, .max = &(qd_tensor){QD_F32, {0}, &max}};
    qd_quantized codes;
    qd_tensor restored;
    if (qd_quantize(&context, group, scheme, &range, NULL, &codes, &err) != QD_OK ||
        qd_dequantize(&context, &codes, &restored, &err) != QD_OK)
        cr_assert_fail("%s", err.detail);
    double error = 0;
    for (size_t i = 0; i < qd_tensor_count(group); i++)
        error += pow((double)x[i] - ((const float *)restored.data)[i], 2);
    *scale = *(const float *)codes.scale.data;
    return error;
}

static float scale_by_plain_search(const qd_tensor *group, const qd_scheme *scheme)
{
    const size_t coarse = QD_COUNT(qd_coarse_ratios);
    double least = INFINITY;
    float best = 1, best_coarse = 1, best_scale = 0, scale = 0;
    for (size_t trial = 0; trial < coarse + QD_COUNT(qd_fine_ratios); trial++) {
        best_coarse = trial == coarse ? best : best_coarse;
        const float ratio =
            trial < coarse ? qd_coarse_ratios[trial] : fminf(best_coarse * qd_fine_ratios[trial - coarse], 1);
        const double error = error_at(group, scheme, ratio, &scale);
        if (error < least * QD_CLEAR_WIN) {
            least = error;
            best = ratio;
            best_scale = scale;
        }
    }
    return best_scale;
}

static size_t count_other_scales(const qd_tensor *input, const qd_scheme *scheme)
{
    const size_t length = input->shape.dims[1];
    qd_scheme by_row = *scheme;
    by_row.axis_count = 1;
    assembly slabs;
    cr_assert_eq(assemble(input, &by_row, QD_CLIP_MSE, 1 << 17, &slabs), QD_OK, "%s", err.detail);
    size_t others = 0;
    for (size_t row = 0; row < input->shape.dims[0]; row++) {
        const qd_tensor group = {QD_F32, qd_vector_shape(length), (const float *)input->data + row * length};
        others += ((const float *)slabs.result.scale.data)[row] != scale_by_plain_search(&group, scheme);
    }
    return others;
}

Test(slab_quantize, estimates_choose_what_a_plain_search_does_at_any_magnitude)
{
    for (uint64_t seed = 0; seed < 60; seed++) {
        test_random random = {seed};
        const size_t rows = 20, length = 16 + random_below(&random, seed % 4 ? 120 : 700);
        const qd_tensor input = gaussian(&random, (qd_shape){2, {rows, length}});
        for (size_t row = 0; row < rows; row++) {
            const float size = row == 3 ? 0 : ldexpf(1, (int)random_below(&random, 80) - 66);
            for (size_t i = 0; i < length; i++)
                ((float *)input.data)[row * length + i] *= size;
        }
        qd_scheme scheme = random_scheme(&random, 1);
        scheme.block_size = scheme.axis_count = 0;
        scheme.axes[0] = 0;
        cr_assert_eq(count_other_scales(&input, &scheme), 0, "seed %llu", (unsigned long long)seed);
    }
}

/* Each group lies where two trials tie, found by bisecting one of its weights, so rounding would decide an estimate. */
Test(slab_quantize, near_ties_are_decided_as_by_a_plain_search)
{
    enum { ROWS = 40, LENGTH = 32 };
    test_random random = {2};
    const qd_tensor input = gaussian(&random, (qd_shape){2, {ROWS, LENGTH}});
    const qd_scheme scheme = qd_scheme_default((qd_dtype){QD_DTYPE_INT, 4}, QD_ONNX);
    size_t ties = 0;
    for (size_t row = 0; row < ROWS; row++) {
        float *x = (float *)input.data + row * LENGTH, low = 0, high = 1;
        const qd_tensor group = {QD_F32, qd_vector_shape(LENGTH), x};
        x[0] = low;
        const float at_low = scale_by_plain_search(&group, &scheme);
        for (size_t step = 0; step < 24; step++) {
            x[0] = (low + high) / 2;
            *(scale_by_plain_search(&group, &scheme) == at_low ? &low : &high) = x[0];
        }
        ties += high < 1;
    }
    cr_assert_gt(ties, 10);
    cr_assert_eq(count_other_scales(&input, &scheme), 0);
}

Test(slab_quantize, a_refused_element_is_placed_in_the_whole_tensor)
{
    float x[4][6] = {[2][5] = -1, [3][1] = NAN};
    const qd_tensor input = {QD_F32, {2, {4, 6}}, x};
    qd_scheme scheme = qd_scheme_default((qd_dtype){QD_DTYPE_UINT, 8}, QD_ONNX);
    assembly slabs;
    cr_assert_eq(assemble(&input, &scheme, QD_CLIP_MAX, 4, &slabs), QD_NOT_FINITE);
    cr_assert_not_null(strstr(err.detail, "a NaN at [3, 1]"), "%s", err.detail);
    scheme.is_unsigned = true;
    cr_assert_eq(assemble(&input, &scheme, QD_CLIP_MAX, 4, &slabs), QD_UNUSABLE);
    cr_assert_not_null(strstr(err.detail, "negative at [2, 5]"), "%s", err.detail);
}

Test(slab_quantize, an_overflow_is_placed_in_the_whole_tensor)
{
    /* FLT_MAX / 127 rounds up, so that the highest code comes back infinite. */
    float x[4][6] = {[2][5] = FLT_MAX};
    const qd_tensor input = {QD_F32, {2, {4, 6}}, x};
    for (qd_clip_method method = QD_CLIP_MAX; method <= QD_CLIP_MSE; method++) {
        qd_scheme scheme = qd_scheme_default((qd_dtype){QD_DTYPE_INT, 8}, QD_ONNX);
        scheme.block_size = 2;
        assembly slabs;
        x[2][4] = 0;
        cr_assert_eq(assemble(&input, &scheme, method, 4, &slabs), QD_NOT_FINITE);
        cr_assert_not_null(strstr(err.detail, "element at [2, 5]"), "%s", err.detail);
        x[2][4] = -FLT_MAX;
        scheme.symmetric = false;
        cr_assert_eq(assemble(&input, &scheme, method, 4, &slabs), QD_NOT_FINITE);
        cr_assert_not_null(strstr(err.detail, "in group 8:"), "%s", err.detail);
    }
}
