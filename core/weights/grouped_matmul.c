#include "core/weights/grouped_matmul.h"

#include <string.h>

#include "core/arena.h"
#include "core/split.h"
#include "quantd/quantize.h"

/* Each task widens its weights again for the float product, so it needs many rows. This many fill whole register
 * tiles. */
enum { TASK_ROWS = 264 };

static size_t padded(size_t depth)
{
    return qd_divide_up(depth, QD_GROUP_STEP) * QD_GROUP_STEP;
}

/* The members of a kernel's argument that follow from the weights' shape. */
static qd_grouped layout_of(const qd_grouped_weights *weights)
{
    const size_t groups = qd_divide_up(weights->depth, weights->group_size);
    return (qd_grouped){.groups = groups,
                        .group_depth = padded(weights->group_size),
                        .last_depth = padded(weights->depth - (groups - 1) * weights->group_size),
                        .bits = weights->dtype.bits <= 4 ? 4 : 8};
}

static size_t group_length(const qd_grouped_weights *weights, size_t group)
{
    return qd_min_size(weights->group_size, weights->depth - group * weights->group_size);
}

static size_t wide_panel_size(const qd_grouped *layout)
{
    return layout->groups * qd_block_bytes(layout->group_depth, layout->bits);
}

size_t qd_grouped_size(const qd_grouped_weights *weights)
{
    const qd_grouped layout = layout_of(weights);
    return qd_divide_up(weights->columns, QD_WIDE_COLUMNS) * wide_panel_size(&layout);
}

qd_status qd_grouped_reserve(qd_arena *arena, qd_grouped_weights *weights, qd_error *err)
{
    weights->blocks = QD_TRY_NEW(qd_arena_zeroed(arena, qd_grouped_size(weights), 1, err));
    return QD_OK;
}

/* A quad of codes from each of the columns that are set together, as they lie in a line. */
typedef uint32_t quads __attribute__((vector_size(QD_COLUMNS_AT_ONCE * QD_QUAD_DEPTH)));

/* Writes QD_GROUP_STEP codes of each column, from index `k`, to one line, or at 8 bits to two. An exclusive or with
 * `flip`, the top bit of a signed code, raises it by half its range. */
static inline void pack_step(unsigned bits, uint8_t flip, const uint8_t *const codes[QD_COLUMNS_AT_ONCE], size_t k,
                             uint8_t *line)
{
    typedef uint64_t two_steps __attribute__((vector_size(sizeof(quads))));
    uint64_t steps[QD_COLUMNS_AT_ONCE];
    for (size_t i = 0; i < QD_COLUMNS_AT_ONCE; i++)
        memcpy(&steps[i], codes[i] + k, sizeof *steps);
    const quads left = (quads)(two_steps){steps[0], steps[1]}, right = (quads)(two_steps){steps[2], steps[3]};
    quads first = (quads){left[0], left[2], right[0], right[2]} ^ flip * 0x01010101U;
    const quads second = (quads){left[1], left[3], right[1], right[3]} ^ flip * 0x01010101U;
    if (bits == 4)
        first = (first & 0x0f0f0f0f) | (second & 0x0f0f0f0f) << 4;
    else
        memcpy(line + QD_LINE_BYTES, &second, sizeof second);
    memcpy(line, &first, sizeof first);
}

void qd_grouped_set_columns(qd_grouped_weights *weights, size_t first, const void *codes, const float *scales,
                            const void *zero_points)
{
    const qd_grouped layout = layout_of(weights);
    const unsigned bits = layout.bits;
    const uint8_t flip = (uint8_t)(weights->dtype.kind == QD_DTYPE_INT ? 1U << (bits - 1) : 0);
    const size_t lane = first % QD_WIDE_COLUMNS, step_bytes = bits == 4 ? QD_LINE_BYTES : 2 * QD_LINE_BYTES;
    uint8_t *panel = weights->blocks + first / QD_WIDE_COLUMNS * wide_panel_size(&layout);
    /* The matrix's last column fills the places after it, whose results nobody reads. */
    size_t columns[QD_COLUMNS_AT_ONCE];
    const uint8_t *from[QD_COLUMNS_AT_ONCE];
    for (size_t i = 0; i < QD_COLUMNS_AT_ONCE; i++) {
        columns[i] = qd_min_size(i, weights->columns - 1 - first);
        from[i] = (const uint8_t *)codes + columns[i] * weights->depth;
    }
    for (size_t group = 0; group < layout.groups; group++) {
        qd_weight_block *block = (void *)(panel + group * qd_block_bytes(layout.group_depth, bits));
        const uint8_t *zeros = (const uint8_t *)zero_points + group;
        for (size_t i = 0; i < QD_COLUMNS_AT_ONCE; i++) {
            block->scales[lane + i] = scales[columns[i] * layout.groups + group];
            block->zero_points[lane + i] = (uint8_t)((zeros[columns[i] * layout.groups] ^ flip) & ((1U << bits) - 1));
        }

        size_t k = group * weights->group_size;
        const size_t end = k + group_length(weights, group);
        uint8_t *line = block->lines + lane * QD_QUAD_DEPTH;
        for (; k + QD_GROUP_STEP <= end; k += QD_GROUP_STEP, line += step_bytes)
            pack_step(bits, flip, from, k, line);
        if (k < end) {
            uint8_t room[QD_COLUMNS_AT_ONCE][QD_GROUP_STEP];
            const uint8_t *last[QD_COLUMNS_AT_ONCE];
            for (size_t i = 0; i < QD_COLUMNS_AT_ONCE; i++)
                last[i] =
                    memcpy(memset(room[i], zeros[columns[i] * layout.groups], QD_GROUP_STEP), from[i] + k, end - k);
            pack_step(bits, flip, last, 0, line);
        }
    }
}

size_t qd_grouped_most_rows(const qd_grouped_weights *weights)
{
    enum { COPY_BYTES = 16 << 20 };
    const qd_grouped layout = layout_of(weights);
    return qd_divide_up(COPY_BYTES, layout.groups * layout.group_depth * sizeof(float));
}

typedef struct grouped_job {
    void (*kernel)(const qd_grouped *product, float *totals);
    const qd_grouped_weights *weights;
    qd_grouped whole;  /* All the rows, and no blocks. */
    size_t input_size; /* The bytes of one input. */
    float *output;
    size_t stride;
} grouped_job;

/* Copies the input into the order in which the kernels read it. */
static qd_status arrange_input(qd_arena *arena, const qd_tensor *input, grouped_job *job, qd_error *err)
{
    const qd_grouped_weights *weights = job->weights;
    const size_t rows = input->shape.dims[0], size = qd_element_size(input->element);
    const size_t groups = job->whole.groups, room = job->whole.group_depth * size;
    uint8_t *arranged = QD_TRY_NEW(qd_arena_alloc(arena, rows * groups, room, err));
    const uint8_t *from = input->data;
    for (size_t row = 0; row < rows; row++) {
        for (size_t group = 0; group < groups; group++) {
            const size_t taken = group_length(weights, group) * size;
            uint8_t *to = memcpy(arranged + (group * rows + row) * room, from, taken);
            memset(to + taken, 0, room - taken);
            from += taken;
        }
    }
    job->whole.input = arranged;
    job->whole.all_rows = rows;
    job->input_size = size;
    return QD_OK;
}

/* `scales` is [rows, groups], and the codes have been arranged. */
static qd_status describe_groups(qd_arena *arena, const float *scales, qd_grouped *whole, qd_error *err)
{
    qd_input_group *out = QD_TRY_NEW(qd_arena_alloc(arena, whole->groups * whole->all_rows, sizeof *out, err));
    whole->input_groups = out;
    const int8_t *codes = whole->input;
    for (size_t group = 0; group < whole->groups; group++) {
        for (size_t row = 0; row < whole->all_rows; row++, codes += whole->group_depth) {
            int32_t sum = 0;
            for (size_t k = 0; k < whole->group_depth; k++)
                sum += codes[k];
            *out++ = (qd_input_group){scales[row * whole->groups + group], sum};
        }
    }
    return QD_OK;
}

/* Tasks are numbered along the columns first, so that consecutive ones use the same rows while those are in cache. */
static void multiply_panel(void *argument, size_t index)
{
    const grouped_job *job = argument;
    qd_grouped product = job->whole;
    const size_t panels = qd_divide_up(job->weights->columns, QD_WIDE_COLUMNS);
    const size_t first_row = index / panels * TASK_ROWS, panel = index % panels;
    product.rows = qd_min_size(TASK_ROWS, product.all_rows - first_row);
    product.blocks = job->weights->blocks + panel * wide_panel_size(&product);
    product.input = (const uint8_t *)product.input + first_row * product.group_depth * job->input_size;
    if (product.input_groups)
        product.input_groups += first_row;

    _Alignas(64) float totals[TASK_ROWS * QD_WIDE_COLUMNS];
    job->kernel(&product, memset(totals, 0, product.rows * QD_WIDE_COLUMNS * sizeof *totals));
    const size_t first_column = panel * QD_WIDE_COLUMNS;
    const size_t columns = qd_min_size(QD_WIDE_COLUMNS, job->weights->columns - first_column);
    for (size_t row = 0; row < product.rows; row++)
        memcpy(job->output + (first_row + row) * job->stride + first_column, totals + row * QD_WIDE_COLUMNS,
               columns * sizeof *totals);
}

static void run_grouped_job(const qd_context *context, grouped_job *job)
{
    const size_t rows = job->whole.all_rows, columns = job->weights->columns;
    qd_run_parts(qd_workers_for_product(context, rows, columns, job->weights->depth),
                 qd_divide_up(rows, TASK_ROWS) * qd_divide_up(columns, QD_WIDE_COLUMNS), multiply_panel, job);
}

qd_status qd_grouped_integer_product(const qd_context *context, const qd_tensor *input,
                                     const qd_grouped_weights *weights, float *output, size_t stride, qd_error *err)
{
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(context->arena, err));
    qd_scheme scheme = qd_scheme_default((qd_dtype){QD_DTYPE_INT, 8}, QD_ONNX);
    scheme.narrow_range = true;
    scheme.block_size = weights->group_size;
    qd_quantized quantized;
    QD_TRY(qd_quantize(&(qd_context){context->kernels, scratch, context->workers}, input, &scheme, &(qd_range){0}, NULL,
                       &quantized, err));

    grouped_job job = {context->kernels->grouped_ints, weights, layout_of(weights), .output = output, .stride = stride};
    QD_TRY(arrange_input(scratch, &quantized.values, &job, err));
    QD_TRY(describe_groups(scratch, quantized.scale.data, &job.whole, err));
    run_grouped_job(context, &job);
    return QD_OK;
}

qd_status qd_grouped_float_product(const qd_context *context, const qd_tensor *input, const qd_grouped_weights *weights,
                                   float *output, size_t stride, qd_error *err)
{
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(context->arena, err));
    grouped_job job = {context->kernels->grouped_floats, weights, layout_of(weights), .output = output,
                       .stride = stride};
    QD_TRY(arrange_input(scratch, input, &job, err));
    run_grouped_job(context, &job);
    return QD_OK;
}
