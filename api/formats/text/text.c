#include "api/formats/text/text.h"

#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistr.h>

bool qd_bytes_start_with(qd_bytes bytes, const char *prefix)
{
    const size_t length = strlen(prefix);
    return length == 0 || (bytes.size >= length && memcmp(bytes.data, prefix, length) == 0);
}

bool qd_bytes_spell(qd_bytes bytes, const char *text)
{
    return bytes.size == strlen(text) && qd_bytes_start_with(bytes, text);
}

qd_bytes qd_bytes_trim(qd_bytes text)
{
    while (text.size > 0 && qd_is_space((char)text.data[0]))
        text = qd_bytes_after(text, 1);
    while (text.size > 0 && qd_is_space((char)text.data[text.size - 1]))
        text.size--;
    return text;
}

size_t qd_known_prefix(qd_bytes bytes, const char *const *prefixes)
{
    while (*prefixes && !qd_bytes_start_with(bytes, *prefixes))
        prefixes++;
    return *prefixes ? strlen(*prefixes) : 0;
}

qd_bytes qd_take_until(qd_bytes *text, char mark)
{
    const uint8_t *found = memchr(text->data, mark, text->size);
    const qd_bytes before = {text->data, found ? (size_t)(found - text->data) : text->size};
    *text = qd_bytes_after(*text, before.size + (found != NULL));
    return before;
}

size_t qd_utf8_length(qd_bytes text)
{
    const int length = u8_mblen(text.data, text.size);
    return length > 0 ? (size_t)length : 0;
}

bool qd_is_clean_text(qd_bytes text)
{
    return text.size == 0 || (!memchr(text.data, 0, text.size) && !u8_check(text.data, text.size));
}

bool qd_has_utf16_mark(qd_bytes text)
{
    return qd_bytes_start_with(text, "\xFF\xFE") || qd_bytes_start_with(text, "\xFE\xFF");
}

static qd_status decode_utf16(qd_arena *arena, qd_bytes text, qd_bytes *out, qd_error *err)
{
    /* Two bytes of UTF-16 become at most three of UTF-8. */
    char *const start = QD_TRY_NEW(qd_arena_alloc(arena, text.size / 2, 3, err));
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return qd_fail(err, QD_INTERNAL, NULL, "iconv could not load UTF-16 (%s); send the text as UTF-8",
                       strerror(errno));
    char *from = (char *)text.data, *end = start;
    size_t unread = text.size, room = text.size / 2 * 3;
    iconv(converter, &from, &unread, &end, &room);
    iconv_close(converter);
    /* A byte order mark with no text after it is what curl -d leaves of a file, since it stops at a zero byte. */
    if (unread > 0 || end == start)
        return qd_fail(err, QD_UNREADABLE, "body",
                       "the UTF-16 text is truncated, or has half of a surrogate pair, at byte %zu; send the whole "
                       "file, with curl's --data-binary and not -d, or save it as UTF-8",
                       text.size - unread);
    *out = qd_bytes_between(start, end);
    return QD_OK;
}

qd_status qd_text_decode(qd_arena *arena, qd_bytes text, qd_bytes *out, qd_error *err)
{
    if (qd_has_utf16_mark(text))
        QD_TRY(decode_utf16(arena, text, &text, err));
    /* There can be several marks: a program that takes a mark for text adds another when it saves the file. */
    while (qd_bytes_start_with(text, "\xEF\xBB\xBF"))
        text = qd_bytes_after(text, 3);
    *out = text;
    return QD_OK;
}

int qd_compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

qd_status qd_find_repeated_name(qd_arena *arena, const void *items, size_t count, size_t size, const char **out,
                                qd_error *err)
{
    char *item = QD_TRY_NEW(qd_arena_copy(arena, items, count, size, err));
    qsort(item, count, size, qd_compare_names);
    for (*out = NULL; count > 1 && !*out; item += size, count--)
        if (qd_compare_names(item, item + size) == 0)
            *out = *(const char *const *)(const void *)item;
    return QD_OK;
}

qd_excerpt qd_excerpt_of(qd_bytes text)
{
    qd_excerpt excerpt = {""};
    size_t used = 0;
    while (text.size > 0 && used + sizeof "\\x00..." <= sizeof excerpt.text) {
        const size_t length = text.data[0] < ' ' || text.data[0] == 0x7F ? 0 : qd_utf8_length(text);
        if (length > 0)
            memcpy(excerpt.text + used, text.data, length);
        used += length > 0 ? length : (size_t)snprintf(excerpt.text + used, sizeof "\\x00", "\\x%02x", text.data[0]);
        text = qd_bytes_after(text, qd_max_size(length, 1));
    }
    if (text.size > 0)
        memcpy(excerpt.text + used, "...", sizeof "...");
    return excerpt;
}
