/* Reads nested JSON arrays of numbers straight into a tensor, with no tree of values in between. */
#include <math.h>
#include <string.h>

#include "api/formats/binary/binary_file.h"
#include "api/formats/json/json_read.h"
#include "api/formats/json/json_scan.h"
#include "api/formats/text/number_text.h"
#include "api/formats/text/plain_decimal.h"

#define UNKNOWN_LENGTH SIZE_MAX

typedef struct array_reader {
    const char *at, *end;
    qd_element element;
    void *numbers;
    size_t count;
    qd_shape shape; /* A dimension is UNKNOWN_LENGTH until its first array has ended. */
    qd_shape index; /* The index of the item being read, for errors. */
    const char *field;
    qd_error *err;
} array_reader;

static qd_label index_text(const array_reader *r, size_t depth)
{
    qd_shape index = r->index;
    index.rank = depth;
    return qd_shape_text(&index);
}

static qd_status fail_at(const array_reader *r, size_t depth, const char *expected, const char *advice)
{
    return qd_fail(r->err, QD_UNREADABLE, r->field, "expected %s%s%s, but found %s; %s", expected,
                   depth > 0 ? " at index " : "", depth > 0 ? index_text(r, depth).text : "",
                   r->at < r->end ? qd_json_token(r->at, r->end).text : "the end",
                   qd_json_advice(r->at, r->end, advice));
}

static bool starts_number(char c)
{
    return qd_is_digit(c) || c == '-' || c == '+' || c == '.';
}

static qd_status fail_on_item(const array_reader *r, size_t depth)
{
    const bool wants_number = depth == r->shape.rank;
    const char found = r->at < r->end ? *r->at : '\0';
    if (depth > 0 && (wants_number ? found == '[' : starts_number(found)))
        return qd_fail(r->err, QD_INVALID, r->field,
                       "is ragged: index %s is %s, unlike the first at its depth; nest every number equally deep",
                       index_text(r, depth).text, wants_number ? "an array" : "a number");

    const char *advice = "a tensor is a number, nested arrays of numbers, or {\"data\": [...], \"shape\": [...]}";
    if (found == '"')
        advice = "write numbers without quotes";
    else if (found == ']' || found == ',')
        advice = "remove the extra comma";
    else if (qd_bytes_start_with(qd_bytes_between(r->at, r->end), "null"))
        advice = "a missing value is not 0, and some tools write NaN as null; put a number there";
    else if (found == 't' || found == 'f')
        advice = "write true and false as 1 and 0";
    else if (starts_number(found))
        advice = "JSON has no 1., .5, +1 or 01; in Python, send json.dumps(x.tolist()), not a printed array";
    return fail_at(r, depth, wants_number ? "a number" : "an array", advice);
}

static inline bool read_number(array_reader *r)
{
    const char *const end = r->element == QD_F32 ? qd_parse_float(r->at, r->end, (float *)r->numbers + r->count)
                                                 : qd_parse_double(r->at, r->end, (double *)r->numbers + r->count);
    if (!end || !qd_is_json_number(r->at, end))
        return false;
    r->at = end;
    r->count++;
    return true;
}

static inline bool take(array_reader *r, char mark)
{
    if (r->at == r->end || *r->at != mark) {
        r->at = qd_json_skip_space(r->at, r->end);
        if (r->at == r->end || *r->at != mark)
            return false;
    }
    r->at = qd_json_skip_space(r->at + 1, r->end);
    return true;
}

/* Reads numbers and their commas quickly, for as long as they have the usual form of -0.123. Returns how many. */
static size_t read_plain_floats(array_reader *r)
{
    float *const first = (float *)r->numbers + r->count, *out = first;
    const char *at = r->at;
    for (const char *const end = r->end; end - at >= QD_PLAIN_DECIMAL_ROOM; out++) {
        const char *const comma = qd_read_plain_decimal(at, out);
        if (!comma)
            break;
        at = qd_json_skip_space(comma + 1, end);
    }
    r->at = at;
    r->count += (size_t)(out - first);
    return (size_t)(out - first);
}

static qd_status read_array(array_reader *r, size_t depth)
{
    if (!take(r, '['))
        return fail_on_item(r, depth);
    const bool holds_numbers = depth + 1 == r->shape.rank;
    size_t length = 0;
    if (!take(r, ']')) {
        do {
            if (holds_numbers && r->element == QD_F32)
                length += read_plain_floats(r);
            r->index.dims[depth] = length++;
            if (!holds_numbers)
                QD_TRY(read_array(r, depth + 1));
            else if (!read_number(r))
                return fail_on_item(r, depth + 1);
        } while (take(r, ','));
        if (!take(r, ']'))
            return fail_at(r, depth + 1, "a comma or ] after the item",
                           "put commas between items; in Python, send json.dumps(x.tolist()), not a printed array");
    }
    if (r->shape.dims[depth] == UNKNOWN_LENGTH)
        r->shape.dims[depth] = length;
    if (r->shape.dims[depth] != length)
        return qd_fail(r->err, QD_INVALID, r->field,
                       "is ragged: the array at index %s has length %zu, and those before it %zu; pad the rows to one "
                       "length, or send them apart",
                       index_text(r, depth).text, length, r->shape.dims[depth]);
    return QD_OK;
}

/* Returns an upper bound on the count of numbers, from the count of commas. Each block is short enough for its count to
 * fit a uint8_t, which lets the compiler vectorize the loop. */
static size_t most_numbers_in(qd_bytes text)
{
    enum { BLOCK = 240 };
    size_t commas = 0;
    size_t done = 0;
    for (; done + BLOCK <= text.size; done += BLOCK) {
        uint8_t in_block = 0;
        for (size_t i = 0; i < BLOCK; i++)
            in_block = (uint8_t)(in_block + (text.data[done + i] == ','));
        commas += in_block;
    }
    for (; done < text.size; done++)
        commas += text.data[done] == ',';
    return qd_min_size(commas, text.size / 2) + 1;
}

static qd_status read_nested(qd_arena *arena, qd_bytes text, qd_element element, const char *field, qd_tensor *out,
                             qd_error *err)
{
    const char *const start = (const char *)text.data;
    array_reader r = {.at = start, .end = start + text.size, .element = element, .field = field, .err = err};
    while (take(&r, '[')) {
        if (r.shape.rank == QD_MAX_RANK)
            return qd_fail(err, QD_TOO_LARGE, field, "is nested more than %d deep; reshape it to at most %d dimensions",
                           QD_MAX_RANK, QD_MAX_RANK);
        r.shape.dims[r.shape.rank++] = UNKNOWN_LENGTH;
    }
    r.at = start;
    r.numbers = QD_TRY_NEW(qd_arena_alloc(arena, most_numbers_in(text), qd_element_size(element), err));

    if (r.shape.rank > 0)
        QD_TRY(read_array(&r, 0));
    else if (!read_number(&r))
        return fail_on_item(&r, 0);
    r.at = qd_json_skip_space(r.at, r.end);
    if (r.at < r.end)
        return fail_at(&r, 0, "the end of the tensor", "put all of its rows in one array, with commas between them");
    *out = (qd_tensor){element, r.shape, r.numbers};
    return QD_OK;
}

static qd_status read_shape(qd_arena *arena, qd_bytes text, const char *field, qd_shape *out, qd_error *err)
{
    qd_tensor lengths;
    const qd_status status = read_nested(arena, text, QD_F64, field, &lengths, err);
    if (status != QD_OK && status != QD_INVALID && status != QD_UNREADABLE)
        return status;
    bool valid = status == QD_OK && lengths.shape.rank == 1;
    *out = (qd_shape){.rank = valid ? lengths.shape.dims[0] : 0};
    for (size_t i = 0; valid && i < qd_min_size(out->rank, QD_MAX_RANK); i++) {
        const double length = ((const double *)lengths.data)[i];
        valid = length >= 0 && length == floor(length);
        out->dims[i] = valid && length < (double)SIZE_MAX ? (size_t)length : SIZE_MAX;
    }
    if (!valid)
        return qd_fail(err, QD_INVALID, field,
                       "its shape is %s; give a list of whole numbers from 0 up, such as [3, 4]",
                       qd_excerpt_of(text).text);
    return qd_claimed_shape_check(out, field, err);
}

static qd_status read_data_and_shape(qd_arena *arena, qd_bytes text, qd_element element, const char *field,
                                     qd_tensor *out, qd_error *err)
{
    qd_entries members;
    QD_TRY(qd_json_read_members(arena, text, field, &members, err));
    qd_bytes data = {0};
    qd_bytes dims = {0};
    for (size_t i = 0; i < members.count; i++) {
        const char *name = members.items[i].name;
        qd_bytes *slot = strcmp(name, "data") == 0 ? &data : strcmp(name, "shape") == 0 ? &dims : NULL;
        if (!slot || slot->data)
            return qd_fail(err, QD_INVALID, field,
                           "has %s member \"%.100s\"; as an object, a tensor is {\"data\": [...], \"shape\": [...]}",
                           slot ? "a second" : "the unknown", name);
        *slot = members.items[i].text;
    }
    if (!data.data)
        return qd_fail(err, QD_INVALID, field,
                       "has no \"data\"; as an object, a tensor is {\"data\": [...], \"shape\": [...]}");
    QD_TRY(read_nested(arena, data, element, field, out, err));
    if (!dims.data || qd_bytes_spell(dims, "null"))
        return QD_OK;

    qd_shape shape;
    QD_TRY(read_shape(arena, dims, field, &shape, err));
    if (qd_shape_count(&shape) != qd_tensor_count(out))
        return qd_fail(err, QD_INVALID, field, "its shape %s needs %zu numbers, but its data has %zu; make them agree",
                       qd_shape_text(&shape).text, qd_shape_count(&shape), qd_tensor_count(out));
    if (out->shape.rank > 1 && !qd_shape_equal(&shape, &out->shape))
        return qd_fail(err, QD_INVALID, field, "its shape is %s, but its data is nested as %s; flatten the data",
                       qd_shape_text(&shape).text, qd_shape_text(&out->shape).text);
    out->shape = shape;
    return QD_OK;
}

qd_status qd_json_read_tensor(qd_arena *arena, qd_bytes text, qd_element element, const char *field, qd_tensor *out,
                              qd_error *err)
{
    text = qd_bytes_trim(text);
    return qd_bytes_start_with(text, "{") ? read_data_and_shape(arena, text, element, field, out, err)
                                          : read_nested(arena, text, element, field, out, err);
}
