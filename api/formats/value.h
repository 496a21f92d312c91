/* A reply as a tree of values, before it has a format. */
#ifndef QD_API_FORMATS_VALUE_H
#define QD_API_FORMATS_VALUE_H

#include "core/tensor.h"

typedef enum qd_value_kind {
    QD_VALUE_NULL,
    QD_VALUE_BOOL,
    QD_VALUE_INT,
    QD_VALUE_DOUBLE,
    QD_VALUE_FLOAT,
    QD_VALUE_TEXT,
    QD_VALUE_TENSOR,
    QD_VALUE_ARRAY,
    QD_VALUE_OBJECT,
} qd_value_kind;

typedef struct qd_value qd_value;

struct qd_value {
    qd_value_kind kind;
    const char *name; /* NULL in an array. */
    qd_value *next;
    union {
        bool flag;
        int64_t integer;
        double number; /* QD_VALUE_FLOAT too, which prints with a float32's digits. */
        const char *text;
        const qd_tensor *tensor;
        struct {
            qd_value *first, *last;
            struct qd_value_tree *tree;
        } children;
    } as;
};

/* Makes an empty object, the root of a tree in `arena`, or returns NULL. */
qd_value *qd_value_new_root(qd_arena *arena, qd_error *err);

/* Each appends to an object or an array. Names, texts and tensors' data are borrowed, and must last as the arena does.
 * None reports failure: a NULL `parent` is ignored, and qd_value_check tells afterwards whether the tree is whole. */
qd_value *qd_put_object(qd_value *parent, const char *name);
qd_value *qd_put_array(qd_value *parent, const char *name);
void qd_put_null(qd_value *parent, const char *name);
void qd_put_bool(qd_value *parent, const char *name, bool flag);
void qd_put_int(qd_value *parent, const char *name, int64_t integer);
void qd_put_double(qd_value *parent, const char *name, double number);           /* null unless finite. */
void qd_put_float(qd_value *parent, const char *name, float number);             /* Likewise. */
void qd_put_text(qd_value *parent, const char *name, const char *text);          /* null for NULL. */
void qd_put_tensor(qd_value *parent, const char *name, const qd_tensor *tensor); /* null for NULL. */
void qd_put_shape(qd_value *parent, const char *name, const qd_shape *shape);

qd_status qd_value_check(const qd_value *root, qd_error *err);

#endif
