/* Reads the header of a safetensors file. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "api/formats/binary/binary_file.h"
#include "api/formats/binary/opaque.h"
#include "api/formats/json/json_read.h"
#include "api/formats/json/json_scan.h"
#include "api/formats/text/text.h"

qd_status qd_safetensors_header_size(qd_bytes start, size_t *out, qd_error *err)
{
    const uint64_t length = qd_read_little_endian(start.data, QD_SAFETENSORS_PREFIX);
    if (length > QD_MAX_HEADER_BYTES)
        return qd_fail(err, QD_TOO_LARGE, "body",
                       "the safetensors header claims %" PRIu64
                       " bytes, and the limit is %d; check that the file is whole, or save it in shards",
                       length, QD_MAX_HEADER_BYTES);
    *out = QD_SAFETENSORS_PREFIX + length;
    return QD_OK;
}

typedef struct placed_tensor {
    qd_entry entry;
    size_t begin, end;
    size_t place_in_header;
} placed_tensor;

/* Returns false unless `list` is an array of integers that are not negative. Items past `capacity` are counted, but
 * not read. */
static bool read_sizes(const json_t *list, size_t capacity, size_t *out, size_t *count)
{
    *count = json_array_size(list);
    for (size_t i = 0; i < qd_min_size(*count, capacity); i++) {
        const json_t *item = json_array_get(list, i);
        if (!json_is_integer(item) || json_integer_value(item) < 0)
            return false;
        out[i] = (size_t)json_integer_value(item);
    }
    return json_is_array(list);
}

static qd_status read_opaque_dtype(size_t opaque_dtype, qd_entry *entry, qd_error *err)
{
    const struct qd_opaque_dtype *type = &qd_opaque_dtypes[opaque_dtype];
    qd_shape *shape = &entry->tensor.shape;
    entry->opaque_dtype = opaque_dtype;
    entry->tensor.element = type->element;
    if (type->bits >= 8)
        return QD_OK;
    if (shape->rank == 0 || shape->dims[shape->rank - 1] * type->bits % 8 != 0)
        return qd_fail(err, QD_UNSUPPORTED, entry->name,
                       "its rows of %s do not fill whole bytes; pad its last dimension", type->safetensors_dtype);
    shape->dims[shape->rank - 1] = shape->dims[shape->rank - 1] * type->bits / 8;
    return QD_OK;
}

static qd_status read_dtype(const char *dtype, qd_entry *entry, qd_error *err)
{
    for (size_t i = 0; i < qd_element_count; i++) {
        if (strcmp(dtype, qd_elements[i].safetensors_dtype) == 0) {
            entry->tensor.element = (qd_element)i;
            return QD_OK;
        }
    }
    for (size_t i = 1; i < QD_COUNT(qd_opaque_dtypes); i++)
        if (strcmp(dtype, qd_opaque_dtypes[i].safetensors_dtype) == 0)
            return read_opaque_dtype(i, entry, err);
    return qd_fail(err, QD_UNSUPPORTED, entry->name, "has the dtype %s, which is not read; convert it to float32 (F32)",
                   qd_excerpt_of(qd_bytes_of(dtype)).text);
}

static qd_status read_description(const json_t *description, placed_tensor *out, qd_error *err)
{
    const char *name = out->entry.name;
    qd_tensor *tensor = &out->entry.tensor;
    const char *dtype = json_string_value(json_object_get(description, "dtype"));
    size_t offsets[2] = {0};
    size_t offset_count = 0;
    if (!dtype ||
        !read_sizes(json_object_get(description, "shape"), QD_MAX_RANK, tensor->shape.dims, &tensor->shape.rank) ||
        !read_sizes(json_object_get(description, "data_offsets"), 2, offsets, &offset_count) || offset_count != 2)
        return qd_fail(err, QD_UNREADABLE, name,
                       "the safetensors header must give it a dtype, a shape of whole numbers and two data_offsets; "
                       "save the file with the safetensors library");
    QD_TRY(qd_claimed_shape_check(&tensor->shape, name, err));
    const qd_shape stated = tensor->shape;
    QD_TRY(read_dtype(dtype, &out->entry, err));
    out->begin = offsets[0];
    out->end = offsets[1];
    if (out->end < out->begin || out->end - out->begin != qd_tensor_size(tensor))
        return qd_fail(err, QD_UNREADABLE, name,
                       "its data_offsets are [%zu, %zu], but the shape %s of %s takes %zu bytes; save the file again",
                       out->begin, out->end, qd_shape_text(&stated).text, dtype, qd_tensor_size(tensor));
    return QD_OK;
}

static qd_status read_tensor(qd_arena *arena, const qd_entry *member, size_t place, placed_tensor *out, qd_error *err)
{
    *out = (placed_tensor){.entry = {.name = member->name, .kind = QD_ENTRY_TENSOR}, .place_in_header = place};
    if (member->text.size > QD_MAX_DESCRIPTION_BYTES)
        return qd_fail(err, QD_TOO_LARGE, member->name,
                       "its part of the safetensors header has over %d bytes; put notes in " QD_SAFETENSORS_METADATA,
                       QD_MAX_DESCRIPTION_BYTES);
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(arena, err));
    /* Text that does not parse gives NULL, in which read_description finds no members and so reports them missing. */
    const json_t *description = NULL;
    QD_TRY(qd_json_parse(scratch, member->text, JSON_REJECT_DUPLICATES, &description, err));
    return read_description(description, out, err);
}

static qd_status read_metadata(qd_arena *arena, qd_bytes text, qd_entries *out, qd_error *err)
{
    if (qd_bytes_spell(text, "null"))
        return QD_OK;
    QD_TRY(qd_json_read_members(arena, text, QD_SAFETENSORS_METADATA, out, err));
    for (qd_entry *entry = out->items; entry < out->items + out->count; entry++) {
        const char *value = NULL;
        const qd_status status = qd_json_read_string(arena, entry->text, entry->name, &value, err);
        if (status != QD_OK) {
            qd_prefix_error(err, QD_SAFETENSORS_METADATA);
            return status;
        }
        entry->kind = QD_ENTRY_METADATA;
        entry->text = qd_bytes_of(value);
    }
    return QD_OK;
}

static int compare_sizes(size_t a, size_t b)
{
    return (a > b) - (a < b);
}

static int compare_places(const void *left, const void *right)
{
    const placed_tensor *a = left;
    const placed_tensor *b = right;
    if (a->begin != b->begin)
        return compare_sizes(a->begin, b->begin);
    return a->end != b->end ? compare_sizes(a->end, b->end) : compare_sizes(a->place_in_header, b->place_in_header);
}

/* The format allows no gap and no overlap, so that a file cannot hide bytes or be read in two ways. */
static qd_status lay_end_to_end(placed_tensor *tensors, size_t count, qd_binary_file *out, qd_error *err)
{
    qsort(tensors, count, sizeof *tensors, compare_places);
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].begin != out->data_size)
            return qd_fail(err, QD_UNREADABLE, tensors[i].entry.name,
                           "its data_offsets start at %zu, but the data before it ends at %zu; tensors may not overlap "
                           "or leave a gap, so save the file again",
                           tensors[i].begin, out->data_size);
        out->data_size = tensors[i].end;
        out->entries.items[out->entries.count++] = tensors[i].entry;
    }
    return QD_OK;
}

qd_status qd_safetensors_read_header(qd_arena *arena, qd_bytes header, qd_binary_file *out, qd_error *err)
{
    qd_entries members;
    const qd_bytes json = qd_bytes_after(header, QD_SAFETENSORS_PREFIX);
    QD_TRY(qd_json_read_members(arena, json, "safetensors header", &members, err));
    placed_tensor *tensors = QD_TRY_NEW(qd_arena_alloc(arena, members.count, sizeof *tensors, err));

    size_t count = 0;
    qd_entries metadata = {0};
    for (size_t i = 0; i < members.count; i++) {
        if (strcmp(members.items[i].name, QD_SAFETENSORS_METADATA) != 0)
            QD_TRY(read_tensor(arena, &members.items[i], i, &tensors[count++], err));
        else if (count == i)
            QD_TRY(read_metadata(arena, members.items[i].text, &metadata, err));
        else
            return qd_fail(err, QD_UNREADABLE, QD_SAFETENSORS_METADATA, "comes twice in the header; keep one");
    }
    if (count > QD_MAX_TENSORS)
        return qd_fail(err, QD_TOO_LARGE, "body", "has more than %d tensors; save it in shards", QD_MAX_TENSORS);

    *out = (qd_binary_file){.entries.items =
                                QD_TRY_NEW(qd_arena_alloc(arena, count + metadata.count, sizeof(qd_entry), err))};
    QD_TRY(lay_end_to_end(tensors, count, out, err));
    for (size_t i = 0; i < metadata.count; i++)
        out->entries.items[out->entries.count++] = metadata.items[i];
    return qd_check_names_differ(arena, (qd_entries){out->entries.items, count}, err);
}
