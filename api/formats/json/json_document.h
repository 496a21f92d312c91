/* A small piece of JSON, parsed by jansson in memory from the call's allocator. */
#ifndef QD_API_FORMATS_JSON_JSON_DOCUMENT_H
#define QD_API_FORMATS_JSON_JSON_DOCUMENT_H

#include <jansson.h>

#include "core/arena.h"

/* Parses `text` with jansson's `flags`. `*out` is NULL if it is not JSON. Otherwise it lives in `scratch`, and must
 * only be read: never json_decref it. Fails only for want of memory. */
qd_status qd_json_parse(qd_arena *scratch, qd_bytes text, size_t flags, const json_t **out, qd_error *err);

#endif
