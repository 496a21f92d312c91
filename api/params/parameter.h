/* Reads an entry of a request as the value of a field. */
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

/* `out` is a zeroed struct of the kind that the field's type names. The caller sets its `given`. The second function is
 * for the fields that hold tensors. */
qd_status qd_read_arg(qd_arena *arena, const qd_field *field, const qd_entry *entry, void *out, qd_error *err);
qd_status qd_read_tensor_arg(const qd_context *context, const qd_field *field, const qd_entry *entry, void *out,
                             qd_error *err);

/* Reads a single tensor: the field's whole value, or one item of its list. Errors call the tensor `label`. */
qd_status qd_read_tensor(const qd_context *context, const qd_field *field, const qd_entry *entry, const char *label,
                         qd_tensor *out, qd_error *err);

/* Whether the entry means that the field is absent. JSON's null always does. So do `null` and `None`, in any letter
 * case, in a URL or in safetensors metadata, unless the field is a SESSION, a NAME, a TEXTS or `verbatim`. */
bool qd_entry_is_null(const qd_field *field, const qd_entry *entry);

bool qd_args_equal(qd_field_type type, const void *earlier, const qd_arg *later);

/* Refuses a name that is empty, or has more than `most` bytes. */
qd_status qd_check_name(const char *text, size_t most, const char *field, qd_error *err);

/* Splits a JSON array, or comma-separated text, into entries without surrounding spaces. Any other value is a list of
 * one. */
qd_status qd_read_list(qd_arena *arena, const qd_entry *entry, const char *field, qd_entries *out, qd_error *err);

/* Reads all of `text` as one number, rounded to `precision`, which is QD_F32 or QD_F64. The number may be NaN or
 * infinite. */
qd_status qd_read_number(qd_bytes text, qd_element precision, const char *field, double *out, qd_error *err);

#endif
