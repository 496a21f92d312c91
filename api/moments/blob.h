/* How second moments are stored. The blob holds little-endian float32:
 *
 *     chunk 0       the diagonal, so that the solver can order the inputs before it reads the rest
 *     chunks 1...   the lower triangle, row by row, with as many whole rows in each chunk as fit
 *
 * A blob never changes, so adding to a calibrator writes a new one. A calibrator that has seen no row has none. */
#ifndef QD_API_MOMENTS_BLOB_H
#define QD_API_MOMENTS_BLOB_H

#include "api/blobs.h"
#include "api/route.h"
#include "core/solver/gram.h"

typedef struct qd_stored_moments {
    size_t inputs;
    int64_t blob;
} qd_stored_moments;

/* How many numbers the first `rows` rows of a triangle have. */
static inline size_t qd_triangle_count(size_t rows)
{
    return rows * (rows + 1) / 2;
}

/* Adds one triangle to `*call_total`, and fails with QD_TOO_LARGE if the call then has too many numbers. */
qd_status qd_count_moments(size_t inputs, size_t *call_total, qd_error *err);

/* A writer checks the numbers with qd_check_moments_row, and fails as that does. */
typedef struct qd_moments_writer qd_moments_writer;

/* The writer lives in `arena`. Nothing else may use `blobs` until the writer has been given the triangle's last number.
 * By then it has set `out->blob`, and that blob stays leased until `blobs` ends. */
qd_status qd_moments_writer_new(qd_arena *arena, const qd_kernels *kernels, qd_blob_writer *blobs,
                                qd_stored_moments *out, qd_moments_writer **writer, qd_error *err);

/* Takes the next numbers of the triangle, split anywhere. */
qd_status qd_moments_write(qd_moments_writer *writer, const float *numbers, size_t count, qd_error *err);

/* Set the first three members, and zero the rest. The blob needs a lease. */
typedef struct qd_moments_reader {
    const qd_call *call;
    qd_stored_moments moments;
    float *numbers; /* The chunk that was read last, in room of QD_CHUNK_BYTES that the caller gives. */
    size_t count;
    int64_t chunk;
    size_t first_row, end_row;
} qd_moments_reader;

qd_status qd_moments_read_diagonal(const qd_moments_reader *reader, float *out, qd_error *err);

/* Reads the triangle's next chunk. There is one while `end_row` is below the number of inputs. */
qd_status qd_moments_read_chunk(qd_moments_reader *reader, qd_error *err);

/* Passes over the whole chunks among the next `count` numbers, without reading them. Returns how many they had. */
size_t qd_moments_skip_chunks(qd_moments_reader *reader, size_t count);

/* The `read_row` of a qd_moments_source, whose state is a reader. */
qd_status qd_moments_read_row(void *reader, size_t row, const float **sums, qd_error *err);

/* Writes the sum of `a` and `b`, which have the same inputs, as a new blob of `blobs`. */
qd_status qd_moments_add(const qd_call *call, qd_blob_writer *blobs, qd_stored_moments a, qd_stored_moments b,
                         qd_stored_moments *sum, qd_error *err);

#endif
