/* openapi.json, embedded at build time. */
#ifndef QD_API_OPENAPI_H
#define QD_API_OPENAPI_H

#include "core/common.h"

extern const qd_bytes qd_openapi_json;

#endif
