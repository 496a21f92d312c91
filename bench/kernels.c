/* Times the kernels on one thread, beside a plain read and a memcpy of the same floats.
 *
 * Usage: bench_kernels [SIDE [ROUNDS [TABLE]]], for a SIDE x SIDE tensor: 4096 (64 MiB), 15 and the best by default.
 * Each row's result is first checked against the scalar table's. Then all rows run in turn, ROUNDS times, into memory
 * that is already mapped, and each keeps its best time. Scales are derived beforehand. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "bench/kernels_limits.h"
#include "core/extremes.h"
#include "core/kernels/kernels.h"
#include "core/kernels/small_float.h"
#include "core/scale.h"
#include "tests/support/random.h"

typedef enum work_kind { READ, COPY, RANGE, QUANTIZE, DEQUANTIZE, FAKE_QUANTIZE, HISTOGRAM } work_kind;
typedef enum data_kind { GAUSSIAN, AFTER_RELU, BFLOAT16, DATA_KINDS } data_kind;

static const char *const work_names[] = {"plain read", "memcpy",        "range",    "quantize",
                                         "dequantize", "fake-quantize", "histogram"};
static const char *const data_names[] = {"", "after a ReLU", "from bfloat16"};

typedef struct group_kind {
    const char *name;
    size_t axis_count;
    int axis;
    size_t block_size;
    size_t width; /* If not 0, the tensor is reshaped to rows this long. */
} group_kind;

static const group_kind groupings[] = {
    {"per tensor", 0, 0, 0, 0},      {"first axis", 1, 0, 0, 0},     {"last axis", 1, 1, 0, 0},
    {"blocks of 128", 1, 1, 128, 0}, {"last axis of 4", 1, 1, 0, 4}, {"blocks of 16", 1, 1, 16, 0},
    {"blocks of 4", 1, 1, 4, 0},
};
enum { USUAL_GROUPINGS = 4, MOST_ROWS = 64 };

typedef struct row {
    work_kind work;
    data_kind data;
    const group_kind *grouping;
    const char *dtype;
    qd_layout layout;
    qd_plan plan;
    double best;
} row;

typedef struct bench {
    qd_arena *arena;
    qd_tensor inputs[DATA_KINDS];
    size_t count;
    void *codes; /* int8, for the rows that dequantize. */
    void *output, *expected;
    size_t output_size;
    row rows[MOST_ROWS];
    size_t row_count;
    qd_error err;
} bench;

static void must(bench *b, bool succeeded)
{
    if (!succeeded) {
        fprintf(stderr, "bench_kernels: %s\n", b->err.detail);
        exit(EXIT_FAILURE);
    }
}

static void *room(bench *b, size_t size)
{
    void *memory = qd_arena_zeroed(b->arena, size, 1, &b->err);
    must(b, memory != NULL);
    return memory;
}

static void make_inputs(bench *b, size_t side)
{
    b->count = side * side;
    float *gaussian = room(b, b->count * sizeof(float)), *relu = room(b, b->count * sizeof(float));
    uint16_t *halves = room(b, b->count * sizeof(uint16_t));
    int8_t *codes = room(b, b->count);
    test_random random = {1};
    for (size_t i = 0; i < b->count; i++) {
        gaussian[i] = random_gaussian(&random);
        relu[i] = fmaxf(gaussian[i], 0);
        halves[i] = (uint16_t)(qd_float_bits(gaussian[i]) >> 16);
        codes[i] = (int8_t)(gaussian[i] * 14);
    }
    const qd_shape shape = {2, {side, side}};
    b->inputs[GAUSSIAN] = (qd_tensor){QD_F32, shape, gaussian};
    b->inputs[AFTER_RELU] = (qd_tensor){QD_F32, shape, relu};
    b->inputs[BFLOAT16] = (qd_tensor){QD_BF16, shape, halves};
    b->codes = codes;
    b->output_size = qd_max_size(b->count, QD_BUCKET_SLOTS) * sizeof(float);
    b->output = room(b, b->output_size);
    b->expected = room(b, b->output_size);
}

static void add_row(bench *b, work_kind work, data_kind data, const group_kind *grouping, const char *dtype_name)
{
    row *added = &b->rows[b->row_count++];
    *added = (row){.work = work, .data = data, .grouping = grouping, .dtype = dtype_name, .best = INFINITY};
    if (!grouping)
        return;
    const qd_tensor *input = &b->inputs[data];
    const qd_shape shape =
        grouping->width ? (qd_shape){2, {b->count / grouping->width, grouping->width}} : input->shape;
    must(b,
         !qd_layout_init(&shape, grouping->axis_count, &grouping->axis, grouping->block_size, &added->layout, &b->err));
    if (!dtype_name)
        return;

    const qd_context context = {qd_kernels_best(), b->arena, NULL};
    qd_dtype dtype;
    qd_extremes range;
    qd_scaling scaling;
    must(b, !qd_dtype_parse(dtype_name, &dtype, &b->err));
    const qd_scheme scheme = qd_scheme_default(dtype, QD_ONNX);
    must(b, !qd_extremes_of(&context, &added->layout, input, "input", &range, &b->err));
    must(b,
         !qd_scaling_from_extremes(b->arena, &scheme, added->layout.groups, range.min, range.max, &scaling, &b->err));
    added->plan = scaling.plan;
    if (work == QUANTIZE) { /* As qd_quantize has it. */
        added->plan.after = scaling.zero_point;
        added->plan.packed_bits = dtype.bits == 4 ? 4 : 0;
    }
}

static void add_rows(bench *b)
{
    static const char *const dtypes[] = {"int8", "int4", "float8_e4m3fn"};
    add_row(b, READ, GAUSSIAN, NULL, NULL);
    add_row(b, COPY, GAUSSIAN, NULL, NULL);
    for (size_t i = 0; i < QD_COUNT(groupings); i++)
        add_row(b, RANGE, GAUSSIAN, &groupings[i], NULL);
    for (size_t d = 0; d < QD_COUNT(dtypes); d++) {
        for (size_t i = 0; i < (d == 0 ? QD_COUNT(groupings) : USUAL_GROUPINGS); i++)
            add_row(b, QUANTIZE, GAUSSIAN, &groupings[i], dtypes[d]);
    }
    add_row(b, QUANTIZE, BFLOAT16, &groupings[1], "int8");
    for (work_kind work = DEQUANTIZE; work <= FAKE_QUANTIZE; work++) {
        for (size_t i = 0; i < USUAL_GROUPINGS; i++)
            add_row(b, work, GAUSSIAN, &groupings[i], "int8");
    }
    add_row(b, HISTOGRAM, GAUSSIAN, NULL, NULL);
    add_row(b, HISTOGRAM, AFTER_RELU, NULL, NULL);
}

static qd_status find_range(const qd_job *job, const qd_tensor *input, float *output, qd_error *err)
{
    const size_t groups = job->layout->groups;
    qd_extremes range = {.min = output, .max = output + groups};
    for (size_t group = 0; group < groups; group++) {
        output[group] = INFINITY;
        output[groups + group] = -INFINITY;
    }
    return qd_extremes_add(job->context, job->layout, qd_whole_piece(input), job->field, &range, err);
}

static void count_buckets(const qd_kernels *kernels, size_t n, const float *x, uint32_t *counts)
{
    memset(counts, 0, QD_BUCKET_SLOTS * sizeof *counts);
    const size_t zeros = kernels->count_buckets(n, x, counts);
    memset(counts + QD_BUCKETS, 0, (QD_BUCKET_SLOTS - QD_BUCKETS) * sizeof *counts);
    counts[QD_BUCKETS] = (uint32_t)zeros;
}

static qd_status run_row(bench *b, const row *r, const qd_kernels *kernels, void *output)
{
    const qd_context context = {kernels, b->arena, NULL};
    const qd_job job = {&context, &r->plan, &r->layout, "input"};
    const qd_tensor *input = &b->inputs[r->data];
    switch (r->work) {
    case READ:
        *(uint64_t *)output = plain_read(input->data, qd_tensor_size(input));
        break;
    case COPY:
        memcpy(output, input->data, qd_tensor_size(input));
        break;
    case RANGE:
        return find_range(&job, input, output, &b->err);
    case QUANTIZE:
        return qd_plan_quantize(&job, input, output, NULL, &b->err);
    case DEQUANTIZE:
        return qd_plan_dequantize(&job, b->codes, output, &b->err);
    case FAKE_QUANTIZE:
        return qd_plan_fake_quantize(&job, input, output, NULL, &b->err);
    case HISTOGRAM:
        count_buckets(kernels, b->count, input->data, output);
    }
    return QD_OK;
}

static void check_row(bench *b, const row *r, const qd_kernels *kernels)
{
    memset(b->expected, 0, b->output_size);
    memset(b->output, 0, b->output_size);
    must(b, !run_row(b, r, &qd_kernels_scalar, b->expected) && !run_row(b, r, kernels, b->output));
    qd_set_error(&b->err, QD_INTERNAL, work_names[r->work], "row %td differs from the scalar table's", r - b->rows);
    must(b, memcmp(b->expected, b->output, b->output_size) == 0);
}

/* The thread's own clock, which other programs disturb less than the wall's. */
static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void print_rows(const bench *b)
{
    printf("%-14s %-15s %-14s %-14s %8s %7s %9s\n", "work", "groups", "dtype", "data", "ms", "x read", "x memcpy");
    for (const row *r = b->rows; r < b->rows + b->row_count; r++)
        printf("%-14s %-15s %-14s %-14s %8.3f %7.2f %9.2f\n", work_names[r->work], r->grouping ? r->grouping->name : "",
               r->plan.packed_bits ? "int4, packed" : (r->dtype ? r->dtype : ""), data_names[r->data], r->best * 1e3,
               r->best / b->rows[READ].best, r->best / b->rows[COPY].best);
}

int main(int argc, char **argv)
{
    static bench b;
    const size_t side = argc > 1 ? strtoul(argv[1], NULL, 10) : 4096;
    const size_t rounds = argc > 2 ? strtoul(argv[2], NULL, 10) : 15;
    if (side == 0 || side % 128 != 0 || side > 32768 || rounds == 0 || argc > 4) {
        fputs("usage: bench_kernels [SIDE [ROUNDS [TABLE]]], where SIDE is a multiple of 128, up to 32768\n", stderr);
        return EXIT_FAILURE;
    }
    const qd_kernels *kernels = qd_kernels_best();
    must(&b, argc <= 3 || !qd_kernels_find(argv[3], &kernels, &b.err));
    b.arena = qd_arena_new(NULL, &b.err);
    must(&b, b.arena != NULL);
    make_inputs(&b, side);
    add_rows(&b);

    for (size_t i = 0; i < b.row_count; i++)
        check_row(&b, &b.rows[i], kernels);
    for (size_t round = 0; round < rounds; round++) {
        for (row *r = b.rows; r < b.rows + b.row_count; r++) {
            const double start = seconds();
            must(&b, !run_row(&b, r, kernels, b.output));
            r->best = fmin(r->best, seconds() - start);
        }
    }
    printf("%s kernels, %zu x %zu floats, one thread, best of %zu\n", qd_kernels_name(kernels), side, side, rounds);
    print_rows(&b);
    qd_arena_free(b.arena);
    return EXIT_SUCCESS;
}
