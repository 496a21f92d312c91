/* Calibrates on two batches and quantizes with the range, in this process:
 *     cc calibrate.c $(pkg-config --cflags --libs quantd) && ./a.out */
#include <stdio.h>

#include <quantd/calibrator.h>

static qd_tensor vector(const float *values, size_t length)
{
    return (qd_tensor){.element = QD_F32, .shape = {.rank = 1, .dims = {length}}, .data = values};
}

static qd_status calibrate_and_quantize(const qd_context *context, qd_calibrator *calibrator, const qd_scheme *scheme,
                                        qd_error *err)
{
    static const float first[] = {0.5F, -1.25F, 2.0F}, second[] = {-2.54F, 0.1F}, values[] = {1.0F, -0.5F, 9.0F};
    const qd_tensor batches[] = {vector(first, 3), vector(second, 2)}, input = vector(values, 3);

    qd_status status = QD_OK;
    for (size_t i = 0; i < 2 && status == QD_OK; i++)
        status = qd_calibrator_collect(context, calibrator, &batches[i], err);
    qd_range range;
    if (status == QD_OK)
        status = qd_calibrator_range(context, calibrator, &range, err);
    qd_quantized quantized;
    if (status == QD_OK)
        status = qd_quantize(context, &input, scheme, &range, NULL, &quantized, err);
    if (status != QD_OK)
        return status;

    const int8_t *codes = quantized.values.data;
    printf("scale %g, codes %d %d %d\n", *(const float *)quantized.scale.data, codes[0], codes[1], codes[2]);
    return QD_OK;
}

int main(void)
{
    qd_error err;
    const qd_context context = {.kernels = qd_kernels_best(), .arena = qd_arena_new(NULL, &err)};
    const qd_scheme scheme = qd_scheme_default((qd_dtype){QD_DTYPE_INT, 8}, QD_ONNX);
    const qd_calibrator_settings settings = qd_calibrator_settings_default(&scheme);
    qd_calibrator *calibrator = NULL;

    const bool succeeded = context.arena && qd_calibrator_new(&settings, &calibrator, &err) == QD_OK &&
                           calibrate_and_quantize(&context, calibrator, &scheme, &err) == QD_OK;
    if (!succeeded)
        fprintf(stderr, "%s\n", err.detail);
    qd_calibrator_free(calibrator);
    qd_arena_free(context.arena);
    return succeeded ? 0 : 1;
}
