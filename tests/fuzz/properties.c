#include "tests/fuzz/properties.h"

#include <string.h>

#include "api/formats/json/json_read.h"
#include "api/formats/write.h"

int fuzz_with_arena(const uint8_t *data, size_t size, void (*check)(const qd_context *context, qd_bytes input))
{
    static const qd_kernels *kernels; /* Asking the CPU is slow in a virtual machine. */
    kernels = kernels ? kernels : qd_kernels_best();
    qd_error err;
    const qd_context context = {kernels, qd_arena_new(NULL, &err), NULL};
    REQUIRE(context.arena);
    check(&context, (qd_bytes){data, size});
    qd_arena_free(context.arena);
    return 0;
}

void check_refusal(const qd_error *error)
{
    const qd_status status = error->status;
    REQUIRE(status == QD_INVALID || status == QD_UNREADABLE || status == QD_UNSUPPORTED || status == QD_TOO_LARGE);
    REQUIRE(strstr(error->detail, "; "));
}

outcome check_any_delivery(qd_arena *arena, qd_bytes body)
{
    const outcome whole = read_body(arena, body, (delivery){0});
    if (whole.error.status != QD_OK)
        check_refusal(&whole.error);

    const size_t choice = body.size > 0 ? body.data[body.size - 1] + body.size : 0;
    const delivery others[] = {
        {.later = 1, .streamed = choice & 1, .declared = choice & 2},
        {.first = choice % 61, .later = 2 + choice % 29, .misalignment = choice % 8, .streamed = !(choice & 1)},
    };
    for (size_t i = 0; i < QD_COUNT(others); i++) {
        /* Errors may differ when a limit is passed: the limit may be met before or after another fault, and its advice
         * depends on whether the body could be streamed. */
        const outcome other = read_body(arena, body, others[i]);
        REQUIRE((whole.error.status == QD_OK) == (other.error.status == QD_OK));
        REQUIRE(same_outcome(&whole, &other) || whole.error.status == QD_TOO_LARGE ||
                other.error.status == QD_TOO_LARGE);
    }
    return whole;
}

static qd_entries read_back(qd_arena *arena, qd_pieces pieces)
{
    const outcome result = read_body(arena, join_pieces(arena, pieces), (delivery){.limits = {1 << 24, 0}});
    REQUIRE(result.error.status == QD_OK && result.body.entries.count == 1);
    return result.body.entries;
}

void check_binary_round_trips(const qd_context *context, const qd_body *body)
{
    for (size_t i = 0; i < body->entries.count && body->entries.items[i].kind == QD_ENTRY_TENSOR; i++) {
        qd_tensor tensor = body->entries.items[i].tensor;
        const char *name = body->entries.items[i].name ? body->entries.items[i].name : "input";
        qd_error err;
        qd_pieces pieces;
        qd_value *root = qd_value_new_root(context->arena, &err);
        qd_put_tensor(root, name, &tensor);
        if (strcmp(name, "__metadata__") != 0) {
            REQUIRE(qd_write_safetensors(context, root, &pieces, &err) == QD_OK);
            const qd_entry *entry = read_back(context->arena, pieces).items;
            REQUIRE(strcmp(entry->name, name) == 0 && same_tensor(&entry->tensor, &tensor));
        }
        REQUIRE(qd_write_npy(context->arena, &tensor, &pieces, &err) == QD_OK);
        tensor.element = tensor.element >= QD_F8_E4M3 ? QD_U8 : tensor.element;
        REQUIRE(same_tensor(&read_back(context->arena, pieces).items->tensor, &tensor));
    }
}

void check_json_round_trip(const qd_context *context, const qd_tensor *tensor)
{
    if (qd_tensor_count(tensor) == 0)
        return; /* Brackets do not show the dimensions after a 0. */
    qd_error err;
    qd_buffer text = {.arena = context->arena};
    const qd_value value = {.kind = QD_VALUE_TENSOR, .as.tensor = tensor};
    REQUIRE(qd_json_append_value(&text, context->kernels, &value, &err) == QD_OK);
    if (memmem(text.data, text.size, "null", 4))
        return;
    qd_tensor read;
    REQUIRE(qd_json_read_tensor(context->arena, qd_buffer_bytes(&text), tensor->element, "x", &read, &err) == QD_OK);
    REQUIRE(same_tensor(&read, tensor));
}
