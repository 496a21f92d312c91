#include "api/formats/binary/binary_file.h"

#include <inttypes.h>
#include <string.h>

#include "api/formats/text/text.h"

enum { SCRATCH_SIZE = 65536, TRANSPOSE_TILE = 32 };

qd_status qd_claimed_shape_check(const qd_shape *shape, const char *field, qd_error *err)
{
    QD_TRY(qd_shape_check(shape, field, err));
    size_t extent = 1;
    for (size_t i = 0; i < shape->rank; i++)
        extent *= qd_max_size(shape->dims[i], 1);
    if (qd_shape_count(shape) == 0 && extent > QD_MAX_EMPTY_EXTENT)
        return qd_fail(err, QD_TOO_LARGE, field,
                       "the shape %s is too large for an empty tensor, whose other dimensions may multiply to at most "
                       "%d; check the dimensions",
                       qd_shape_text(shape).text, QD_MAX_EMPTY_EXTENT);
    return QD_OK;
}

qd_status qd_check_names_differ(qd_arena *arena, qd_entries entries, qd_error *err)
{
    const char *repeated;
    QD_TRY(qd_find_repeated_name(arena, entries.items, entries.count, sizeof *entries.items, &repeated, err));
    return repeated ? qd_fail(err, QD_UNREADABLE, repeated, "two tensors have this name; give each its own") : QD_OK;
}

uint64_t qd_read_little_endian(const uint8_t *bytes, size_t size)
{
    uint64_t value = 0;
    memcpy(&value, bytes, size);
    return value;
}

void qd_write_little_endian(uint64_t value, size_t size, uint8_t *out)
{
    memcpy(out, &value, size);
}

qd_status qd_binary_file_check_size(const qd_binary_file *file, uint64_t size, const char *field, qd_error *err)
{
    if (size < file->data_size)
        return qd_fail(err, QD_UNREADABLE, field,
                       "is truncated: its header describes %zu bytes of data, and %" PRIu64
                       " follow; " QD_SEND_IT_WHOLE,
                       file->data_size, size);
    if (size > file->data_size)
        return qd_fail(err, QD_UNREADABLE, field,
                       "goes on after the %zu bytes of data that its header describes; send one file in a call, and "
                       "several tensors as .npz or safetensors",
                       file->data_size);
    return QD_OK;
}

static inline void reverse_each(uint8_t *data, size_t count, size_t size)
{
    for (size_t i = 0; i < count; i++, data += size)
        qd_write_little_endian(__builtin_bswap64(qd_read_little_endian(data, size)) >> (64 - 8 * size), size, data);
}

/* Reverses the bytes of each element. Each branch passes `size` as a constant, so that the compiler can turn the memcpy
 * of an element into one instruction. */
static void swap_bytes(uint8_t *data, size_t count, size_t size)
{
    if (size == 2)
        reverse_each(data, count, 2);
    else if (size == 4)
        reverse_each(data, count, 4);
    else if (size == 8)
        reverse_each(data, count, 8);
}

/* The matrix that a tensor's first and last axes span. In a column-major source the first is contiguous, and in the
 * row-major result the last is, so each such matrix has to be transposed. */
typedef struct plane {
    size_t rows, columns;
    size_t row_stride;    /* Elements between rows in the result. */
    size_t column_stride; /* Elements between columns in the source. */
} plane;

static inline void transpose_plane(plane p, size_t size, const uint8_t *source, uint8_t *out)
{
    for (size_t first = 0; first < p.columns; first += TRANSPOSE_TILE) {
        const size_t last = qd_min_size(first + TRANSPOSE_TILE, p.columns);
        for (size_t row = 0; row < p.rows; row++)
            for (size_t column = first; column < last; column++)
                memcpy(out + (row * p.row_stride + column) * size, source + (column * p.column_stride + row) * size,
                       size);
    }
}

static void to_row_major(const qd_shape *shape, size_t size, const uint8_t *source, uint8_t *out)
{
    const size_t count = qd_shape_count(shape);
    const size_t rows = shape->dims[0];
    const size_t columns = shape->dims[shape->rank - 1];
    const plane p = {rows, columns, count / rows, count / columns};
    for (size_t middle = 0; middle < count / rows / columns; middle++) {
        /* `middle` is a position in the axes between the first and the last, counted in row-major order. `reversed` is
         * the same position, counted in column-major order. */
        size_t reversed = 0;
        for (size_t axis = shape->rank - 2, rest = middle; axis > 0; rest /= shape->dims[axis--])
            reversed = reversed * shape->dims[axis] + rest % shape->dims[axis];
        const uint8_t *from = source + reversed * rows * size;
        uint8_t *to = out + middle * columns * size;
        if (size == sizeof(float))
            transpose_plane(p, sizeof(float), from, to);
        else
            transpose_plane(p, size, from, to);
    }
}

qd_status qd_binary_file_attach(qd_arena *arena, qd_binary_file *file, uint8_t *data, qd_error *err)
{
    for (size_t i = 0; i < file->entries.count && file->entries.items[i].kind == QD_ENTRY_TENSOR; i++) {
        qd_tensor *tensor = &file->entries.items[i].tensor;
        const size_t count = qd_tensor_count(tensor);
        const size_t size = qd_element_size(tensor->element);
        if (file->big_endian)
            swap_bytes(data, count, size);
        if (file->column_major) {
            uint8_t *reordered = QD_TRY_NEW(qd_arena_alloc(arena, count, size, err));
            to_row_major(&tensor->shape, size, data, reordered);
            tensor->data = reordered;
        } else {
            tensor->data =
                (uintptr_t)data % size == 0 ? data : QD_TRY_NEW(qd_arena_copy(arena, data, count, size, err));
        }
        data += count * size;
    }
    return QD_OK;
}

static qd_status emit(const qd_element_stream *stream, const void *elements, size_t count, qd_error *err)
{
    return stream->sink->elements(stream->sink->state, stream->tensors_begun - 1, elements, count, err);
}

static qd_status emit_copy(qd_element_stream *stream, qd_bytes part, qd_error *err)
{
    if (!stream->scratch)
        stream->scratch =
            QD_TRY_NEW(qd_arena_alloc(stream->arena, qd_min_size(SCRATCH_SIZE, stream->file->data_size), 1, err));
    memcpy(stream->scratch + stream->pending, part.data, part.size);
    const size_t size = stream->element_size;
    const size_t count = (stream->pending + part.size) / size;
    stream->pending = (stream->pending + part.size) % size;
    if (count == 0)
        return QD_OK;
    if (stream->file->big_endian)
        swap_bytes(stream->scratch, count, size);
    QD_TRY(emit(stream, stream->scratch, count, err));
    memcpy(stream->scratch, stream->scratch + count * size, stream->pending);
    return QD_OK;
}

qd_status qd_element_stream_feed(qd_element_stream *stream, qd_bytes piece, qd_error *err)
{
    while (piece.size > 0) {
        while (stream->bytes_left == 0) {
            const qd_tensor *next = &stream->file->entries.items[stream->tensors_begun++].tensor;
            stream->element_size = qd_element_size(next->element);
            stream->bytes_left = qd_tensor_size(next);
        }
        const size_t size = stream->element_size;
        const bool usable = !stream->file->big_endian && (uintptr_t)piece.data % size == stream->pending;
        size_t taken = qd_min_size(piece.size, stream->bytes_left);
        if (usable && stream->pending == 0 && taken >= size) {
            taken -= taken % size;
            QD_TRY(emit(stream, piece.data, taken / size, err));
        } else {
            /* If the bytes after a split element are aligned, only that one element is copied, and the rest are used
             * in place. */
            taken = qd_min_size(taken, (usable ? size : SCRATCH_SIZE) - stream->pending);
            QD_TRY(emit_copy(stream, (qd_bytes){piece.data, taken}, err));
        }
        stream->bytes_left -= taken;
        piece = qd_bytes_after(piece, taken);
    }
    return QD_OK;
}
