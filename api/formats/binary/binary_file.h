/* What the header of a binary file says of the bytes after it, and the turning of those bytes into tensors. */
#ifndef QD_API_FORMATS_BINARY_BINARY_FILE_H
#define QD_API_FORMATS_BINARY_BINARY_FILE_H

#include "api/formats/body.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are used where they lie in little-endian files");

/* Ends every error about a binary body that is cut short: `curl -d` drops bytes. */
#define QD_SEND_IT_WHOLE "send the whole file, with curl's --data-binary @FILE or -T FILE and not -d"

typedef struct qd_binary_file {
    qd_entries entries; /* The tensors lie end to end, in this order. They have no data yet. */
    size_t data_size;
    bool big_endian;
    bool column_major; /* And it matters: two dimensions or more are above 1. */
} qd_binary_file;

/* qd_shape_check, and the bound on empty tensors, for a shape that a client states. */
qd_status qd_claimed_shape_check(const qd_shape *shape, const char *field, qd_error *err);

/* Fails if two tensors among `entries` have one name. */
qd_status qd_check_names_differ(qd_arena *arena, qd_entries entries, qd_error *err);

uint64_t qd_read_little_endian(const uint8_t *bytes, size_t size);
void qd_write_little_endian(uint64_t value, size_t size, uint8_t *out);

/* Fails unless `size` bytes of data are what `layout` describes. */
qd_status qd_binary_file_check_size(const qd_binary_file *file, uint64_t size, const char *field, qd_error *err);

/* Points each tensor into `data`, which may be rewritten, or at a copy if it is misaligned or column-major. */
qd_status qd_binary_file_attach(qd_arena *arena, qd_binary_file *file, uint8_t *data, qd_error *err);

/* Hands a row-major layout's data to a sink, as whole and aligned elements. Start from the first three members. */
typedef struct qd_element_stream {
    qd_arena *arena;
    const qd_binary_file *file;
    const qd_body_sink *sink;
    size_t next_entry;
    size_t tensors_begun;
    size_t element_size;
    size_t bytes_left; /* Of the current tensor. */
    uint8_t *scratch;  /* Made when first needed. */
    size_t pending;    /* The bytes of a split element, at the start of `scratch`. */
} qd_element_stream;

/* The pieces must not add up to more than the layout's `data_size`. */
qd_status qd_element_stream_feed(qd_element_stream *stream, qd_bytes piece, qd_error *err);

#endif
