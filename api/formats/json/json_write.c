/* Writes values and tensors as JSON. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "api/formats/text/number_text.h"
#include "api/formats/text/text.h"
#include "api/formats/write.h"
#include "api/limits.h"
#include "core/kernels/kernels.h"

enum {
    TILE = 128,                            /* How many elements are printed after each check of the buffer's room. */
    NUMBER_ROOM = QD_NUMBER_TEXT_SIZE + 1, /* The most bytes that one element and its comma take. */
    SMALL = 999,                           /* Integers from -SMALL to SMALL are looked up in `small_texts`. */
};

/* Writes the escape for a quote, a backslash or a control character, and U+FFFD for any other byte. */
static char *print_escape(uint8_t byte, char *out)
{
    static const char plain[] = "\"\\\n\r\t";
    static const char letters[] = "\"\\nrt";
    char escape[sizeof "\\u0000"] = "\xEF\xBF\xBD";
    const char *known = strchr(plain, byte);
    if (known)
        snprintf(escape, sizeof escape, "\\%c", letters[known - plain]);
    else if (byte < ' ')
        snprintf(escape, sizeof escape, "\\u%04x", byte);
    return mempcpy(out, escape, strlen(escape));
}

char *qd_print_json_string(const char *text, char *out)
{
    *out++ = '"';
    for (qd_bytes rest = qd_bytes_of(text); rest.size > 0;) {
        const uint8_t byte = rest.data[0];
        const size_t length = byte >= 0x80 ? qd_utf8_length(rest) : byte >= ' ' && byte != '"' && byte != '\\';
        if (length == 0)
            out = print_escape(byte, out);
        for (size_t i = 0; i < length; i++)
            *out++ = (char)rest.data[i];
        rest = qd_bytes_after(rest, qd_max_size(length, 1));
    }
    *out++ = '"';
    return out;
}

qd_status qd_json_append_raw(qd_buffer *out, const char *text, qd_error *err)
{
    return qd_buffer_append(out, text, strlen(text), err);
}

qd_status qd_json_append_string(qd_buffer *out, const char *text, qd_error *err)
{
    QD_TRY(qd_buffer_reserve(out, 6 * strlen(text) + 2, err));
    char *const start = (char *)out->data + out->size;
    out->size += (size_t)(qd_print_json_string(text, start) - start);
    return QD_OK;
}

/* The decimal text of each integer from -SMALL to SMALL. Copying one from here takes 1 ns. Printing it with to_chars
 * takes 7 ns, which would add a quarter to the time of a large JSON /quantize. */
static struct {
    char text[7];
    uint8_t length;
} small_texts[2 * SMALL + 1];

static void fill_small_texts(void)
{
    for (int i = 0; i <= 2 * SMALL; i++)
        small_texts[i].length = (uint8_t)snprintf(small_texts[i].text, sizeof small_texts[i].text, "%d", i - SMALL);
}

static inline char *print_integer(int64_t value, char *out)
{
    if (value >= -SMALL && value <= SMALL) {
        memcpy(out, &small_texts[value + SMALL], sizeof *small_texts);
        return out + small_texts[value + SMALL].length;
    }
    /* The minus sign is always written, and overwritten if not needed, since a branch on the sign is unpredictable. */
    *out = '-';
    return qd_print_unsigned(value < 0 ? -(uint64_t)value : (uint64_t)value, out + (value < 0));
}

static char *print_float(float value, char *out)
{
    return isfinite(value) ? qd_print_float(value, out) : stpcpy(out, "null");
}

static char *print_double(double value, char *out)
{
    return isfinite(value) ? qd_print_double(value, out) : stpcpy(out, "null");
}

static char *print_bool(bool value, char *out)
{
    return stpcpy(out, value ? "true" : "false");
}

/* Prints up to TILE elements, each with a comma after it. */
static char *print_elements(const qd_kernels *kernels, qd_element element, size_t n, const void *data, char *out)
{
#define PRINT_EACH(type, print)                                                                                        \
    for (size_t i = 0; i < n; i++) {                                                                                   \
        out = print(((const type *)data)[i], out);                                                                     \
        *out++ = ',';                                                                                                  \
    }                                                                                                                  \
    return out

    float widened[TILE];
    switch (element) {
    case QD_I8:
        PRINT_EACH(int8_t, print_integer);
    case QD_U8:
        PRINT_EACH(uint8_t, print_integer);
    case QD_I16:
        PRINT_EACH(int16_t, print_integer);
    case QD_U16:
        PRINT_EACH(uint16_t, print_integer);
    case QD_I32:
        PRINT_EACH(int32_t, print_integer);
    case QD_U32:
        PRINT_EACH(uint32_t, print_integer);
    case QD_I64:
        PRINT_EACH(int64_t, print_integer);
    case QD_U64:
        PRINT_EACH(uint64_t, qd_print_unsigned);
    case QD_BOOL:
        PRINT_EACH(uint8_t, print_bool);
    case QD_F64:
        PRINT_EACH(double, print_double);
    case QD_F32:
        break;
    default:
        kernels->widen(element, n, data, widened);
        data = widened;
    }
    PRINT_EACH(float, print_float);
#undef PRINT_EACH
}

typedef struct tensor_writer {
    qd_buffer *out;
    const qd_kernels *kernels;
    const qd_tensor *tensor;
    size_t elements_written;
} tensor_writer;

static qd_status append_elements(tensor_writer *w, size_t count, qd_error *err)
{
    const size_t size = qd_element_size(w->tensor->element);
    while (count > 0) {
        const size_t n = qd_min_size(count, TILE);
        QD_TRY(qd_buffer_reserve(w->out, n * NUMBER_ROOM, err));
        char *const start = (char *)w->out->data + w->out->size;
        const uint8_t *elements = (const uint8_t *)w->tensor->data + w->elements_written * size;
        w->out->size += (size_t)(print_elements(w->kernels, w->tensor->element, n, elements, start) - start);
        w->elements_written += n;
        count -= n;
    }
    return QD_OK;
}

/* Appends the next array along `axis`. Every element and array is followed by a comma, and whoever closes the
 * enclosing array removes the last comma. */
static qd_status append_axis(tensor_writer *w, size_t axis, qd_error *err)
{
    const size_t length = w->tensor->shape.dims[axis];
    QD_TRY(qd_json_append_raw(w->out, "[", err));
    if (axis + 1 == w->tensor->shape.rank)
        QD_TRY(append_elements(w, length, err));
    else
        for (size_t i = 0; i < length; i++)
            QD_TRY(append_axis(w, axis + 1, err));
    w->out->size -= length > 0;
    return qd_json_append_raw(w->out, "],", err);
}

static qd_status append_tensor(qd_buffer *out, const qd_kernels *kernels, const qd_tensor *tensor, const char *name,
                               qd_error *err)
{
    const size_t count = qd_tensor_count(tensor);
    size_t arrays = 1;
    for (size_t i = 0; count == 0 && tensor->shape.dims[i] > 0; i++)
        arrays *= tensor->shape.dims[i];
    if (arrays > QD_MAX_EMPTY_ARRAYS)
        return qd_fail(err, QD_TOO_LARGE, name, "the shape %s is %zu empty arrays in JSON; ask for format=npy",
                       qd_shape_text(&tensor->shape).text, arrays);

    /* Reserving the likely size of the whole text now saves copying a large reply each time the buffer grows. */
    const size_t usual = qd_element_is_float(tensor->element) ? 13 : 3 + 2 * qd_element_size(tensor->element);
    if (count > TILE)
        QD_TRY(qd_buffer_reserve(out, count * usual + (size_t)TILE * NUMBER_ROOM, err));
    tensor_writer w = {out, kernels, tensor, 0};
    QD_TRY(tensor->shape.rank == 0 ? append_elements(&w, 1, err) : append_axis(&w, 0, err));
    out->size--;
    return QD_OK;
}

static qd_status append_children(qd_buffer *out, const qd_kernels *kernels, const qd_value *parent, qd_error *err)
{
    const bool named = parent->kind == QD_VALUE_OBJECT;
    QD_TRY(qd_json_append_raw(out, named ? "{" : "[", err));
    for (const qd_value *child = parent->as.children.first; child; child = child->next) {
        if (named) {
            QD_TRY(qd_json_append_string(out, child->name, err));
            QD_TRY(qd_json_append_raw(out, ":", err));
        }
        QD_TRY(qd_json_append_value(out, kernels, child, err));
        if (child->next)
            QD_TRY(qd_json_append_raw(out, ",", err));
    }
    return qd_json_append_raw(out, named ? "}" : "]", err);
}

qd_status qd_json_append_value(qd_buffer *out, const qd_kernels *kernels, const qd_value *value, qd_error *err)
{
    static pthread_once_t filled = PTHREAD_ONCE_INIT;
    pthread_once(&filled, fill_small_texts);

    if (value->kind == QD_VALUE_NULL)
        return qd_json_append_raw(out, "null", err);
    if (value->kind == QD_VALUE_TEXT)
        return qd_json_append_string(out, value->as.text, err);
    if (value->kind == QD_VALUE_TENSOR)
        return append_tensor(out, kernels, value->as.tensor, value->name, err);
    if (value->kind != QD_VALUE_SCALAR)
        return append_children(out, kernels, value, err);
    char text[NUMBER_ROOM];
    const char *comma = print_elements(kernels, value->element, 1, &value->as, text) - 1;
    return qd_buffer_append(out, text, (size_t)(comma - text), err);
}

qd_status qd_write_json(const qd_context *context, const qd_value *root, qd_pieces *out, qd_error *err)
{
    enum { SMALL_REPLY = 4096 };
    qd_buffer text = {.arena = context->arena};
    QD_TRY(qd_buffer_reserve(&text, SMALL_REPLY, err));
    QD_TRY(qd_json_append_value(&text, context->kernels, root, err));
    QD_TRY(qd_json_append_raw(&text, "\n", err));
    const qd_bytes piece = qd_buffer_bytes(&text);
    *out = (qd_pieces){qd_arena_copy(context->arena, &piece, 1, sizeof piece, err), 1};
    return out->items ? QD_OK : qd_failure(err);
}
