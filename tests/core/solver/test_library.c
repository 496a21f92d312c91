#include <math.h>

#include "quantd/solver.h"
#include "tests/core/fixture.h"

/* More inputs than one strip of a triangle has, and more outputs than one band. */
enum { ROWS = 40, INPUTS = 270, OUTPUTS = 260 };

static qd_moments *moments, *other;
static qd_tensor batch, weights;
static qd_scheme scheme;

static void set_up_layer(void)
{
    set_up();
    SUCCEEDS(qd_moments_new(INPUTS, &moments, &err));
    SUCCEEDS(qd_moments_new(INPUTS, &other, &err));
    batch = gaussian_tensor(SHAPE(ROWS, INPUTS));
    weights = gaussian_tensor(SHAPE(OUTPUTS, INPUTS));
    scheme = scheme_of("int4", QD_ONNX);
    scheme.block_size = 32;
}

static void tear_down_layer(void)
{
    qd_moments_free(moments);
    qd_moments_free(other);
    tear_down();
}

TestSuite(solver, .init = set_up_layer, .fini = tear_down_layer);

static qd_tensor solved(const qd_moments *from, double *output_sqnr_db)
{
    const qd_solver *solver = NULL;
    qd_quantized quantized;
    qd_tensor restored;
    SUCCEEDS(qd_solver_new(&context, from, 0.1, &solver, &err));
    cr_expect(qd_solver_damping(solver) == 0.1);
    SUCCEEDS(qd_solver_quantize(&context, solver, &weights, &scheme, QD_BF16, true, &quantized, output_sqnr_db, &err));
    SUCCEEDS(qd_dequantize_signed(&context, &quantized, &restored, &err));
    return restored;
}

/* Runs the layer on the batch itself, with no moments. */
static double measured_sqnr_db(const qd_tensor *restored)
{
    const float *inputs = floats_of(&batch), *exact = floats_of(&weights), *rounded = floats_of(restored);
    double signal = 0, noise = 0;
    for (size_t row = 0; row < ROWS; row++)
        for (size_t output = 0; output < OUTPUTS; output++) {
            double wanted = 0, got = 0;
            for (size_t input = 0; input < INPUTS; input++) {
                wanted += (double)inputs[row * INPUTS + input] * exact[output * INPUTS + input];
                got += (double)inputs[row * INPUTS + input] * rounded[output * INPUTS + input];
            }
            signal += wanted * wanted;
            noise += (got - wanted) * (got - wanted);
        }
    return 10 * log10(signal / noise);
}

Test(solver, reports_the_error_that_the_layer_has_and_beats_rounding)
{
    SUCCEEDS(qd_moments_collect(&context, moments, &batch, &err));
    double reported = 0;
    const qd_tensor restored = solved(moments, &reported);
    cr_expect(fabs(reported - measured_sqnr_db(&restored)) < 0.01);
    qd_tensor rounded;
    SUCCEEDS(qd_fake_quantize(&context, &weights, &scheme, NULL, NULL, &rounded, &err));
    cr_expect(reported > measured_sqnr_db(&rounded) + 3);
}

Test(solver, neither_threads_nor_a_merge_change_a_bit)
{
    SUCCEEDS(qd_moments_collect(&context, moments, &batch, &err));
    const qd_tensor alone = solved(moments, NULL);
    context.workers = &three_threads;
    /* This doubles every sum, which is exact. */
    SUCCEEDS(qd_moments_collect(&context, other, &batch, &err));
    SUCCEEDS(qd_moments_merge(other, moments, &err));
    const qd_tensor together = solved(other, NULL);
    SAME(&together, &alone);
}

Test(solver, a_merge_carries_the_sums)
{
    SUCCEEDS(qd_moments_collect(&context, moments, &batch, &err));
    SUCCEEDS(qd_moments_merge(other, moments, &err));
    const qd_tensor direct = solved(moments, NULL), merged = solved(other, NULL);
    SAME(&merged, &direct);
}

Test(solver, a_refused_batch_changes_nothing)
{
    SUCCEEDS(qd_moments_collect(&context, moments, &batch, &err));
    const qd_tensor before = solved(moments, NULL);
    float row[INPUTS] = {1, 2, 3};
    const qd_tensor bad = {QD_F32, SHAPE(INPUTS), row};
    row[7] = INFINITY;
    REFUSES(qd_moments_collect(&context, moments, &bad, &err), QD_NOT_FINITE, "[7] is Infinity");
    row[7] = 3e19F;
    REFUSES(qd_moments_collect(&context, moments, &bad, &err), QD_NOT_FINITE, "input 7");
    REFUSES(qd_moments_collect(&context, moments, FLOATS(1, 2), &err), QD_CONFLICT, "270");
    const qd_tensor after = solved(moments, NULL);
    SAME(&after, &before);
}

Test(solver, refuses_what_it_cannot_solve)
{
    qd_moments *unmade = NULL;
    cr_expect(qd_moments_new(0, &unmade, &err) != QD_OK && qd_moments_new(32769, &unmade, &err) != QD_OK && !unmade);
    const qd_solver *solver = NULL;
    REFUSES(qd_solver_new(&context, moments, 0.1, &solver, &err), QD_CONFLICT, "nothing but zeros");
    SUCCEEDS(qd_moments_collect(&context, moments, &batch, &err));
    REFUSES(qd_solver_new(&context, moments, NAN, &solver, &err), QD_INVALID, "damping");
    SUCCEEDS(qd_solver_new(&context, moments, 0.1, &solver, &err));

    qd_quantized out;
    const qd_tensor narrow = gaussian_tensor(SHAPE(2, 32));
    REFUSES(qd_solver_quantize(&context, solver, &narrow, &scheme, QD_F32, true, &out, NULL, &err), QD_CONFLICT, "270");
    REFUSES(qd_solver_quantize(&context, solver, &weights, &scheme, QD_I8, true, &out, NULL, &err), QD_INVALID,
            "scale_element");
}

Test(solver, nvfp4_is_solved_under_the_global_scale_that_rounding_has)
{
    const qd_solver *solver = NULL;
    qd_quantized quantized, rounded;
    qd_blocks blocks = {.global_scale = 0};
    qd_tensor restored;
    float expected = 0;
    double reported = 0;
    scheme = scheme_of("nvfp4", QD_COMPRESSED_TENSORS);
    SUCCEEDS(qd_moments_collect(&context, moments, &batch, &err));
    SUCCEEDS(qd_solver_new(&context, moments, 0.1, &solver, &err));
    REFUSES(qd_solver_quantize(&context, solver, &weights, &scheme, QD_F32, false, &quantized, NULL, &err), QD_INVALID,
            "qd_solver_quantize_blocks");
    SUCCEEDS(qd_solver_quantize_blocks(&context, solver, &weights, &scheme, NULL, &quantized, &blocks.global_scale,
                                       &reported, &err));
    SUCCEEDS(qd_quantize_blocks(&context, &weights, &scheme, NULL, NULL, NULL, &rounded, &expected, &err));
    cr_expect(blocks.global_scale == expected);
    SUCCEEDS(qd_dequantize_blocks(&context, &quantized, &blocks, &restored, &err));
    cr_expect(fabs(measured_sqnr_db(&restored) - reported) < 0.01);
}
