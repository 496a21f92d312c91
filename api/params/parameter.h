/* Reads one entry as the value of one field. */
#ifndef QD_API_PARAMS_PARAMETER_H
#define QD_API_PARAMS_PARAMETER_H

#include "api/params/fields.h"

/* Room for any field's value. Each member begins with `given`. */
typedef union qd_arg {
    qd_bool_arg flag;
    qd_int_arg integer;
    qd_number_arg number;
    qd_text_arg text;
    qd_ints_arg integers;
    qd_texts_arg texts;
    qd_tensor_arg tensor;
    qd_tensors_arg tensors;
} qd_arg;

/* Fills the member of `out` that the field's type has, but for `given`. */
qd_status qd_read_arg(qd_arena *arena, const qd_field *field, const qd_entry *entry, qd_arg *out, qd_error *err);

/* Whether the entry spells "absent". */
bool qd_entry_is_null(const qd_field *field, const qd_entry *entry);

size_t qd_arg_size(qd_field_type type);
bool qd_args_equal(qd_field_type type, const qd_arg *a, const qd_arg *b);

/* A comma-separated list, its items trimmed, or a JSON array, as entries. Anything else is a list of one. */
qd_status qd_read_list(qd_arena *arena, const qd_entry *entry, const char *field, qd_entries *out, qd_error *err);

/* A whole text as a number, in float32 or double. It may be NaN or infinite. */
qd_status qd_read_number(qd_bytes text, qd_element precision, const char *field, double *out, qd_error *err);

#endif
