#include "api/formats/json/json_string.h"

#include <stdio.h>
#include <string.h>

#include "api/formats/text/text.h"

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
    for (qd_bytes rest = {(const uint8_t *)text, strlen(text)}; rest.size > 0;) {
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
