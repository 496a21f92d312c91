/* numpy's .npy files, and .npz archives of them. */
#ifndef QD_API_FORMATS_BINARY_NPY_H
#define QD_API_FORMATS_BINARY_NPY_H

#include "api/formats/binary/binary_file.h"

#define QD_NPY_MAGIC "\x93NUMPY"

/* Sets `out` to the size of the header, given at least the first 12 bytes of the file. A shorter file is refused. */
qd_status qd_npy_header_size(qd_bytes start, const char *field, size_t *out, qd_error *err);

/* Reads the whole header, which describes one unnamed tensor. */
qd_status qd_npy_read_header(qd_arena *arena, qd_bytes header, const char *field, qd_binary_file *out, qd_error *err);

/* Reads all the tensors of an .npz archive, whose members may inflate to `max_body` bytes in all. */
qd_status qd_npz_read(qd_arena *arena, qd_bytes archive, size_t max_body, qd_entries *out, qd_error *err);

#endif
