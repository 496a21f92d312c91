/* Parses a small piece of JSON with jansson, taking the memory from an arena so that it counts against the budget. */
#ifndef QD_API_FORMATS_JSON_JSON_DOCUMENT_H
#define QD_API_FORMATS_JSON_JSON_DOCUMENT_H

#include <jansson.h>

#include "core/arena.h"

/* Parses `text` with jansson's `flags`, and sets `*out` to NULL if the text is not JSON. The result lives in `scratch`
 * and is only for reading: never pass it to json_decref. The call fails only if memory runs out. */
qd_status qd_json_parse(qd_arena *scratch, qd_bytes text, size_t flags, const json_t **out, qd_error *err);

#endif
