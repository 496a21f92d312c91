#include "tests/api/formats/fixture.h"

#define ZLIB_CONST
#include <zlib.h>

#include "api/formats/text/text.h"
#include "api/formats/write.h"

qd_arena *arena;
qd_error err;

void open_arena(void)
{
    arena = qd_arena_new(NULL, &err);
    REQUIRE(arena);
}

void close_arena(void)
{
    qd_arena_free(arena);
}

qd_bytes bytes_of(const char *text)
{
    return (qd_bytes){qd_arena_copy(arena, text, strlen(text), 1, &err), strlen(text)};
}

qd_bytes joined(qd_bytes a, qd_bytes b)
{
    return join_pieces(arena, (qd_pieces){(qd_bytes[]){a, b}, 2});
}

qd_bytes npy_file(const char *descr, bool fortran_order, const char *shape, const void *data, size_t size)
{
    const qd_bytes header = bytes_of(qd_arena_format(arena, &err, "{'descr': '%s', 'fortran_order': %s, 'shape': %s}\n",
                                                     descr, fortran_order ? "True" : "False", shape));
    const uint8_t prefix[] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, (uint8_t)header.size, (uint8_t)(header.size >> 8)};
    return joined(joined((qd_bytes){prefix, sizeof prefix}, header), (qd_bytes){data, size});
}

qd_bytes safetensors_file(const char *header, const void *data, size_t size)
{
    const uint64_t length = strlen(header);
    return joined(joined((qd_bytes){(const uint8_t *)&length, 8}, bytes_of(header)), (qd_bytes){data, size});
}

qd_bytes gzipped(qd_bytes bytes)
{
    z_stream stream = {.next_in = bytes.data, .avail_in = (unsigned)bytes.size};
    REQUIRE(deflateInit2(&stream, Z_DEFAULT_COMPRESSION, Z_DEFLATED, 31, 8, Z_DEFAULT_STRATEGY) == Z_OK);
    stream.avail_out = (unsigned)deflateBound(&stream, bytes.size);
    uint8_t *const start = stream.next_out = qd_arena_alloc(arena, stream.avail_out, 1, &err);
    REQUIRE(deflate(&stream, Z_FINISH) == Z_STREAM_END && deflateEnd(&stream) == Z_OK);
    return (qd_bytes){start, stream.total_out};
}

void expect_error(const qd_error *error, qd_status status, const char *words, const char *subject)
{
    cr_expect(error->status == status && strstr(error->detail, words), "%s: wanted status %d with \"%s\", got %d: %s",
              subject, status, words, error->status, error->status == QD_OK ? "" : error->detail);
}

void expect_refusal(qd_bytes body, delivery how, qd_status status, const char *words)
{
    const outcome result = read_body(arena, body, how);
    expect_error(&result.error, status, words, qd_excerpt_of(body).text);
}

qd_tensor tensor_in(qd_bytes body)
{
    const outcome result = read_body(arena, body, (delivery){0});
    cr_assert(result.error.status == QD_OK, "%s: %s", qd_excerpt_of(body).text, result.error.detail);
    cr_assert(result.body.entries.count == 1 && result.body.entries.items[0].kind == QD_ENTRY_TENSOR, "%s",
              qd_excerpt_of(body).text);
    return result.body.entries.items[0].tensor;
}

const char *tensor_text(const qd_tensor *tensor)
{
    qd_buffer text = {.arena = arena};
    const qd_value value = {.kind = QD_VALUE_TENSOR, .as.tensor = tensor};
    REQUIRE(qd_json_append_value(&text, qd_kernels_best(), &value, &err) == QD_OK);
    return qd_arena_text(arena, text.data, text.size, &err);
}
