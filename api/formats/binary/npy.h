/* numpy's .npy files, and .npz archives of them. */
#ifndef QD_API_FORMATS_BINARY_NPY_H
#define QD_API_FORMATS_BINARY_NPY_H

#include "api/formats/binary/binary_file.h"

#define QD_NPY_MAGIC "\x93NUMPY"

/* Where the data starts, from a file's first 12 bytes or more; or from all of a shorter one, which fails. */
qd_status qd_npy_header_size(qd_bytes start, const char *field, size_t *out, qd_error *err);

/* Reads those bytes into a layout of one unnamed tensor. */
qd_status qd_npy_read_header(qd_arena *arena, qd_bytes header, const char *field, qd_binary_file *out, qd_error *err);

/* The tensors of an archive, whose members may inflate to `max_body` bytes in all. */
qd_status qd_npz_read(qd_arena *arena, qd_bytes archive, size_t max_body, qd_entries *out, qd_error *err);

#endif
