#include "api/formats/url.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "api/formats/text/text.h"

qd_status qd_url_decode(qd_arena *arena, qd_bytes text, uint8_t plus, const char *field, qd_bytes *out, qd_error *err)
{
    uint8_t *decoded = QD_TRY_NEW(qd_arena_alloc(arena, text.size + 1, 1, err));
    size_t size = 0;
    for (size_t i = 0; i < text.size; i++) {
        if (text.data[i] != '%') {
            decoded[size++] = text.data[i] == '+' ? plus : text.data[i];
            continue;
        }
        if (i + 2 >= text.size || !isxdigit(text.data[i + 1]) || !isxdigit(text.data[i + 2]))
            return qd_fail(err, QD_INVALID, field,
                           "'%s' has a %% without two hexadecimal digits after it; write a percent sign as %%25",
                           qd_excerpt_of(text).text);
        decoded[size++] = (uint8_t)strtol((char[]){(char)text.data[i + 1], (char)text.data[i + 2], 0}, NULL, 16);
        i += 2;
    }
    decoded[size] = '\0';
    *out = (qd_bytes){decoded, size};
    if (!qd_is_clean_text(*out))
        return qd_fail(err, QD_INVALID, field, "'%s' holds a NUL or is not UTF-8; percent-encode the UTF-8 of the text",
                       qd_excerpt_of(text).text);
    return QD_OK;
}

qd_status qd_url_read_query(qd_arena *arena, qd_bytes query, qd_entries *out, qd_error *err)
{
    size_t count = 0;
    for (qd_bytes rest = query; rest.size > 0;)
        count += qd_take_until(&rest, '&').size > 0;
    if (count > QD_MAX_QUERY_PARAMETERS)
        return qd_fail(err, QD_TOO_LARGE, "query", "has %zu parameters, and the limit is %d; send lists in the body",
                       count, QD_MAX_QUERY_PARAMETERS);
    *out = (qd_entries){QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *out->items, err)), 0};

    while (query.size > 0) {
        qd_bytes pair = qd_take_until(&query, '&');
        if (pair.size == 0)
            continue;
        const bool is_bare = !memchr(pair.data, '=', pair.size);
        qd_bytes name;
        QD_TRY(qd_url_decode(arena, qd_take_until(&pair, '='), ' ', "query", &name, err));
        qd_entry *entry = &out->items[out->count++];
        *entry = (qd_entry){.name = (const char *)name.data, .kind = QD_ENTRY_TEXT, .is_bare = is_bare};
        QD_TRY(qd_url_decode(arena, pair, ' ', entry->name, &entry->text, err));
    }
    return QD_OK;
}
