/* The text of api/openapi.json, which the build embeds in the program. */
#ifndef QD_API_OPENAPI_H
#define QD_API_OPENAPI_H

#include "core/common.h"

extern const qd_bytes qd_openapi_json;

#endif
