/* Query strings and path segments: what is read is clean text, and is read again from its own encoding. */
#include <stdio.h>
#include <string.h>

#include "api/formats/text/text.h"
#include "api/formats/url.h"
#include "tests/fuzz/properties.h"

static void check_decoded(qd_arena *arena, const char *text)
{
    const size_t length = strlen(text);
    REQUIRE(qd_is_clean_text(qd_bytes_between(text, text + length)));
    qd_error err;
    char *encoded = qd_arena_alloc(arena, 3 * length + 1, 1, &err);
    for (size_t i = 0; i < length; i++)
        snprintf(encoded + 3 * i, 4, i % 2 ? "%%%02x" : "%%%02X", (uint8_t)text[i]);
    qd_bytes again;
    REQUIRE(qd_url_decode(arena, qd_bytes_between(encoded, encoded + 3 * length), '+', "x", &again, &err) == QD_OK);
    REQUIRE(strcmp((const char *)again.data, text) == 0);
}

static void check(const qd_context *context, qd_bytes input)
{
    qd_error err;
    qd_bytes segment;
    const qd_status as_segment = qd_url_decode(context->arena, input, '+', "x", &segment, &err);
    if (as_segment == QD_OK)
        check_decoded(context->arena, (const char *)segment.data);

    qd_entries entries;
    const qd_status as_query = qd_url_read_query(context->arena, input, &entries, &err);
    REQUIRE(as_query == as_segment || as_query == QD_TOO_LARGE);
    if (as_query != QD_OK) {
        check_refusal(&err);
        return;
    }
    for (size_t i = 0; i < entries.count; i++) {
        const char *text = (const char *)entries.items[i].text.data;
        REQUIRE(strlen(text) == entries.items[i].text.size);
        check_decoded(context->arena, entries.items[i].name);
        check_decoded(context->arena, text);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return fuzz_with_arena(data, size, check);
}
