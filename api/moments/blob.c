#include "api/moments/blob.h"

#include <inttypes.h>
#include <string.h>

enum { CHUNK_NUMBERS = QD_CHUNK_BYTES / sizeof(float), DIAGONAL_CHUNK = 0 };

_Static_assert(CHUNK_NUMBERS == 1 << 18, "other chunks are another version of the stored form");

qd_status qd_count_moments(size_t inputs, size_t *call_total, qd_error *err)
{
    *call_total += qd_triangle_count(inputs);
    if (*call_total > QD_MAX_CALL_MOMENTS)
        return qd_fail(err, QD_TOO_LARGE, "body",
                       "adds moments of over %" PRId64 " numbers in one call; send fewer tensors at a time",
                       QD_MAX_CALL_MOMENTS);
    return QD_OK;
}

/* The row after the last one of the chunk that begins with `first_row`. */
static size_t end_of_chunk(size_t inputs, size_t first_row)
{
    size_t end = first_row;
    while (end < inputs && qd_triangle_count(end + 1) - qd_triangle_count(first_row) <= CHUNK_NUMBERS)
        end++;
    return end;
}

struct qd_moments_writer {
    const qd_kernels *kernels;
    qd_blob_writer *blobs;
    qd_stored_moments *out;
    float *diagonal, *roots;
    int64_t chunk;
    size_t row, chunk_end;
    float *row_start; /* Where `row` goes, in the room that `blobs` gave for the chunk. */
    size_t filled;    /* How many numbers of `row` have come. */
};

qd_status qd_moments_writer_new(qd_arena *arena, const qd_kernels *kernels, qd_blob_writer *blobs,
                                qd_stored_moments *out, qd_moments_writer **writer, qd_error *err)
{
    float *arrays = QD_TRY_NEW(qd_arena_alloc(arena, 2 * out->inputs, sizeof *arrays, err));
    *writer = QD_TRY_NEW(qd_arena_alloc(arena, 1, sizeof **writer, err));
    **writer = (qd_moments_writer){
        .kernels = kernels, .blobs = blobs, .out = out, .diagonal = arrays, .roots = arrays + out->inputs};
    out->blob = 0;
    return QD_OK;
}

static qd_status add_chunk(const qd_moments_writer *writer, int64_t index, size_t count, float **room, qd_error *err)
{
    uint8_t *bytes = NULL;
    const qd_status status =
        qd_blob_writer_add(writer->blobs, &writer->out->blob, index, count * sizeof **room, &bytes, err);
    *room = (float *)(void *)bytes;
    return status;
}

static qd_status end_row(qd_moments_writer *writer, qd_error *err)
{
    QD_TRY(qd_check_moments_row(writer->kernels, writer->row, writer->row_start, writer->roots, err));
    writer->diagonal[writer->row] = writer->row_start[writer->row];
    writer->row_start += writer->filled;
    writer->filled = 0;
    if (++writer->row < writer->out->inputs)
        return QD_OK;
    float *room;
    QD_TRY(add_chunk(writer, DIAGONAL_CHUNK, writer->row, &room, err));
    memcpy(room, writer->diagonal, writer->row * sizeof *room);
    return qd_blob_writer_flush(writer->blobs, err);
}

qd_status qd_moments_write(qd_moments_writer *writer, const float *numbers, size_t count, qd_error *err)
{
    while (count > 0) {
        if (writer->row == writer->chunk_end) {
            writer->chunk_end = end_of_chunk(writer->out->inputs, writer->row);
            const size_t size = qd_triangle_count(writer->chunk_end) - qd_triangle_count(writer->row);
            QD_TRY(add_chunk(writer, ++writer->chunk, size, &writer->row_start, err));
        }
        const size_t taken = qd_min_size(count, writer->row + 1 - writer->filled);
        memcpy(writer->row_start + writer->filled, numbers, taken * sizeof *numbers);
        numbers += taken;
        count -= taken;
        writer->filled += taken;
        if (writer->filled > writer->row)
            QD_TRY(end_row(writer, err));
    }
    return QD_OK;
}

static qd_status read_numbers(const qd_moments_reader *reader, int64_t index, size_t count, float *out, qd_error *err)
{
    return qd_read_chunk(reader->call->service->store,
                         (qd_chunk){reader->moments.blob, index, count * sizeof *out, out}, err);
}

qd_status qd_moments_read_diagonal(const qd_moments_reader *reader, float *out, qd_error *err)
{
    return read_numbers(reader, DIAGONAL_CHUNK, reader->moments.inputs, out, err);
}

qd_status qd_moments_read_chunk(qd_moments_reader *reader, qd_error *err)
{
    reader->first_row = reader->end_row;
    reader->end_row = end_of_chunk(reader->moments.inputs, reader->first_row);
    reader->count = qd_triangle_count(reader->end_row) - qd_triangle_count(reader->first_row);
    return read_numbers(reader, ++reader->chunk, reader->count, reader->numbers, err);
}

size_t qd_moments_skip_chunks(qd_moments_reader *reader, size_t count)
{
    const size_t start = qd_triangle_count(reader->end_row);
    while (reader->end_row < reader->moments.inputs) {
        const size_t end_row = end_of_chunk(reader->moments.inputs, reader->end_row);
        if (qd_triangle_count(end_row) - start > count)
            break;
        reader->end_row = end_row;
        reader->chunk++;
    }
    return qd_triangle_count(reader->end_row) - start;
}

qd_status qd_moments_read_row(void *reader, size_t row, const float **sums, qd_error *err)
{
    qd_moments_reader *own = reader;
    if (row == 0)
        *own = (qd_moments_reader){.call = own->call, .moments = own->moments, .numbers = own->numbers};
    if (row == own->end_row)
        QD_TRY(qd_moments_read_chunk(own, err));
    *sums = own->numbers + qd_triangle_count(row) - qd_triangle_count(own->first_row);
    return QD_OK;
}

qd_status qd_moments_add(const qd_call *call, qd_blob_writer *blobs, qd_stored_moments a, qd_stored_moments b,
                         qd_stored_moments *sum, qd_error *err)
{
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(call->context.arena, err));
    float *room = QD_TRY_NEW(qd_arena_alloc(scratch, 2, QD_CHUNK_BYTES, err));
    qd_moments_reader first = {call, a, .numbers = room}, second = {call, b, .numbers = room + CHUNK_NUMBERS};
    qd_moments_writer *writer;
    sum->inputs = a.inputs;
    QD_TRY(qd_moments_writer_new(scratch, call->context.kernels, blobs, sum, &writer, err));
    while (first.end_row < a.inputs) {
        QD_TRY(qd_moments_read_chunk(&first, err));
        QD_TRY(qd_moments_read_chunk(&second, err));
        for (size_t i = 0; i < first.count; i++)
            first.numbers[i] += second.numbers[i];
        QD_TRY(qd_moments_write(writer, first.numbers, first.count, err));
    }
    return QD_OK;
}
