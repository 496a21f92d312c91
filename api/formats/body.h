/* Reads a request's body, in any format, as a list of named entries. The first bytes tell the format. */
#ifndef QD_API_FORMATS_BODY_H
#define QD_API_FORMATS_BODY_H

#include "api/limits.h"
#include "core/tensor.h"

typedef enum qd_body_format {
    QD_BODY_NONE, /* The body is empty, or only white space. */
    QD_BODY_JSON,
    QD_BODY_CSV,
    QD_BODY_NPY,
    QD_BODY_NPZ,
    QD_BODY_SAFETENSORS,
} qd_body_format;

/* A safetensors file that quantd wrote has this key in `__metadata__`. Only then are the other keys parameters. */
#define QD_METADATA_MARK "quantd"

typedef enum qd_entry_kind {
    QD_ENTRY_TENSOR,   /* The value is in `tensor`. */
    QD_ENTRY_JSON,     /* `text` is one JSON value, unparsed, since only the route knows its type. */
    QD_ENTRY_TEXT,     /* `text` is a decoded value from a query string or a path, with a NUL after it. */
    QD_ENTRY_METADATA, /* `text` is a string from a safetensors file's `__metadata__`, with a NUL after it. */
} qd_entry_kind;

typedef struct qd_entry {
    /* UTF-8. NULL if the whole body is one tensor: a JSON array or number, a CSV file or an .npy file. */
    const char *name;
    qd_entry_kind kind;
    bool is_bare; /* The name stood in a query string with no `=` after it. */
    qd_bytes text;
    qd_tensor tensor;    /* The shape has passed qd_shape_check. `data` is NULL only in a streamed body. */
    size_t opaque_dtype; /* An index into qd_opaque_dtypes. Not 0 only for a type that quantd cannot compute with. */
} qd_entry;

typedef struct qd_entries {
    qd_entry *items;
    size_t count;
} qd_entries;

/* Returns the value of `key` in a safetensors file's `__metadata__`, or NULL. */
const char *qd_find_metadata(const qd_entries *entries, const char *key);

typedef struct qd_body {
    qd_body_format format;
    qd_entries entries; /* Tensors come first, in the order of their bytes. No tensor's name comes twice. */
} qd_body;

/* A sink takes the tensors of a safetensors or .npy body as they arrive, so the body need not fit in memory. */
typedef struct qd_body_sink {
    /* Called once, when the header is whole. `body` lives in the arena; its tensors have no data. */
    qd_status (*begin)(void *state, const qd_body *body, qd_error *err);
    /* Takes the next `count` elements, whole and aligned, of tensor number `tensor`. */
    qd_status (*elements)(void *state, size_t tensor, const void *elements, size_t count, qd_error *err);
    void *state;
} qd_body_sink;

/* Called before each write to a buffer that was reserved for a whole body of `size` bytes. After the write, `filled` of
 * them will be in use. If this fails, nothing is written. */
typedef qd_status (*qd_body_filling)(void *state, uint8_t *buffer, size_t size, size_t filled, qd_error *err);

typedef struct qd_body_options {
    qd_limits limits;
    int64_t declared_size; /* Content-Length, or -1. */
    bool declared_gzip;    /* Whether Content-Encoding says gzip. */
    /* All NULL for none. Even with a sink, JSON, CSV, .npz and column-major .npy bodies are buffered, and the sink is
     * not called. */
    qd_body_sink sink;
    /* If set, the body is always buffered. The sink sees it too as it arrives, but only if it is one that could be
     * streamed and has at least 512 KiB of data. */
    bool is_preview;
    qd_body_filling note_filling; /* May be NULL. */
    void *filling_state;
} qd_body_options;

typedef struct qd_body_reader qd_body_reader; /* The reader, and all that it returns, lives in the context's arena. */

qd_status qd_body_reader_new(const qd_context *context, const qd_body_options *options, qd_body_reader **out,
                             qd_error *err);

/* Takes the next bytes, split anywhere. After a failure the reader must not be used again. */
qd_status qd_body_reader_feed(qd_body_reader *reader, qd_bytes bytes, qd_error *err);

/* A buffered body needs a work slot from this size on. A smaller one takes less time to handle than to queue. */
enum { QD_MUCH_WORK_FROM_BYTES = 64 << 10 };

/* Whether parsing the body and computing on it is enough work to need a work slot. It is for a large buffered body, and
 * for an .npz file of any size. It never is for a streamed body, whose work was done as it arrived. */
bool qd_body_reader_has_much_work(const qd_body_reader *reader);

/* Ends the body. If the sink's `begin` was called, `out` is the body that it was given. */
qd_status qd_body_reader_finish(qd_body_reader *reader, qd_body *out, qd_error *err);

#endif
