/* Reads the header of numpy's .npy files, and writes such files. */
#include <stdio.h>
#include <string.h>

#include "api/formats/binary/binary_file.h"
#include "api/formats/text/text.h"
#include "api/formats/write.h"

enum { VERSION_OFFSET = 6, LENGTH_OFFSET = 8, LONGEST_PREFIX = 12, DATA_ALIGNMENT = 64 };

static size_t prefix_size(qd_bytes start)
{
    return start.data[VERSION_OFFSET] == 1 ? LENGTH_OFFSET + 2 : LENGTH_OFFSET + 4;
}

qd_status qd_npy_header_size(qd_bytes start, const char *field, size_t *out, qd_error *err)
{
    if (start.size < LONGEST_PREFIX)
        return qd_fail(err, QD_UNREADABLE, field, "the .npy file is truncated in its header; " QD_SEND_IT_WHOLE);
    const uint8_t *version = start.data + VERSION_OFFSET;
    if (version[0] < 1 || version[0] > 3 || version[1] != 0)
        return qd_fail(err, QD_UNREADABLE, field,
                       "the .npy file says version %d.%d, and only 1.0, 2.0 and 3.0 exist, so it is damaged or "
                       "truncated; " QD_SEND_IT_WHOLE,
                       version[0], version[1]);
    const size_t length = qd_read_little_endian(start.data + LENGTH_OFFSET, prefix_size(start) - LENGTH_OFFSET);
    if (length > QD_MAX_HEADER_BYTES)
        return qd_fail(err, QD_TOO_LARGE, field,
                       "the .npy header claims %zu bytes, and the limit is %d; save it again with numpy.save", length,
                       QD_MAX_HEADER_BYTES);
    *out = prefix_size(start) + length;
    return QD_OK;
}

/* The header is the text of a Python dict. Each take function skips white space, and then removes one token from the
 * front of `text`, or returns false if that token is not there. */
static bool take(qd_bytes *text, const char *word)
{
    *text = qd_bytes_trim(*text);
    const bool found = qd_bytes_start_with(*text, word);
    *text = qd_bytes_after(*text, found ? strlen(word) : 0);
    return found;
}

static bool take_string(qd_bytes *text, qd_bytes *out)
{
    if (!take(text, "'") && !take(text, "\""))
        return false;
    const uint8_t *end = memchr(text->data, text->data[-1], text->size);
    if (!end)
        return false;
    *out = (qd_bytes){text->data, (size_t)(end - text->data)};
    *text = qd_bytes_after(*text, out->size + 1);
    return true;
}

/* A length that overflows becomes SIZE_MAX, which qd_shape_check later refuses. */
static bool take_length(qd_bytes *text, size_t *out)
{
    take(text, "");
    const size_t size_before = text->size;
    for (*out = 0; text->size > 0 && qd_is_digit((char)text->data[0]); *text = qd_bytes_after(*text, 1))
        *out = *out < SIZE_MAX / 10 ? *out * 10 + (size_t)(text->data[0] - '0') : SIZE_MAX;
    const bool found = text->size < size_before;
    take(text, "L"); /* Python 2 wrote an L after a long integer. */
    return found;
}

/* The rank may come out above QD_MAX_RANK, and `dims` is then incomplete. qd_shape_check later refuses that rank. */
static bool take_shape(qd_bytes *text, qd_shape *out)
{
    if (!take(text, "("))
        return false;
    while (!take(text, ")")) {
        if (!take_length(text, &out->dims[qd_min_size(out->rank++, QD_MAX_RANK - 1)]))
            return false;
        if (!take(text, ","))
            return take(text, ")");
    }
    return true;
}

typedef struct header_fields {
    qd_bytes descr;
    bool structured;
    bool has_order, fortran_order;
    bool has_shape;
    qd_shape shape;
} header_fields;

static bool take_field(qd_bytes *text, header_fields *fields)
{
    qd_bytes key;
    if (!take_string(text, &key) || !take(text, ":"))
        return false;
    if (qd_bytes_spell(key, "descr") && !fields->descr.data) {
        fields->structured = take(text, "[");
        return !fields->structured && take_string(text, &fields->descr);
    }
    if (qd_bytes_spell(key, "fortran_order") && !fields->has_order) {
        fields->has_order = true;
        fields->fortran_order = take(text, "True");
        return fields->fortran_order || take(text, "False");
    }
    if (qd_bytes_spell(key, "shape") && !fields->has_shape) {
        fields->has_shape = true;
        return take_shape(text, &fields->shape);
    }
    return false;
}

static bool read_fields(qd_bytes text, header_fields *fields)
{
    if (!take(&text, "{"))
        return false;
    for (size_t i = 0; i < 3; i++)
        if (!take_field(&text, fields) || (!take(&text, ",") && i < 2))
            return false;
    return take(&text, "}") && qd_bytes_trim(text).size == 0;
}

static const char *why_unreadable(qd_bytes code)
{
    if (qd_bytes_spell(code, "V1") || qd_bytes_spell(code, "f1"))
        return "which several 8-bit and 4-bit types share; save x.astype(numpy.float32), or use safetensors";
    switch (code.size > 0 ? code.data[0] : 0) {
    case 'O':
        return "which is Python objects in a pickle, and a pickle is never run; save an array of numbers, or several "
               "with numpy.savez(file, **arrays)";
    case 'c':
        return "which is complex; save x.real, abs(x) or x.view(x.real.dtype)";
    case 'S':
    case 'U':
        return "which is text; save x.astype(numpy.float32)";
    default:
        return "which is not read; save x.astype(numpy.float32)";
    }
}

static qd_status read_type(qd_bytes descr, const char *field, qd_element *out, qd_error *err)
{
    const bool has_order = descr.size > 0 && descr.data[0] != 0 && strchr("<>|=", descr.data[0]);
    const qd_bytes code = qd_bytes_after(descr, has_order);
    for (size_t i = 0; i < qd_element_count; i++) {
        if (qd_bytes_spell(code, qd_elements[i].npy_code)) {
            *out = (qd_element)i;
            return QD_OK;
        }
    }
    return qd_fail(err, QD_UNSUPPORTED, field, "the array has type '%s', %s", qd_excerpt_of(descr).text,
                   why_unreadable(code));
}

static bool order_matters(const qd_shape *shape)
{
    size_t long_axes = 0;
    for (size_t i = 0; i < shape->rank; i++)
        long_axes += shape->dims[i] > 1;
    return long_axes > 1 && qd_shape_count(shape) > 0;
}

qd_status qd_npy_read_header(qd_arena *arena, qd_bytes header, const char *field, qd_binary_file *out, qd_error *err)
{
    const qd_bytes text = qd_bytes_after(header, prefix_size(header));
    header_fields fields = {0};
    if (!read_fields(text, &fields)) {
        if (fields.structured)
            return qd_fail(err, QD_UNSUPPORTED, field,
                           "the array is structured, and could be one table or a tensor for each field; save "
                           "numpy.lib.recfunctions.structured_to_unstructured(x), or the fields with numpy.savez");
        return qd_fail(err, QD_UNREADABLE, field,
                       "the .npy header (%s) is not a dict of descr, fortran_order and shape; save the array again "
                       "with numpy.save",
                       qd_excerpt_of(qd_bytes_trim(text)).text);
    }
    qd_entry entry = {.kind = QD_ENTRY_TENSOR, .tensor.shape = fields.shape};
    QD_TRY(read_type(fields.descr, field, &entry.tensor.element, err));
    QD_TRY(qd_claimed_shape_check(&fields.shape, field, err));
    *out = (qd_binary_file){
        .entries = {qd_arena_copy(arena, &entry, 1, sizeof entry, err), 1},
        .data_size = qd_tensor_size(&entry.tensor),
        .big_endian = qd_bytes_start_with(fields.descr, ">") && qd_element_size(entry.tensor.element) > 1,
        .column_major = fields.fortran_order && order_matters(&fields.shape),
    };
    return out->entries.items ? QD_OK : qd_failure(err);
}

qd_status qd_write_npy(qd_arena *arena, const qd_tensor *tensor, qd_pieces *out, qd_error *err)
{
    enum { PREFIX = LENGTH_OFFSET + 2, ROOM = sizeof(qd_label) + 3 * (size_t)DATA_ALIGNMENT };
    uint8_t *header = QD_TRY_NEW(qd_arena_alloc(arena, ROOM, 1, err));
    qd_bytes *pieces = QD_TRY_NEW(qd_arena_alloc(arena, 2, sizeof *pieces, err));

    const qd_label dims = qd_shape_text(&tensor->shape);
    const size_t length = PREFIX + (size_t)snprintf((char *)header + PREFIX, ROOM - PREFIX,
                                                    "{'descr': '%c%s', 'fortran_order': False, 'shape': (%.*s%s), }",
                                                    qd_element_size(tensor->element) > 1 ? '<' : '|',
                                                    qd_elements[tensor->element].npy_code, (int)strlen(dims.text) - 2,
                                                    dims.text + 1, tensor->shape.rank == 1 ? "," : "");
    const size_t size = qd_divide_up(length + 1, DATA_ALIGNMENT) * DATA_ALIGNMENT;
    memcpy(header, QD_NPY_MAGIC "\1", LENGTH_OFFSET);
    qd_write_little_endian(size - PREFIX, 2, header + LENGTH_OFFSET);
    memset(header + length, ' ', size - length);
    header[size - 1] = '\n';

    pieces[0] = (qd_bytes){header, size};
    pieces[1] = (qd_bytes){tensor->data, qd_tensor_size(tensor)};
    *out = (qd_pieces){pieces, pieces[1].size > 0 ? 2 : 1};
    return QD_OK;
}
