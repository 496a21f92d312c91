/* What C programs may rely on in every later release. This file compiles only while the public headers agree with it.
 *
 * Never change or remove a line. A new header or function needs a line here at once, and a new enum value needs one
 * when it is released. Sizes and offsets are those of 64-bit Linux. */
#include <assert.h>
#include <stddef.h>

#include "quantd/arena.h"
#include "quantd/blocks.h"
#include "quantd/calibrator.h"
#include "quantd/context.h"
#include "quantd/error.h"
#include "quantd/export.h"
#include "quantd/quantize.h"
#include "quantd/scheme.h"
#include "quantd/solver.h"
#include "quantd/tensor.h"
#include "quantd/version.h"

#define ENUM(type) static_assert(sizeof(type) == 4, "the size of " #type " has changed")
#define NUMBER(name, number) static_assert((name) == (number), "the number of " #name " has changed")

/* After the size comes one zero for each member. A member that is added in the padding moves no other, but
 * -Wmissing-field-initializers then reports that this initializer is too short. */
#define STRUCT(type, size, ...)                                                                                        \
    const type zeroed_##type = {__VA_ARGS__};                                                                          \
    static_assert(sizeof(type) == (size), "the size of " #type " has changed")
#define MEMBER(type, member, offset, member_type)                                                                      \
    static_assert(offsetof(type, member) == (offset) &&                                                                \
                      __builtin_types_compatible_p(__typeof__(zeroed_##type.member), member_type),                     \
                  "the offset or the type of " #type "." #member " has changed")

ENUM(qd_status);
NUMBER(QD_OK, 0);
NUMBER(QD_INVALID, 1);
NUMBER(QD_NOT_FINITE, 2);
NUMBER(QD_UNUSABLE, 3);
NUMBER(QD_CONFLICT, 4);
NUMBER(QD_TOO_LARGE, 5);
NUMBER(QD_NO_MEMORY, 6);
NUMBER(QD_INTERNAL, 7);
NUMBER(QD_UNREADABLE, 8);
NUMBER(QD_UNKNOWN_PARAMETER, 9);
NUMBER(QD_UNSUPPORTED, 10);
NUMBER(QD_UNAUTHORIZED, 11);
NUMBER(QD_FORBIDDEN, 12);
NUMBER(QD_NOT_FOUND, 13);
NUMBER(QD_WRONG_METHOD, 14);
NUMBER(QD_FROZEN, 15);
NUMBER(QD_KEY_REUSED, 16);
NUMBER(QD_BUSY, 17);
NUMBER(QD_UNAVAILABLE, 18);
NUMBER(QD_OUTCOME_UNKNOWN, 19);
NUMBER(QD_FULL, 20);

NUMBER(QD_DETAIL_SIZE, 1536);

ENUM(qd_element);
NUMBER(QD_F32, 0);
NUMBER(QD_F16, 1);
NUMBER(QD_BF16, 2);
NUMBER(QD_F64, 3);
NUMBER(QD_I8, 4);
NUMBER(QD_U8, 5);
NUMBER(QD_I16, 6);
NUMBER(QD_U16, 7);
NUMBER(QD_I32, 8);
NUMBER(QD_U32, 9);
NUMBER(QD_I64, 10);
NUMBER(QD_U64, 11);
NUMBER(QD_BOOL, 12);
NUMBER(QD_F8_E4M3, 13);
NUMBER(QD_F8_E5M2, 14);
NUMBER(QD_F4_E2M1, 15);

NUMBER(QD_MAX_RANK, 16);

ENUM(qd_dtype_kind);
NUMBER(QD_DTYPE_INT, 0);
NUMBER(QD_DTYPE_UINT, 1);
NUMBER(QD_DTYPE_FLOAT8_E4M3FN, 2);
NUMBER(QD_DTYPE_FLOAT8_E5M2, 3);
NUMBER(QD_DTYPE_FLOAT4_E2M1FN, 4);
NUMBER(QD_DTYPE_BINARY, 5);
NUMBER(QD_DTYPE_NVFP4, 6);
NUMBER(QD_DTYPE_MXFP4, 7);
NUMBER(QD_DTYPE_MXFP8, 8);

ENUM(qd_convention);
NUMBER(QD_ONNX, 0);
NUMBER(QD_PYTORCH, 1);
NUMBER(QD_PYTORCH_QUANTIZATION, 2);
NUMBER(QD_COMPRESSED_TENSORS, 3);
NUMBER(QD_MODELOPT, 4);
NUMBER(QD_TORCHAO, 5);

ENUM(qd_scaling_mode);
NUMBER(QD_SCALING_FLOOR, 0);
NUMBER(QD_SCALING_RCEIL, 1);

ENUM(qd_calibration_method);
NUMBER(QD_CALIBRATE_MAX, 0);
NUMBER(QD_CALIBRATE_MOVING_AVERAGE, 1);
NUMBER(QD_CALIBRATE_PERCENTILE, 2);
NUMBER(QD_CALIBRATE_ENTROPY, 3);
NUMBER(QD_CALIBRATE_MSE, 4);
NUMBER(QD_CALIBRATE_MOMENTS, 5);
NUMBER(QD_CALIBRATE_MEAN, 6);

STRUCT(qd_error, 1540, 0, {0});
MEMBER(qd_error, status, 0, qd_status);
MEMBER(qd_error, detail, 4, char[1536]);

STRUCT(qd_allocator, 24, 0, 0, 0);
MEMBER(qd_allocator, take, 0, void *(*)(void *, size_t, qd_error *));
MEMBER(qd_allocator, give_back, 8, void (*)(void *, void *, size_t));
MEMBER(qd_allocator, state, 16, void *);

STRUCT(qd_workers, 24, 0, 0, 0);
MEMBER(qd_workers, threads, 0, size_t);
MEMBER(qd_workers, run, 8, void (*)(void *, size_t, void (*)(void *, size_t), void *));
MEMBER(qd_workers, state, 16, void *);

STRUCT(qd_context, 24, 0, 0, 0);
MEMBER(qd_context, kernels, 0, const qd_kernels *);
MEMBER(qd_context, arena, 8, qd_arena *);
MEMBER(qd_context, workers, 16, const qd_workers *);

STRUCT(qd_shape, 136, 0, {0});
MEMBER(qd_shape, rank, 0, size_t);
MEMBER(qd_shape, dims, 8, size_t[16]);

STRUCT(qd_tensor, 152, 0, {0}, 0);
MEMBER(qd_tensor, element, 0, qd_element);
MEMBER(qd_tensor, shape, 8, qd_shape);
MEMBER(qd_tensor, data, 144, const void *);

STRUCT(qd_dtype, 8, 0, 0);
MEMBER(qd_dtype, kind, 0, qd_dtype_kind);
MEMBER(qd_dtype, bits, 4, int);

STRUCT(qd_scheme, 96, {0}, 0, 0, 0, 0, 0, {0}, 0);
MEMBER(qd_scheme, dtype, 0, qd_dtype);
MEMBER(qd_scheme, convention, 8, qd_convention);
MEMBER(qd_scheme, symmetric, 12, bool);
MEMBER(qd_scheme, is_unsigned, 13, bool);
MEMBER(qd_scheme, narrow_range, 14, bool);
MEMBER(qd_scheme, axis_count, 16, size_t);
MEMBER(qd_scheme, axes, 24, int[16]);
MEMBER(qd_scheme, block_size, 88, size_t);

STRUCT(qd_range, 40, 0, 0, 0, 0, 0);
MEMBER(qd_range, scale, 0, const qd_tensor *);
MEMBER(qd_range, zero_point, 8, const qd_tensor *);
MEMBER(qd_range, amax, 16, const qd_tensor *);
MEMBER(qd_range, min, 24, const qd_tensor *);
MEMBER(qd_range, max, 32, const qd_tensor *);

STRUCT(qd_report, 40, 0, 0, 0, 0, 0);
MEMBER(qd_report, count, 0, uint64_t);
MEMBER(qd_report, clipped, 8, uint64_t);
MEMBER(qd_report, signal, 16, double);
MEMBER(qd_report, noise, 24, double);
MEMBER(qd_report, max_abs, 32, double);

STRUCT(qd_quantized, 696, {0}, {0}, 0, {0}, {0}, {0});
MEMBER(qd_quantized, scheme, 0, qd_scheme);
MEMBER(qd_quantized, shape, 96, qd_shape);
MEMBER(qd_quantized, packed, 232, bool);
MEMBER(qd_quantized, values, 240, qd_tensor);
MEMBER(qd_quantized, scale, 392, qd_tensor);
MEMBER(qd_quantized, zero_point, 544, qd_tensor);

STRUCT(qd_quantize_options, 16, 0, 0);
MEMBER(qd_quantize_options, packed, 0, bool);
MEMBER(qd_quantize_options, report, 8, qd_report *);

STRUCT(qd_gradients, 456, {0}, {0}, {0});
MEMBER(qd_gradients, input, 0, qd_tensor);
MEMBER(qd_gradients, scale, 152, qd_tensor);
MEMBER(qd_gradients, zero_point, 304, qd_tensor);

STRUCT(qd_blocks, 144, {0}, 0, 0);
MEMBER(qd_blocks, tile, 0, qd_shape);
MEMBER(qd_blocks, scaling_mode, 136, qd_scaling_mode);
MEMBER(qd_blocks, global_scale, 140, float);

STRUCT(qd_calibrator_settings, 120, {0}, 0, 0, 0, 0);
MEMBER(qd_calibrator_settings, scheme, 0, qd_scheme);
MEMBER(qd_calibrator_settings, method, 96, qd_calibration_method);
MEMBER(qd_calibrator_settings, percentile, 104, double);
MEMBER(qd_calibrator_settings, averaging_constant, 112, float);
MEMBER(qd_calibrator_settings, skip_non_finite, 116, bool);

/* The compiler refuses a declaration that differs from the header's. test_abi.py checks that the library exports these
 * functions and no other symbol. */
qd_arena *qd_arena_new(const qd_allocator *allocator, qd_error *err);
void *qd_arena_alloc(qd_arena *arena, size_t count, size_t size, qd_error *err);
void qd_arena_free(qd_arena *arena);
const qd_kernels *qd_kernels_best(void);
qd_status qd_kernels_find(const char *name, const qd_kernels **out, qd_error *err);
const char *qd_kernels_name(const qd_kernels *kernels);
size_t qd_element_size(qd_element element);
size_t qd_shape_count(const qd_shape *shape);
qd_status qd_dtype_parse(const char *name, qd_dtype *out, qd_error *err);
const char *qd_dtype_name(qd_dtype dtype);
qd_scheme qd_scheme_default(qd_dtype dtype, qd_convention convention);
qd_status qd_scheme_check(const qd_scheme *scheme, qd_error *err);
qd_status qd_scheme_scale_shape(const qd_scheme *scheme, const qd_shape *shape, qd_shape *out, qd_error *err);
qd_status qd_quantize(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme, const qd_range *range,
                      const qd_quantize_options *options, qd_quantized *out, qd_error *err);
qd_status qd_dequantize(const qd_context *context, const qd_quantized *quantized, qd_tensor *output, qd_error *err);
qd_status qd_fake_quantize(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme,
                           const qd_range *range, qd_report *report, qd_tensor *output, qd_error *err);
qd_status qd_fake_quantize_gradient(const qd_context *context, const qd_tensor *input, const qd_tensor *output_gradient,
                                    const qd_scheme *scheme, const qd_range *range, bool learnable, qd_gradients *out,
                                    qd_error *err);
qd_status qd_derive_scale(const qd_context *context, const qd_scheme *scheme, const qd_range *range, qd_tensor *scale,
                          qd_tensor *zero_point, qd_error *err);
qd_calibrator_settings qd_calibrator_settings_default(const qd_scheme *scheme);
qd_status qd_calibrator_new(const qd_calibrator_settings *settings, qd_calibrator **out, qd_error *err);
qd_status qd_calibrator_collect(const qd_context *context, qd_calibrator *calibrator, const qd_tensor *batch,
                                qd_error *err);
qd_status qd_calibrator_merge(qd_calibrator *calibrator, const qd_calibrator *other, qd_error *err);
qd_status qd_calibrator_range(const qd_context *context, const qd_calibrator *calibrator, qd_range *out, qd_error *err);
void qd_calibrator_free(qd_calibrator *calibrator);
const char *qd_version(void);
qd_status qd_dequantize_signed(const qd_context *context, const qd_quantized *quantized, qd_tensor *output,
                               qd_error *err);
qd_status qd_quantize_blocks(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme,
                             const qd_blocks *blocks, const qd_range *range, const qd_quantize_options *options,
                             qd_quantized *out, float *global_scale, qd_error *err);
qd_status qd_dequantize_blocks(const qd_context *context, const qd_quantized *quantized, const qd_blocks *blocks,
                               qd_tensor *output, qd_error *err);
qd_status qd_fake_quantize_blocks(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme,
                                  const qd_blocks *blocks, const qd_range *range, qd_report *report, qd_tensor *output,
                                  qd_error *err);
qd_status qd_binarize(const qd_context *context, const qd_tensor *input, const qd_tensor *threshold, qd_tensor *bits,
                      qd_error *err);
qd_status qd_calibrator_mean(const qd_context *context, const qd_calibrator *calibrator, qd_tensor *out, qd_error *err);

/* The functions from here on are in libquantd-solver. */
qd_status qd_moments_new(size_t inputs, qd_moments **out, qd_error *err);
qd_status qd_moments_collect(const qd_context *context, qd_moments *moments, const qd_tensor *batch, qd_error *err);
qd_status qd_moments_merge(qd_moments *moments, const qd_moments *other, qd_error *err);
void qd_moments_free(qd_moments *moments);
qd_status qd_solver_new(const qd_context *context, const qd_moments *moments, double damping, const qd_solver **out,
                        qd_error *err);
double qd_solver_damping(const qd_solver *solver);
qd_status qd_solver_quantize(const qd_context *context, const qd_solver *solver, const qd_tensor *weights,
                             const qd_scheme *scheme, qd_element scale_element, bool signed_scales, qd_quantized *out,
                             double *output_sqnr_db, qd_error *err);
qd_status qd_solver_quantize_blocks(const qd_context *context, const qd_solver *solver, const qd_tensor *weights,
                                    const qd_scheme *scheme, const qd_blocks *blocks, qd_quantized *out,
                                    float *global_scale, double *output_sqnr_db, qd_error *err);
