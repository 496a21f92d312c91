/* Reads .npy and safetensors files. Each is a header that describes tensors, and then their bytes. */
#ifndef QD_API_FORMATS_BINARY_BINARY_FILE_H
#define QD_API_FORMATS_BINARY_BINARY_FILE_H

#include "api/formats/body.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are used where they lie in little-endian files");

/* The advice that ends the errors about a binary body that is cut short or damaged. The usual cause is `curl -d`, which
 * drops bytes. */
#define QD_SEND_IT_WHOLE "send the whole file, with curl's --data-binary @FILE or -T FILE and not -d"

typedef struct qd_binary_file {
    /* The tensors come first, in the order of their bytes, and then any metadata. A tensor's `data` is NULL until
     * qd_binary_file_attach sets it. */
    qd_entries entries;
    size_t data_size;
    bool big_endian;
    /* Whether the elements are in Fortran order. It stays false if that is the same as C order, as it is for an empty
     * tensor, or one with at most one dimension longer than 1. */
    bool column_major;
} qd_binary_file;

/* A safetensors header is a length in eight bytes, followed by that many bytes of JSON. */

#define QD_SAFETENSORS_METADATA "__metadata__"

enum { QD_SAFETENSORS_PREFIX = 8 };

/* Sets `out` to the size of the header, including the eight bytes of its length. `start` must hold at least those. */
qd_status qd_safetensors_header_size(qd_bytes start, size_t *out, qd_error *err);

/* Reads the whole header. The entries are the tensors in the order of their data, and then the metadata. None of
 * them points into `header`. */
qd_status qd_safetensors_read_header(qd_arena *arena, qd_bytes header, qd_binary_file *out, qd_error *err);

/* numpy's .npy files, and .npz archives of them. */

#define QD_NPY_MAGIC "\x93NUMPY"

/* Sets `out` to the size of the header, counted from the file's first byte. Fails if `start`, the beginning of the
 * file, has fewer than 12 bytes. */
qd_status qd_npy_header_size(qd_bytes start, const char *field, size_t *out, qd_error *err);

/* Reads the whole header, which describes one unnamed tensor. */
qd_status qd_npy_read_header(qd_arena *arena, qd_bytes header, const char *field, qd_binary_file *out, qd_error *err);

/* Reads all the tensors of an .npz archive, whose members may inflate to `max_body` bytes in all. */
qd_status qd_npz_read(qd_arena *arena, qd_bytes archive, size_t max_body, qd_entries *out, qd_error *err);

/* What the readers share. */

/* Refuses a shape that a client stated if it has too many dimensions or its size overflows. An empty tensor can claim
 * huge dimensions without sending any data, so its nonzero ones may multiply to QD_MAX_EMPTY_EXTENT at most. */
qd_status qd_claimed_shape_check(const qd_shape *shape, const char *field, qd_error *err);

/* Fails if two of the entries have one name. */
qd_status qd_check_names_differ(qd_arena *arena, qd_entries entries, qd_error *err);

uint64_t qd_read_little_endian(const uint8_t *bytes, size_t size);
void qd_write_little_endian(uint64_t value, size_t size, uint8_t *out);

/* Fails unless `size` is exactly the number of data bytes that the header describes. */
qd_status qd_binary_file_check_size(const qd_binary_file *file, uint64_t size, const char *field, qd_error *err);

/* Sets each tensor's data pointer, given all the bytes after the header. Big-endian elements are swapped in place,
 * and a misaligned or column-major tensor is copied. */
qd_status qd_binary_file_attach(qd_arena *arena, qd_binary_file *file, uint8_t *data, qd_error *err);

/* Hands a row-major file's data to a sink as it arrives, in whole and aligned elements. To start, set the first
 * three members and zero the rest. */
typedef struct qd_element_stream {
    qd_arena *arena;
    const qd_binary_file *file;
    const qd_body_sink *sink;
    size_t tensors_begun;
    size_t element_size;
    size_t bytes_left; /* How many bytes of the current tensor are still to come. */
    uint8_t *scratch;  /* Room to copy elements that cannot be used in place. It is made when first needed. */
    size_t pending;    /* How many bytes of an element that is split between two pieces wait in `scratch`. */
} qd_element_stream;

/* Takes the next piece of the data. The pieces must not add up to more than the file's `data_size`. */
qd_status qd_element_stream_feed(qd_element_stream *stream, qd_bytes piece, qd_error *err);

#endif
