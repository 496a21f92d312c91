/* Runs a plan over a tensor: in parts for the workers, in tiles for the cache, and in patches for the kernels. */
#include "core/plan.h"

#include <math.h>

#include "core/convert.h"
#include "core/split.h"
#include "core/walk.h"

typedef struct pass pass;

/* One pass over a tensor: quantizing, dequantizing, fake quantizing or a gradient. Each leaves some members unset. */
struct pass {
    const qd_plan_job *job;
    /* Processes `n` elements from index `first` on. Returns false if an input or a result is not finite. */
    bool (*run_tile)(const pass *self, qd_walk *walk, size_t first, size_t n, qd_report *report);
    const qd_tensor *input, *gradients;
    const void *codes_in;
    void *codes_out;
    float *output;
    qd_sum_kind sum_kind;
    double *first_sums, *second_sums;

    /* `run` derives these from the members above. */
    const qd_kernels *kernels;
    qd_plan plan;
    bool needs_tiles;   /* True if `run_tile` uses buffers of QD_TILE elements, so that `n` must not be larger. */
    qd_report *reports; /* One for each part, or NULL. */
};

static const float *tile_of(const pass *self, const qd_tensor *tensor, size_t first, size_t n, float *room)
{
    return qd_floats_at(self->kernels, tensor->element, tensor->data, first, n, room);
}

static bool fake_quantize_floats(const pass *self, qd_walk *walk, size_t first, size_t n, const float *x, float *y,
                                 qd_report *report)
{
    for (size_t at = 0; at < n;) {
        const qd_patch patch = qd_walk_patch(walk, first + at, n - at);
        if (!self->kernels->fake_quantize(walk->plan, &patch, x + at, y + at, report ? &report->clipped : NULL))
            return false;
        at += qd_patch_count(&patch);
    }
    if (report)
        self->kernels->measure(n, x, y, report);
    return true;
}

static bool fake_quantize_tile(const pass *self, qd_walk *walk, size_t first, size_t n, qd_report *report)
{
    float room[QD_TILE];
    const float *x = tile_of(self, self->input, first, n, room);
    return fake_quantize_floats(self, walk, first, n, x, self->output + first, report);
}

static bool quantize_tile(const pass *self, qd_walk *walk, size_t first, size_t n, qd_report *report)
{
    float room[QD_TILE], y[QD_TILE];
    uint8_t unpacked[QD_TILE];
    const float *x = tile_of(self, self->input, first, n, room);
    const unsigned bits = self->plan.packed_bits;
    const size_t size = qd_element_size(self->plan.codes);
    uint8_t *codes = bits ? unpacked : (uint8_t *)self->codes_out + first * size;
    for (size_t at = 0; at < n;) {
        const qd_patch patch = qd_walk_patch(walk, first + at, n - at);
        if (!self->kernels->quantize(walk->plan, &patch, x + at, codes + at * size))
            return false;
        at += qd_patch_count(&patch);
    }
    if (bits)
        self->kernels->pack(bits, n, unpacked, (uint8_t *)self->codes_out + first * bits / 8);
    return !report || fake_quantize_floats(self, walk, first, n, x, y, report);
}

static bool dequantize_tile(const pass *self, qd_walk *walk, size_t first, size_t n, qd_report *report)
{
    (void)report;
    uint8_t unpacked[QD_TILE];
    const unsigned bits = self->plan.packed_bits;
    const size_t size = qd_element_size(self->plan.codes);
    const uint8_t *codes = self->codes_in;
    if (bits) {
        /* `first` starts a byte, except when find_fault steps through single elements. */
        const size_t skipped = first % (8 / bits);
        self->kernels->unpack(bits, self->plan.codes == QD_I8, skipped + n, codes + first * bits / 8, unpacked);
        codes = unpacked + skipped;
    } else {
        codes += first * size;
    }
    for (size_t at = 0; at < n;) {
        const qd_patch patch = qd_walk_patch(walk, first + at, n - at);
        if (!self->kernels->dequantize(walk->plan, &patch, codes + at * size, self->output + first + at))
            return false;
        at += qd_patch_count(&patch);
    }
    return true;
}

static double sum_of(size_t n, const float *terms)
{
    enum { WAYS = 8 }; /* With several partial sums, no addition has to wait for the one before it. */
    double partial[WAYS] = {0}, sum = 0;
    size_t at = 0;
    for (; at + WAYS <= n; at += WAYS) {
        for (size_t way = 0; way < WAYS; way++)
            partial[way] += terms[at + way];
    }
    for (size_t way = 0; at > 0 && way < WAYS; way++)
        sum += partial[way];
    for (; at < n; at++)
        sum += terms[at];
    return sum;
}

static void add_terms(const qd_patch *patch, const float *terms, double *sums)
{
    sums += patch->group;
    for (size_t row = 0; row < patch->rows; row++, terms += patch->length) {
        if (patch->strided) {
            for (size_t column = 0; column < patch->length; column++)
                sums[column] += terms[column];
        } else {
            sums[row] += sum_of(patch->length, terms);
        }
    }
}

static bool gradient_tile(const pass *self, qd_walk *walk, size_t first, size_t n, qd_report *report)
{
    (void)report;
    float x_room[QD_TILE], g_room[QD_TILE], first_terms[QD_TILE], second_terms[QD_TILE];
    const float *x = tile_of(self, self->input, first, n, x_room);
    const float *g = tile_of(self, self->gradients, first, n, g_room);
    for (size_t at = 0; at < n;) {
        const qd_patch patch = qd_walk_patch(walk, first + at, n - at);
        const qd_gradient_arrays arrays = {x + at,         g + at,           self->output + first + at,
                                           self->sum_kind, first_terms + at, second_terms + at};
        if (!self->kernels->gradient(walk->plan, &patch, &arrays))
            return false;
        at += qd_patch_count(&patch);
    }
    for (size_t at = 0; self->sum_kind != QD_SUM_NOTHING && at < n;) {
        const qd_patch patch = qd_layout_patch(self->job->layout, first + at, n - at);
        add_terms(&patch, first_terms + at, self->first_sums);
        add_terms(&patch, second_terms + at, self->second_sums);
        at += qd_patch_count(&patch);
    }
    return true;
}

static bool run_part(void *argument, size_t part, size_t first, size_t count)
{
    const pass *self = argument;
    qd_walk walk;
    qd_walk_start(&walk, &self->plan, self->job->layout);
    const size_t tile = self->needs_tiles ? QD_TILE : count;
    qd_report report = {0};
    for (size_t at = 0; at < count; at += tile) {
        if (!self->run_tile(self, &walk, first + at, qd_min_size(tile, count - at), self->reports ? &report : NULL))
            return false;
    }
    if (self->reports)
        self->reports[part] = report;
    return true;
}

/* Finds the first element from `at` on that fails, as one is known to, by running ever shorter stretches again. */
static size_t find_fault(const pass *self, size_t at)
{
    qd_walk walk;
    qd_walk_start(&walk, &self->plan, self->job->layout);
    const size_t end = self->job->layout->count;
    qd_report unused = {0};
    for (size_t step = QD_TILE; step > 0; step /= 8) {
        while (at + step < end && self->run_tile(self, &walk, at, step, self->reports ? &unused : NULL))
            at += step;
    }
    return at;
}

static qd_status explain_fault(const pass *self, size_t at, qd_error *err)
{
    const qd_layout *layout = self->job->layout;
    const qd_shape *shape = layout->whole ? layout->whole : &layout->shape;
    const char *field = self->job->field;
    const qd_tensor *const given[] = {self->input, self->gradients};
    for (size_t i = 0; i < QD_COUNT(given) && given[i]; i++) {
        qd_piece element = qd_piece_slice(qd_whole_piece(given[i]), at, 1);
        element.first += layout->start;
        QD_TRY(qd_piece_check_finite(self->kernels, shape, element, i == 0 ? field : "gradients", err));
    }
    return qd_fail(err, QD_NOT_FINITE, field,
                   "the element at %s would give NaN or an infinity; use a scale or a range that is neither zero nor "
                   "so large that float32 overflows",
                   qd_index_text(shape, layout->start + at).text);
}

void qd_report_merge(qd_report *total, const qd_report *part)
{
    total->count += part->count;
    total->clipped += part->clipped;
    total->signal += part->signal;
    total->noise += part->noise;
    total->max_abs = fmax(total->max_abs, part->max_abs);
}

/* For short rows a walk (core/walk.h) copies every array that the plan has, and would waste time on unused ones. */
static void drop_unused_arrays(const pass *self, qd_plan *plan)
{
    if (!self->input)
        plan->input_low = plan->input_high = plan->origin = plan->factor = plan->before = plan->after = NULL;
    if (!self->output && !self->reports)
        plan->zero = plan->step = plan->base = NULL;
    if (!self->gradients)
        plan->pass_low = plan->pass_high = NULL;
}

/* Prefetching only slows the reading of data that is in the cache already. A small tensor is, and so is any input
 * that is not float32, since each tile of it has just been converted. */
static bool should_prefetch(const qd_tensor *input)
{
    enum { MOST_CACHED_BYTES = 4 << 20 };
    return input && input->element == QD_F32 && qd_tensor_size(input) > MOST_CACHED_BYTES;
}

/* Once a tensor would take this many bytes as float32, its codes, or its output floats, may be written straight to
 * memory and not to the cache. When the input alone fills the cache, codes that are kept there only push it out. */
enum { BYPASS_CODES_FROM = 16 << 20, BYPASS_FLOATS_FROM = 32 << 20 };

/* An ordinary store first reads the cache line that it will overwrite, which is wasted on an output too large to stay
 * in the cache. The rows must be whole multiples of the kernels' step of QD_SHORT_ROW elements, or some cache lines
 * would get both ordinary and bypassing stores, which is slow. */
static bool should_bypass_cache(const pass *self)
{
    /* Codes that will be packed, and floats that a report measures, are read again at once, so they stay cached. Other
     * codes bypass the cache only if the input is float32 and large enough to be prefetched. */
    if (self->reports || (self->codes_out && (self->needs_tiles || !self->plan.prefetch)))
        return false;
    const qd_layout *layout = self->job->layout;
    const size_t least_bytes = self->codes_out ? BYPASS_CODES_FROM : BYPASS_FLOATS_FROM;
    return layout->count * sizeof(float) >= least_bytes && qd_layout_row_length(layout) % QD_SHORT_ROW == 0;
}

static qd_status run(pass self, qd_report *report, qd_error *err)
{
    qd_report reports[QD_MOST_PARTS];
    self.reports = report ? reports : NULL;
    self.kernels = self.job->context->kernels;
    self.plan = *self.job->plan;
    drop_unused_arrays(&self, &self.plan);
    self.needs_tiles =
        report || self.gradients || self.plan.packed_bits || (self.input && self.input->element != QD_F32);
    self.plan.prefetch = should_prefetch(self.input);
    self.plan.bypass_cache = should_bypass_cache(&self);

    /* Where the tensor is cut depends only on its size, so a report's sums are the same on any number of threads. The
     * sums of gradients are made in a single part, so that their terms too are always added in the same order. */
    const qd_split split = qd_split_into(self.job->layout->count, self.sum_kind == QD_SUM_NOTHING ? QD_MOST_PARTS : 1);
    const size_t failed_from = qd_run_split(self.job->context->workers, split, run_part, &self);
    if (failed_from < split.count)
        return explain_fault(&self, find_fault(&self, failed_from), err);
    if (report)
        *report = (qd_report){.count = split.count};
    for (size_t part = 0; report && part < split.parts; part++)
        qd_report_merge(report, &reports[part]);
    return QD_OK;
}

qd_status qd_plan_quantize(const qd_plan_job *job, const qd_tensor *input, void *codes, qd_report *report,
                           qd_error *err)
{
    return run((pass){job, quantize_tile, .input = input, .codes_out = codes}, report, err);
}

qd_status qd_plan_dequantize(const qd_plan_job *job, const void *codes, float *output, qd_error *err)
{
    return run((pass){job, dequantize_tile, .codes_in = codes, .output = output}, NULL, err);
}

qd_status qd_plan_fake_quantize(const qd_plan_job *job, const qd_tensor *input, float *output, qd_report *report,
                                qd_error *err)
{
    return run((pass){job, fake_quantize_tile, .input = input, .output = output}, report, err);
}

static qd_status round_sums(const qd_plan_job *job, const double *sums, qd_tensor *out, qd_error *err)
{
    float *rounded = QD_TRY_NEW(qd_tensor_new(job->context->arena, QD_F32, &job->layout->group_shape, out, err));
    for (size_t group = 0; group < job->layout->groups; group++) {
        rounded[group] = (float)sums[group];
        if (!isfinite(rounded[group]))
            return qd_fail(err, QD_NOT_FINITE, "gradients",
                           "their sum over group %zu overflows float32; scale them down", group);
    }
    return QD_OK;
}

qd_status qd_plan_gradient(const qd_plan_job *job, const qd_tensor *input, const qd_tensor *gradients,
                           qd_tensor *output, qd_sums sums, qd_error *err)
{
    pass self = {job, gradient_tile, .input = input, .gradients = gradients, .sum_kind = sums.kind};
    self.output = QD_TRY_NEW(qd_tensor_new(job->context->arena, QD_F32, &job->layout->shape, output, err));
    if (sums.kind == QD_SUM_NOTHING)
        return run(self, NULL, err);

    self.first_sums = QD_TRY_NEW(qd_arena_zeroed(job->context->arena, job->layout->groups, 2 * sizeof(double), err));
    self.second_sums = self.first_sums + job->layout->groups;
    QD_TRY(run(self, NULL, err));
    QD_TRY(round_sums(job, self.first_sums, sums.first, err));
    return round_sums(job, self.second_sums, sums.second, err);
}
