/* Tells what a body is from its bytes, and explains the ones that are not read. */
#ifndef QD_API_FORMATS_SNIFF_H
#define QD_API_FORMATS_SNIFF_H

#include "core/common.h"

enum { QD_SNIFF_SIZE = 12 };

typedef enum qd_container {
    QD_CONTAINER_TEXT,
    QD_CONTAINER_NPY,
    QD_CONTAINER_SAFETENSORS,
    QD_CONTAINER_ZIP,
    QD_CONTAINER_GZIP,
    QD_CONTAINER_FOREIGN,
} qd_container;

/* `start` is the first QD_SNIFF_SIZE bytes, or all of a shorter body. */
qd_container qd_sniff(qd_bytes start);

/* Always fails: says what binary file starts this way, if that is known, and what to send in its place. */
qd_status qd_refuse_binary(qd_bytes start, qd_error *err);

/* Fails if `text`, which is not JSON, is something known that is no table either. */
qd_status qd_check_may_be_table(qd_bytes text, qd_error *err);

#endif
