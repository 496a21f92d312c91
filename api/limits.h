/* The bounds on what one call may send or ask for. /info states them. */
#ifndef QD_API_LIMITS_H
#define QD_API_LIMITS_H

#include <stddef.h>
#include <stdint.h>

enum {
    QD_MAX_NAME_BYTES = 512,
    QD_MAX_SESSION_BYTES = 128,
    QD_MAX_KEY_BYTES = 255,         /* An Idempotency-Key. */
    QD_MAX_NESTING = 32,            /* Of JSON arrays and objects. */
    QD_MAX_TENSORS = 65536,         /* In one call. */
    QD_MAX_CHANNELS = 1 << 20,      /* Of one calibrator. */
    QD_MAX_CALL_CHANNELS = 1 << 24, /* In one call. Empty tensors cost a client nothing, but their channels cost us. */
    QD_MAX_EMPTY_EXTENT = 1 << 24, /* The product of the other dimensions of an empty tensor, which no data pays for. */
    QD_MAX_HEADER_BYTES = 16 << 20,  /* Of a safetensors or .npy file. */
    QD_MAX_PARAMETER_BYTES = 65536,  /* The text of one parameter that is not a tensor. */
    QD_MAX_RECEIPT_BYTES = 64 << 20, /* A reply that is kept for a retry. */
    QD_MAX_PAGE = 10000,             /* Sessions in one page of the list. */
};

/* The bounds that an operator sets. Both count inflated bytes. */
typedef struct qd_limits {
    size_t max_body;     /* A body that is held in memory. */
    uint64_t max_stream; /* A body that is reduced or stored as it arrives. */
} qd_limits;

#endif
