/* Writes the tensors of a reply as a safetensors file. */
#include <stdio.h>
#include <string.h>

#include "api/formats/binary/binary_file.h"
#include "api/formats/binary/opaque.h"
#include "api/formats/write.h"

enum { LARGEST_ELEMENT = 8 };

typedef struct tensor_members {
    qd_header_entry *items; /* In the order in which their data is written. */
    size_t count;
} tensor_members;

/* With `largest_first`, tensors are ordered by falling element size. Each then starts at a multiple of its own
 * element size, so that a reader can use it in place. */
static qd_status list_tensors(qd_arena *arena, const qd_value *root, bool largest_first, tensor_members *out,
                              qd_error *err)
{
    size_t count = 0;
    for (const qd_value *member = root->as.children.first; member; member = member->next)
        count += member->kind == QD_VALUE_TENSOR;
    *out = (tensor_members){QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof(qd_header_entry), err)), 0};
    for (size_t size = LARGEST_ELEMENT, offset = 0; out->count < count; size /= 2)
        for (const qd_value *member = root->as.children.first; member; member = member->next)
            if (member->kind == QD_VALUE_TENSOR &&
                (!largest_first || qd_element_size(member->as.tensor->element) == size)) {
                out->items[out->count++] = (qd_header_entry){member->name, member->as.tensor, 0, offset};
                offset += qd_tensor_size(member->as.tensor);
            }
    return QD_OK;
}

/* Each member of the header is written with a comma after it, and the last comma is removed at the end. */
static qd_status append_metadata(qd_buffer *header, const qd_context *context, const qd_value *root, qd_error *err)
{
    qd_buffer json = {.arena = context->arena};
    bool any = false;
    for (const qd_value *member = root->as.children.first; member; member = member->next) {
        if (member->kind == QD_VALUE_TENSOR || member->kind == QD_VALUE_NULL)
            continue;
        QD_TRY(qd_json_append_raw(header, any ? "," : "\"" QD_SAFETENSORS_METADATA "\":{", err));
        any = true;
        QD_TRY(qd_json_append_string(header, member->name, err));
        QD_TRY(qd_json_append_raw(header, ":", err));
        if (member->kind != QD_VALUE_TEXT) {
            json.size = 0;
            QD_TRY(qd_json_append_value(&json, context->kernels, member, err));
            QD_TRY(qd_buffer_append(&json, "", 1, err));
        }
        QD_TRY(qd_json_append_string(header, member->kind == QD_VALUE_TEXT ? member->as.text : (char *)json.data, err));
    }
    return qd_json_append_raw(header, any ? "}," : "", err);
}

static qd_status append_description(qd_buffer *header, const qd_header_entry *entry, qd_error *err)
{
    if (strcmp(entry->name, QD_SAFETENSORS_METADATA) == 0)
        return qd_fail(err, QD_INVALID, entry->name, "safetensors keeps this name for itself; rename the tensor");
    const qd_tensor *tensor = entry->tensor;
    const char *dtype = entry->opaque_dtype != 0 ? qd_opaque_dtypes[entry->opaque_dtype].safetensors_dtype
                                                 : qd_elements[tensor->element].safetensors_dtype;
    const qd_shape shape = qd_opaque_shape(entry->opaque_dtype, &tensor->shape);
    char text[sizeof(qd_label) + 128];
    snprintf(text, sizeof text, ":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%zu,%zu]},", dtype,
             qd_shape_text(&shape).text, entry->offset, entry->offset + qd_tensor_size(tensor));
    QD_TRY(qd_json_append_string(header, entry->name, err));
    return qd_json_append_raw(header, text, err);
}

qd_status qd_write_safetensors_entries(const qd_context *context, const qd_value *root, const qd_header_entry *entries,
                                       size_t count, qd_bytes *out, qd_error *err)
{
    static const uint8_t opening[] = {[QD_SAFETENSORS_PREFIX] = '{'};
    qd_buffer header = {.arena = context->arena};
    QD_TRY(qd_buffer_reserve(&header, 512, err));
    QD_TRY(qd_buffer_append(&header, opening, sizeof opening, err));
    QD_TRY(append_metadata(&header, context, root, err));
    for (size_t i = 0; i < count; i++)
        QD_TRY(append_description(&header, &entries[i], err));
    header.size -= header.size > sizeof opening;
    QD_TRY(qd_json_append_raw(&header, "}", err));
    while (header.size % LARGEST_ELEMENT != 0)
        QD_TRY(qd_json_append_raw(&header, " ", err));
    qd_write_little_endian(header.size - QD_SAFETENSORS_PREFIX, QD_SAFETENSORS_PREFIX, header.data);
    *out = qd_buffer_bytes(&header);
    return QD_OK;
}

qd_status qd_write_safetensors_header(const qd_context *context, const qd_value *root, qd_bytes *out, qd_error *err)
{
    tensor_members tensors;
    QD_TRY(list_tensors(context->arena, root, false, &tensors, err));
    return qd_write_safetensors_entries(context, root, tensors.items, tensors.count, out, err);
}

qd_status qd_write_safetensors(const qd_context *context, const qd_value *root, qd_pieces *out, qd_error *err)
{
    tensor_members tensors;
    QD_TRY(list_tensors(context->arena, root, true, &tensors, err));
    *out = (qd_pieces){QD_TRY_NEW(qd_arena_alloc(context->arena, tensors.count + 1, sizeof *out->items, err)), 1};
    for (size_t i = 0; i < tensors.count; i++) {
        const qd_tensor *tensor = tensors.items[i].tensor;
        if (qd_tensor_size(tensor) > 0)
            out->items[out->count++] = (qd_bytes){tensor->data, qd_tensor_size(tensor)};
    }
    return qd_write_safetensors_entries(context, root, tensors.items, tensors.count, &out->items[0], err);
}
