/* Lets a client resume a download: entity tags, preconditions and byte ranges, as RFC 9110 defines them. */
#ifndef QD_API_CALL_BYTE_RANGES_H
#define QD_API_CALL_BYTE_RANGES_H

#include "api/api.h"

/* Copies the request's headers into `arena`, and leaves out Range unless the method is GET. */
qd_status qd_copy_conditions(qd_arena *arena, const qd_request *request, qd_conditions *out, qd_error *err);

/* Gives a whole 200 response its ETag, and makes it a 206 or a 304 if the conditions say so. It may fail with
 * QD_PRECONDITION_FAILED, or with QD_RANGE_PAST_END, which also sets `*refusal_header`. A stream must have `skip`. */
qd_status qd_apply_conditions(qd_arena *arena, const qd_conditions *conditions, qd_response *response,
                              qd_header *refusal_header, qd_error *err);

/* Adds bytes to a digest that starts at zero. Where one addition ends and the next begins counts too. */
void qd_digest_add(qd_digest *digest, const void *bytes, size_t size);

#endif
