#include "api/formats/text/text.h"
#include "core/small_floats.h"
#include "tests/api/formats/fixture.h"

FORMAT_SUITE(binary);

static const uint8_t zeros[16];

Test(binary, fortran_order_of_any_rank_becomes_row_major)
{
    enum { A = 3, B = 2, C = 5, D = 37 };
    uint16_t column_major[D][C][B][A];
    for (size_t i = 0; i < (size_t)A * B * C * D; i++)
        column_major[i % D][i / D % C][i / D / C % B][i / D / C / B] = __builtin_bswap16((uint16_t)i);
    const qd_tensor tensor = tensor_in(npy_file(">u2", true, "(3, 2, 5, 37)", column_major, sizeof column_major));
    cr_assert_str_eq(qd_shape_text(&tensor.shape).text, "[3, 2, 5, 37]");
    size_t misplaced = 0;
    for (size_t i = 0; i < qd_tensor_count(&tensor); i++)
        misplaced += ((const uint16_t *)tensor.data)[i] != i;
    cr_expect(misplaced == 0);
}

Test(binary, npy_shapes_as_python_spells_them)
{
    const char *const cases[][2] = {{"()", "[]"}, {"(1,)", "[1]"}, {"(1L, 1L)", "[1, 1]"}, {"( 1,1, )", "[1, 1]"}};
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        const qd_tensor tensor = tensor_in(npy_file("|i1", true, cases[i][0], zeros, 1));
        cr_expect_str_eq(qd_shape_text(&tensor.shape).text, cases[i][1]);
    }
}

Test(binary, wrong_npy_headers_are_refused)
{
    const struct {
        const char *descr, *shape;
        qd_status status;
        const char *words;
    } cases[] = {
        {"<f4", "(1099511627776, 1099511627776)", QD_TOO_LARGE, "too large"},
        {"<f4", "(18446744073709551617,)", QD_TOO_LARGE, "too large"},
        {"<f4", "(0, 4000000000)", QD_TOO_LARGE, "empty tensor"},
        {"<f4", "(1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1)", QD_TOO_LARGE, "17 dimensions"},
        {"<f4", "(-1,)", QD_UNREADABLE, "header"},
        {"<f4", "(1,), 'shape': (1,)", QD_UNREADABLE, "header"},
        {"<f4", "(2,)", QD_UNREADABLE, "truncated"},
        {"<f2", "(1,)", QD_UNREADABLE, "goes on after"},
        {"<f16", "(1,)", QD_UNSUPPORTED, "astype"},
        {"<U1", "(1,)", QD_UNSUPPORTED, "text"},
        {"", "(1,)", QD_UNSUPPORTED, "astype"},
    };
    for (size_t i = 0; i < QD_COUNT(cases) * 2; i++)
        expect_refusal(npy_file(cases[i / 2].descr, false, cases[i / 2].shape, zeros, 4), (delivery){.declared = i & 1},
                       cases[i / 2].status, cases[i / 2].words);
}

#define TENSOR(name, dtype, shape, offsets)                                                                            \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

Test(binary, wrong_safetensors_headers_are_refused)
{
    const struct {
        const char *header;
        qd_status status;
        const char *words;
    } cases[] = {
        {"{" TENSOR("a", "F32", "[1]", "[4,8]") "}", QD_UNREADABLE, "a: its data_offsets start at 4"},
        {"{" TENSOR("a", "F32", "[2]", "[0,8]") "," TENSOR("b", "F32", "[1]", "[4,8]") "}", QD_UNREADABLE, "overlap"},
        {"{" TENSOR("a", "F32", "[1]", "[0,4]") "," TENSOR("a", "F32", "[1]", "[4,8]") "}", QD_UNREADABLE, "two"},
        {"{" TENSOR("a", "F32", "[1]", "[0,8]") "}", QD_UNREADABLE, "takes 4 bytes"},
        {"{" TENSOR("a", "F32", "[2]", "[8,0]") "}", QD_UNREADABLE, "takes 8 bytes"},
        {"{" TENSOR("a", "F32", "[1]", "[0,4]") "}", QD_UNREADABLE, "goes on after"},
        {"{" TENSOR("a", "F32", "[-2]", "[0,8]") "}", QD_UNREADABLE, "whole numbers"},
        {"{" TENSOR("a", "F32", "[2.0]", "[0,8]") "}", QD_UNREADABLE, "whole numbers"},
        {"{" TENSOR("a", "F32", "[2]", "[0,8,8]") "}", QD_UNREADABLE, "two data_offsets"},
        {"{" TENSOR("a", "C32", "[1]", "[0,4]") "}", QD_UNSUPPORTED, "C32"},
        {"{" TENSOR("a", "U8", "[4294967296,4294967296]", "[0,0]") "}", QD_TOO_LARGE, "too large"},
        {"{" TENSOR("a\\u0000", "F32", "[2]", "[0,8]") "}", QD_INVALID, "NUL"},
        {"{\"__metadata__\":{\"k\":1}}", QD_INVALID, "__metadata__: k"},
        {"{\"__metadata__\":{},\"__metadata__\":{}}", QD_UNREADABLE, "twice"},
        {"{\"a\":[]}", QD_UNREADABLE, "dtype"},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++)
        expect_refusal(safetensors_file(cases[i].header, zeros, 8), (delivery){0}, cases[i].status, cases[i].words);
}

Test(binary, every_element_survives_both_writers)
{
    static const _Alignas(8) uint8_t data[48] = "the bytes of up to six elements of any type ...";
    const qd_context context = {qd_kernels_best(), arena, NULL};
    qd_value *root = qd_value_new_root(arena, &err);
    for (qd_element element = QD_F32; element < qd_element_count; element++) {
        qd_tensor tensor = {element, {2, {1, 3}}, data};
        qd_put_tensor(root, qd_element_name(element), &tensor);
        qd_pieces pieces;
        cr_assert(qd_write_npy(arena, &tensor, &pieces, &err) == QD_OK);
        cr_expect(pieces.items[0].size % 64 == 0 && pieces.items[1].data == data);
        const qd_tensor read = tensor_in(join_pieces(arena, pieces));
        tensor.element = qd_small_float_of(element).bits != 0 ? QD_U8 : element;
        cr_expect(same_tensor(&read, &tensor), "%s", qd_element_name(element));
    }
    qd_put_null(root, "absent");
    qd_put_text(root, "text", "a \"b\"\n");
    qd_put_shape(root, "shape", &(qd_shape){2, {1, 3}});

    qd_pieces pieces;
    cr_assert(qd_write_safetensors(&context, root, &pieces, &err) == QD_OK);
    const qd_entries entries = read_body(arena, join_pieces(arena, pieces), (delivery){0}).body.entries;
    cr_assert(entries.count == qd_element_count + 2);
    size_t offset = pieces.items[0].size;
    for (const qd_entry *entry = entries.items; entry->kind == QD_ENTRY_TENSOR; entry++) {
        const qd_element element = entry->tensor.element;
        const bool is_under_a_byte = strstr(entry->name, "_e") && !strstr(entry->name, "float8_");
        cr_expect_str_eq(qd_element_name(element), is_under_a_byte ? "uint8" : entry->name);
        cr_expect(same_tensor(&entry->tensor, &(qd_tensor){element, {2, {1, 3}}, data}));
        cr_expect(offset % qd_element_size(element) == 0);
        offset += qd_tensor_size(&entry->tensor);
    }
    cr_expect(qd_bytes_spell(entries.items[entries.count - 2].text, "a \"b\"\n"));
    cr_expect(qd_bytes_spell(entries.items[entries.count - 1].text, "[1,3]"));
}

Test(binary, a_header_alone_keeps_the_order_of_the_members)
{
    const qd_context context = {qd_kernels_best(), arena, NULL};
    qd_value *root = qd_value_new_root(arena, &err);
    qd_put_tensor(root, "small", &(qd_tensor){.element = QD_I8});
    qd_put_tensor(root, "large", &(qd_tensor){.element = QD_I16});
    qd_bytes header;
    cr_assert(qd_write_safetensors_header(&context, root, &header, &err) == QD_OK);
    const qd_entries entries = read_body(arena, joined(header, bytes_of("\1\2\1")), (delivery){0}).body.entries;
    cr_assert(entries.count == 2);
    cr_expect_str_eq(tensor_text(&entries.items[0].tensor), "1");
    cr_expect_str_eq(tensor_text(&entries.items[1].tensor), "258");

    qd_put_tensor(root, "__metadata__", &(qd_tensor){.element = QD_I8});
    cr_expect(qd_write_safetensors_header(&context, root, &header, &err) == QD_INVALID);
}
