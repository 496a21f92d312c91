/* The functions of quantd/blocks.h. tests/conformance holds their arithmetic to the real libraries. */
#include <math.h>

#include "core/kernels/kernels.h"
#include "core/schemes/block_scales.h"
#include "tests/core/fixture.h"

TestSuite(blocks, .init = set_up, .fini = tear_down);

Test(blocks, nvfp4_comes_with_its_global_scale)
{
    const qd_scheme scheme = scheme_of("nvfp4", QD_MODELOPT);
    const qd_tensor *input = FLOATS(2688, -448, 672, 100);
    qd_quantized quantized;
    qd_tensor output;
    qd_blocks blocks = {.global_scale = 0};
    REFUSES(qd_quantize(&context, input, &scheme, NULL, NULL, &quantized, &err), QD_INVALID, "qd_quantize_blocks");
    SUCCEEDS(qd_quantize_blocks(&context, input, &scheme, NULL, NULL, NULL, &quantized, &blocks.global_scale, &err));
    cr_expect(blocks.global_scale == 1 && floats_of(&quantized.scale)[0] == 448);
    REFUSES(qd_dequantize(&context, &quantized, &output, &err), QD_INVALID, "global_scale");
    SUCCEEDS(qd_dequantize_blocks(&context, &quantized, &blocks, &output, &err));
    SAME(&output, FLOATS(2688, -448, 672, 0));
}

Test(blocks, what_a_program_can_get_wrong_is_refused)
{
    const qd_scheme float8 = scheme_of("float8_e4m3fn", QD_TORCHAO), mxfp4 = scheme_of("mxfp4", QD_TORCHAO);
    const qd_scheme nvfp4 = scheme_of("nvfp4", QD_TORCHAO);
    const qd_tensor input = gaussian_tensor(SHAPE(4, 32));
    const struct {
        const qd_scheme *scheme;
        qd_blocks blocks;
        const char *words;
    } cases[] = {
        {&float8, {.tile = {2, {4, 0}}}, "at least 1"},
        {&float8, {.tile.rank = QD_MAX_RANK + 1}, "at most 16"},
        {&mxfp4, {.scaling_mode = (qd_scaling_mode)7}, "scaling_mode"},
        {&nvfp4, {.global_scale = NAN}, "global_scale"},
    };
    qd_tensor output;
    for (size_t i = 0; i < QD_COUNT(cases); i++)
        REFUSES(qd_fake_quantize_blocks(&context, &input, cases[i].scheme, &cases[i].blocks, NULL, NULL, &output, &err),
                QD_INVALID, cases[i].words);
}

Test(blocks, threads_change_no_bit)
{
    const qd_tensor input = gaussian_tensor(SHAPE(1501, 608));
    const qd_context threaded = {context.kernels, context.arena, &three_threads};
    const char *const dtypes[] = {"nvfp4", "mxfp4", "float8_e4m3fn"};
    for (size_t i = 0; i < QD_COUNT(dtypes); i++) {
        const qd_scheme scheme = scheme_of(dtypes[i], QD_COMPRESSED_TENSORS);
        const qd_blocks *tiles = scheme.block_size ? NULL : &(qd_blocks){.tile = {2, {128, 32}}};
        qd_quantized alone, shared;
        float scales[2];
        SUCCEEDS(qd_quantize_blocks(&context, &input, &scheme, tiles, NULL, NULL, &alone, &scales[0], &err));
        SUCCEEDS(qd_quantize_blocks(&threaded, &input, &scheme, tiles, NULL, NULL, &shared, &scales[1], &err));
        cr_expect(scales[0] == scales[1]);
        SAME(&shared.scale, &alone.scale);
        SAME(&shared.values, &alone.values);
    }
}

/* The kernels avoid the logarithm, so this takes it, on both sides of every power of two. */
Test(blocks, the_ceiling_of_log2_rounds_the_logarithm_first)
{
    for (int exponent = -135; exponent < 126; exponent++) {
        float value = nextafterf(ldexpf(1, exponent), 0);
        for (int step = 0; step < 64; step++, value = nextafterf(value, INFINITY)) {
            const float expected = exp2f(fmaxf(ceilf((float)log2((double)value)), -127));
            cr_assert(fmaxf(qd_power_by_ceil_log2(value), QD_LEAST_MX_SCALE) == expected, "%a", (double)value);
        }
    }
}

Test(blocks, every_stored_scale_comes_back)
{
    const struct {
        const char *dtype;
        uint8_t first, last;
        float least, greatest;
    } cases[] = {{"nvfp4", 1, 0x7e, 0x1p-9F, 448}, {"mxfp8", 0, 254, 0x1p-127F, 0x1p127F}};
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        const qd_dtype dtype = scheme_of(cases[i].dtype, QD_TORCHAO).dtype;
        const size_t count = cases[i].last - cases[i].first + 1U;
        uint8_t bytes[256], again[256];
        float scales[256];
        for (size_t at = 0; at < count; at++)
            bytes[at] = (uint8_t)(cases[i].first + at);
        qd_decode_block_scales(context.kernels, dtype, count, bytes, scales);
        qd_encode_block_scales(context.kernels, dtype, count, scales, again);
        cr_expect(scales[0] == cases[i].least && scales[count - 1] == cases[i].greatest);
        cr_expect_arr_eq(again, bytes, count);
    }
}
