/* Fills a route's struct of arguments from the entries of the path, the query string and the body. */
#ifndef QD_API_PARAMS_BIND_H
#define QD_API_PARAMS_BIND_H

#include "api/params/fields.h"

enum { QD_MAX_FIELDS = 40 };

typedef struct qd_binding {
    const qd_field *field;
    void *arg;
} qd_binding;

/* Start from `{.context = context}`. */
typedef struct qd_binder {
    const qd_context *context;
    size_t count;
    qd_binding bindings[QD_MAX_FIELDS];
} qd_binder;

/* Makes `fields` known, with their values in the zeroed struct `args`. `fields` may be NULL. */
void qd_binder_add(qd_binder *binder, const qd_field *fields, void *args);

qd_status qd_bind_entries(qd_binder *binder, const qd_entries *entries, qd_error *err);
qd_status qd_bind_body(qd_binder *binder, const qd_body *body, qd_error *err);

/* Checks that the required fields were given, and gives the others their fallbacks. */
qd_status qd_bind_finish(qd_binder *binder, qd_error *err);

/* What a route's sink gets: the named tensors, or else the main one. */
qd_status qd_bound_tensors(const qd_binder *binder, qd_tensors_arg *out, qd_error *err);

#endif
