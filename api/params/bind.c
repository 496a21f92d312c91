#include "api/params/bind.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "api/formats/text/text.h"
#include "api/params/parameter.h"
#include "api/params/suggest.h"

void qd_binder_add(qd_binder *binder, const qd_field *fields, void *args)
{
    for (const qd_field *field = fields; field && (field->name || field->fields); field++) {
        void *arg = (uint8_t *)args + field->offset;
        if (field->type == QD_FIELD_GROUP) {
            qd_binder_add(binder, field->fields, arg);
        } else {
            assert(binder->count < QD_MAX_FIELDS);
            qd_binding *added = &binder->bindings[binder->count++];
            *added = (qd_binding){field, arg};
            if (field->main)
                binder->main = added;
            if (field->type == QD_FIELD_NAMED)
                binder->named = added;
        }
    }
}

static bool is_given(const qd_binding *binding)
{
    return binding && binding->field->type != QD_FIELD_IGNORED && *(const bool *)binding->arg;
}

static const qd_binding *find_by_name(const qd_binder *binder, const char *name, size_t length)
{
    for (size_t i = 0; i < binder->count; i++) {
        const char *known = binder->bindings[i].field->name;
        if (strncmp(known, name, length) == 0 && known[length] == '\0')
            return &binder->bindings[i];
    }
    return NULL;
}

static qd_status refuse_any_tensor(qd_error *err)
{
    return qd_fail(err, QD_INVALID, "body", "this route takes no tensor; send its parameters as a JSON object");
}

static qd_status refuse_unknown(const qd_binder *binder, const qd_entry *entry, qd_error *err)
{
    const bool is_tensor = entry->kind == QD_ENTRY_TENSOR;
    qd_suggestion suggestion = {.word = entry->name};
    for (size_t i = 0; i < binder->count; i++) {
        const qd_field *field = binder->bindings[i].field;
        if (field->type != QD_FIELD_IGNORED && (!is_tensor || qd_field_holds_tensors(field)))
            qd_suggestion_offer(&suggestion, field->name);
    }
    if (suggestion.list[0] == '\0')
        return refuse_any_tensor(err);
    const char *kind = is_tensor ? "tensor" : "parameter";
    if (!suggestion.nearest)
        return qd_fail(err, QD_UNKNOWN_PARAMETER, NULL, "unknown %s '%.100s'. This route takes %s", kind, entry->name,
                       suggestion.list);
    return qd_fail(err, QD_UNKNOWN_PARAMETER, NULL, "unknown %s '%.100s'; did you mean '%s'? This route takes %s", kind,
                   entry->name, suggestion.nearest, suggestion.list);
}

static qd_status refuse_twice(const qd_field *field, qd_error *err)
{
    return qd_fail(err, QD_INVALID, field->name, "is given twice, with different values; give it once%s",
                   field->type == QD_FIELD_INTS || field->type == QD_FIELD_TEXTS ? ", with commas between the items"
                                                                                 : "");
}

static qd_status bind_entry(const qd_binder *binder, const qd_binding *binding, const qd_entry *entry, qd_error *err)
{
    const qd_field *field = binding->field;
    if (field->type == QD_FIELD_IGNORED || qd_entry_is_null(field, entry))
        return QD_OK;

    /* A field that comes a second time is read into `again`, to be compared with its first value. */
    qd_arg again;
    void *out = is_given(binding) ? memset(&again, 0, sizeof again) : binding->arg;
    QD_TRY(qd_field_holds_tensors(field) ? qd_read_tensor_arg(binder->context, field, entry, out, err)
                                         : qd_read_arg(binder->context->arena, field, entry, out, err));
    if (out == &again && !qd_args_equal(field->type, binding->arg, &again))
        return refuse_twice(field, err);
    *(bool *)binding->arg = true;
    return QD_OK;
}

static qd_status bind_main(const qd_binder *binder, const qd_entry *entry, qd_error *err)
{
    if (binder->main)
        return bind_entry(binder, binder->main, entry, err);
    if (binder->named)
        return qd_fail(err, QD_INVALID, "body", "holds a tensor with no name; send a safetensors file");
    return refuse_any_tensor(err);
}

static qd_status bind_by_name(const qd_binder *binder, const qd_entry *entry, qd_error *err)
{
    if (!entry->name)
        return bind_main(binder, entry, err);
    const qd_binding *binding = find_by_name(binder, entry->name, strlen(entry->name));
    return binding ? bind_entry(binder, binding, entry, err) : refuse_unknown(binder, entry, err);
}

qd_status qd_bind_entries(qd_binder *binder, const qd_entries *entries, qd_error *err)
{
    for (size_t i = 0; i < entries->count; i++)
        QD_TRY(bind_by_name(binder, &entries->items[i], err));
    return QD_OK;
}

/* A safetensors reply from quantd has its parameters in the metadata, so that it can be sent back as a request. Keys
 * that this route does not take are skipped. So are JSON objects: the `report` of a reply is a result, and not the flag
 * of that name. */
static qd_status bind_metadata(const qd_binder *binder, const qd_entries *entries, qd_error *err)
{
    const bool is_ours = qd_find_metadata(entries, QD_METADATA_MARK) != NULL;
    for (size_t i = 0; is_ours && i < entries->count; i++) {
        const qd_entry *entry = &entries->items[i];
        const bool is_parameter = entry->kind == QD_ENTRY_METADATA && !qd_bytes_start_with(entry->text, "{");
        const qd_binding *binding = is_parameter ? find_by_name(binder, entry->name, strlen(entry->name)) : NULL;
        if (binding)
            QD_TRY(bind_entry(binder, binding, entry, err));
    }
    return QD_OK;
}

static qd_status bind_all_tensors(const qd_binder *binder, const qd_entries *tensors, qd_error *err)
{
    for (size_t i = 0; i < tensors->count; i++)
        QD_TRY(qd_check_name(tensors->items[i].name, QD_MAX_NAME_BYTES, "body", err));
    *(qd_tensors_arg *)binder->named->arg = (qd_tensors_arg){true, tensors->count, tensors->items};
    return QD_OK;
}

/* Returns the list field that a tensor named like `values.1` belongs to, and sets `*index` to its number. Returns NULL
 * for any other tensor. */
static const qd_binding *find_list(const qd_binder *binder, const qd_entry *entry, size_t *index)
{
    const char *dot = strrchr(entry->name, '.');
    if (!dot || dot[1] == '\0' || dot[1 + strspn(dot + 1, "0123456789")] != '\0')
        return NULL;
    const qd_binding *binding = find_by_name(binder, entry->name, (size_t)(dot - entry->name));
    if (!binding || (binding->field->type != QD_FIELD_FLOATS_LIST && binding->field->type != QD_FIELD_CODES_LIST))
        return NULL;
    *index = strtoull(dot + 1, NULL, 10);
    return binding;
}

static qd_status bind_list(const qd_binder *binder, const qd_binding *list, const qd_entries *entries, qd_error *err)
{
    size_t count = 0, index = 0;
    for (size_t i = 0; i < entries->count; i++)
        count += find_list(binder, &entries->items[i], &index) == list;
    if (count == 0)
        return QD_OK;
    if (is_given(list))
        return refuse_twice(list->field, err);

    qd_entry *items = QD_TRY_NEW(qd_arena_zeroed(binder->context->arena, count, sizeof *items, err));
    for (size_t i = 0; i < entries->count; i++) {
        const qd_entry *entry = &entries->items[i];
        if (find_list(binder, entry, &index) != list)
            continue;
        if (index >= count || items[index].tensor.data)
            return qd_fail(err, QD_INVALID, entry->name, "number the %zu tensors of this list from 0, with no gap",
                           count);
        QD_TRY(qd_read_tensor(binder->context, list->field, entry, entry->name, &items[index].tensor, err));
    }
    *(qd_tensors_arg *)list->arg = (qd_tensors_arg){true, count, items};
    return QD_OK;
}

qd_status qd_bind_body(qd_binder *binder, const qd_body *body, qd_error *err)
{
    if (body->format != QD_BODY_SAFETENSORS && body->format != QD_BODY_NPZ)
        return qd_bind_entries(binder, &body->entries, err);

    QD_TRY(bind_metadata(binder, &body->entries, err));
    qd_entries tensors = {body->entries.items, 0};
    while (tensors.count < body->entries.count && tensors.items[tensors.count].kind == QD_ENTRY_TENSOR)
        tensors.count++;
    if (binder->named)
        return bind_all_tensors(binder, &tensors, err);

    for (size_t i = 0, index = 0; i < tensors.count; i++) {
        const qd_entry *entry = &tensors.items[i];
        if (find_list(binder, entry, &index))
            continue;
        if (tensors.count > 1 && !entry->tensor.data)
            return qd_fail(err, QD_INVALID, "body", "holds %zu tensors; send this route one", tensors.count);
        QD_TRY(tensors.count == 1 ? bind_main(binder, entry, err) : bind_by_name(binder, entry, err));
    }
    for (size_t i = 0; i < binder->count; i++) {
        if (qd_field_holds_tensors(binder->bindings[i].field))
            QD_TRY(bind_list(binder, &binder->bindings[i], &tensors, err));
    }
    return QD_OK;
}

static qd_status refuse_missing(const qd_field *field, qd_error *err)
{
    if (field->main)
        return qd_fail(err, QD_INVALID, field->name,
                       "is missing; send {\"%s\": [...]}, or a file as the body (curl -T x.npy)", field->name);
    if (field->choices) {
        qd_suggestion all = {.word = ""};
        for (size_t i = 0; field->choices[i]; i++)
            qd_suggestion_offer(&all, field->choices[i]);
        return qd_fail(err, QD_INVALID, field->name, "is missing; give one of %s", all.list);
    }
    return qd_fail(err, QD_INVALID, field->name, "is missing; give it in the body or the query string. %s",
                   field->help ? field->help : "");
}

qd_status qd_bind_finish(qd_binder *binder, qd_error *err)
{
    for (size_t i = 0; i < binder->count; i++) {
        const qd_binding *binding = &binder->bindings[i];
        const qd_field *field = binding->field;
        if (is_given(binding))
            continue;
        if (field->required)
            return refuse_missing(field, err);
        if (field->fallback) {
            const qd_entry entry = {.kind = QD_ENTRY_TEXT, .text = qd_bytes_of(field->fallback)};
            QD_TRY(bind_entry(binder, binding, &entry, err));
            *(bool *)binding->arg = false;
        }
    }
    return QD_OK;
}

qd_status qd_bound_tensors(const qd_binder *binder, qd_tensors_arg *out, qd_error *err)
{
    const qd_binding *main = binder->main, *named = binder->named;
    if (is_given(main) && is_given(named))
        return qd_fail(err, QD_INVALID, NULL, "both '%s' and '%s' are given; send one of them", main->field->name,
                       named->field->name);
    if (is_given(named)) {
        *out = *(const qd_tensors_arg *)named->arg;
        return QD_OK;
    }
    if (!main)
        return qd_fail(err, QD_INVALID, "body",
                       "holds no tensors; send a safetensors file (curl -T model.safetensors)");
    if (!is_given(main))
        return refuse_missing(main->field, err);

    const qd_entry lone = {.tensor = ((const qd_tensor_arg *)main->arg)->value};
    *out = (qd_tensors_arg){true, 1, qd_arena_copy(binder->context->arena, &lone, 1, sizeof lone, err)};
    return out->items ? QD_OK : qd_failure(err);
}
