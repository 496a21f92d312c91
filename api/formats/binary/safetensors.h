/* Reads the header of a safetensors file: a length in eight bytes, and that much JSON. */
#ifndef QD_API_FORMATS_BINARY_SAFETENSORS_H
#define QD_API_FORMATS_BINARY_SAFETENSORS_H

#include "api/formats/binary/binary_file.h"

#define QD_SAFETENSORS_METADATA "__metadata__"

enum { QD_SAFETENSORS_PREFIX = 8 };

/* Sets `out` to the size of the header, given at least the file's first QD_SAFETENSORS_PREFIX bytes. */
qd_status qd_safetensors_header_size(qd_bytes start, size_t *out, qd_error *err);

/* Reads the whole header. The entries are the tensors in the order of their data, and then the metadata. None of
 * them points into `header`. */
qd_status qd_safetensors_read_header(qd_arena *arena, qd_bytes header, qd_binary_file *out, qd_error *err);

#endif
