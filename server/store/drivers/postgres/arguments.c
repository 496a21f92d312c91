#include "server/store/drivers/postgres/arguments.h"

#include <endian.h>

/* These are the types' ids in PostgreSQL's catalog pg_type, which are the same in every version. */
static const struct {
    Oid single, array;
} types[] = {[QD_SQL_INTEGER] = {20, 1016}, [QD_SQL_TEXT] = {25, 1009}, [QD_SQL_BYTES] = {17, 1001}};

enum {
    MOST_BYTES = 1000000000, /* The server takes no message of over 1 GiB. */
    ARRAY_HEAD_WORDS = 5,
};

static size_t size_of(const qd_sql_argument *value)
{
    return value->type == QD_SQL_INTEGER ? sizeof value->integer : value->bytes.size;
}

/* Integers are sent big-endian, so they need `room`. */
static const void *bytes_of(const qd_sql_argument *value, uint64_t *room)
{
    *room = htobe64((uint64_t)value->integer);
    return value->type == QD_SQL_INTEGER ? (const void *)room : value->bytes.data;
}

static uint8_t *put_word(uint8_t *out, size_t value)
{
    const uint32_t word = htobe32((uint32_t)value);
    return mempcpy(out, &word, sizeof word);
}

/* An array starts with its number of dimensions, whether it has nulls, its elements' type, its length and its first
 * index. Each element then follows its own size. */
static uint8_t *put_array(uint8_t *out, const qd_statement *statement, size_t column)
{
    const size_t head[ARRAY_HEAD_WORDS] = {1, 0, types[statement->rows[column].type].single, statement->row_count, 1};
    for (size_t i = 0; i < ARRAY_HEAD_WORDS; i++)
        out = put_word(out, head[i]);
    for (size_t row = 0; row < statement->row_count; row++) {
        const qd_sql_argument *value = &statement->rows[row * statement->row_width + column];
        uint64_t room = 0;
        out = mempcpy(put_word(out, size_of(value)), bytes_of(value, &room), size_of(value));
    }
    return out;
}

static void add(qd_postgres_arguments *out, Oid type, const void *bytes, size_t size)
{
    out->types[out->count] = type;
    out->values[out->count] = bytes;
    out->sizes[out->count] = (int)size;
    out->formats[out->count++] = QD_POSTGRES_BINARY;
}

qd_status qd_postgres_encode(const qd_statement *statement, qd_postgres_arguments *out, qd_error *err)
{
    *out = (qd_postgres_arguments){0};
    if (statement->argument_count + statement->row_width > QD_SQL_MAX_ARGUMENTS)
        return qd_fail(err, QD_INTERNAL, NULL, "a statement has more arguments than QD_SQL_MAX_ARGUMENTS");
    size_t array_bytes = statement->row_width * (ARRAY_HEAD_WORDS + statement->row_count) * sizeof(uint32_t);
    for (size_t i = 0; i < statement->row_count * statement->row_width; i++)
        array_bytes += size_of(&statement->rows[i]);
    size_t all_bytes = array_bytes;
    for (size_t i = 0; i < statement->argument_count; i++) {
        const qd_sql_argument *value = &statement->arguments[i];
        add(out, types[value->type].single, bytes_of(value, &out->integers[i]), size_of(value));
        all_bytes += size_of(value);
    }
    if (all_bytes > MOST_BYTES)
        return qd_fail(err, QD_TOO_LARGE, NULL, "a value is too large for the store; use fewer channels");
    if (array_bytes == 0)
        return QD_OK;

    uint8_t *start = out->arrays = malloc(array_bytes);
    if (!start)
        return qd_store_out_of_memory(err);
    for (size_t column = 0; column < statement->row_width; column++) {
        uint8_t *end = put_array(start, statement, column);
        add(out, types[statement->rows[column].type].array, start, (size_t)(end - start));
        start = end;
    }
    return QD_OK;
}
