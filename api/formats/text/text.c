#include "api/formats/text/text.h"

#include <stdio.h>
#include <string.h>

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

static bool is_surrogate(uint32_t code)
{
    return code >= 0xD800 && code <= 0xDFFF;
}

size_t qd_utf8_length(qd_bytes text)
{
    static const uint32_t smallest[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    const uint8_t lead = text.data[0];
    if (lead < 0x80)
        return 1;
    const size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
    if (lead < 0xC0 || lead > 0xF4 || length > text.size)
        return 0;
    uint32_t code = lead & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text.data[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | (text.data[i] & 0x3FU);
    }
    return code >= smallest[length] && code <= 0x10FFFF && !is_surrogate(code) ? length : 0;
}

bool qd_is_clean_text(qd_bytes text)
{
    while (text.size > 0) {
        const size_t length = qd_utf8_length(text);
        if (length == 0 || text.data[0] == 0)
            return false;
        text = qd_bytes_after(text, length);
    }
    return true;
}

static uint8_t *put_utf8(uint32_t code, uint8_t *out)
{
    static const uint8_t lead_bits[] = {0, 0xC0, 0xE0, 0xF0};
    int following = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = (uint8_t)(lead_bits[following] | code >> (6 * following));
    while (following-- > 0)
        *out++ = (uint8_t)(0x80 | ((code >> (6 * following)) & 0x3F));
    return out;
}

static uint32_t utf16_unit(const uint8_t *at, bool big_endian)
{
    return (uint32_t)at[!big_endian] << 8 | at[big_endian];
}

static qd_status decode_utf16(qd_arena *arena, qd_bytes text, bool big_endian, qd_bytes *out, qd_error *err)
{
    if (text.size % 2 != 0 || text.size == 0)
        return qd_fail(err, QD_UNREADABLE, "body",
                       "the UTF-16 text is truncated; send the whole file, with curl's --data-binary and not -d");
    uint8_t *const start = qd_arena_alloc(arena, text.size / 2, 3, err);
    if (!start)
        return qd_failure(err);
    uint8_t *end = start;
    for (size_t i = 0; i < text.size; i += 2) {
        uint32_t code = utf16_unit(text.data + i, big_endian);
        if (is_surrogate(code)) {
            const uint32_t low = i + 2 < text.size ? utf16_unit(text.data + i + 2, big_endian) : 0;
            if (code >= 0xDC00 || low < 0xDC00 || low > 0xDFFF)
                return qd_fail(err, QD_UNREADABLE, "body",
                               "the UTF-16 text has half of a surrogate pair at byte %zu; save it as UTF-8", i + 2);
            code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
            i += 2;
        }
        end = put_utf8(code, end);
    }
    *out = (qd_bytes){start, (size_t)(end - start)};
    return QD_OK;
}

qd_status qd_text_decode(qd_arena *arena, qd_bytes text, qd_bytes *out, qd_error *err)
{
    const bool big_endian = qd_bytes_start_with(text, "\xFE\xFF");
    if (big_endian || qd_bytes_start_with(text, "\xFF\xFE"))
        QD_TRY(decode_utf16(arena, qd_bytes_after(text, 2), big_endian, &text, err));
    /* A file that is read without minding its mark, and saved again, gains another. */
    while (qd_bytes_start_with(text, "\xEF\xBB\xBF"))
        text = qd_bytes_after(text, 3);
    *out = text;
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
