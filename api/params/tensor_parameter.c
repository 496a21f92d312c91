/* Reads an entry of a request as the value of a field that holds one tensor or several. */
#include "api/params/parameter.h"

#include <stdlib.h>
#include <string.h>

#include "api/formats/json/json_read.h"
#include "api/formats/text/text.h"
#include "core/convert.h"

/* Reads a tensor from a URL's text: one number is a scalar, and comma-separated numbers are a vector. */
static qd_status read_short_tensor(qd_arena *arena, const qd_entry *entry, qd_element element, const char *label,
                                   qd_tensor *out, qd_error *err)
{
    qd_entries items;
    QD_TRY(qd_read_list(arena, entry, label, &items, err));
    const qd_shape shape = items.count == 1 ? (qd_shape){0} : qd_vector_shape(items.count);
    void *data = QD_TRY_NEW(qd_tensor_new(arena, element, &shape, out, err));
    for (size_t i = 0; i < items.count; i++) {
        double number = 0;
        QD_TRY(qd_read_number(items.items[i].text, element, label, &number, err));
        if (element == QD_F64)
            ((double *)data)[i] = number;
        else
            ((float *)data)[i] = (float)number;
    }
    return QD_OK;
}

qd_status qd_read_tensor(const qd_context *context, const qd_field *field, const qd_entry *entry, const char *label,
                         qd_tensor *out, qd_error *err)
{
    if (entry->kind == QD_ENTRY_TENSOR) {
        if (field->type == QD_FIELD_FLOATS || field->type == QD_FIELD_FLOATS_LIST)
            return qd_tensor_to_floats(context, &entry->tensor, out, err);
        *out = entry->tensor;
        return QD_OK;
    }
    const qd_element element = field->type == QD_FIELD_CODES || field->type == QD_FIELD_CODES_LIST ? QD_F64 : QD_F32;
    if (entry->kind == QD_ENTRY_JSON || qd_bytes_start_with(entry->text, "["))
        return qd_json_read_tensor(context->arena, entry->text, element, label, out, err);
    return read_short_tensor(context->arena, entry, element, label, out, err);
}

static qd_status make_tensors(qd_arena *arena, const qd_field *field, size_t count, qd_tensors_arg *out, qd_error *err)
{
    if (count > QD_MAX_TENSORS)
        return qd_fail(err, QD_TOO_LARGE, field->name, "has %zu tensors; send at most %d in a call", count,
                       QD_MAX_TENSORS);
    out->count = count;
    out->items = qd_arena_zeroed(arena, count, sizeof *out->items, err);
    return out->items ? QD_OK : qd_failure(err);
}

/* Makes a list from the slices of `whole` along its first dimension, just as a nested JSON array would be read. */
static qd_status split_tensor(qd_arena *arena, const qd_field *field, const qd_tensor *whole, qd_tensors_arg *out,
                              qd_error *err)
{
    qd_tensor slice = *whole;
    if (slice.shape.rank > 0) {
        slice.shape.rank--;
        memcpy(slice.shape.dims, whole->shape.dims + 1, slice.shape.rank * sizeof slice.shape.dims[0]);
    }
    QD_TRY(make_tensors(arena, field, whole->shape.rank > 0 ? whole->shape.dims[0] : 1, out, err));
    for (size_t i = 0; i < out->count; i++) {
        slice.data = (const uint8_t *)whole->data + i * qd_tensor_size(&slice);
        out->items[i].tensor = slice;
    }
    return QD_OK;
}

static qd_status read_tensor_list(const qd_context *context, const qd_field *field, const qd_entry *entry,
                                  qd_tensors_arg *out, qd_error *err)
{
    if (entry->kind != QD_ENTRY_JSON) {
        qd_tensor whole;
        QD_TRY(qd_read_tensor(context, field, entry, field->name, &whole, err));
        return split_tensor(context->arena, field, &whole, out, err);
    }
    qd_entries items;
    QD_TRY(qd_read_list(context->arena, entry, field->name, &items, err));
    QD_TRY(make_tensors(context->arena, field, items.count, out, err));
    for (size_t i = 0; i < items.count; i++) {
        const char *label = QD_TRY_NEW(qd_arena_format(context->arena, err, "%s[%zu]", field->name, i));
        QD_TRY(qd_read_tensor(context, field, &items.items[i], label, &out->items[i].tensor, err));
    }
    return QD_OK;
}

static qd_status read_named_tensors(const qd_context *context, const qd_field *field, const qd_entry *entry,
                                    qd_tensors_arg *out, qd_error *err)
{
    if (entry->kind != QD_ENTRY_JSON || entry->text.data[0] != '{')
        return qd_fail(err, QD_INVALID, field->name,
                       "must be a JSON object of named tensors, such as {\"fc1\": [1, 2]}");
    qd_entries members;
    QD_TRY(qd_json_read_members(context->arena, entry->text, field->name, &members, err));
    QD_TRY(make_tensors(context->arena, field, members.count, out, err));
    qsort(members.items, members.count, sizeof *members.items, qd_compare_names);
    for (size_t i = 0; i < members.count; i++) {
        const char *name = members.items[i].name;
        QD_TRY(qd_check_name(name, QD_MAX_NAME_BYTES, field->name, err));
        if (i > 0 && strcmp(name, members.items[i - 1].name) == 0)
            return qd_fail(err, QD_INVALID, field->name, "names '%s' twice; send each tensor once in a call", name);
        out->items[i].name = name;
        QD_TRY(qd_read_tensor(context, field, &members.items[i], name, &out->items[i].tensor, err));
    }
    return QD_OK;
}

qd_status qd_read_tensor_arg(const qd_context *context, const qd_field *field, const qd_entry *entry, void *out,
                             qd_error *err)
{
    if (field->type == QD_FIELD_NAMED)
        return read_named_tensors(context, field, entry, out, err);
    if (field->type == QD_FIELD_FLOATS_LIST || field->type == QD_FIELD_CODES_LIST)
        return read_tensor_list(context, field, entry, out, err);
    return qd_read_tensor(context, field, entry, field->name, &((qd_tensor_arg *)out)->value, err);
}
