/* Writes a tree of values in one of the reply formats. */
#ifndef QD_API_FORMATS_WRITE_H
#define QD_API_FORMATS_WRITE_H

#include "api/formats/value.h"

/* Bytes to send, in order. Tensors' data is pointed to, not copied. */
typedef struct qd_pieces {
    qd_bytes *items;
    size_t count;
} qd_pieces;

/* Strict JSON, ending in a newline. Tensors become nested arrays, of the decoded numbers for float8 and float4, and
 * bytes that are not UTF-8 become U+FFFD. QD_TOO_LARGE for an empty tensor whose brackets alone would be huge. */
qd_status qd_write_json(const qd_context *context, const qd_value *root, qd_pieces *out, qd_error *err);

/* float8 and float4 are written as uint8. */
qd_status qd_write_npy(qd_arena *arena, const qd_tensor *tensor, qd_pieces *out, qd_error *err);

/* The tensors among `root`'s members, with float4 as uint8. Its other members but nulls go into `__metadata__`: texts
 * as they are, the rest as JSON. Nothing is added, so the caller puts in QD_METADATA_MARK if it wants it. */
qd_status qd_write_safetensors(const qd_context *context, const qd_value *root, qd_pieces *out, qd_error *err);

/* The start of such a file, for a caller that then streams each tensor's bytes itself, in the order of the members. */
qd_status qd_write_safetensors_header(const qd_context *context, const qd_value *root, qd_bytes *out, qd_error *err);

#endif
