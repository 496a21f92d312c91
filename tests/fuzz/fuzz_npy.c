/* The input is an .npy header's text, a line break, and the data. The magic and the length are put in front here. */
#include <string.h>

#include "api/formats/binary/binary_file.h"
#include "tests/fuzz/properties.h"

static void check(const qd_context *context, qd_bytes input)
{
    const uint8_t *line_end = memchr(input.data, '\n', input.size);
    const size_t length = line_end ? (size_t)(line_end - input.data) + 1 : input.size;
    uint8_t prefix[12] = QD_NPY_MAGIC;
    const uint8_t version = prefix[6] = (uint8_t)(1 + input.size % 3);
    qd_write_little_endian(length, 4, prefix + 8);
    qd_bytes parts[] = {{prefix, version == 1 ? 10 : 12}, input};

    const outcome result = check_any_delivery(context->arena, join_pieces(context->arena, (qd_pieces){parts, 2}));
    if (result.error.status != QD_OK)
        return;
    REQUIRE(result.body.format == QD_BODY_NPY);
    REQUIRE(qd_tensor_size(&result.body.entries.items[0].tensor) == input.size - length);
    check_binary_round_trips(context, &result.body);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return fuzz_with_arena(data, size, check);
}
