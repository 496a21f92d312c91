/* Rows are independent, so a thread takes a band of them at a time. It holds the band transposed, with one line for
 * each position of the factor, so that the kernels round one input's weights for all of the band's rows at once.
 *
 * The positions are visited from the last to the first. Before one is rounded, the errors at the later ones are carried
 * over to it through L. With X for the errors and C for what is carried, the output's squared error is the sum of
 * D (X + C)^2 over the positions, less what the damping added. The same sum for the weights themselves gives the
 * output's squared size. So each line holds the errors and then the weights, and one product carries both. */
#include "core/solver/solve.h"

#include <cblas.h>
#include <math.h>
#include <string.h>

#include "core/convert.h"
#include "core/schemes/block_scales.h"
#include "core/schemes/extremes.h"
#include "core/schemes/scale.h"
#include "core/solver/scale_search.h"
#include "core/split.h"

enum {
    BAND_ROWS = 256, /* Fixed, so that no float sum's order depends on the number of threads. */
    PANEL_ROWS = QD_SHORT_ROW,
    /* A run is this many positions. Errors are carried one position at a time within a run, and out of it by a matrix
     * product. */
    RUN = 32,
    READ_AT_ONCE = 128,
    STORED_AT_ONCE = 64, /* So many codes fill a cache line. */
    MOST_BITS = 8,
};

/* One thread's memory. Each array but the last two has a line for each position. */
typedef struct band_room {
    float *lines;   /* The errors X, and in the second half of each line the weights. */
    float *carried; /* -C, for both halves. Until the rounding begins, it serves as scratch space. */
    uint8_t *codes;
    float *scales, *zero_points; /* A line for each group of a row. */
} band_room;

typedef struct band_result {
    qd_report report;
    qd_output_error output;
    bool has_overflowed;
} band_result;

struct qd_solver_room {
    size_t threads;
    band_room *bands;
    band_result *results; /* One for each band of a matrix. */
    float *importance;    /* Indexed by input. */
    uint32_t *positions;  /* Indexed by input. */
};

typedef struct sweep {
    const qd_solver_job *job;
    /* The dequantized weights, if their error is only being measured. If this is NULL, codes are being chosen, and the
     * members below up to `out` are set. */
    const float *restored;
    qd_scale_search search;
    size_t group_length, groups; /* Of one row. */
    /* If not 0, this many rows share each scale, and `out` has the scales before the sweep begins. */
    size_t shared_rows;
    const qd_quantized *out;
    _Atomic size_t next_band;
} sweep;

typedef struct band {
    const sweep *work;
    const qd_kernels *kernels;
    const qd_factor *factor;
    band_room room;
    size_t first, rows;
    size_t lanes; /* `rows`, padded with rows of zeros to a multiple of PANEL_ROWS. A line has twice as many floats. */
    band_result *result;
} band;

/* Whether a scale covers a tile or the whole matrix, and not a row or a part of one. */
static bool spans_rows(const qd_quant_format *format)
{
    return format->scheme.axis_count == 0 && format->scheme.block_size == 0;
}

qd_status qd_check_solvable(const qd_quant_format *format, bool signed_scales, const qd_shape *shape, qd_error *err)
{
    const qd_scheme *scheme = &format->scheme;
    QD_TRY(qd_format_check_scaled(format, err));
    if (shape->rank != 2 || qd_shape_count(shape) == 0)
        return qd_fail(err, QD_INVALID, "input", "has shape %s, and gptq solves a matrix of [outputs, inputs]",
                       qd_shape_text(shape).text);
    if (scheme->dtype.bits > MOST_BITS)
        return qd_fail(err, QD_INVALID, "dtype", "gptq takes codes of up to %d bits; round %s with method=max",
                       MOST_BITS, qd_dtype_name(scheme->dtype));
    if (qd_scheme_refuses_negatives(scheme))
        return qd_fail(err, QD_INVALID, "unsigned", "gptq needs codes on both sides of 0; use a signed dtype");
    if (!scheme->symmetric && qd_dtype_is_float(scheme->dtype))
        return qd_fail(err, QD_INVALID, "symmetric", "%s has no zero point; leave this out",
                       qd_dtype_name(scheme->dtype));
    const qd_scheme wanted = {.axis_count = 1, .axes = {scheme->block_size != 0}};
    if (spans_rows(format) ? scheme->dtype.kind != QD_DTYPE_FLOAT8_E4M3FN
                           : scheme->axis_count != 0 && !qd_same_axes(scheme, &wanted, 2))
        return qd_fail(err, QD_INVALID, qd_format_has_tiles(format) ? "block_size" : "axis",
                       "gptq gives a scale to each row, or to each block of a row, and only float8_e4m3fn may share "
                       "one among rows; use axis=0, or block_size alone");
    if (signed_scales && !qd_gains_from_signed_scales(scheme))
        return qd_fail(err, QD_INVALID, "signed_scales",
                       "gain only for a symmetric int dtype without narrow_range; leave this out");
    return QD_OK;
}

double qd_solve_operations(const qd_shape *shape)
{
    return 2 * (double)qd_shape_count(shape) * (double)shape->dims[1];
}

static size_t group_length_of(const qd_quant_format *format, size_t inputs)
{
    const qd_shape *tile = &format->blocks.tile;
    const size_t length = tile->rank > 0 ? tile->dims[tile->rank - 1] : format->scheme.block_size;
    return length != 0 ? qd_min_size(length, inputs) : inputs;
}

static size_t lanes_for(size_t rows)
{
    return qd_divide_up(qd_min_size(rows, BAND_ROWS), PANEL_ROWS) * PANEL_ROWS;
}

qd_status qd_solver_room_new(const qd_context *context, const qd_shape *largest, const qd_quant_format *format,
                             qd_solver_room **out, qd_error *err)
{
    qd_arena *arena = context->arena;
    const size_t inputs = largest->dims[1], lanes = lanes_for(largest->dims[0]);
    const size_t bands = qd_divide_up(largest->dims[0], BAND_ROWS);
    const size_t groups = format ? qd_divide_up(inputs, group_length_of(format, inputs)) : 0;
    const size_t threads = qd_min_size(bands, context->workers ? qd_max_size(1, context->workers->threads) : 1);
    qd_solver_room *room = *out = QD_TRY_NEW(qd_arena_alloc(arena, 1, sizeof *room, err));
    room->bands = QD_TRY_NEW(qd_arena_alloc(arena, threads, sizeof *room->bands, err));
    room->results = QD_TRY_NEW(qd_arena_alloc(arena, bands, sizeof *room->results, err));
    room->importance = QD_TRY_NEW(qd_arena_alloc(arena, inputs, sizeof *room->importance, err));
    room->positions = QD_TRY_NEW(qd_arena_alloc(arena, inputs, sizeof *room->positions, err));
    room->threads = threads;
    for (band_room *own = room->bands; own < room->bands + threads; own++) {
        own->lines = QD_TRY_NEW(qd_arena_alloc(arena, inputs * 2 * lanes, sizeof(float), err));
        own->carried = QD_TRY_NEW(qd_arena_alloc(arena, inputs * 2 * lanes, sizeof(float), err));
        own->codes = QD_TRY_NEW(qd_arena_alloc(arena, format ? inputs * lanes : 0, 1, err));
        own->scales = QD_TRY_NEW(qd_arena_alloc(arena, groups * lanes, sizeof(float), err));
        own->zero_points = QD_TRY_NEW(qd_arena_alloc(arena, groups * lanes, sizeof(float), err));
    }
    return QD_OK;
}

qd_status qd_solution_new(qd_arena *arena, const qd_quant_format *format, const qd_shape *shape, qd_solution *out,
                          qd_error *err)
{
    const qd_scheme *scheme = &format->scheme;
    qd_layout layout;
    QD_TRY(qd_format_layout(format, shape, &layout, err));
    const qd_shape groups = layout.group_shape;
    *out = (qd_solution){.quantized = {.scheme = *scheme, .shape = *shape}};
    qd_quantized *quantized = &out->quantized;
    QD_TRY_NEW(qd_tensor_new(arena, qd_dtype_element(scheme->dtype), shape, &quantized->values, err));
    QD_TRY_NEW(qd_tensor_new(arena, QD_F32, &groups, &quantized->scale, err));
    QD_TRY_NEW(qd_tensor_new(arena, qd_dtype_zero_point_element(scheme->dtype), &groups, &quantized->zero_point, err));
    return QD_OK;
}

static float *line_at(const band *own, float *lines, size_t position)
{
    return lines + position * 2 * own->lanes;
}

/* Gives up to PANEL_ROWS of the band's rows, from row `lane` on, transposed into a "panel": PANEL_ROWS floats for each
 * input, in the inputs' own order. Missing rows are zeros. */
static const float *read_panel(const band *own, qd_element element, const void *matrix, size_t lane)
{
    const size_t inputs = own->factor->lower.size, rows = qd_min_size(PANEL_ROWS, own->rows - lane);
    float *panel = own->room.carried;
    const float *floats = qd_floats_at(own->kernels, element, matrix, (own->first + lane) * inputs, rows * inputs,
                                       panel + inputs * PANEL_ROWS);
    if (rows < PANEL_ROWS)
        memset(panel, 0, inputs * PANEL_ROWS * sizeof *panel);
    /* A short stretch of each row at a time, so that the part of the panel that is being filled stays in the cache. */
    for (size_t start = 0; start < inputs; start += READ_AT_ONCE)
        for (size_t row = 0; row < rows; row++)
            for (size_t input = start; input < qd_min_size(start + READ_AT_ONCE, inputs); input++)
                panel[input * PANEL_ROWS + row] = floats[row * inputs + input];
    return panel;
}

static bool search_panel(const band *own, const float *panel, size_t lane)
{
    const sweep *work = own->work;
    for (size_t group = 0, start = 0; group < work->groups; group++, start += work->group_length) {
        const size_t length = qd_min_size(work->group_length, own->factor->lower.size - start);
        const size_t at = group * own->lanes + lane;
        if (!qd_search_scales(own->kernels, &work->search, length, panel + start * PANEL_ROWS,
                              work->job->room->importance + start, own->room.scales + at, own->room.zero_points + at))
            return false;
    }
    return true;
}

static void copy_shared_scales(const band *own)
{
    const sweep *work = own->work;
    const float *scales = work->out->scale.data;
    for (size_t lane = 0; lane < own->lanes; lane++) {
        const size_t first = (own->first + qd_min_size(lane, own->rows - 1)) / work->shared_rows * work->groups;
        for (size_t group = 0; group < work->groups; group++)
            own->room.scales[group * own->lanes + lane] = scales[first + group];
    }
}

/* Puts the weights in the lines. Then it either chooses the scales, or puts in the errors of the given codes. */
static bool load_band(const band *own)
{
    const qd_solver_job *job = own->work->job;
    const size_t inputs = own->factor->lower.size;
    for (size_t lane = 0; lane < own->lanes; lane += PANEL_ROWS) {
        const float *panel = read_panel(own, job->weights->element, job->weights->data, lane);
        for (size_t input = 0; input < inputs; input++)
            memcpy(line_at(own, own->room.lines, job->room->positions[input]) + own->lanes + lane,
                   panel + input * PANEL_ROWS, PANEL_ROWS * sizeof *panel);
        if (!own->work->restored) {
            if (!own->work->shared_rows && !search_panel(own, panel, lane))
                return false;
            continue;
        }
        panel = read_panel(own, QD_F32, own->work->restored, lane);
        for (size_t input = 0; input < inputs; input++) {
            float *errors = line_at(own, own->room.lines, job->room->positions[input]) + lane;
            for (size_t row = 0; row < PANEL_ROWS; row++)
                errors[row] = errors[own->lanes + row] - panel[input * PANEL_ROWS + row];
        }
    }
    if (own->work->shared_rows)
        copy_shared_scales(own);
    memset(own->room.carried, 0, inputs * 2 * own->lanes * sizeof(float));
    return true;
}

/* Rounds the weights at one position, each moved by what was carried to it, and notes their errors. */
static bool round_line(const band *own, size_t position)
{
    float *errors = line_at(own, own->room.lines, position);
    const float *weights = errors + own->lanes, *carried = line_at(own, own->room.carried, position);
    float targets[BAND_ROWS], restored[BAND_ROWS];
    for (size_t lane = 0; lane < own->lanes; lane++)
        targets[lane] = weights[lane] - carried[lane];

    const size_t group = own->factor->inputs[position] / own->work->group_length;
    qd_plan plan = own->work->search.codes;
    plan.factor = plan.step = own->room.scales + group * own->lanes;
    plan.divide_by_factor = true;
    if (plan.rounding != QD_ROUND_TO_FORMAT)
        plan.after = plan.zero = own->room.zero_points + group * own->lanes;
    const qd_patch patch = {.rows = 1, .length = own->lanes, .strided = true};
    if (!own->kernels->quantize(&plan, &patch, targets, own->room.codes + position * own->lanes) ||
        !own->kernels->fake_quantize(&plan, &patch, targets, restored, &own->result->report.clipped))
        return false;
    own->kernels->measure(own->lanes, weights, restored, &own->result->report);
    for (size_t lane = 0; lane < own->lanes; lane++)
        errors[lane] = weights[lane] - restored[lane];
    return true;
}

/* What one position adds to the output's squared error if `lane` is 0, or to the output's squared size if `lane` is
 * `own->lanes`, where the weights' half of the line starts. */
static double share_of_output(const band *own, size_t position, size_t lane)
{
    qd_report sums = {0};
    own->kernels->measure(own->lanes, line_at(own, own->room.lines, position) + lane,
                          line_at(own, own->room.carried, position) + lane, &sums);
    return own->factor->importance[position] * sums.noise - own->factor->added[position] * sums.signal;
}

/* Carries the lines from `first` to `end`, all in `strip`, over to the positions from `to` to `to_end`. */
static void carry(const band *own, const qd_strip *strip, size_t first, size_t end, size_t to, size_t to_end)
{
    if (first == end || to == to_end)
        return;
    const int width = 2 * (int)own->lanes;
    const float *lower = strip->data + (first - strip->first) * (size_t)strip->stride + to;
    const float *lines = line_at(own, own->room.lines, first);
    float *carried = line_at(own, own->room.carried, to);
    if (to_end - to == 1)
        cblas_sgemv(CblasRowMajor, CblasTrans, (int)(end - first), width, -1, lines, width, lower, strip->stride, 1,
                    carried, 1);
    else
        cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, (int)(to_end - to), width, (int)(end - first), -1, lower,
                    strip->stride, lines, width, 1, carried, width);
}

/* The products have pushed a line out of the cache by the time that it is rounded. */
static void fetch_line_early(const band *own, size_t position)
{
    enum { FLOATS_IN_CACHE_LINE = 16 };
    for (size_t lane = 0; lane < 2 * own->lanes; lane += FLOATS_IN_CACHE_LINE)
        __builtin_prefetch(line_at(own, own->room.lines, position) + lane);
}

static bool sweep_strip(const band *own, const qd_strip *strip)
{
    const size_t strip_end = strip->first + (size_t)strip->rows;
    for (size_t end = strip_end; end > strip->first;) {
        const size_t first = (end - 1) / RUN * RUN;
        for (size_t position = end; position-- > first;) {
            fetch_line_early(own, position - (position > 0));
            carry(own, strip, position + 1, end, position, position + 1);
            if (!own->work->restored && !round_line(own, position))
                return false;
            own->result->output.noise += share_of_output(own, position, 0);
            own->result->output.signal += share_of_output(own, position, own->lanes);
        }
        carry(own, strip, first, end, strip->first, first);
        end = first;
    }
    carry(own, strip, strip->first, strip_end, 0, strip->first);
    return true;
}

static void store_band(const band *own)
{
    const sweep *work = own->work;
    const size_t inputs = own->factor->lower.size;
    uint8_t *codes = (uint8_t *)work->out->values.data + own->first * inputs;
    /* The lines of some inputs are gathered first. Transposing from there keeps both sides in the nearest cache. */
    uint8_t gathered[STORED_AT_ONCE][BAND_ROWS];
    for (size_t start = 0; start < inputs; start += STORED_AT_ONCE) {
        const size_t count = qd_min_size(STORED_AT_ONCE, inputs - start);
        for (size_t i = 0; i < count; i++)
            memcpy(gathered[i], own->room.codes + work->job->room->positions[start + i] * own->lanes, own->lanes);
        for (size_t row = 0; row < own->rows; row++)
            for (size_t i = 0; i < count; i++)
                codes[row * inputs + start + i] = gathered[i][row];
    }
    for (size_t row = 0; !work->shared_rows && row < own->rows; row++) {
        for (size_t group = 0; group < work->groups; group++) {
            const size_t from = group * own->lanes + row, to = (own->first + row) * work->groups + group;
            ((float *)work->out->scale.data)[to] =
                work->search.is_block_scaled ? qd_block_scale_near(work->search.format, own->room.scales[from])
                                             : own->room.scales[from];
            ((uint8_t *)work->out->zero_point.data)[to] = (uint8_t)(int)own->room.zero_points[from];
        }
    }
}

/* Returns false on overflow, or when the work is stopped. */
static bool sweep_band(const band *own)
{
    const qd_monitor *monitor = own->work->job->monitor;
    if (!qd_advance(monitor, 0) || !load_band(own))
        return false;
    for (size_t index = qd_strip_count(own->factor->lower.size); index-- > 0;) {
        const qd_strip strip = qd_triangle_strip(&own->factor->lower, index);
        const double operations = 2.0 * (double)own->rows * strip.rows * (2.0 * (double)strip.first + strip.rows);
        if (!sweep_strip(own, &strip) || !qd_advance(monitor, operations))
            return false;
    }
    if (!own->work->restored)
        store_band(own);
    return true;
}

static void sweep_bands(void *argument, size_t thread)
{
    sweep *work = argument;
    const qd_solver_job *job = work->job;
    const size_t rows = job->weights->shape.dims[0];
    for (size_t index = work->next_band++; index * BAND_ROWS < rows; index = work->next_band++) {
        const size_t first = index * BAND_ROWS;
        band_result result = {0};
        result.has_overflowed =
            !sweep_band(&(band){work, job->context->kernels, job->factor, job->room->bands[thread], first,
                                qd_min_size(BAND_ROWS, rows - first), lanes_for(rows - first), &result});
        job->room->results[index] = result;
    }
}

static qd_status run_sweep(sweep *work, qd_report *report, qd_output_error *output, qd_error *err)
{
    const qd_solver_job *job = work->job;
    const qd_factor *factor = job->factor;
    for (size_t position = 0; position < factor->lower.size; position++) {
        job->room->positions[factor->inputs[position]] = (uint32_t)position;
        /* An input that was always 0 during calibration may not be 0 in use, so it gets the median's importance. With
         * almost none, the search for scales would clip its weight freely. */
        job->room->importance[factor->inputs[position]] =
            position < factor->dead ? factor->median : factor->importance[position];
    }
    qd_run_parts(job->context->workers, job->room->threads, sweep_bands, work);
    QD_TRY(qd_check_not_stopped(job->monitor, err));

    bool has_overflowed = false;
    *report = (qd_report){.count = qd_tensor_count(job->weights)};
    *output = (qd_output_error){0};
    for (size_t index = 0; index * BAND_ROWS < job->weights->shape.dims[0]; index++) {
        const band_result *result = &job->room->results[index];
        has_overflowed |= result->has_overflowed;
        qd_report_merge(report, &result->report);
        output->signal += result->output.signal * factor->unit;
        output->noise += result->output.noise * factor->unit;
    }
    if (has_overflowed || !isfinite(output->signal + output->noise))
        return qd_fail(err, QD_NOT_FINITE, "input",
                       "is so large that a scale or a sum overflows; choose scale_dtype=float32, or scale it down");
    /* Both sums have had the damping's part subtracted, so rounding can take them below 0 where the true value is 0. */
    *output = (qd_output_error){fmax(output->signal, 0), fmax(output->noise, 0)};
    return QD_OK;
}

/* A group that spans rows gets the scale that rounding would give it. Its codes are 8-bit floats, which are equally
 * precise under any scale that clips nothing, so a search among thousands of weights would gain next to nothing. */
static qd_status choose_shared_scales(sweep *work, const qd_quant_format *format, qd_error *err)
{
    const qd_solver_job *job = work->job;
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(job->context->arena, err));
    const qd_context context = {job->context->kernels, scratch, job->context->workers};
    qd_layout layout;
    qd_extremes range;
    qd_scaling scaling;
    QD_TRY(qd_format_layout(format, &job->weights->shape, &layout, err));
    QD_TRY(qd_extremes_of(&context, &layout, job->weights, "input", &range, err));
    QD_TRY(qd_scaling_for_format(scratch, format, layout.groups, range.min, range.max, &scaling, err));
    memcpy((void *)work->out->scale.data, scaling.scale, layout.groups * sizeof(float));
    memset((void *)work->out->zero_point.data, 0, layout.groups);
    work->shared_rows = layout.blocks[0];
    return QD_OK;
}

qd_status qd_solve(const qd_solver_job *job, const qd_quant_format *format, bool signed_scales, qd_solution *out,
                   qd_error *err)
{
    const size_t inputs = job->factor->lower.size, group_length = group_length_of(format, inputs);
    sweep work = {
        .job = job,
        .search = qd_scale_search_for(format, signed_scales, group_length),
        .group_length = group_length,
        .groups = qd_divide_up(inputs, group_length),
        .out = &out->quantized,
    };
    if (spans_rows(format))
        QD_TRY(choose_shared_scales(&work, format, err));
    return run_sweep(&work, &out->report, &out->output, err);
}

qd_status qd_measure_output_error(const qd_solver_job *job, const float *restored, qd_output_error *out, qd_error *err)
{
    qd_report unused;
    return run_sweep(&(sweep){.job = job, .restored = restored}, &unused, out, err);
}
