#include <criterion/criterion.h>

#include "api/weights/weight_record.h"

/* Version 1 of a bfloat16 [6, 300] as asymmetric int4 under pytorch, in blocks of 128 along axis -1, with mse. Stores
 * hold such headers, so this must stay readable. */
static const uint64_t version_1[] = {
    1, 2,   2,          0, 0, 4, 1, 0, 0, 0, 1, 128, 1, 7, 0x4000000000000000, 0x3FF0000000000000, 0x3FE0000000000000,
    6, 300, UINT64_MAX,
};

static qd_error err;

static qd_status decode(const uint64_t *words, size_t size, qd_weight *out)
{
    return qd_weight_decode(&(qd_record){.name = "w", .header = {(const uint8_t *)words, size}}, out, &err);
}

Test(weight_record, version_1_is_read_and_written)
{
    qd_weight weight;
    cr_assert_eq(decode(version_1, sizeof(version_1), &weight), QD_OK);
    const qd_scheme *scheme = &weight.format.scheme;
    cr_assert(weight.element == QD_BF16 && !weight.kept && weight.method == QD_CLIP_MSE);
    cr_assert_str_eq(qd_shape_text(&weight.shape).text, "[6, 300]");
    cr_assert_str_eq(qd_dtype_name(scheme->dtype), "int4");
    cr_assert(scheme->convention == QD_PYTORCH && !scheme->symmetric && scheme->axes[0] == -1 &&
              scheme->block_size == 128);
    cr_assert(weight.report.clipped == 7 && weight.report.signal == 2 && weight.report.noise == 1 &&
              weight.report.max_abs == 0.5);
    cr_assert_eq(qd_weight_measure(&weight).stored, 900 + 18 * 5);

    qd_arena *arena = qd_arena_new(NULL, &err);
    qd_record record;
    cr_assert_eq(qd_weight_encode(arena, &weight, &record, &err), QD_OK);
    cr_assert_eq(record.header.size, sizeof(version_1));
    cr_assert_arr_eq(record.header.data, version_1, sizeof(version_1));
    qd_arena_free(arena);
}

/* Chunks are found by these numbers alone. */
Test(weight_record, version_1_cuts_slabs_of_whole_rows)
{
    qd_weight weight;
    qd_tiling tiling;
    cr_assert_eq(decode(version_1, sizeof(version_1), &weight), QD_OK);
    weight.shape.dims[0] = 1000;
    cr_assert_eq(qd_weight_tiling(&weight, &tiling, &err), QD_OK);
    cr_assert(tiling.slab_count == 3 && qd_tiling_slab(&tiling, 2).start == (size_t)2 * 436 * 300);
    cr_assert(qd_codes_chunk(2) == 4 && qd_scales_chunk(2) == 5);
}

Test(weight_record, a_newer_or_damaged_header_is_refused)
{
    qd_weight weight;
    for (size_t size = 0; size < sizeof(version_1); size++)
        cr_assert_eq(decode(version_1, size, &weight), QD_INTERNAL, "%zu bytes", size);
    uint64_t words[QD_COUNT(version_1)];
    memcpy(words, version_1, sizeof(words));
    words[QD_COUNT(words) - 1] = 2;
    cr_assert_eq(decode(words, sizeof(words), &weight), QD_INTERNAL);
    words[0] = 3;
    cr_assert_eq(decode(words, sizeof(words), &weight), QD_CONFLICT);
}

Test(weight_record, what_a_newer_release_has_appended_is_not_called_damaged)
{
    enum { ELEMENT = 1, DTYPE_KIND = 4, CONVENTION = 6, METHOD = 12 };
    const size_t places[] = {ELEMENT, DTYPE_KIND, CONVENTION, METHOD};
    for (size_t i = 0; i < QD_COUNT(places); i++) {
        uint64_t words[QD_COUNT(version_1)];
        memcpy(words, version_1, sizeof(words));
        words[places[i]] = 100;
        qd_weight weight;
        cr_assert_eq(decode(words, sizeof(words), &weight), QD_CONFLICT, "word %zu", places[i]);
        cr_assert_not_null(strstr(err.detail, "newer quantd"));
    }
}

Test(weight_record, version_2_is_written_and_read)
{
    /* After version 1's words: the extension's size, opaque_dtype, has_scale_dtype, is_linear, bfloat16, and "*a". */
    const uint64_t extension[] = {40, 0, 1, 1, 2, '*' | 'a' << 8};
    uint64_t words[QD_COUNT(version_1) + QD_COUNT(extension)];
    memcpy(words, version_1, sizeof(version_1));
    memcpy(words + QD_COUNT(version_1), extension, sizeof(extension));
    words[0] = 2;
    const size_t size = sizeof(words) - 5;

    qd_weight weight;
    cr_assert_eq(decode(words, size, &weight), QD_OK, "%s", err.detail);
    cr_assert(weight.has_scale_dtype && weight.is_linear && weight.format.scale_element == QD_BF16);
    cr_assert_str_eq(weight.excluded_by, "*a");
    qd_arena *arena = qd_arena_new(NULL, &err);
    qd_record record;
    cr_assert_eq(qd_weight_encode(arena, &weight, &record, &err), QD_OK);
    cr_assert_eq(record.header.size, size);
    cr_assert_arr_eq(record.header.data, words, size);
    qd_arena_free(arena);

    for (size_t cut = 0; cut < size; cut++)
        cr_assert_eq(decode(words, cut, &weight), QD_INTERNAL, "%zu bytes", cut);
}

Test(weight_record, a_word_that_a_later_release_has_appended_must_be_zero)
{
    /* An extension of 41 words, and then an empty glob. */
    uint64_t words[QD_COUNT(version_1) + 42] = {0}, *extension = words + QD_COUNT(version_1);
    memcpy(words, version_1, sizeof(version_1));
    words[0] = 2;
    extension[0] = 41 * sizeof(uint64_t);
    qd_weight weight;
    cr_assert_eq(decode(words, sizeof(words), &weight), QD_OK, "%s", err.detail);
    extension[40] = 1;
    cr_assert_eq(decode(words, sizeof(words), &weight), QD_CONFLICT);
}
