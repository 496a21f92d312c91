/* Recognizes a body's file format from its first bytes, and words the error for a format that quantd does not read. */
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
    QD_CONTAINER_FOREIGN, /* Binary, and none of the above. */
} qd_container;

/* `start` is the first QD_SNIFF_SIZE bytes, or all of a shorter body. */
qd_container qd_sniff(qd_bytes start);

/* Always fails. The error says what to send instead, and names the file's format if `start` is a known signature. */
qd_status qd_refuse_binary(qd_bytes start, qd_error *err);

/* Call this before reading text as CSV. It fails if the text is plainly something else, such as a web page. */
qd_status qd_check_may_be_csv(qd_bytes text, qd_error *err);

#endif
