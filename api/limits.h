/* The bounds on what one call may send or ask for. /info and docs/api.md state them. */
#ifndef QD_API_LIMITS_H
#define QD_API_LIMITS_H

#include <stddef.h>
#include <stdint.h>

enum {
    QD_MAX_NAME_BYTES = 512,
    QD_MAX_SESSION_BYTES = 128,
    QD_MAX_KEY_BYTES = 255, /* Of an Idempotency-Key. */
    QD_MAX_QUERY_PARAMETERS = 1024,
    QD_MAX_PARAMETER_BYTES = 65536, /* The text of one parameter that is not a tensor. */
    QD_MAX_NESTING = 32,            /* Of JSON arrays and objects. */
    QD_MAX_TENSORS = 65536,         /* In one call. It bounds the items of other lists too. */
    QD_MAX_CHANNELS = 1 << 20,      /* Of one calibrator. */
    QD_MAX_CALL_CHANNELS = 1 << 24, /* Of all the calibrators that one call feeds. */
    /* The product of an empty tensor's nonzero dimensions. Its body is tiny, so the limit on a body's size does not
     * bound them. */
    QD_MAX_EMPTY_EXTENT = 1 << 24,
    QD_MAX_EMPTY_ARRAYS = 1 << 20,    /* How many `[]` an empty tensor may take in JSON: shape [3, 0] takes 3. */
    QD_MAX_HEADER_BYTES = 16 << 20,   /* Of a safetensors or .npy file, or an .npz's directory. */
    QD_MAX_DESCRIPTION_BYTES = 65536, /* Of one tensor's entry in a safetensors header, which is parsed whole. */
    QD_MAX_RECEIPT_BYTES = 64 << 20,  /* Of a reply that is kept for a retry. */
    QD_MAX_PAGE = 10000,              /* Sessions in one page of the list. */

    /* A small gzip bomb would otherwise be inflated all the way to --max-body or --max-stream. The ratio of inflated to
     * sent bytes is checked once the inflated size passes one of the two thresholds below. */
    QD_MAX_GZIP_RATIO = 200,
    QD_GZIP_RATIO_FROM_BYTES = 32 << 20,
    /* Binary files get a higher threshold, since they are cheap to read and may honestly be all zeros. */
    QD_BINARY_RATIO_FROM_BYTES = 128 << 20,
};

/* The numbers in all the triangles of moments that one call adds. One row of a batch makes a whole triangle, so the
 * limit on a body's size does not bound them. */
#define QD_MAX_CALL_MOMENTS (INT64_C(1) << 33)

#define QD_MAX_TTL_SECONDS (INT64_C(100) * 366 * 24 * 60 * 60)

/* The bounds that an operator sets. Both count inflated bytes. */
typedef struct qd_limits {
    size_t max_body;     /* Of a body that is buffered in memory. */
    uint64_t max_stream; /* Of a body that is reduced or stored as it arrives. */
} qd_limits;

/* The most elements that a weight may have when a client asks for it as JSON. The whole reply is built in memory, at
 * about 12 bytes for each element. */
static inline size_t qd_max_json_weight(const qd_limits *limits)
{
    return limits->max_body / 16;
}

#endif
