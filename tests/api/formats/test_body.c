#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

#include "api/formats/text/text.h"
#include "tests/api/formats/fixture.h"
#include "tests/support/random.h"

FORMAT_SUITE(body);

static const uint8_t zeros[4096];

static qd_bytes read_file(const char *path)
{
    FILE *file = fopen(path, "rb");
    uint8_t *data = qd_arena_alloc(arena, 4096, 1, &err);
    REQUIRE(file && data);
    const size_t size = fread(data, 1, 4096, file);
    REQUIRE(feof(file) && fclose(file) == 0);
    return (qd_bytes){data, size};
}

static void for_each_input(const char *pattern, void (*check)(const char *path, qd_bytes bytes))
{
    glob_t found;
    cr_assert(glob(qd_arena_format(arena, &err, "%s/%s", INPUTS, pattern), 0, NULL, &found) == 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        check(found.gl_pathv[i], read_file(found.gl_pathv[i]));
    globfree(&found);
}

static bool gives(qd_bytes bytes, delivery how, const outcome *expected)
{
    qd_arena *scratch = qd_arena_new(NULL, &err);
    const outcome result = read_body(scratch, bytes, how);
    const bool same = same_outcome(&result, expected);
    qd_arena_free(scratch);
    return same;
}

static void check_every_split(const char *path, qd_bytes bytes)
{
    const outcome whole = read_body(arena, bytes, (delivery){0});
    size_t different = 0;
    for (size_t way = 0; way < 4; way++) {
        delivery how = {.later = 1, .streamed = way & 1, .declared = way & 2};
        different += !gives(bytes, how, &whole);
        how.later = 0;
        for (how.first = 1; how.first <= bytes.size; how.first++) {
            how.misalignment = how.first / 8 % 8;
            different += !gives(bytes, how, &whole);
        }
    }
    cr_expect(different == 0, "%s: %zu ways differ", path, different);
}

Test(body, every_file_gives_one_outcome_wherever_it_is_split)
{
    for_each_input("*/*", check_every_split);
}

static void check_gzipped(const char *path, qd_bytes bytes)
{
    if (strstr(path, ".gz"))
        return;
    const outcome plain = read_body(arena, bytes, (delivery){0});
    const qd_bytes members = joined(joined(gzipped((qd_bytes){bytes.data, 5}), gzipped(bytes_of(""))),
                                    joined(gzipped(qd_bytes_after(bytes, 5)), (qd_bytes){zeros, 3}));
    for (size_t way = 0; way < 16; way++) {
        const delivery how = {.later = way & 1, .streamed = way & 2, .declared = way & 4, .declared_gzip = way & 8};
        cr_expect(gives(gzipped(bytes), how, &plain) && gives(members, how, &plain), "%s, way %zu", path, way);
    }
}

Test(body, gzip_of_one_member_or_several_changes_nothing)
{
    for_each_input("same/*", check_gzipped);
}

static void check_every_cut(const char *path, qd_bytes bytes)
{
    for (size_t size = 9; size < bytes.size; size++) {
        const outcome cut = read_body(arena, (qd_bytes){bytes.data, size}, (delivery){.streamed = size & 1});
        if (cut.error.status != QD_UNREADABLE || !strstr(cut.error.detail, "truncated"))
            cr_expect_fail("%s cut at %zu: %s", path, size, cut.error.detail);
    }
}

Test(body, a_binary_file_cut_anywhere_is_called_truncated)
{
    for_each_input("same/*.np*", check_every_cut);
    for_each_input("same/*.safetensors", check_every_cut);
}

static void *take_until_spent(void *state, size_t size, qd_error *error)
{
    size_t *allowed = state;
    void *memory = NULL;
    if ((*allowed)-- > 0 && posix_memalign(&memory, 64, size) == 0)
        return memory;
    qd_set_error(error, QD_NO_MEMORY, NULL, "injected");
    return NULL;
}

static void give_back(void *state, void *memory, size_t size)
{
    (void)state;
    (void)size;
    free(memory);
}

static void check_allocation_failures(const char *path, qd_bytes bytes)
{
    const outcome expected = read_body(arena, bytes, (delivery){0});
    for (size_t way = 0; way < 2; way++) {
        for (size_t nth = 1, failed = true; failed; nth++) {
            size_t allowed = nth;
            qd_arena *scarce = qd_arena_new(&(qd_allocator){take_until_spent, give_back, &allowed}, &err);
            const outcome result = read_body(scarce, bytes, (delivery){.later = 50, .streamed = way});
            failed = allowed > nth;
            cr_expect(failed ? result.error.status == QD_NO_MEMORY : same_outcome(&result, &expected), "%s at %zu",
                      path, nth);
            qd_arena_free(scarce);
        }
    }
}

Test(body, each_failed_allocation_is_reported)
{
    for_each_input("same/*", check_allocation_failures);
}

Test(body, long_tensors_of_mixed_sizes_stream_as_they_are_buffered)
{
    enum { SIZE = 3 + 80000 + 6 + 160000 };
    test_random random = {1};
    uint8_t *data = qd_arena_alloc(arena, SIZE, 1, &err);
    for (size_t i = 0; i < SIZE; i++)
        data[i] = (uint8_t)random_bits(&random);
    const qd_bytes mixed =
        safetensors_file("{\"d\":{\"dtype\":\"F32\",\"shape\":[40000],\"data_offsets\":[80009,240009]},"
                         "\"a\":{\"dtype\":\"U8\",\"shape\":[3],\"data_offsets\":[0,3]},"
                         "\"b\":{\"dtype\":\"F64\",\"shape\":[10000],\"data_offsets\":[3,80003]},"
                         "\"empty\":{\"dtype\":\"I64\",\"shape\":[0,2],\"data_offsets\":[3,3]},"
                         "\"c\":{\"dtype\":\"BF16\",\"shape\":[3],\"data_offsets\":[80003,80009]}}",
                         data, SIZE);
    const outcome buffered = read_body(arena, mixed, (delivery){.declared = true});
    cr_assert(buffered.body.entries.count == 5);
    const char *const order[] = {"a", "empty", "b", "c", "d"};
    for (size_t i = 0, offset = 0; i < 5; offset += qd_tensor_size(&buffered.body.entries.items[i++].tensor)) {
        const qd_tensor *tensor = &buffered.body.entries.items[i].tensor;
        cr_expect_str_eq(buffered.body.entries.items[i].name, order[i]);
        cr_expect((uintptr_t)tensor->data % qd_element_size(tensor->element) == 0);
        cr_expect(memcmp(tensor->data, data + offset, qd_tensor_size(tensor)) == 0);
    }

    const qd_bytes files[] = {mixed, gzipped(mixed), npy_file(">f8", false, "(30000,)", data, 240000)};
    for (size_t i = 0; i < 60; i++) {
        const outcome expected = read_body(arena, files[i % 3], (delivery){0});
        const delivery how = {1 + random_below(&random, 500), 1 + random_below(&random, i % 2 ? 200000 : 300),
                              random_below(&random, 8), .streamed = true};
        const outcome streamed = read_body(arena, files[i % 3], how);
        cr_expect(streamed.error.status == QD_OK && streamed.was_streamed && same_outcome(&streamed, &expected));
    }
}

Test(body, limits_are_exact_and_name_their_flag)
{
    const qd_bytes npy = npy_file("<f4", false, "(1024,)", zeros, sizeof zeros);
    const qd_bytes fortran = npy_file("<f4", true, "(32, 32)", zeros, sizeof zeros);
    const qd_bytes text = bytes_of(qd_arena_format(arena, &err, "[%4000d]", 1));
    const struct {
        qd_bytes body;
        bool has_sink, streams;
    } cases[] = {
        {npy, false, false}, {npy, true, true}, {fortran, true, false}, {text, false, false}, {text, true, false}};
    for (size_t i = 0; i < QD_COUNT(cases) * 4; i++) {
        const size_t size = cases[i / 4].body.size;
        const bool streams = cases[i / 4].streams;
        const qd_bytes sent = i & 1 ? gzipped(cases[i / 4].body) : cases[i / 4].body;
        delivery how = {.later = 16, .declared = i & 2, .streamed = cases[i / 4].has_sink};
        how.limits = streams ? (qd_limits){1, size} : (qd_limits){size, 1 << 20};
        const outcome within = read_body(arena, sent, how);
        cr_expect(within.error.status == QD_OK && within.was_streamed == streams, "case %zu", i);
        how.limits = streams ? (qd_limits){1, size - 1} : (qd_limits){size - 1, 1 << 20};
        expect_refusal(sent, how, QD_TOO_LARGE, streams ? "--max-stream" : "--max-body");
    }
}

Test(body, too_much_is_refused_as_soon_as_it_is_known)
{
    const qd_bytes npy = npy_file("<f4", false, "(1024,)", zeros, sizeof zeros);
    delivery how = {.later = 1, .limits = {1000, 2000}};
    cr_expect(read_body(arena, npy, how).bytes_fed == npy.size - sizeof zeros);
    how.declared = true;
    cr_expect(read_body(arena, npy, how).bytes_fed == 0);
    how.streamed = true;
    cr_expect(read_body(arena, npy, how).bytes_fed == 0);
}

Test(body, bad_gzip_is_explained)
{
    const qd_bytes good = gzipped(bytes_of("[1, 2, 3]"));
    uint8_t *flipped = qd_arena_copy(arena, good.data, good.size, 1, &err);
    flipped[good.size - 5] ^= 1;
    expect_refusal((qd_bytes){flipped, good.size}, (delivery){0}, QD_UNREADABLE, "damaged");
    expect_refusal(joined(good, bytes_of("more")), (delivery){0}, QD_UNREADABLE, "damaged");
    expect_refusal(gzipped(good), (delivery){0}, QD_UNSUPPORTED, "gzip inside gzip");
    expect_refusal(bytes_of("[1]"), (delivery){.declared_gzip = true}, QD_UNREADABLE, "Content-Encoding");
}

Test(body, a_header_length_is_not_taken_for_another_format)
{
    /* A safetensors file starts with the length of its header. These lengths look like the start of gzip, a pickle,
     * UTF-16, a JSON object and a JSON array. */
    const int lengths[] = {0x088B1F, 0x0280, 0xFEFF, '{', '['};
    for (size_t i = 0; i < QD_COUNT(lengths); i++) {
        const char *header = qd_arena_format(arena, &err, "%-*s", lengths[i],
                                             "{\"x\":{\"dtype\":\"I8\",\"shape\":[],\"data_offsets\":[0,1]}}");
        const qd_tensor tensor = tensor_in(safetensors_file(header, "\x07", 1));
        cr_expect_str_eq(tensor_text(&tensor), "7");
    }
    cr_expect(read_body(arena, bytes_of("{\"amax\":{\"data\":1}}"), (delivery){0}).body.format == QD_BODY_JSON);
}

Test(body, text_is_json_a_table_or_nothing)
{
    const struct {
        const char *text;
        qd_body_format format;
    } cases[] = {{"", QD_BODY_NONE},
                 {" \r\n", QD_BODY_NONE},
                 {"-1.5e3\n", QD_BODY_JSON},
                 {"\n[1]", QD_BODY_JSON},
                 {"1\n2", QD_BODY_CSV},
                 {".5", QD_BODY_CSV},
                 {"05", QD_BODY_CSV},
                 {"1.", QD_BODY_CSV},
                 {"PAR1,PAR2\n1,2", QD_BODY_CSV},
                 {"[mV],[mA]\n1,2\n", QD_BODY_CSV},
                 {"[NaN,\n1]", QD_BODY_JSON}};
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        const outcome result = read_body(arena, bytes_of(cases[i].text), (delivery){0});
        cr_expect(result.error.status == QD_OK && result.body.format == cases[i].format, "%s", cases[i].text);
    }
}

Test(body, utf16_becomes_utf8)
{
    static const uint8_t big_endian[] = {0xFE, 0xFF, 0,    '{', 0,   '"', 0,   0xE9, 0x20, 0xAC, 0xD8,
                                         0x3D, 0xDE, 0x00, 0,   '"', 0,   ':', 0,    '1',  0,    '}'};
    const outcome result = read_body(arena, (qd_bytes){big_endian, sizeof big_endian}, (delivery){0});
    cr_assert(result.body.entries.count == 1);
    cr_expect_str_eq(result.body.entries.items[0].name, "\u00E9\u20AC\U0001F600");
    expect_refusal((qd_bytes){big_endian, 12}, (delivery){0}, QD_UNREADABLE, "surrogate");
    expect_refusal((qd_bytes){big_endian, 5}, (delivery){0}, QD_UNREADABLE, "truncated");
}
