#include "api/formats/value.h"

#include <math.h>

struct qd_value_tree {
    qd_arena *arena;
    qd_value root;
    qd_error error; /* Set by the first allocation that fails. Nothing is appended after that. */
};

qd_value *qd_value_new_root(qd_arena *arena, qd_error *err)
{
    struct qd_value_tree *tree = qd_arena_alloc(arena, 1, sizeof *tree, err);
    if (!tree)
        return NULL;
    tree->arena = arena;
    tree->error.status = QD_OK;
    tree->root = (qd_value){.kind = QD_VALUE_OBJECT, .as.children.tree = tree};
    return &tree->root;
}

qd_status qd_value_check(const qd_value *root, qd_error *err)
{
    const qd_error *first = &root->as.children.tree->error;
    if (first->status != QD_OK)
        *err = *first;
    return first->status;
}

static void *copy_into_tree(const qd_value *parent, const void *source, size_t size)
{
    if (!parent || parent->as.children.tree->error.status != QD_OK)
        return NULL;
    struct qd_value_tree *tree = parent->as.children.tree;
    return qd_arena_copy(tree->arena, source, 1, size, &tree->error);
}

static qd_value *append(qd_value *parent, qd_value value)
{
    qd_value *added = copy_into_tree(parent, &value, sizeof value);
    if (!added)
        return NULL;
    if (value.kind == QD_VALUE_OBJECT || value.kind == QD_VALUE_ARRAY)
        added->as.children.tree = parent->as.children.tree;
    if (parent->as.children.last)
        parent->as.children.last->next = added;
    else
        parent->as.children.first = added;
    parent->as.children.last = added;
    return added;
}

qd_value *qd_put_object(qd_value *parent, const char *name)
{
    return append(parent, (qd_value){.kind = QD_VALUE_OBJECT, .name = name, .as.children = {0}});
}

qd_value *qd_put_array(qd_value *parent, const char *name)
{
    return append(parent, (qd_value){.kind = QD_VALUE_ARRAY, .name = name, .as.children = {0}});
}

void qd_put_null(qd_value *parent, const char *name)
{
    append(parent, (qd_value){.kind = QD_VALUE_NULL, .name = name});
}

void qd_put_bool(qd_value *parent, const char *name, bool flag)
{
    append(parent, (qd_value){QD_VALUE_SCALAR, QD_BOOL, name, .as.flag = flag});
}

void qd_put_int(qd_value *parent, const char *name, int64_t integer)
{
    append(parent, (qd_value){QD_VALUE_SCALAR, QD_I64, name, .as.integer = integer});
}

void qd_put_int_or_null(qd_value *parent, const char *name, bool is_set, int64_t integer)
{
    append(parent, (qd_value){is_set ? QD_VALUE_SCALAR : QD_VALUE_NULL, QD_I64, name, .as.integer = integer});
}

void qd_put_double(qd_value *parent, const char *name, double number)
{
    append(parent, (qd_value){isfinite(number) ? QD_VALUE_SCALAR : QD_VALUE_NULL, QD_F64, name, .as.number = number});
}

void qd_put_float(qd_value *parent, const char *name, float number)
{
    append(parent, (qd_value){isfinite(number) ? QD_VALUE_SCALAR : QD_VALUE_NULL, QD_F32, name, .as.single = number});
}

void qd_put_text(qd_value *parent, const char *name, const char *text)
{
    append(parent, (qd_value){.kind = text ? QD_VALUE_TEXT : QD_VALUE_NULL, .name = name, .as.text = text});
}

void qd_put_tensor(qd_value *parent, const char *name, const qd_tensor *tensor)
{
    const qd_tensor *view = tensor ? copy_into_tree(parent, tensor, sizeof *tensor) : NULL;
    append(parent, (qd_value){.kind = view ? QD_VALUE_TENSOR : QD_VALUE_NULL, .name = name, .as.tensor = view});
}

void qd_put_shape(qd_value *parent, const char *name, const qd_shape *shape)
{
    qd_value *dims = qd_put_array(parent, name);
    for (size_t i = 0; i < shape->rank; i++)
        qd_put_int(dims, NULL, (int64_t)shape->dims[i]);
}
