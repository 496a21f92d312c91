/* Fuzzes the CSV reader. Changing the line ends and adding comments must not change what is read. */
#include <string.h>

#include "api/formats/csv/csv.h"
#include "tests/fuzz/properties.h"

static qd_bytes with_comments_and_crlf(qd_arena *arena, qd_bytes text)
{
    static const char line_end[] = "\r\n# 1;2\r\n\r\n";
    qd_error err;
    qd_buffer changed = {.arena = arena};
    for (size_t i = 0; i <= text.size; i++) {
        if (i == text.size || text.data[i] == '\n')
            REQUIRE(qd_buffer_append(&changed, line_end, strlen(line_end), &err) == QD_OK);
        else
            REQUIRE(qd_buffer_append(&changed, text.data + i, 1, &err) == QD_OK);
    }
    return qd_buffer_bytes(&changed);
}

static void check(const qd_context *context, qd_bytes input)
{
    qd_error err;
    qd_tensor tensor;
    qd_tensor again;
    const qd_status status = qd_csv_read(context->arena, input, &tensor, &err);
    REQUIRE(qd_csv_read(context->arena, with_comments_and_crlf(context->arena, input), &again, &err) == status);
    if (status != QD_OK) {
        check_refusal(&err);
        return;
    }
    REQUIRE(qd_tensor_count(&tensor) > 0 && same_tensor(&tensor, &again));
    check_json_round_trip(context, &tensor);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return fuzz_with_arena(data, size, check);
}
