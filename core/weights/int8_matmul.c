#include "core/weights/int8_matmul.h"

#include <string.h>

#include "core/arena.h"
#include "core/split.h"
#include "quantd/quantize.h"

enum { TASK_ROWS = QD_MATMUL_MAX_ROWS, TASK_COLUMNS = 16 * QD_PANEL_COLUMNS };

static size_t panel_size(size_t depth)
{
    return qd_divide_up(depth, QD_QUAD_DEPTH) * QD_QUAD_BYTES;
}

static size_t sums_size(size_t depth)
{
    return qd_divide_up(depth, QD_MATMUL_MAX_DEPTH) * QD_PANEL_COLUMNS * sizeof(int32_t);
}

size_t qd_panels_size(size_t columns, size_t depth)
{
    return qd_divide_up(columns, QD_PANEL_COLUMNS) * (panel_size(depth) + sums_size(depth)) +
           columns * (sizeof(float) + sizeof(int8_t));
}

/* The columns' sums of codes for the stretch of the depth that begins at `start`. */
static int32_t *code_sums_from(const qd_panels *panels, size_t start)
{
    const size_t width = qd_divide_up(panels->columns, QD_PANEL_COLUMNS) * QD_PANEL_COLUMNS;
    return panels->code_sums + start / QD_MATMUL_MAX_DEPTH * width;
}

qd_status qd_panels_new(qd_arena *arena, size_t columns, size_t depth, qd_panels *out, qd_error *err)
{
    *out = (qd_panels){.columns = columns, .depth = depth};
    out->codes = qd_arena_zeroed(arena, qd_divide_up(columns, QD_PANEL_COLUMNS), panel_size(depth), err);
    out->code_sums = qd_arena_zeroed(arena, qd_divide_up(columns, QD_PANEL_COLUMNS), sums_size(depth), err);
    out->scales = qd_arena_alloc(arena, columns, sizeof(*out->scales), err);
    out->zero_points = qd_arena_alloc(arena, columns, sizeof(*out->zero_points), err);
    return out->codes && out->code_sums && out->scales && out->zero_points ? QD_OK : qd_failure(err);
}

/* The sum of the bytes, each after an exclusive or with `flip`; 0x80 turns an int8 code into code + 128. Runs of 256
 * are summed in 16 bits, which cannot overflow and which the compiler vectorizes well. */
static int64_t sum_bytes(size_t n, const uint8_t *bytes, uint8_t flip)
{
    int64_t sum = 0;
    for (size_t start = 0; start < n; start += 256) {
        const size_t end = qd_min_size(n, start + 256);
        uint16_t run = 0;
        for (size_t i = start; i < end; i++)
            run = (uint16_t)(run + (bytes[i] ^ flip));
        sum += run;
    }
    return sum;
}

void qd_panels_set_column(qd_panels *panels, size_t column, const int8_t *codes, float scale, int8_t zero_point)
{
    const size_t depth = panels->depth, quads = depth / QD_QUAD_DEPTH;
    int8_t *out =
        panels->codes + column / QD_PANEL_COLUMNS * panel_size(depth) + column % QD_PANEL_COLUMNS * QD_QUAD_DEPTH;
    for (size_t quad = 0; quad < quads; quad++)
        memcpy(out + quad * QD_QUAD_BYTES, codes + quad * QD_QUAD_DEPTH, QD_QUAD_DEPTH);
    for (size_t k = quads * QD_QUAD_DEPTH; k < depth; k++)
        out[quads * QD_QUAD_BYTES + k % QD_QUAD_DEPTH] = codes[k];
    for (size_t start = 0; start < depth; start += QD_MATMUL_MAX_DEPTH) {
        const size_t n = qd_min_size(QD_MATMUL_MAX_DEPTH, depth - start);
        code_sums_from(panels, start)[column] =
            (int32_t)(sum_bytes(n, (const uint8_t *)codes + start, 0x80) - 128 * (int64_t)n);
    }
    panels->scales[column] = scale;
    panels->zero_points[column] = zero_point;
}

qd_status qd_quantize_activations(const qd_context *context, const qd_tensor *input, bool per_row, qd_activations *out,
                                  qd_error *err)
{
    qd_scheme scheme = qd_scheme_default((qd_dtype){QD_DTYPE_UINT, 8}, QD_ONNX);
    scheme.symmetric = per_row;
    scheme.axis_count = per_row ? 1 : 0;
    qd_quantized quantized;
    QD_TRY(qd_quantize(context, input, &scheme, &(qd_range){0}, NULL, &quantized, err));

    const size_t rows = input->shape.dims[0], depth = input->shape.dims[1];
    float *scales = QD_TRY_NEW(qd_arena_alloc(context->arena, rows, sizeof(*scales), err));
    uint8_t *zero_points = QD_TRY_NEW(qd_arena_alloc(context->arena, rows, sizeof(*zero_points), err));
    int64_t *code_sums = QD_TRY_NEW(qd_arena_alloc(context->arena, rows, sizeof(*code_sums), err));
    const uint8_t *codes = quantized.values.data;
    for (size_t row = 0; row < rows; row++) {
        scales[row] = ((const float *)quantized.scale.data)[per_row ? row : 0];
        zero_points[row] = ((const uint8_t *)quantized.zero_point.data)[per_row ? row : 0];
        code_sums[row] = sum_bytes(depth, codes + row * depth, 0);
    }
    *out = (qd_activations){rows, depth, codes, scales, zero_points, code_sums};
    return QD_OK;
}

/* One matrix product. Exactly one of `sums` and `output` is set, and receives the result. */
typedef struct product_job {
    const qd_matmul_kernel *kernel;
    const qd_activations *activations;
    const qd_panels *weights;
    int64_t *sums;
    float *output;
    size_t stride;
    /* The rows that are being multiplied, and what the kernel has prepared of them. */
    size_t first_row, rows;
    uint8_t *room;
} product_job;

/* The part of the product that one task computes. The sums are doubles, which are exact up to a depth of 2^37,
 * because AVX2 can convert doubles to floats in vectors and cannot convert 64-bit integers. */
typedef struct product_block {
    size_t first_row, rows;
    size_t first_column, columns;
    double sums[TASK_ROWS][TASK_COLUMNS];
} product_block;

/* The activations of the task that begins at `first_row`, in the stretch of the depth that begins at `start`. */
static qd_matmul activations_at(const product_job *job, size_t first_row, size_t start)
{
    const size_t depth = job->weights->depth;
    return (qd_matmul){.rows = qd_min_size(TASK_ROWS, job->activations->rows - first_row),
                       .depth = qd_min_size(QD_MATMUL_MAX_DEPTH, depth - start),
                       .activations = job->activations->codes + first_row * depth + start,
                       .row_stride = depth};
}

/* The room that the kernel needs for one row, over all the stretches before `end`. */
static size_t room_up_to(const product_job *job, size_t end)
{
    const size_t rest = end % QD_MATMUL_MAX_DEPTH;
    return end / QD_MATMUL_MAX_DEPTH * job->kernel->room_for_a_row(QD_MATMUL_MAX_DEPTH) +
           (rest > 0 ? job->kernel->room_for_a_row(rest) : 0);
}

/* Where the kernel keeps what it prepares of the same activations. */
static uint8_t *room_at(const product_job *job, size_t first_row, size_t start)
{
    const size_t rows = qd_min_size(TASK_ROWS, job->activations->rows - first_row);
    return job->room + (first_row - job->first_row) * room_up_to(job, job->weights->depth) +
           rows * room_up_to(job, start);
}

static void prepare_rows(void *argument, size_t index)
{
    const product_job *job = argument;
    const size_t first_row = job->first_row + index * TASK_ROWS;
    for (size_t start = 0; start < job->weights->depth; start += QD_MATMUL_MAX_DEPTH) {
        const qd_matmul product = activations_at(job, first_row, start);
        job->kernel->prepare(&product, room_at(job, first_row, start));
    }
}

/* With activations a, weights w and their zero points za and zw:
 *     sum((a - za) * (w - zw)) = sum(a * w) - za * sum(w) - zw * sum(a - za)
 * This function starts each sum at the last term. */
static void start_sums(const product_job *job, product_block *block)
{
    const int8_t *weight_zeros = job->weights->zero_points + block->first_column;
    for (size_t row = 0; row < block->rows; row++) {
        const int64_t zero = job->activations->zero_points[block->first_row + row];
        const double centred =
            (double)(job->activations->code_sums[block->first_row + row] - zero * (int64_t)job->weights->depth);
        for (size_t column = 0, columns = block->columns; column < columns; column++)
            block->sums[row][column] = -weight_zeros[column] * centred;
    }
}

/* Adds the first two terms of the formula above. The depth is taken in stretches whose sums fit in 32 bits. */
static void add_products(const product_job *job, product_block *block)
{
    const size_t depth = job->weights->depth;
    const int8_t *first_panel = job->weights->codes + block->first_column / QD_PANEL_COLUMNS * panel_size(depth);
    for (size_t start = 0; start < depth; start += QD_MATMUL_MAX_DEPTH) {
        qd_matmul product = activations_at(job, block->first_row, start);
        product.panels = qd_divide_up(block->columns, QD_PANEL_COLUMNS);
        product.panel_stride = panel_size(depth);
        product.weights = first_panel + start * QD_PANEL_COLUMNS;
        product.weight_sums = code_sums_from(job->weights, start) + block->first_column;
        int32_t partial[TASK_ROWS * TASK_COLUMNS];
        job->kernel->multiply(&product, room_at(job, block->first_row, start), partial);
        for (size_t row = 0, columns = block->columns; row < block->rows; row++) {
            const int32_t zero = job->activations->zero_points[block->first_row + row];
            const int32_t *products = partial + row * product.panels * QD_PANEL_COLUMNS;
            for (size_t column = 0; column < columns; column++)
                block->sums[row][column] += products[column] - zero * product.weight_sums[column];
        }
    }
}

static void write_block(const product_job *job, const product_block *block)
{
    const float *weight_scales = job->weights->scales + block->first_column;
    for (size_t row = 0; row < block->rows; row++) {
        const size_t offset = (block->first_row + row) * job->stride + block->first_column;
        if (job->sums) {
            for (size_t column = 0; column < block->columns; column++)
                job->sums[offset + column] = (int64_t)block->sums[row][column];
            continue;
        }
        const float scale = job->activations->scales[block->first_row + row];
        for (size_t column = 0; column < block->columns; column++)
            job->output[offset + column] = (float)block->sums[row][column] * (scale * weight_scales[column]);
    }
}

/* Tasks are numbered down the rows first, so that consecutive ones use the same weights while those are in cache. */
static void multiply_block(void *argument, size_t index)
{
    const product_job *job = argument;
    const size_t row_blocks = qd_divide_up(job->rows, TASK_ROWS);
    product_block block;
    block.first_row = job->first_row + index % row_blocks * TASK_ROWS;
    block.rows = qd_min_size(TASK_ROWS, job->activations->rows - block.first_row);
    block.first_column = index / row_blocks * TASK_COLUMNS;
    block.columns = qd_min_size(TASK_COLUMNS, job->weights->columns - block.first_column);
    start_sums(job, &block);
    add_products(job, &block);
    write_block(job, &block);
}

/* Prepares as many rows at a time as fit in about PREPARED_BYTES, and multiplies them by all the columns. */
static qd_status run_job(const qd_context *context, product_job job, qd_error *err)
{
    enum { PREPARED_BYTES = 8 << 20 };
    const size_t rows = job.activations->rows, columns = job.weights->columns, depth = job.weights->depth;
    const size_t row_room = room_up_to(&job, depth);
    const size_t step = qd_divide_up(PREPARED_BYTES, qd_max_size(row_room, 1) * TASK_ROWS) * TASK_ROWS;
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(context->arena, err));
    job.room = QD_TRY_NEW(qd_arena_alloc(scratch, qd_min_size(step, rows), row_room, err));
    for (; job.first_row < rows; job.first_row += step) {
        job.rows = qd_min_size(step, rows - job.first_row);
        const qd_workers *workers = qd_workers_for_product(context, job.rows, columns, depth);
        const size_t row_blocks = qd_divide_up(job.rows, TASK_ROWS);
        qd_run_parts(workers, row_blocks, prepare_rows, &job);
        qd_run_parts(workers, row_blocks * qd_divide_up(columns, TASK_COLUMNS), multiply_block, &job);
    }
    return QD_OK;
}

qd_activations qd_activation_rows(const qd_activations *all, size_t first, size_t count)
{
    return (qd_activations){count,
                            all->depth,
                            all->codes + first * all->depth,
                            all->scales + first,
                            all->zero_points + first,
                            all->code_sums + first};
}

qd_status qd_integer_sums(const qd_context *context, const qd_activations *activations, const qd_panels *weights,
                          int64_t *sums, qd_error *err)
{
    return run_job(
        context,
        (product_job){context->kernels->matmul, activations, weights, .sums = sums, .stride = weights->columns}, err);
}

qd_status qd_integer_product(const qd_context *context, const qd_activations *activations, const qd_panels *weights,
                             float *output, size_t stride, qd_error *err)
{
    return run_job(context,
                   (product_job){context->kernels->matmul, activations, weights, .output = output, .stride = stride},
                   err);
}
