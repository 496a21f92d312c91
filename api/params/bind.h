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
    const qd_binding *main;  /* The binding of the field that has `main` set, or NULL. */
    const qd_binding *named; /* The binding of the QD_FIELD_NAMED field, or NULL. */
    qd_binding bindings[QD_MAX_FIELDS];
} qd_binder;

/* Adds `fields` to those that the binder accepts. Their values will go into `args`, a zeroed struct. `fields` may be
 * NULL. */
void qd_binder_add(qd_binder *binder, const qd_field *fields, void *args);

qd_status qd_bind_entries(qd_binder *binder, const qd_entries *entries, qd_error *err);
qd_status qd_bind_body(qd_binder *binder, const qd_body *body, qd_error *err);

/* Checks that the required fields were given, and gives the others their fallbacks. */
qd_status qd_bind_finish(qd_binder *binder, qd_error *err);

/* Collects the tensors for a route's sink: those of the QD_FIELD_NAMED field, or else the main tensor alone. */
qd_status qd_bound_tensors(const qd_binder *binder, qd_tensors_arg *out, qd_error *err);

#endif
