#include "tests/kernels/cases.h"

#include <float.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/small_floats.h"

void *unaligned_room(qd_arena *arena, test_random *random, size_t size, size_t alignment)
{
    qd_error err;
    const size_t offset = random_below(random, 8) * alignment;
    uint8_t *room = qd_arena_alloc(arena, offset + size, 1, &err);
    if (!room) {
        fprintf(stderr, "%s\n", err.detail);
        exit(EXIT_FAILURE);
    }
    return room + offset;
}

static bool one_in(test_random *random, size_t n)
{
    return random_below(random, n) == 0;
}

static float any_finite(test_random *random)
{
    const float value = qd_float_from_bits((uint32_t)random_bits(random));
    return isfinite(value) ? value : FLT_MAX;
}

/* Half are powers of two, which keep a tie exact. */
static float some_factor(test_random *random)
{
    const float power = ldexpf(1, (int)random_below(random, 13) - 6);
    return one_in(random, 2) ? power : power * (1 + (float)random_unit(random));
}

static float some_integer(test_random *random)
{
    return (float)random_below(random, 19) - 9;
}

static float some_negative(test_random *random)
{
    return one_in(random, 8) ? -0.0F : -40 * some_factor(random);
}

static float some_positive(test_random *random)
{
    return -some_negative(random);
}

static float *some_array(test_case *made, test_random *random, float (*draw)(test_random *))
{
    float *array = unaligned_room(made->arena, random, made->groups * sizeof(float), sizeof(float));
    for (size_t i = 0; i < made->groups; i++)
        array[i] = draw(random);
    return array;
}

static float *perhaps_array(test_case *made, test_random *random, float (*draw)(test_random *))
{
    return one_in(random, 2) ? some_array(made, random, draw) : NULL;
}

#define SMALL_FLOAT_CODES(element, kind, name, short_name, safetensors, bits, mantissa_bits, bias, code, largest)      \
    {.codes = (element), .low = -(largest), .high = (largest), .rounding = QD_ROUND_TO_FORMAT},

static qd_plan some_codes(test_random *random)
{
    static const qd_plan choices[] = {{.codes = QD_I8, .low = -128, .high = 127},
                                      {.codes = QD_I8, .low = -7, .high = 7},
                                      {.codes = QD_U8, .low = 0, .high = 255},
                                      {.codes = QD_U8, .low = 0, .high = 3},
                                      {.codes = QD_I16, .low = -32768, .high = 32767},
                                      {.codes = QD_U16, .low = 0, .high = 65535},
                                      {.codes = QD_I32, .low = -0x1p31F, .high = 0x1p31F},
                                      QD_SMALL_FLOATS(SMALL_FLOAT_CODES)};
    return choices[random_below(random, QD_COUNT(choices))];
}

static qd_plan some_plan(test_case *made, test_random *random)
{
    qd_plan plan = some_codes(random);
    const bool integers = plan.rounding != QD_ROUND_TO_FORMAT;
    float *factor = some_array(made, random, some_factor);
    if (one_in(random, 16))
        factor[random_below(random, made->groups)] = one_in(random, 2) ? 0 : INFINITY;
    plan.factor = factor;
    plan.step = some_array(made, random, some_factor);
    plan.divide_by_factor = one_in(random, 2);
    plan.divide_by_step = one_in(random, 4);
    plan.prefetch = one_in(random, 2);
    plan.bypass_cache = one_in(random, 2);
    plan.signed_zeros = one_in(random, 2);
    plan.after = integers ? perhaps_array(made, random, some_integer) : NULL;
    plan.zero = perhaps_array(made, random, some_integer);
    plan.quirks = integers || one_in(random, 4) ? 0 : (unsigned)random_below(random, (size_t)2 * QD_TIES_TOWARD_ZERO);
    if (one_in(random, 2))
        return plan;

    plan.input_low = perhaps_array(made, random, some_negative);
    plan.input_high =
        plan.input_low ? some_array(made, random, one_in(random, 8) ? some_negative : some_positive) : NULL;
    plan.origin = perhaps_array(made, random, some_integer);
    plan.before = perhaps_array(made, random, some_integer);
    plan.base = perhaps_array(made, random, random_gaussian);
    if (integers)
        plan.rounding = (qd_rounding)random_below(random, QD_ROUND_TO_FORMAT);
    return plan;
}

/* A tie between two integers, or between two values of a small float format. */
static float some_tie(test_random *random)
{
    if (one_in(random, 2))
        return (float)random_below(random, (size_t)1 << random_below(random, 24)) + 0.5F;
    return ldexpf((float)random_below(random, 32), (int)random_below(random, 34) - 21);
}

static float some_input(test_random *random, const qd_plan *plan, size_t group, bool with_huge)
{
    const float sign = one_in(random, 2) ? -1 : 1;
    const size_t kind = random_below(random, 8);
    if (kind == 0)
        return sign * 0;
    if (kind == 1)
        return sign * qd_float_from_bits((uint32_t)random_below(random, 1 << 23)); /* Subnormal. */
    if (kind == 2 && with_huge)
        return one_in(random, 2) ? any_finite(random) : sign * FLT_MAX;
    const float factor = plan->factor[group];
    const float tie = plan->divide_by_factor ? some_tie(random) * factor : some_tie(random) / factor;
    if (kind <= 3 || !isfinite(tie))
        return 50 * random_gaussian(random);
    return sign * (kind <= 5 ? tie : nextafterf(tie, kind == 6 ? 0 : FLT_MAX));
}

static const float *some_inputs(const test_case *made, test_random *random, size_t spoil_one_in)
{
    static const float not_finite[] = {NAN, -NAN, INFINITY, -INFINITY};
    float *x = unaligned_room(made->arena, random, made->n * sizeof(float), sizeof(float));
    const bool with_huge = one_in(random, 2), only_zeros = one_in(random, 32);
    const qd_patch *patch = &made->patch;
    for (size_t at = 0; at < made->n; at++) {
        const size_t group = qd_patch_group(patch, at / patch->length, at % patch->length);
        x[at] = some_input(random, &made->plan, group, with_huge) * (only_zeros ? 0.0F : 1.0F);
    }
    if (made->n > 0 && one_in(random, spoil_one_in))
        x[random_below(random, made->n)] = not_finite[random_below(random, QD_COUNT(not_finite))];
    return x;
}

static const float *some_byte_ties(const test_case *made, test_random *random)
{
    float *x = unaligned_room(made->arena, random, made->n * sizeof(float), sizeof(float));
    const qd_patch *patch = &made->patch;
    const size_t rarity = one_in(random, 2) ? 1 : 16; /* A lone tie is not saved by the care that its neighbours get. */
    for (size_t at = 0; at < made->n; at++) {
        const float factor = made->plan.factor[qd_patch_group(patch, at / patch->length, at % patch->length)];
        const float code = (float)random_below(random, 420) - (one_in(random, rarity) ? 140.5F : 140.25F);
        const float value = made->plan.divide_by_factor ? code * factor : code / factor;
        x[at] = isnormal(value) ? qd_float_from_bits(qd_float_bits(value) + (uint32_t)random_below(random, 5) - 2) : 1;
    }
    return x;
}

test_case make_case(qd_arena *arena, test_random *random, size_t length)
{
    test_case made = {.arena = arena};
    made.patch.rows = one_in(random, 2) ? 1 : random_below(random, 10);
    if (length == QD_HALF_ROW) /* These have loops of their own, some of which take many rows at once. */
        made.patch.rows = random_below(random, 70);
    made.patch.length = length;
    made.patch.group = 1 + random_below(random, 3);
    made.patch.strided = one_in(random, 2);
    made.n = qd_patch_count(&made.patch);
    made.groups = made.patch.group + (made.patch.strided ? length : made.patch.rows);
    made.plan = some_plan(&made, random);
    made.pass_low = some_array(&made, random, some_negative);
    made.pass_high = some_array(&made, random, some_positive);
    made.x = some_inputs(&made, random, 8);
    made.g = some_inputs(&made, random, 16);
    made.byte_ties = some_byte_ties(&made, random);

    uint64_t *raw = unaligned_room(arena, random, made.n * sizeof *raw, sizeof *raw);
    /* Half the time no byte has bit 6, which keeps every float format finite. */
    const uint64_t mask = one_in(random, 2) ? UINT64_MAX : 0xbfbfbfbfbfbfbfbf;
    for (size_t at = 0; at < made.n; at++)
        raw[at] = random_bits(random) & mask;
    made.raw = raw;
    return made;
}
