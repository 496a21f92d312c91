/* Any bytes as a body: sniffing, gzip, .npz and the encodings of text. */
#include "tests/fuzz/properties.h"

static void check(const qd_context *context, qd_bytes input)
{
    const outcome result = check_any_delivery(context->arena, input);
    if (result.error.status == QD_OK)
        check_binary_round_trips(context, &result.body);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return fuzz_with_arena(data, size, check);
}
