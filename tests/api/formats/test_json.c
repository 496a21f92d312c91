#include <math.h>
#include <stdio.h>

#include "api/formats/json/json_read.h"
#include "api/formats/text/text.h"
#include "tests/api/formats/fixture.h"

FORMAT_SUITE(json);

Test(json, tensors_in_each_form)
{
    const char *const cases[][3] = {
        {" 1.5 ", "[]", "1.5"},
        {"[ ]", "[0]", "[]"},
        {"[[], []]", "[2, 0]", "[[],[]]"},
        {"[ [1 ,-0],\r\n\t[2E0, -0.0e-0] ]", "[2, 2]", "[[1.0,-0.0],[2.0,-0.0]]"},
        {"[7.038531e-26, 16777217, 1e-50]", "[3]", "[7.038531e-26,16777216.0,0.0]"},
        {"{\"shape\": [2, 1], \"data\": [1, 2]}", "[2, 1]", "[[1.0],[2.0]]"},
        {"{\"data\": [3], \"shape\": []}", "[]", "3.0"},
        {"{\"data\": [], \"shape\": [0, 3]}", "[0, 3]", "[]"},
        {"{\"data\": [[1, 2]], \"shape\": null}", "[1, 2]", "[[1.0,2.0]]"},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_tensor tensor;
        cr_assert(qd_json_read_tensor(arena, bytes_of(cases[i][0]), QD_F32, "x", &tensor, &err) == QD_OK, "%s",
                  err.detail);
        cr_expect_str_eq(qd_shape_text(&tensor.shape).text, cases[i][1]);
        cr_expect_str_eq(tensor_text(&tensor), cases[i][2]);
    }
}

Test(json, long_arrays_are_read_by_the_same_rules_as_short_ones)
{
    /* The fast reader of plain_decimal.h runs only where enough text follows, so each array is padded. */
    qd_tensor tensor;
    const char *text = qd_arena_format(arena, &err, "[-0.0,12.5,-1234567.5,12345678.0,100.25,%60d]", 1);
    cr_assert(qd_json_read_tensor(arena, bytes_of(text), QD_F32, "x", &tensor, &err) == QD_OK);
    cr_expect_str_eq(tensor_text(&tensor), "[-0.0,12.5,-1234567.5,12345678.0,100.25,1.0]");

    const char *const wrong[] = {"01.5", "-00.5", "12.", ".5", "1x.5", "--1.5"};
    for (size_t i = 0; i < QD_COUNT(wrong); i++) {
        text = qd_arena_format(arena, &err, "[%s,%60d]", wrong[i], 1);
        cr_expect(qd_json_read_tensor(arena, bytes_of(text), QD_F32, "x", &tensor, &err) == QD_UNREADABLE, "%s", text);
    }
}

Test(json, doubles_keep_long_codes_and_non_finite_words_are_values)
{
    qd_tensor tensor;
    const qd_bytes text = bytes_of("[2147483647, -0, NaN, Infinity, -Infinity]");
    cr_assert(qd_json_read_tensor(arena, text, QD_F64, "x", &tensor, &err) == QD_OK);
    const double *x = tensor.data;
    cr_expect(x[0] == 2147483647 && x[1] == 0 && signbit(x[1]) && isnan(x[2]) && x[3] == INFINITY && x[4] == -INFINITY);
}

Test(json, wrong_tensors_are_explained)
{
    const struct {
        const char *text;
        qd_status status;
        const char *words;
    } cases[] = {
        {"[[1, 2], [3]]", QD_INVALID, "x: is ragged: the array at index [1] has length 1"},
        {"[[1, 2], 3]", QD_INVALID, "ragged: index [1] is a number"},
        {"[1, [2]]", QD_INVALID, "ragged: index [1] is an array"},
        {"[[], [1]]", QD_INVALID, "ragged"},
        {"[[1, null]]", QD_UNREADABLE, "at index [0, 1], but found null"},
        {"[\"1\"]", QD_UNREADABLE, "without quotes"},
        {"true", QD_UNREADABLE, "1 and 0"},
        {"[1,]", QD_UNREADABLE, "extra comma"},
        {"[1 2]", QD_UNREADABLE, "tolist"},
        {"[1, ..., 2]", QD_UNREADABLE, "tolist"},
        {"[np.float32(1)]", QD_UNREADABLE, "tolist"},
        {"[(1, 2)]", QD_UNREADABLE, "square brackets"},
        {"[1,000]", QD_UNREADABLE, "found 000"},
        {"[1.]", QD_UNREADABLE, "found 1."},
        {"[+1]", QD_UNREADABLE, "found +1"},
        {"[-.5]", QD_UNREADABLE, "found -.5"},
        {"[0x10]", QD_UNREADABLE, "x10"},
        {"[1e]", QD_UNREADABLE, "found e"},
        {"[[1, 2", QD_UNREADABLE, "truncated"},
        {"[1]\n[2]", QD_UNREADABLE, "one array"},
        {"[[[[[[[[[[[[[[[[[1]]]]]]]]]]]]]]]]]", QD_TOO_LARGE, "16"},
        {"{\"data\": [1], \"shape\": [2]}", QD_INVALID, "needs 2 numbers"},
        {"{\"data\": [1], \"shape\": [-1]}", QD_INVALID, "whole numbers"},
        {"{\"data\": [1], \"shape\": 1}", QD_INVALID, "whole numbers"},
        {"{\"data\": [[1, 2]], \"shape\": [2, 1]}", QD_INVALID, "flatten"},
        {"{\"data\": [], \"shape\": [1e300, 0]}", QD_TOO_LARGE, "too large"},
        {"{\"data\": [], \"shape\": [1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,0]}", QD_TOO_LARGE, "17 dimensions"},
        {"{\"data\": [1], \"data\": [2]}", QD_INVALID, "second"},
        {"{\"values\": [1]}", QD_INVALID, "unknown member \"values\""},
        {"{}", QD_INVALID, "no \"data\""},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_tensor tensor;
        err.status = qd_json_read_tensor(arena, bytes_of(cases[i].text), QD_F32, "x", &tensor, &err);
        expect_error(&err, cases[i].status, cases[i].words, cases[i].text);
    }
}

Test(json, members_are_delimited_and_their_names_decoded)
{
    qd_entries members;
    const qd_bytes text =
        bytes_of("{ \"a\\u00e9\\ud83d\\ude00\\n\" : [\"]\\\"\", {\"b\": \"\\\\\"}] , \"\":-1e3,\"c\":null}");
    cr_assert(qd_json_read_members(arena, text, "x", &members, &err) == QD_OK && members.count == 3);
    cr_expect_str_eq(members.items[0].name, "a\u00E9\U0001F600\n");
    cr_expect(qd_bytes_spell(members.items[0].text, "[\"]\\\"\", {\"b\": \"\\\\\"}]"));
    cr_expect(qd_bytes_spell(members.items[1].text, "-1e3") && qd_bytes_spell(members.items[2].text, "null"));

    qd_entries items;
    cr_assert(qd_json_read_items(arena, members.items[0].text, "x", &items, &err) == QD_OK && items.count == 2);
    const char *string = NULL;
    cr_assert(qd_json_read_string(arena, items.items[0].text, "x", &string, &err) == QD_OK);
    cr_expect_str_eq(string, "]\"");
}

Test(json, wrong_objects_are_explained_with_their_place)
{
    const char *const cases[][2] = {
        {"{\"a\": 1,\n \"\u00E9\": 2 \"b\": 3}", "line 2, column 9"},
        {"{\"a\": 1,}", "remove the comma"},
        {"{a: 1}", "double quotes"},
        {"{\"a\": int8}", "double quotes"},
        {"{\"a\": True}", "json.dumps"},
        {"{\"a\" 1}", "colon"},
        {"{\"a\": [1}", "expected ]"},
        {"{\"a\": [1", "truncated"},
        {"{\"a\": \"b\\", "truncated"},
        {"{} {}", "one JSON value"},
        {"{// note\n}", "comments"},
        {"{\"\xE9\": 1}", "UTF-8"},
        {"{\"\\ud800\": 1}", "escape"},
        {"{\"a\tb\": 1}", "control"},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++)
        expect_refusal(bytes_of(cases[i][0]), (delivery){0}, QD_UNREADABLE, cases[i][1]);
}

Test(json, values_are_written_as_strict_json)
{
    qd_value *root = qd_value_new_root(arena, &err);
    qd_put_text(root, "a\"\\", "\1\n\u00E9\xE9\xED\xA0\x80");
    qd_value *list = qd_put_array(root, "list");
    qd_put_int(list, NULL, INT64_MIN);
    qd_put_float(list, NULL, 0.1F);
    qd_put_double(list, NULL, 0.1F);
    qd_put_bool(list, NULL, false);
    qd_put_object(list, NULL);
    qd_put_tensor(list, NULL, &(qd_tensor){QD_F32, {1, {2}}, (float[]){NAN, -INFINITY}});
    qd_put_tensor(list, NULL, &(qd_tensor){QD_F8_E4M3, {1, {2}}, (uint8_t[]){0x7E, 0xB8}});
    qd_put_tensor(list, NULL, &(qd_tensor){QD_U64, {0}, (uint64_t[]){UINT64_MAX}});
    qd_pieces pieces;
    cr_assert(qd_write_json(&(qd_context){qd_kernels_best(), arena, NULL}, root, &pieces, &err) == QD_OK);
    const qd_bytes text = join_pieces(arena, pieces);
    cr_expect_str_eq(qd_arena_text(arena, text.data, text.size, &err),
                     "{\"a\\\"\\\\\":\"\\u0001\\n\u00E9\uFFFD\uFFFD\uFFFD\uFFFD\",\"list\":[-9223372036854775808,0.1,"
                     "0.10000000149011612,false,{},[null,null],[448.0,-1.0],18446744073709551615]}\n");

    qd_put_tensor(root, "empty", &(qd_tensor){QD_F32, {2, {1 << 30, 0}}, ""});
    cr_expect(qd_write_json(&(qd_context){qd_kernels_best(), arena, NULL}, root, &pieces, &err) == QD_TOO_LARGE);
}

Test(json, every_int16_is_printed_as_printf_prints_it)
{
    enum { COUNT = 65536 };
    int16_t *codes = qd_arena_alloc(arena, COUNT, sizeof *codes, &err);
    char *const expected = qd_arena_alloc(arena, COUNT, 8, &err);
    char *end = expected;
    for (int i = 0; i < COUNT; i++) {
        codes[i] = (int16_t)(i + INT16_MIN);
        end += sprintf(end, "%c%d%s", i == 0 ? '[' : ',', codes[i], i == COUNT - 1 ? "]" : "");
    }
    cr_expect(strcmp(tensor_text(&(qd_tensor){QD_I16, {1, {COUNT}}, codes}), expected) == 0);
}
