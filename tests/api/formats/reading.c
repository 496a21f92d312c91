#include "tests/api/formats/reading.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void fail_requirement(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
    abort();
}

typedef struct gatherer {
    qd_buffer data;
    const qd_body *body;
    size_t tensor;
    size_t tensor_end; /* Where the current tensor's bytes end in `data`. */
} gatherer;

static qd_status begin_gathering(void *state, const qd_body *body, qd_error *err)
{
    gatherer *g = state;
    REQUIRE(!g->body);
    g->body = body;
    g->tensor_end = body->entries.count > 0 ? qd_tensor_size(&body->entries.items[0].tensor) : 0;
    return qd_buffer_reserve(&g->data, 0, err);
}

static qd_status gather(void *state, size_t tensor, const void *elements, size_t count, qd_error *err)
{
    gatherer *g = state;
    REQUIRE(g->body && tensor >= g->tensor && tensor < g->body->entries.count && count > 0);
    while (g->tensor < tensor) {
        REQUIRE(g->data.size == g->tensor_end);
        g->tensor_end += qd_tensor_size(&g->body->entries.items[++g->tensor].tensor);
    }
    const size_t size = qd_element_size(g->body->entries.items[tensor].tensor.element);
    REQUIRE((uintptr_t)elements % size == 0 && g->data.size + count * size <= g->tensor_end);
    return qd_buffer_append(&g->data, elements, count * size, err);
}

static void attach_gathered(const gatherer *g, const qd_body *body)
{
    size_t offset = 0;
    for (size_t i = 0; i < body->entries.count && body->entries.items[i].kind == QD_ENTRY_TENSOR; i++) {
        body->entries.items[i].tensor.data = g->data.data + offset;
        offset += qd_tensor_size(&body->entries.items[i].tensor);
    }
    REQUIRE(offset == g->data.size);
}

/* Each piece gets its own allocation, so that a sanitizer catches a read past its end or after the call returns. */
static qd_status feed_copy(qd_body_reader *reader, qd_bytes piece, size_t misalignment, qd_error *err)
{
    uint8_t *copy = malloc(misalignment + piece.size);
    REQUIRE(copy);
    memcpy(copy + misalignment, piece.data, piece.size);
    const qd_status status = qd_body_reader_feed(reader, (qd_bytes){copy + misalignment, piece.size}, err);
    free(copy);
    return status;
}

static qd_status deliver(qd_arena *arena, qd_bytes bytes, delivery how, gatherer *g, outcome *out)
{
    const qd_context context = {.arena = arena};
    const qd_body_sink sink = {begin_gathering, gather, g};
    const qd_body_options options = {
        .limits = how.limits.max_body > 0 ? how.limits : (qd_limits){1 << 20, 1 << 20},
        .declared_size = how.declared ? (int64_t)bytes.size : -1,
        .declared_gzip = how.declared_gzip,
        .sink = how.streamed ? sink : (qd_body_sink){0},
    };
    qd_body_reader *reader = NULL;
    QD_TRY(qd_body_reader_new(&context, &options, &reader, &out->error));
    while (out->bytes_fed < bytes.size) {
        const size_t wanted = out->bytes_fed == 0 && how.first > 0 ? how.first : how.later > 0 ? how.later : SIZE_MAX;
        const qd_bytes piece = {bytes.data + out->bytes_fed, qd_min_size(wanted, bytes.size - out->bytes_fed)};
        out->bytes_fed += piece.size;
        QD_TRY(feed_copy(reader, piece, how.misalignment, &out->error));
    }
    return qd_body_reader_finish(reader, &out->body, &out->error);
}

outcome read_body(qd_arena *arena, qd_bytes bytes, delivery how)
{
    outcome out = {0};
    gatherer g = {.data.arena = arena};
    const qd_status status = deliver(arena, bytes, how, &g, &out);
    REQUIRE(status == out.error.status);
    out.was_streamed = g.body != NULL;
    if (status == QD_OK && out.was_streamed)
        attach_gathered(&g, &out.body);
    return out;
}

static bool same_bytes(const void *a, const void *b, size_t size)
{
    return size == 0 || memcmp(a, b, size) == 0;
}

bool same_tensor(const qd_tensor *a, const qd_tensor *b)
{
    return a->element == b->element && qd_shape_equal(&a->shape, &b->shape) &&
           same_bytes(a->data, b->data, qd_tensor_size(a));
}

static bool same_entry(const qd_entry *a, const qd_entry *b)
{
    if (a->kind != b->kind || (a->name && b->name ? strcmp(a->name, b->name) != 0 : a->name != b->name))
        return false;
    if (a->kind == QD_ENTRY_TENSOR)
        return same_tensor(&a->tensor, &b->tensor);
    return a->text.size == b->text.size && same_bytes(a->text.data, b->text.data, a->text.size);
}

bool same_body(const qd_body *a, const qd_body *b)
{
    bool same = a->format == b->format && a->entries.count == b->entries.count;
    for (size_t i = 0; same && i < a->entries.count; i++)
        same = same_entry(&a->entries.items[i], &b->entries.items[i]);
    return same;
}

bool same_outcome(const outcome *a, const outcome *b)
{
    if (a->error.status != b->error.status)
        return false;
    return a->error.status == QD_OK ? same_body(&a->body, &b->body) : strcmp(a->error.detail, b->error.detail) == 0;
}

qd_bytes join_pieces(qd_arena *arena, qd_pieces pieces)
{
    qd_error err;
    qd_buffer joined = {.arena = arena};
    for (size_t i = 0; i < pieces.count; i++)
        REQUIRE(qd_buffer_append(&joined, pieces.items[i].data, pieces.items[i].size, &err) == QD_OK);
    return qd_buffer_bytes(&joined);
}
