/* Chooses a layer's 4-bit codes from its inputs, in this process:
 *     cc solve.c $(pkg-config --cflags --libs quantd-solver) && OPENBLAS_NUM_THREADS=1 ./a.out */
#include <stdio.h>

#include <quantd/solver.h>

enum { INPUTS = 4 };

static qd_tensor matrix(const float *values, size_t rows)
{
    return (qd_tensor){.element = QD_F32, .shape = {.rank = 2, .dims = {rows, INPUTS}}, .data = values};
}

static qd_status solve(const qd_context *context, qd_moments *moments, qd_error *err)
{
    /* The two inputs in the middle are always equal, so one weight can make up for the other's error. */
    static const float rows[][INPUTS] = {{9, 0, 0, 0}, {0, 1, 1, 0}, {0, 0, 0, 9}}, row[] = {-8, 1.4F, 1.4F, 7};
    const qd_tensor batch = matrix(rows[0], 3), weights = matrix(row, 1);
    qd_scheme scheme = qd_scheme_default((qd_dtype){QD_DTYPE_INT, 4}, QD_ONNX);
    scheme.axis_count = 1; /* `axes` is {0}, so each row has a scale. */

    const qd_solver *solver = NULL;
    qd_quantized quantized;
    qd_status status = qd_moments_collect(context, moments, &batch, err);
    if (status == QD_OK)
        status = qd_solver_new(context, moments, 0.1, &solver, err);
    if (status == QD_OK)
        status = qd_solver_quantize(context, solver, &weights, &scheme, QD_F32, true, &quantized, NULL, err);
    if (status != QD_OK)
        return status;

    const int8_t *codes = quantized.values.data;
    const float *scales = quantized.scale.data;
    printf("scale %.1f, codes %d %d %d %d\n", scales[0], codes[0], codes[1], codes[2], codes[3]);
    return QD_OK;
}

int main(void)
{
    qd_error err;
    const qd_context context = {.kernels = qd_kernels_best(), .arena = qd_arena_new(NULL, &err)};
    qd_moments *moments = NULL;

    const bool succeeded =
        context.arena && qd_moments_new(INPUTS, &moments, &err) == QD_OK && solve(&context, moments, &err) == QD_OK;
    if (!succeeded)
        fprintf(stderr, "%s\n", err.detail);
    qd_moments_free(moments);
    qd_arena_free(context.arena);
    return succeeded ? 0 : 1;
}
