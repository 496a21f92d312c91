/* Fuzzes the JSON readers, comparing structure with jansson and numbers with strtof. */
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/formats/json/json_read.h"
#include "api/formats/text/text.h"
#include "api/formats/write.h"
#include "tests/fuzz/properties.h"

static void check_numbers(qd_arena *arena, qd_bytes text, const qd_tensor *tensor)
{
    qd_error err;
    char *at = qd_arena_text(arena, text.data, text.size, &err);
    for (size_t i = 0; i < qd_tensor_count(tensor); i++) {
        const float expected = strtof(at + strspn(at, "[], \t\r\n"), &at);
        const float read = ((const float *)tensor->data)[i];
        REQUIRE(isnan(expected) ? isnan(read) : read == expected && !signbit(read) == !signbit(expected));
    }
}

static void check_tensor(const qd_context *context, qd_bytes text, qd_element element)
{
    qd_error err;
    qd_tensor tensor;
    if (qd_json_read_tensor(context->arena, text, element, "x", &tensor, &err) != QD_OK) {
        check_refusal(&err);
        return;
    }
    check_json_round_trip(context, &tensor);
    if (element == QD_F32 && !memchr(text.data, '{', text.size))
        check_numbers(context->arena, text, &tensor);
}

static void check_string(qd_arena *arena, qd_bytes text)
{
    qd_error err;
    const char *string = NULL;
    if (qd_json_read_string(arena, text, "x", &string, &err) != QD_OK)
        return;
    char *printed = qd_arena_alloc(arena, 6 * strlen(string) + 2, 1, &err);
    const qd_bytes spellings[] = {text, qd_bytes_between(printed, qd_print_json_string(string, printed))};
    for (size_t i = 0; i < QD_COUNT(spellings); i++) {
        json_t *peer = json_loadb((const char *)spellings[i].data, spellings[i].size, JSON_DECODE_ANY, NULL);
        REQUIRE(peer && strcmp(json_string_value(peer), string) == 0);
        json_decref(peer);
    }
}

static void check(const qd_context *context, qd_bytes input)
{
    check_tensor(context, input, QD_F32);
    check_tensor(context, input, QD_F64);
    check_string(context->arena, input);

    json_t *peer = json_loadb((const char *)input.data, input.size, JSON_REJECT_DUPLICATES, NULL);
    qd_error err;
    qd_entries entries = {0};
    const qd_status status = qd_bytes_start_with(qd_bytes_trim(input), "{")
                                 ? qd_json_read_members(context->arena, input, "x", &entries, &err)
                                 : qd_json_read_items(context->arena, input, "x", &entries, &err);
    if (status != QD_OK)
        check_refusal(&err);
    /* jansson passes over a NUL after a number. */
    if (peer && status != QD_TOO_LARGE && !memchr(input.data, 0, input.size))
        REQUIRE(status == QD_OK && entries.count == json_object_size(peer) + json_array_size(peer));
    json_decref(peer);
    for (size_t i = 0; i < entries.count; i++) {
        check_tensor(context, entries.items[i].text, QD_F32);
        check_string(context->arena, entries.items[i].text);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return fuzz_with_arena(data, size, check);
}
