/* The bounds on what one call may send or ask for. /info and docs/api.md state them. */
#ifndef QD_API_LIMITS_H
#define QD_API_LIMITS_H

#include <stddef.h>
#include <stdint.h>

enum {
    QD_MAX_NAME_BYTES = 512,
    QD_MAX_SESSION_BYTES = 128,
    QD_MAX_KEY_BYTES = 255, /* An Idempotency-Key. */
    QD_MAX_QUERY_PARAMETERS = 1024,
    QD_MAX_PARAMETER_BYTES = 65536,   /* The text of one parameter that is not a tensor. */
    QD_MAX_NESTING = 32,              /* Of JSON arrays and objects. */
    QD_MAX_TENSORS = 65536,           /* In one call. Also the items of any other list. */
    QD_MAX_CHANNELS = 1 << 20,        /* Of one calibrator. */
    QD_MAX_CALL_CHANNELS = 1 << 24,   /* Of all the calibrators that one call feeds. */
    QD_MAX_EMPTY_EXTENT = 1 << 24,    /* The product of an empty tensor's other dimensions, which no data pays for. */
    QD_MAX_EMPTY_ARRAYS = 1 << 20,    /* The `[]` that an empty tensor is written as in JSON. */
    QD_MAX_HEADER_BYTES = 16 << 20,   /* Of a safetensors or .npy file, or an .npz's directory. */
    QD_MAX_DESCRIPTION_BYTES = 65536, /* One tensor's part of a safetensors header, which jansson reads at once. */
    QD_MAX_RECEIPT_BYTES = 64 << 20,  /* A reply that is kept for a retry. */
    QD_MAX_PAGE = 10000,              /* Sessions in one page of the list. */

    /* A gzip bomb would be inflated all the way to --max-body or --max-stream. Its ratio gives it away. */
    QD_MAX_GZIP_RATIO = 200,
    QD_GZIP_RATIO_FROM_BYTES = 32 << 20,
    QD_BINARY_RATIO_FROM_BYTES = 128 << 20, /* Later for a binary file, which is cheap to read and may be all zeros. */
};

#define QD_MAX_TTL_SECONDS (INT64_C(100) * 366 * 24 * 60 * 60)

/* The bounds that an operator sets. Both count inflated bytes. */
typedef struct qd_limits {
    size_t max_body;     /* A body that is held in memory. */
    uint64_t max_stream; /* A body that is reduced or stored as it arrives. */
} qd_limits;

/* The elements of a weight that is read as JSON, where each takes some 12 bytes and all of it is held. */
static inline size_t qd_max_json_weight(const qd_limits *limits)
{
    return limits->max_body / 16;
}

#endif
