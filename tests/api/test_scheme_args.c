#include <criterion/criterion.h>

#include "api/params/scheme_args.h"

static qd_scheme resolve(qd_scheme_args args, const qd_scheme *base)
{
    qd_scheme scheme;
    qd_error err = {0};
    cr_assert_eq(qd_scheme_from_args(&args, base, &scheme, &err), QD_OK, "%s", err.detail);
    return scheme;
}

Test(scheme_args, defaults_follow_the_dtype_and_the_convention)
{
    cr_expect(resolve((qd_scheme_args){0}, NULL).symmetric);
    cr_expect_not(resolve((qd_scheme_args){.dtype = {true, "uint8"}}, NULL).symmetric);
    cr_expect(resolve((qd_scheme_args){.convention = {true, QD_PYTORCH_QUANTIZATION}}, NULL).narrow_range);

    const qd_scheme scheme = resolve((qd_scheme_args){.num_bits = {true, 4}, .is_unsigned = {true, true}}, NULL);
    cr_expect_str_eq(qd_dtype_name(scheme.dtype), "uint4");
    cr_expect(scheme.is_unsigned);
}

Test(scheme_args, asking_again_keeps_what_was_chosen)
{
    const qd_scheme base = resolve((qd_scheme_args){.symmetric = {true, false}, .axis = {true, 1, {-1}}}, NULL);
    const qd_scheme narrower = resolve((qd_scheme_args){.num_bits = {true, 4}}, &base);
    cr_expect_str_eq(qd_dtype_name(narrower.dtype), "int4");
    cr_expect_not(narrower.symmetric);
    cr_expect_eq(narrower.axes[0], -1);

    /* A float dtype has no zero point, so it must not inherit one. */
    cr_expect(resolve((qd_scheme_args){.dtype = {true, "float8_e4m3fn"}}, &base).symmetric);
}

Test(scheme_args, asking_again_drops_what_was_only_a_default)
{
    const qd_scheme base = resolve((qd_scheme_args){.convention = {true, QD_PYTORCH_QUANTIZATION}}, NULL);
    cr_expect_not(resolve((qd_scheme_args){.convention = {true, QD_ONNX}}, &base).narrow_range);
}
