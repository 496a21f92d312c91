/* Writes a tree of values in one of the reply formats. */
#ifndef QD_API_FORMATS_WRITE_H
#define QD_API_FORMATS_WRITE_H

#include "api/formats/value.h"

/* The runs of bytes that make up a reply, in order. A run may point into a tensor's data, which saves a copy. */
typedef struct qd_pieces {
    qd_bytes *items;
    size_t count;
} qd_pieces;

/* Writes strict JSON and a newline. A tensor becomes nested arrays, with float8 and float4 elements written as the
 * numbers that they stand for. Bytes of text that are not UTF-8 become U+FFFD. Fails with QD_TOO_LARGE for an empty
 * tensor, such as one of shape [1000000000, 0], whose brackets alone would be huge. */
qd_status qd_write_json(const qd_context *context, const qd_value *root, qd_pieces *out, qd_error *err);

/* These append to a buffer of JSON: `text` as it is, `text` escaped and in quotes, or `value` with all that it
 * holds. */
qd_status qd_json_append_raw(qd_buffer *out, const char *text, qd_error *err);
qd_status qd_json_append_string(qd_buffer *out, const char *text, qd_error *err);
qd_status qd_json_append_value(qd_buffer *out, const qd_kernels *kernels, const qd_value *value, qd_error *err);

/* Writes `text` escaped and in quotes, with U+FFFD in place of each byte that is not UTF-8, and returns where the
 * output ends. `out` needs room for 6 * strlen(text) + 2 bytes. No NUL is written. Nothing is allocated, so that an
 * error can be reported even when memory has run out. */
char *qd_print_json_string(const char *text, char *out);

/* .npy has no float8 or float4 type, so those elements are written as uint8. */
qd_status qd_write_npy(qd_arena *arena, const qd_tensor *tensor, qd_pieces *out, qd_error *err);

/* Writes the members of `root` that are tensors as the file's tensors, with float4 as uint8. Null members are left out.
 * The other members go into `__metadata__`: a text as it is, and anything else as JSON. A caller that wants the key
 * QD_METADATA_MARK there must add it to `root`. */
qd_status qd_write_safetensors(const qd_context *context, const qd_value *root, qd_pieces *out, qd_error *err);

/* Writes only the header of such a file, with the tensors in the order of the members, where qd_write_safetensors sorts
 * them by element size. The caller then streams each tensor's bytes in that order. */
qd_status qd_write_safetensors_header(const qd_context *context, const qd_value *root, qd_bytes *out, qd_error *err);

typedef struct qd_header_entry {
    const char *name;
    const qd_tensor *tensor;
    size_t opaque_dtype; /* An index into qd_opaque_dtypes. If not 0, the header names that type. */
    size_t offset;       /* Where the tensor's bytes start, counted from the end of the header. */
} qd_header_entry;

/* Writes the header of a file whose layout the caller has chosen. `root` gives only the metadata. */
qd_status qd_write_safetensors_entries(const qd_context *context, const qd_value *root, const qd_header_entry *entries,
                                       size_t count, qd_bytes *out, qd_error *err);

#endif
