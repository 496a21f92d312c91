/* A route declares its parameters and tensors as fields, and its handler gets them as a filled struct. */
#ifndef QD_API_PARAMS_FIELDS_H
#define QD_API_PARAMS_FIELDS_H

#include "api/formats/body.h"

/* In each of these structs, `given` says whether the client sent the field. If not, the value is the field's fallback,
 * or zero. */
typedef struct qd_bool_arg {
    bool given;
    bool value;
} qd_bool_arg;

typedef struct qd_int_arg {
    bool given;
    int64_t value;
} qd_int_arg;

typedef struct qd_number_arg {
    bool given;
    double value; /* Finite. */
} qd_number_arg;

typedef struct qd_text_arg {
    bool given;
    const char *value;
} qd_text_arg;

typedef struct qd_ints_arg {
    bool given;
    size_t count;
    int64_t values[QD_MAX_RANK];
} qd_ints_arg;

typedef struct qd_texts_arg {
    bool given;
    size_t count;
    const char **values;
} qd_texts_arg;

typedef struct qd_tensor_arg {
    bool given;
    qd_tensor value; /* Not yet checked for NaN. */
} qd_tensor_arg;

typedef struct qd_tensors_arg {
    bool given;
    size_t count;
    /* Each has its `tensor`. For QD_FIELD_NAMED each has a checked `name` too; otherwise `name` is NULL. */
    qd_entry *items;
} qd_tensors_arg;

typedef enum qd_field_type {
    QD_FIELD_BOOL,        /* qd_bool_arg */
    QD_FIELD_INT,         /* qd_int_arg, within `min` and `max` unless both are 0 */
    QD_FIELD_CHOICE,      /* qd_int_arg: an index into `choices` */
    QD_FIELD_FLOAT,       /* qd_number_arg, rounded to float32 once */
    QD_FIELD_DOUBLE,      /* qd_number_arg */
    QD_FIELD_TEXT,        /* qd_text_arg */
    QD_FIELD_SESSION,     /* qd_text_arg: a valid session id */
    QD_FIELD_NAME,        /* qd_text_arg: a valid tensor name */
    QD_FIELD_INTS,        /* qd_ints_arg: one integer or a list, each bounded as an INT is */
    QD_FIELD_TEXTS,       /* qd_texts_arg: a JSON list, or comma-separated */
    QD_FIELD_TENSOR,      /* qd_tensor_arg: a binary file keeps its element type; JSON or a URL gives float32 */
    QD_FIELD_FLOATS,      /* qd_tensor_arg, converted to float32 */
    QD_FIELD_CODES,       /* qd_tensor_arg: like TENSOR, but JSON or a URL gives float64, which holds any code */
    QD_FIELD_FLOATS_LIST, /* qd_tensors_arg: a JSON list, tensors `name.0`, `name.1`..., or the rows of one tensor */
    QD_FIELD_CODES_LIST,  /* qd_tensors_arg: spelt like FLOATS_LIST, with each item read like CODES */
    QD_FIELD_NAMED,       /* qd_tensors_arg: a JSON object of tensors, or every tensor of a safetensors or .npz body */
    QD_FIELD_IGNORED,     /* Accepted, and stored nowhere. */
    QD_FIELD_GROUP,       /* Includes the list `fields`. A request names those as it names any other field. */
} qd_field_type;

typedef struct qd_field qd_field;

/* A list of fields ends with `{0}`. */
struct qd_field {
    const char *name;
    size_t offset;
    qd_field_type type;
    bool required;
    /* A tensor that has no name goes to this field. So does the only tensor of a safetensors or .npz body, unless the
     * route has a QD_FIELD_NAMED field. */
    bool main;
    bool exact_case;      /* For a choice: letter case must match. */
    bool verbatim;        /* For a text: `null` and `None` in a URL are text, and do not mean absent. */
    const char *fallback; /* The default, as a query string would spell it. */
    int64_t min, max;
    const char *const *choices; /* Ends with NULL. */
    const qd_field *fields;     /* For a group: the fields to include. Their offsets count from this one's. */
    const char *help;           /* One sentence, for the API reference. */
};

/* Sets the name, type and offset of a field that is named after its member: `{QD_FIELD(reset_args, name, NAME)}`. */
#define QD_FIELD(args_type, member, field_type)                                                                        \
    .name = #member, .type = QD_FIELD_##field_type, .offset = offsetof(args_type, member)

static inline bool qd_field_holds_tensors(const qd_field *field)
{
    return field->type >= QD_FIELD_TENSOR && field->type <= QD_FIELD_NAMED;
}

static inline const qd_tensor *qd_tensor_if_given(const qd_tensor_arg *arg)
{
    return arg->given ? &arg->value : NULL;
}

#endif
