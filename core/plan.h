/* The one arithmetic that every dialect reduces its arguments to, and the functions that run it over a tensor.
 *
 * Each operation is one float32 operation, in this order. A step whose array is NULL is left out.
 *
 *     t = clamp(x, input_low, input_high) - origin
 *     v = t * factor + before                        or t / factor + before
 *     u = round(v) + after
 *     q = clamp(u, low, high)                        the code
 *     y = (q - zero) * step + base                   or (q - zero) / step + base
 *
 * clamp(v, a, b) is `v > b ? b : v`, then `v < a ? a : v`: `a` wins if the two cross, and -0 within them stays -0.
 * To subtract, add the negative, which gives the same bits.
 *
 * This is how each dialect fills the plan, in the names that its own file and docs/conventions.md use for the scale
 * (s), the zero point (z) and the rest. "back" marks the arrays that lead from a code to y.
 *
 *     onnx                  / s, after z; zero z, step s
 *     pytorch               * (1 / s), after z; zero z, step s. Learnable: before z, and no after
 *     pytorch_quantization  * m; / step m. Passes gradients within +-amax
 *                           Where amax <= 2^-24: factor 0 and step 1
 *     compressed_tensors,   / or * a factor, and step, that follow from s; some have quirks (qd_quirk).
 *     modelopt, torchao     core/schemes/block_scales.c has each case
 *     TF MIN_COMBINED       input lo..hi, origin lo, * s; unsigned: HALF_UP; signed: before L, AWAY
 *                           back: zero L, step s, base lo
 *     TF MIN_FIRST          * s, AWAY, after -m; for qint32, high 2147483520
 *                           back: step s, base (base - L * s)
 *     TF SCALED             input lo2..hi2, * s, AWAY or EVEN
 *                           back: step s
 *     TF fake_quant         input nlo..nhi, origin nlo, * inv or / step, before -z, HALF_UP, infinite low and high
 *                           back: step. Where min == max == 0: factor 1, step 1, and 0 for the rest
 *     TF's gradients        pass nlo..nhi (infinite where min == max == 0), signed_zeros, QD_SUM_OUTSIDE
 *     OneFlow symmetric     / scale; step scale. Cambricon likewise, with the power of two
 *     OneFlow affine        / scale, before z; zero z, step scale
 *     OneFlow's codes       are floats: qd_plan_fake_quantize with step 1 and no zero
 */
#ifndef QD_CORE_PLAN_H
#define QD_CORE_PLAN_H

#include <math.h>

#include "core/layout.h"
#include "quantd/quantize.h"

typedef enum qd_rounding {
    QD_ROUND_EVEN,
    QD_ROUND_AWAY,
    QD_ROUND_HALF_UP, /* floor(v + 0.5), with the sum rounded first. */
    /* u = v, and q is the value of the float format `codes` that is nearest to clamp(u, low, high). */
    QD_ROUND_TO_FORMAT,
} qd_rounding;

/* The ways in which some libraries round to a float format. They apply in this order, after the clamp. */
typedef enum qd_quirk {
    QD_THROUGH_BFLOAT16 = 1, /* The value is rounded to this type first, and so is rounded twice. */
    QD_THROUGH_FLOAT16 = 2,
    QD_SIGN_IF_BELOW_ZERO = 4,     /* -0 gets the code of +0, though a small negative number still gets that of -0. */
    QD_SIGN_UNLESS_ABOVE_ZERO = 8, /* Both zeros get the code of -0. */
    QD_TIES_TOWARD_ZERO = 16,
} qd_quirk;

enum { QD_PLAN_ARRAYS = 11 };

typedef struct qd_plan {
    /* One value for each group. */
    union {
        struct {
            const float *input_low, *input_high; /* Give both of these, or neither. */
            const float *origin;
            const float *factor; /* Required to go from x to a code. */
            const float *before;
            const float *after;
            const float *zero;
            const float *step; /* Required to go from a code to y. */
            const float *base;
            /* A gradient passes where pass_low <= x <= pass_high; without them, where low <= u <= high. */
            const float *pass_low, *pass_high;
        };
        const float *arrays[QD_PLAN_ARRAYS];
    };
    bool divide_by_factor;
    bool divide_by_step;
    bool signed_zeros; /* A gradient that is stopped becomes g * 0, which may be -0. Otherwise it is +0. */
    /* Speed hints for the kernels, which the functions below set themselves. `prefetch` fetches ahead an input that is
     * too large for the cache, and `bypass_cache` writes such an output straight to memory. */
    bool prefetch;
    bool bypass_cache;
    bool after_is_zero; /* Another hint: `after` holds only +0, so it need not take up room in the cache. */
    qd_rounding rounding;
    unsigned quirks; /* A sum of qd_quirk values. It must be 0 unless the rounding is QD_ROUND_TO_FORMAT. */
    /* The lowest and highest code. If codes are stored, the element `codes` must be able to hold both, except that a
     * code of 2^31 is stored as 2^31 - 1. For a float format, `low` is -`high`. */
    float low, high;

    /* The element of the codes. Any can be read, but only QD_I8, QD_U8, QD_I16, QD_U16, QD_I32 and the small floats
     * can be written. */
    qd_element codes;
    unsigned packed_bits; /* 2 or 4 if one-byte codes are packed, else 0. */
} qd_plan;

/* A plan, and what it runs on. */
typedef struct qd_plan_job {
    const qd_context *context;
    const qd_plan *plan;
    const qd_layout *layout;
    const char *field; /* What errors call the input. */
} qd_plan_job;

/* These three run the plan over a tensor. The caller gives room for `layout->count` results, which must not overlap
 * the inputs. `input` has that many elements, of any type, and `report` may be NULL. Each gives QD_NOT_FINITE, with
 * the index, for an input that is not finite, a code that is NaN, or a `y` that is not finite. */
qd_status qd_plan_quantize(const qd_plan_job *job, const qd_tensor *input, void *codes, qd_report *report,
                           qd_error *err);
qd_status qd_plan_dequantize(const qd_plan_job *job, const void *codes, float *output, qd_error *err);
qd_status qd_plan_fake_quantize(const qd_plan_job *job, const qd_tensor *input, float *output, qd_report *report,
                                qd_error *err);

/* The ratio of two sums of squares in dB. With no noise it is infinite, which JSON shows as null. */
static inline double qd_decibels(double signal, double noise)
{
    return noise > 0 ? 10 * log10(signal / noise) : INFINITY;
}

/* Makes `total` the report of its own elements and those of `part` together. */
void qd_report_merge(qd_report *total, const qd_report *part);

typedef enum qd_sum_kind {
    QD_SUM_NOTHING,
    /* The gradients of a learned scale and zero point, for a plan without `pass_low`. Each element adds:
     *     to first:   g * (passes ? (y - x) * factor : q - zero), dividing by the factor if the plan does
     *     to second:  passes ? 0 : g * -step */
    QD_SUM_LEARNABLE,
    /* The gradients of a range's two ends, for a plan with `pass_low` and `pass_high`. `first` sums g where x <
     * pass_low, and `second` sums g where x > pass_high. */
    QD_SUM_OUTSIDE,
} qd_sum_kind;

/* Two sums of gradients for each group. They are added up in double, and rounded to float32 once at the end. */
typedef struct qd_sums {
    qd_sum_kind kind;
    qd_tensor *first; /* These are left alone with QD_SUM_NOTHING. */
    qd_tensor *second;
} qd_sums;

/* The straight-through gradient: `output` gets each of `gradients` where it passes, and zero where it does not. It and
 * the sums are made in the context's arena. A plan with `pass_low` and `pass_high` needs no other arrays.
 * QD_NOT_FINITE if the input or a gradient is not finite, or if a sum overflows. */
qd_status qd_plan_gradient(const qd_plan_job *job, const qd_tensor *input, const qd_tensor *gradients,
                           qd_tensor *output, qd_sums sums, qd_error *err);

#endif
