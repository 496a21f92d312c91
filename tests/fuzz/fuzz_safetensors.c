/* The input is a safetensors header's text, a line break, and the data. The length is put in front here. */
#include <string.h>

#include "api/formats/binary/binary_file.h"
#include "tests/fuzz/properties.h"

static void check(const qd_context *context, qd_bytes input)
{
    const uint8_t *line_end = memchr(input.data, '\n', input.size);
    const size_t length = line_end ? (size_t)(line_end - input.data) + 1 : input.size;
    uint8_t prefix[QD_SAFETENSORS_PREFIX];
    qd_write_little_endian(length, sizeof prefix, prefix);
    qd_bytes parts[] = {{prefix, sizeof prefix}, input};

    const outcome result = check_any_delivery(context->arena, join_pieces(context->arena, (qd_pieces){parts, 2}));
    if (result.error.status != QD_OK || result.body.format != QD_BODY_SAFETENSORS)
        return;
    size_t offset = length;
    for (size_t i = 0; i < result.body.entries.count; i++) {
        const qd_entry *entry = &result.body.entries.items[i];
        const size_t size = entry->kind == QD_ENTRY_TENSOR ? qd_tensor_size(&entry->tensor) : 0;
        REQUIRE(size == 0 || memcmp(entry->tensor.data, input.data + offset, size) == 0);
        offset += size;
    }
    REQUIRE(offset == input.size);
    check_binary_round_trips(context, &result.body);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return fuzz_with_arena(data, size, check);
}
