#include "api/params/parameter.h"

#include <ctype.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#include "api/formats/json/json_read.h"
#include "api/formats/text/number_text.h"
#include "api/formats/text/text.h"
#include "api/params/suggest.h"

enum { LONGEST_NUMBER = 400 };

static bool spells_in_any_case(qd_bytes text, const char *word)
{
    return text.size == strlen(word) && strncasecmp((const char *)text.data, word, text.size) == 0;
}

bool qd_entry_is_null(const qd_field *field, const qd_entry *entry)
{
    if (entry->kind == QD_ENTRY_TENSOR)
        return false;
    if (entry->kind == QD_ENTRY_JSON)
        return qd_bytes_spell(entry->text, "null");
    const bool is_free_text = field->type == QD_FIELD_SESSION || field->type == QD_FIELD_NAME ||
                              field->type == QD_FIELD_TEXTS || field->verbatim;
    return !is_free_text && (spells_in_any_case(entry->text, "null") || spells_in_any_case(entry->text, "None"));
}

qd_status qd_read_number(qd_bytes text, qd_element precision, const char *field, double *out, qd_error *err)
{
    text = qd_bytes_trim(text);
    if (text.size == 0)
        return qd_fail(err, QD_INVALID, field, "is empty; give a number, or leave it out");
    if (text.size <= LONGEST_NUMBER) {
        /* A query string turns the + of 1e+5 into a space. */
        char digits[LONGEST_NUMBER];
        for (size_t i = 0; i < text.size; i++)
            digits[i] = text.data[i] == ' ' && i > 0 && tolower(text.data[i - 1]) == 'e' ? '+' : (char)text.data[i];
        const char *last = digits + text.size;
        float single = 0;
        if (precision == QD_F64 && qd_parse_double(digits, last, out) == last)
            return QD_OK;
        if (precision == QD_F32 && qd_parse_float(digits, last, &single) == last) {
            *out = single;
            return QD_OK;
        }
    }
    return qd_fail(err, QD_INVALID, field, "'%s' is not a number; write one such as 0.5 or 1e-3",
                   qd_excerpt_of(text).text);
}

qd_status qd_read_list(qd_arena *arena, const qd_entry *entry, const char *field, qd_entries *out, qd_error *err)
{
    qd_bytes text = entry->text;
    if (qd_bytes_start_with(text, "[") && entry->kind == QD_ENTRY_JSON)
        return qd_json_read_items(arena, text, field, out, err);

    const bool splits = entry->kind != QD_ENTRY_JSON;
    size_t count = 1;
    for (size_t i = 0; splits && i < text.size; i++)
        count += text.data[i] == ',';
    if (count > QD_MAX_TENSORS)
        return qd_fail(err, QD_TOO_LARGE, field, "lists %zu items, and text may list %d; send it as a tensor", count,
                       QD_MAX_TENSORS);
    *out = (qd_entries){QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *out->items, err)), count};

    for (size_t i = 0; i < count; i++)
        out->items[i] =
            (qd_entry){.kind = entry->kind, .text = qd_bytes_trim(splits ? qd_take_until(&text, ',') : text)};
    return QD_OK;
}

/* Gives the entry's text without JSON's quotes, so that "8" and 8 mean the same. */
static qd_status read_word(qd_arena *arena, const qd_entry *entry, const char *field, qd_bytes *out, qd_error *err)
{
    *out = entry->text;
    if (entry->kind != QD_ENTRY_JSON || !qd_bytes_start_with(entry->text, "\""))
        return QD_OK;
    const char *text = NULL;
    QD_TRY(qd_json_read_string(arena, entry->text, field, &text, err));
    *out = qd_bytes_of(text);
    return QD_OK;
}

static qd_status read_bool(const qd_field *field, qd_bytes word, bool *out, qd_error *err)
{
    *out = spells_in_any_case(word, "true") || spells_in_any_case(word, "1") || spells_in_any_case(word, "yes");
    if (*out || spells_in_any_case(word, "false") || spells_in_any_case(word, "0") || spells_in_any_case(word, "no"))
        return QD_OK;
    return qd_fail(err, QD_INVALID, field->name, "is '%s'; write true or false", qd_excerpt_of(word).text);
}

static qd_status read_int(const qd_field *field, qd_bytes word, int64_t *out, qd_error *err)
{
    /* Integers are read as doubles, so that 4.0 and 1e3 are accepted. A double is exact up to 2^53, which is enough for
     * every parameter. */
    const double largest = 0x1p53;
    double number = 0;
    if (qd_read_number(word, QD_F64, field->name, &number, err) != QD_OK || number != floor(number))
        return qd_fail(err, QD_INVALID, field->name, "is '%s'; write a whole number", qd_excerpt_of(word).text);

    const bool bounded = field->min != 0 || field->max != 0;
    const double min = bounded ? fmax((double)field->min, -largest) : -largest;
    const double max = bounded ? fmin((double)field->max, largest) : largest;
    if (number < min)
        return qd_fail(err, QD_INVALID, field->name, "is %s; it must be at least %.0f", qd_excerpt_of(word).text, min);
    if (number > max)
        return qd_fail(err, QD_INVALID, field->name, "is %s; it must be at most %.0f", qd_excerpt_of(word).text, max);
    *out = (int64_t)number;
    return QD_OK;
}

static qd_status read_finite(const qd_field *field, qd_bytes word, double *out, qd_error *err)
{
    QD_TRY(qd_read_number(word, field->type == QD_FIELD_FLOAT ? QD_F32 : QD_F64, field->name, out, err));
    if (!isfinite(*out))
        return qd_fail(err, QD_NOT_FINITE, field->name, "is %s; give a finite number",
                       isnan(*out)                     ? "NaN"
                       : field->type == QD_FIELD_FLOAT ? "infinite, or too large for a float32"
                                                       : "infinite");
    return QD_OK;
}

static qd_status read_choice(qd_arena *arena, const qd_field *field, qd_bytes word, int64_t *out, qd_error *err)
{
    for (int64_t i = 0; field->choices[i]; i++) {
        const char *choice = field->choices[i];
        if (spells_in_any_case(word, choice) && (!field->exact_case || memcmp(word.data, choice, word.size) == 0)) {
            *out = i;
            return QD_OK;
        }
    }
    qd_suggestion suggestion = {.word = QD_TRY_NEW(qd_arena_text(arena, word.data, word.size, err))};
    for (size_t i = 0; field->choices[i]; i++)
        qd_suggestion_offer(&suggestion, field->choices[i]);
    if (!suggestion.nearest)
        return qd_fail(err, QD_INVALID, field->name, "'%s' is unknown. The choices are %s", qd_excerpt_of(word).text,
                       suggestion.list);
    return qd_fail(err, QD_INVALID, field->name, "'%s' is unknown; did you mean %s? The choices are %s",
                   qd_excerpt_of(word).text, suggestion.nearest, suggestion.list);
}

qd_status qd_check_name(const char *text, size_t most, const char *field, qd_error *err)
{
    const size_t length = strlen(text);
    if (length == 0)
        return qd_fail(err, QD_INVALID, field, "a name cannot be empty; give 1 to %zu bytes of text", most);
    if (length > most)
        return qd_fail(err, QD_INVALID, field, "'%.40s...' has %zu bytes; shorten it to at most %zu", text, length,
                       most);
    return QD_OK;
}

static qd_status read_text(qd_arena *arena, const qd_field *field, const qd_entry *entry, const char **out,
                           qd_error *err)
{
    if (entry->kind != QD_ENTRY_JSON) {
        *out = QD_TRY_NEW(qd_arena_text(arena, entry->text.data, entry->text.size, err));
    } else if (qd_bytes_start_with(entry->text, "\"")) {
        QD_TRY(qd_json_read_string(arena, entry->text, field->name, out, err));
    } else {
        return qd_fail(err, QD_INVALID, field->name, "is %s; write a string, in double quotes",
                       qd_excerpt_of(entry->text).text);
    }
    if (field->type == QD_FIELD_SESSION)
        return qd_check_name(*out, QD_MAX_SESSION_BYTES, field->name, err);
    return field->type == QD_FIELD_NAME ? qd_check_name(*out, QD_MAX_NAME_BYTES, field->name, err) : QD_OK;
}

/* Strips the parentheses and any trailing comma from a Python tuple, such as (0, 2) or (0,). Other text is returned
 * unchanged. */
static qd_bytes untupled(qd_bytes text)
{
    if (text.size < 2 || text.data[0] != '(' || text.data[text.size - 1] != ')')
        return text;
    return (qd_bytes){text.data + 1, text.size - 2 - (text.data[text.size - 2] == ',')};
}

/* Turns a JSON string such as "0,2" into plain text, so that it is split as a list in a query string is. */
static qd_status unquote_list(qd_arena *arena, const qd_entry *entry, const char *field, qd_entry *out, qd_error *err)
{
    *out = (qd_entry){.kind = qd_bytes_start_with(entry->text, "\"") ? QD_ENTRY_TEXT : entry->kind};
    QD_TRY(read_word(arena, entry, field, &out->text, err));
    out->text = qd_bytes_trim(out->text);
    return QD_OK;
}

static qd_status read_ints(qd_arena *arena, const qd_field *field, const qd_entry *entry, qd_ints_arg *out,
                           qd_error *err)
{
    qd_entry list;
    QD_TRY(unquote_list(arena, entry, field->name, &list, err));
    if (qd_bytes_start_with(list.text, "["))
        list.kind = QD_ENTRY_JSON;
    list.text = untupled(list.text);
    qd_entries items;
    QD_TRY(qd_read_list(arena, &list, field->name, &items, err));
    if (items.count > QD_MAX_RANK)
        return qd_fail(err, QD_INVALID, field->name, "lists %zu numbers, but a tensor has at most %d dimensions",
                       items.count, QD_MAX_RANK);
    out->count = items.count;
    for (size_t i = 0; i < items.count; i++) {
        qd_bytes word;
        QD_TRY(read_word(arena, &items.items[i], field->name, &word, err));
        QD_TRY(read_int(field, word, &out->values[i], err));
    }
    return QD_OK;
}

static qd_status read_texts(qd_arena *arena, const qd_field *field, const qd_entry *entry, qd_texts_arg *out,
                            qd_error *err)
{
    qd_entry list;
    QD_TRY(unquote_list(arena, entry, field->name, &list, err));
    /* A leading bracket may be a glob's, as in [ab]*, so only a bracket and a quote, or [], count as a JSON list. A
     * Python list in single quotes counts too, so that the JSON reader explains what is wrong with it. */
    if (qd_bytes_start_with(list.text, "[\"") || qd_bytes_start_with(list.text, "['") ||
        qd_bytes_spell(list.text, "[]"))
        list.kind = QD_ENTRY_JSON;
    qd_entries items = {0};
    if (list.text.size > 0)
        QD_TRY(qd_read_list(arena, &list, field->name, &items, err));
    out->count = items.count;
    out->values = QD_TRY_NEW(qd_arena_alloc(arena, items.count, sizeof *out->values, err));
    for (size_t i = 0; i < items.count; i++)
        QD_TRY(read_text(arena, field, &items.items[i], &out->values[i], err));
    return QD_OK;
}

qd_status qd_read_arg(qd_arena *arena, const qd_field *field, const qd_entry *entry, void *out, qd_error *err)
{
    if (entry->kind == QD_ENTRY_TENSOR)
        return qd_fail(err, QD_INVALID, field->name,
                       "is a parameter, not a tensor; put it in the query string: ?%s=", field->name);
    if (entry->text.size > QD_MAX_PARAMETER_BYTES)
        return qd_fail(err, QD_TOO_LARGE, field->name, "has %zu bytes; a parameter may have %d", entry->text.size,
                       QD_MAX_PARAMETER_BYTES);

    if (field->type == QD_FIELD_INTS)
        return read_ints(arena, field, entry, out, err);
    if (field->type == QD_FIELD_TEXTS)
        return read_texts(arena, field, entry, out, err);

    qd_bytes word;
    QD_TRY(read_word(arena, entry, field->name, &word, err));
    switch (field->type) {
    case QD_FIELD_BOOL:
        /* A bare `?report` means true. `?report=` is refused, since it usually comes from an unset shell variable. */
        ((qd_bool_arg *)out)->value = true;
        return entry->is_bare ? QD_OK : read_bool(field, word, &((qd_bool_arg *)out)->value, err);
    case QD_FIELD_INT:
        return read_int(field, word, &((qd_int_arg *)out)->value, err);
    case QD_FIELD_CHOICE:
        return read_choice(arena, field, word, &((qd_int_arg *)out)->value, err);
    case QD_FIELD_FLOAT:
    case QD_FIELD_DOUBLE:
        return read_finite(field, word, &((qd_number_arg *)out)->value, err);
    default:
        return read_text(arena, field, entry, &((qd_text_arg *)out)->value, err);
    }
}

static bool texts_equal(const qd_texts_arg *a, const qd_texts_arg *b)
{
    bool equal = a->count == b->count;
    for (size_t i = 0; equal && i < a->count; i++)
        equal = strcmp(a->values[i], b->values[i]) == 0;
    return equal;
}

static bool tensors_equal(const qd_tensor *a, const qd_tensor *b)
{
    return a->data && b->data && a->element == b->element && qd_shape_equal(&a->shape, &b->shape) &&
           memcmp(a->data, b->data, qd_tensor_size(a)) == 0;
}

bool qd_args_equal(qd_field_type type, const void *earlier, const qd_arg *later)
{
    switch (type) {
    case QD_FIELD_BOOL:
        return ((const qd_bool_arg *)earlier)->value == later->flag.value;
    case QD_FIELD_INT:
    case QD_FIELD_CHOICE:
        return ((const qd_int_arg *)earlier)->value == later->integer.value;
    case QD_FIELD_FLOAT:
    case QD_FIELD_DOUBLE:
        return ((const qd_number_arg *)earlier)->value == later->number.value;
    case QD_FIELD_TEXT:
    case QD_FIELD_SESSION:
    case QD_FIELD_NAME:
        return strcmp(((const qd_text_arg *)earlier)->value, later->text.value) == 0;
    case QD_FIELD_INTS:
        return ((const qd_ints_arg *)earlier)->count == later->integers.count &&
               memcmp(((const qd_ints_arg *)earlier)->values, later->integers.values, sizeof later->integers.values) ==
                   0;
    case QD_FIELD_TEXTS:
        return texts_equal(earlier, &later->texts);
    case QD_FIELD_TENSOR:
    case QD_FIELD_FLOATS:
    case QD_FIELD_CODES:
        return tensors_equal(&((const qd_tensor_arg *)earlier)->value, &later->tensor.value);
    default:
        return false;
    }
}
