#include "core/kernels/self_check.h"

#include <string.h>

#include "core/arena.h"

enum {
    /* The rows end in a part of a vector, and are enough for the largest register tile and a remainder. */
    ROWS = 7,
    LENGTH = 72,
    COUNT = ROWS * LENGTH,
    PANELS = QD_WIDE_COLUMNS / QD_PANEL_COLUMNS,
    RESULT_FLOATS = 2 * COUNT,
};

typedef struct samples {
    float x[COUNT];
    float factors[LENGTH], zero_points[LENGTH];
    uint8_t bytes[COUNT];
    int8_t codes[COUNT];
    qd_input_group input_groups[ROWS];
    qd_weight_block *block; /* Its lines also serve as the panels of an int8 weight. */
    int32_t weight_sums[QD_WIDE_COLUMNS];
    void *matmul_room;
    uint32_t *counts;
} samples;

/* Each check runs one kernel in one of its `variants`, and leaves all that it gives in `out`, which starts as zeros. */
typedef void check(const qd_kernels *table, const samples *in, size_t variant, float out[RESULT_FLOATS]);

static uint8_t next_byte(uint32_t *state)
{
    *state = *state * 1664525 + 1013904223;
    return (uint8_t)(*state >> 24);
}

static void fill_samples(samples *in)
{
    uint32_t state = 1;
    for (size_t i = 0; i < COUNT; i++) {
        /* Quarters make ties under the factors that are powers of two. */
        in->x[i] = (float)(next_byte(&state) - 128) * (i % 3 == 0 ? 0.25F : i % 3 == 1 ? 0.0137F : 1.5F);
        /* AVX2 has one product for activations near their mean, and the last row needs the other. */
        in->bytes[i] = (uint8_t)(i < COUNT - LENGTH ? 88 + next_byte(&state) % 80 : next_byte(&state));
        in->codes[i] = (int8_t)(next_byte(&state) % 255 - 127);
        in->input_groups[i / LENGTH].code_sum += in->codes[i];
    }
    for (size_t i = 0; i < LENGTH; i++) {
        in->factors[i] = i % 2 ? 0.5F : 0.1F * (float)(i + 1);
        in->zero_points[i] = (float)(i % 5);
    }
    for (size_t row = 0; row < ROWS; row++)
        in->input_groups[row].scale = in->factors[row];
    for (size_t column = 0; column < QD_WIDE_COLUMNS; column++) {
        in->block->scales[column] = in->factors[column];
        in->block->zero_points[column] = next_byte(&state) % 16;
    }
    for (size_t i = 0; i < (size_t)LENGTH * QD_WIDE_COLUMNS; i++) {
        const size_t panel = i / ((size_t)LENGTH * QD_PANEL_COLUMNS);
        in->block->lines[i] = next_byte(&state);
        in->weight_sums[panel * QD_PANEL_COLUMNS + i % QD_QUAD_BYTES / QD_QUAD_DEPTH] += (int8_t)in->block->lines[i];
    }
}

static qd_patch patch_for(size_t variant)
{
    return (qd_patch){ROWS, LENGTH, 0, variant % 2};
}

/* The variants are symmetric int8, uint16 with zero points, and float8, each along rows and along columns. */
enum { PLAN_VARIANTS = 6 };

static qd_plan plan_for(const samples *in, size_t variant)
{
    qd_plan plan = {.divide_by_factor = true, .low = -128, .high = 127, .codes = QD_I8};
    if (variant / 2 == 1) {
        plan = (qd_plan){.high = UINT16_MAX, .codes = QD_U16};
        plan.after = plan.zero = in->zero_points;
    } else if (variant / 2 == 2) {
        plan = (qd_plan){.rounding = QD_ROUND_TO_FORMAT, .low = -448, .high = 448, .codes = QD_F8_E4M3};
    }
    plan.factor = plan.step = in->factors;
    return plan;
}

static void check_widen(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    static const qd_element elements[] = {QD_F16, QD_BF16, QD_I8, QD_U16};
    /* With the top bit of each exponent cleared, there is no NaN. */
    uint8_t finite[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        finite[i] = in->bytes[i] & 0xbf;
    table->widen(elements[variant], COUNT / 2, finite, out);
}

static void check_range(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const qd_patch patch = patch_for(variant);
    out[COUNT] = table->range(&patch, in->x, out, out + LENGTH);
}

static void check_range_skipping(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const qd_patch patch = patch_for(variant);
    float x[COUNT];
    memcpy(x, in->x, sizeof x);
    x[COUNT / 2] = INFINITY;
    out[COUNT] = (float)table->range_skipping(&patch, x, out, out + LENGTH);
}

static void check_all_finite(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    float x[COUNT];
    memcpy(x, in->x, sizeof x);
    x[COUNT / 2] = variant ? NAN : 0;
    *out = table->all_finite(COUNT, x);
}

static void check_block_scales(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const qd_block_rule rule = {variant ? QD_DTYPE_NVFP4 : QD_DTYPE_MXFP4, QD_COMPRESSED_TENSORS, .type = QD_F32,
                                .global_scale = 1};
    const size_t groups = COUNT / QD_HALF_ROW;
    if (table->magnitudes(groups, QD_HALF_ROW, in->x, out) && table->block_scales(rule, groups, out))
        table->block_factors(rule, groups, out, out + groups);
}

static void check_quantize(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const qd_plan plan = plan_for(in, variant);
    const qd_patch patch = patch_for(variant);
    out[COUNT] = table->quantize(&plan, &patch, in->x, out);
}

static void check_dequantize(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const qd_plan plan = plan_for(in, variant);
    const qd_patch patch = patch_for(variant);
    uint16_t codes[COUNT];
    qd_kernels_scalar.quantize(&plan, &patch, in->x, codes);
    out[COUNT] = table->dequantize(&plan, &patch, codes, out);
}

static void check_fake_quantize(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const qd_plan plan = plan_for(in, variant);
    const qd_patch patch = patch_for(variant);
    out[COUNT] = table->fake_quantize(&plan, &patch, in->x, out, NULL);
}

static void check_gradient(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const qd_plan plan = plan_for(in, variant);
    const qd_patch patch = patch_for(variant);
    out[COUNT] = table->gradient(&plan, &patch, &(qd_gradient_arrays){.x = in->x, .g = in->x, .output = out});
}

static void check_measure(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    (void)variant;
    qd_report report = {0};
    table->measure(COUNT - 1, in->x, in->x + 1, &report);
    const double sums[] = {report.signal, report.noise, report.max_abs};
    memcpy(out, sums, sizeof sums);
}

static void check_weighted_errors(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    qd_plan plan = plan_for(in, variant);
    plan.divide_by_factor = false;
    plan.after = in->zero_points;
    table->weighted_errors(&plan, COUNT / QD_SHORT_ROW, in->x, in->factors, out);
}

static void check_row_errors(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    static const uint32_t rows[] = {4, 0, 1, 6, 3};
    qd_plan plan = plan_for(in, variant);
    plan.divide_by_factor = false;
    plan.after = in->zero_points;
    table->row_errors(&plan, QD_COUNT(rows), rows, (size_t)2 * QD_SHORT_ROW, in->x, out);
}

static void check_packing(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const unsigned bits = variant ? 4 : 2;
    table->pack(bits, COUNT, in->bytes, (uint8_t *)out);
    table->unpack(bits, true, COUNT, in->bytes, (uint8_t *)(out + COUNT));
}

static void check_binarize(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    (void)variant;
    out[COUNT] = table->binarize(COUNT, in->x, NULL, (uint8_t *)out);
}

static void check_tiers(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const qd_patch patch = patch_for(variant);
    double sums[LENGTH] = {0};
    table->tier_sums(&patch, in->x, qd_float_bits(2) >> QD_TIER_SHIFT, sums);
    memcpy(out, sums, sizeof sums);
    out[COUNT] = (float)table->tiers(COUNT, in->x);
}

/* Only the buckets of the samples are read, and they are left empty for the next run. */
static void check_count_buckets(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    (void)variant;
    out[COUNT] = (float)table->count_buckets(COUNT, in->x, in->counts);
    for (size_t i = 0; i < COUNT; i++) {
        uint32_t *count = &in->counts[qd_float_bits(in->x[i]) >> QD_BUCKET_SHIFT];
        out[i] = (float)*count;
        *count = 0;
    }
}

static void check_matmul(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const qd_matmul product = {.rows = variant ? 1 : ROWS - 1,
                               .depth = LENGTH,
                               .panels = PANELS,
                               .activations = in->bytes + (variant ? COUNT - LENGTH : 0),
                               .row_stride = LENGTH,
                               .weights = (const int8_t *)in->block->lines,
                               .panel_stride = (size_t)LENGTH * QD_PANEL_COLUMNS,
                               .weight_sums = in->weight_sums};
    int32_t sums[ROWS * QD_WIDE_COLUMNS] = {0};
    table->matmul->prepare(&product, in->matmul_room);
    table->matmul->multiply(&product, in->matmul_room, sums);
    memcpy(out, sums, sizeof sums);
}

/* The variants are 4 and 8 bits, each with one row and with all. */
static qd_grouped grouped_for(const samples *in, size_t variant, const void *input)
{
    return (qd_grouped){.rows = variant / 2 ? ROWS : 1,
                        .groups = 1,
                        .group_depth = LENGTH,
                        .last_depth = LENGTH,
                        .bits = variant % 2 ? 8 : 4,
                        .blocks = in->block,
                        .input = input,
                        .all_rows = ROWS,
                        .input_groups = in->input_groups};
}

static void check_grouped_ints(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const qd_grouped product = grouped_for(in, variant, in->codes);
    table->grouped_ints(&product, out);
}

static void check_grouped_floats(const qd_kernels *table, const samples *in, size_t variant, float *out)
{
    const qd_grouped product = grouped_for(in, variant, in->x);
    table->grouped_floats(&product, out);
}

static const struct {
    const char *kernel;
    check *run;
    size_t variants;
} checks[] = {
    {"widen", check_widen, 4},
    {"all_finite", check_all_finite, 2},
    {"range", check_range, 2},
    {"range_skipping", check_range_skipping, 2},
    {"block_scales", check_block_scales, 2},
    {"quantize", check_quantize, PLAN_VARIANTS},
    {"dequantize", check_dequantize, PLAN_VARIANTS},
    {"fake_quantize", check_fake_quantize, PLAN_VARIANTS},
    {"gradient", check_gradient, 2},
    {"measure", check_measure, 1},
    {"weighted_errors", check_weighted_errors, 1},
    {"row_errors", check_row_errors, 1},
    {"pack", check_packing, 2},
    {"binarize", check_binarize, 1},
    {"tiers", check_tiers, 2},
    {"count_buckets", check_count_buckets, 1},
    {"matmul", check_matmul, 2},
    {"grouped_ints", check_grouped_ints, 4},
    {"grouped_floats", check_grouped_floats, 4},
};

static const char *first_difference(const qd_kernels *table, const samples *in)
{
    for (size_t i = 0; i < QD_COUNT(checks); i++) {
        for (size_t variant = 0; variant < checks[i].variants; variant++) {
            float expected[RESULT_FLOATS] = {0}, actual[RESULT_FLOATS] = {0};
            checks[i].run(&qd_kernels_scalar, in, variant, expected);
            checks[i].run(table, in, variant, actual);
            if (memcmp((const void *)expected, (const void *)actual, sizeof actual) != 0)
                return checks[i].kernel;
        }
    }
    return NULL;
}

qd_status qd_kernels_self_check(const qd_kernels *table, const char **kernel, qd_error *err)
{
    *kernel = NULL;
    if (table == &qd_kernels_scalar)
        return QD_OK;
    qd_arena *arena QD_SCOPED = QD_TRY_NEW(qd_arena_new(NULL, err));
    samples *in = QD_TRY_NEW(qd_arena_zeroed(arena, 1, sizeof *in, err));
    in->block = QD_TRY_NEW(qd_arena_alloc(arena, 1, qd_block_bytes(LENGTH, 8), err));
    in->matmul_room = QD_TRY_NEW(qd_arena_alloc(arena, ROWS, table->matmul->room_for_a_row(LENGTH), err));
    in->counts = QD_TRY_NEW(qd_arena_zeroed(arena, QD_BUCKET_SLOTS, sizeof *in->counts, err));
    fill_samples(in);
    *kernel = first_difference(table, in);
    return QD_OK;
}
