/* A handler builds its reply as a tree of values, which is then encoded in the format that the client asked for. */
#ifndef QD_API_FORMATS_VALUE_H
#define QD_API_FORMATS_VALUE_H

#include "core/tensor.h"

typedef enum qd_value_kind {
    QD_VALUE_NULL,
    QD_VALUE_SCALAR,
    QD_VALUE_TEXT,
    QD_VALUE_TENSOR,
    QD_VALUE_ARRAY,
    QD_VALUE_OBJECT,
} qd_value_kind;

typedef struct qd_value qd_value;

struct qd_value {
    qd_value_kind kind;
    qd_element element; /* For a scalar: which of the first four members of `as` holds it. */
    const char *name;   /* NULL for an item of an array. */
    qd_value *next;
    union {
        bool flag;
        int64_t integer;
        float single;
        double number;
        const char *text;
        const qd_tensor *tensor;
        struct {
            qd_value *first, *last;
            struct qd_value_tree *tree;
        } children;
    } as;
};

/* Makes an empty object as the root of a new tree in `arena`. Returns NULL if memory runs out. */
qd_value *qd_value_new_root(qd_arena *arena, qd_error *err);

/* These append a value to `parent`, an object or an array. Names, texts and tensors' data are not copied, so they must
 * last as long as the arena. A number that is not finite, a NULL text and a NULL tensor are each appended as null.
 * The caller need not check each call: a failed allocation is remembered for qd_value_check, and a NULL `parent`
 * is ignored. */
qd_value *qd_put_object(qd_value *parent, const char *name);
qd_value *qd_put_array(qd_value *parent, const char *name);
void qd_put_null(qd_value *parent, const char *name);
void qd_put_bool(qd_value *parent, const char *name, bool flag);
void qd_put_int(qd_value *parent, const char *name, int64_t integer);
void qd_put_int_or_null(qd_value *parent, const char *name, bool is_set, int64_t integer);
void qd_put_double(qd_value *parent, const char *name, double number);
void qd_put_float(qd_value *parent, const char *name, float number);
void qd_put_text(qd_value *parent, const char *name, const char *text);
void qd_put_tensor(qd_value *parent, const char *name, const qd_tensor *tensor);
void qd_put_shape(qd_value *parent, const char *name, const qd_shape *shape);

/* Fails if any allocation failed while the tree was built. */
qd_status qd_value_check(const qd_value *root, qd_error *err);

#endif
