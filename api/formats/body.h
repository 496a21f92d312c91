/* A request's body, in any format, as a list of named entries. The format is told from the first bytes. */
#ifndef QD_API_FORMATS_BODY_H
#define QD_API_FORMATS_BODY_H

#include "api/limits.h"
#include "core/tensor.h"

typedef enum qd_format {
    QD_FORMAT_NONE, /* An empty body. */
    QD_FORMAT_JSON,
    QD_FORMAT_TABLE,
    QD_FORMAT_NPY,
    QD_FORMAT_NPZ,
    QD_FORMAT_SAFETENSORS,
} qd_format;

/* A safetensors file that quantd wrote has this key in `__metadata__`. Only then are the other keys parameters. */
#define QD_METADATA_MARK "quantd"

typedef enum qd_entry_kind {
    QD_ENTRY_TENSOR,   /* `tensor` */
    QD_ENTRY_JSON,     /* `text` is one JSON value, not yet read: only the route knows what it should be. */
    QD_ENTRY_TEXT,     /* `text` is a decoded value from a query string or a path, with a NUL after it. */
    QD_ENTRY_METADATA, /* The same, from `__metadata__`, whoever wrote it. */
} qd_entry_kind;

typedef struct qd_entry {
    const char *name; /* UTF-8. NULL for the one tensor of a JSON array, a table or an .npy file. */
    qd_entry_kind kind;
    bool is_bare; /* A name in a query string with no `=` after it. */
    qd_bytes text;
    qd_tensor tensor; /* Its shape has passed qd_shape_check. `data` is not NULL, but for a streamed body. */
} qd_entry;

typedef struct qd_entries {
    qd_entry *items;
    size_t count;
} qd_entries;

typedef struct qd_body {
    qd_format format;
    qd_entries entries; /* Tensors come in the order of their bytes. No tensor's name comes twice. */
} qd_body;

/* Takes the tensors of a safetensors or .npy body as they arrive, so that the body is never held. */
typedef struct qd_body_sink {
    /* Called once, when the header is whole. `body` lives in the arena; its tensors have no data. */
    qd_status (*begin)(void *state, const qd_body *body, qd_error *err);
    /* The next `count` whole, aligned elements of tensor number `tensor`, counting tensor entries only. */
    qd_status (*elements)(void *state, size_t tensor, const void *elements, size_t count, qd_error *err);
    void *state;
} qd_body_sink;

typedef struct qd_body_options {
    qd_limits limits;
    int64_t declared_size;    /* Content-Length, or -1. */
    bool declared_gzip;       /* Content-Encoding. */
    const qd_body_sink *sink; /* NULL holds every body. With a sink, formats that cannot stream are still held. */
    /* With no sink, this is shown what a sink would take of a body that is too large for a core's cache. */
    const qd_body_sink *onlooker;
} qd_body_options;

typedef struct qd_body_reader qd_body_reader; /* Lives in the context's arena, as does all that it returns. */

qd_status qd_body_reader_new(const qd_context *context, const qd_body_options *options, qd_body_reader **out,
                             qd_error *err);

/* Takes the next bytes, split anywhere. After a failure the reader must not be used again. */
qd_status qd_body_reader_feed(qd_body_reader *reader, qd_bytes bytes, qd_error *err);

/* Ends the body. If the sink's `begin` was called, `out` is the body that it was given. */
qd_status qd_body_reader_finish(qd_body_reader *reader, qd_body *out, qd_error *err);

#endif
