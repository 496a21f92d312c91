#include "server/log.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    VALUE_ROOM = 1200, /* The most that one value takes, escaped. */
    FIELD_ROOM = 96,   /* More than a name, a number, their punctuation and the line's end take. */
};

static void append(qd_log_line *line, const char *format, ...) QD_PRINTF(2, 3);

static void append(qd_log_line *line, const char *format, ...)
{
    const size_t room = sizeof line->text - line->size;
    va_list arguments;
    va_start(arguments, format);
    line->size += qd_min_size((size_t)vsnprintf(line->text + line->size, room, format, arguments), room - 1);
    va_end(arguments);
}

/* For what every line has: printf would be a tenth of a small call's time. */
static void append_plain(qd_log_line *line, const char *text)
{
    const size_t length = qd_min_size(strlen(text), sizeof line->text - line->size - 1);
    memcpy(line->text + line->size, text, length);
    line->size += length;
}

/* The length of the UTF-8 character at `text` if it is safe to show, else 0. */
static size_t printable_length(const uint8_t *text)
{
    if (text[0] < 0x80)
        return text[0] >= ' ' && text[0] != 0x7f;
    if (text[0] < 0xc2 || text[0] > 0xf4)
        return 0;
    const size_t length = 2 + (size_t)(text[0] >= 0xe0) + (size_t)(text[0] >= 0xf0);
    uint32_t point = text[0] & (0x7fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (text[i] & 0x3fu);
    }
    /* The first bound also leaves out the second block of control codes. */
    static const uint32_t least[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};
    const bool is_valid = point >= least[length] && point <= 0x10ffff && (point < 0xd800 || point > 0xdfff);
    const bool breaks_or_reorders = (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
    return is_valid && !breaks_or_reorders ? length : 0;
}

/* Escapes as JSON does, with each byte that is not safe to show as \u00XX. */
static void append_escaped(qd_log_line *line, const char *text, bool quoted)
{
    const size_t end = qd_min_size(line->size + VALUE_ROOM, sizeof line->text - FIELD_ROOM);
    if (quoted)
        line->text[line->size++] = '"';
    while (*text && line->size < end) {
        const size_t length = printable_length((const uint8_t *)text);
        if (length == 0) {
            append(line, "\\u%04x", (unsigned)(uint8_t)*text++);
            continue;
        }
        if (quoted && (*text == '"' || *text == '\\'))
            line->text[line->size++] = '\\';
        memcpy(line->text + line->size, text, length);
        line->size += length;
        text += length;
    }
    if (*text)
        append(line, "...");
    if (quoted)
        line->text[line->size++] = '"';
}

/* Each thread remembers the text of its last second. */
static void append_time(qd_log_line *line)
{
    static _Thread_local time_t second;
    static _Thread_local char up_to_second[32];
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (now.tv_sec != second || !up_to_second[0]) {
        struct tm parts;
        strftime(up_to_second, sizeof up_to_second, "%Y-%m-%dT%H:%M:%S.", gmtime_r(&now.tv_sec, &parts));
        second = now.tv_sec;
    }
    const long ms = now.tv_nsec / 1000000;
    append_plain(line, up_to_second);
    append_plain(line, (char[]){(char)('0' + ms / 100), (char)('0' + ms / 10 % 10), (char)('0' + ms % 10), 'Z', '\0'});
}

void qd_log_begin(qd_log_line *line, const qd_log *log, qd_log_level level, const char *message)
{
    static const char *const level_names[] = {"debug", "info", "warning", "error"};
    const bool is_json = log->format == QD_LOG_JSON;
    line->log = log;
    line->size = 0;
    append_plain(line, is_json ? "{\"time\":\"" : "");
    append_time(line);
    append_plain(line, is_json ? "\",\"level\":\"" : " ");
    append_plain(line, level_names[level]);
    append_plain(line, is_json ? "\",\"message\":" : " ");
    append_escaped(line, message, is_json);
}

static bool begin_field(qd_log_line *line, const char *name)
{
    if (line->size + FIELD_ROOM > sizeof line->text)
        return false;
    const bool is_json = line->log->format == QD_LOG_JSON;
    append_plain(line, is_json ? ",\"" : " ");
    append_plain(line, name);
    append_plain(line, is_json ? "\":" : "=");
    return true;
}

static bool needs_quotes(const char *text)
{
    for (const uint8_t *c = (const uint8_t *)text; *c; c++)
        if (*c <= ' ' || *c >= 0x7f || *c == '"' || *c == '\\' || *c == '=')
            return true;
    return !*text;
}

void qd_log_text(qd_log_line *line, const char *name, const char *text)
{
    if (text && begin_field(line, name))
        append_escaped(line, text, line->log->format == QD_LOG_JSON || needs_quotes(text));
}

void qd_log_number(qd_log_line *line, const char *name, double number, int decimals)
{
    if (!begin_field(line, name))
        return;
    char text[24];
    char *first = text + sizeof text;
    *--first = '\0';
    uint64_t rest = (uint64_t)llround(number * pow(10, decimals));
    for (int place = 0; place <= decimals || rest > 0; place++, rest /= 10) {
        if (place == decimals && place > 0)
            *--first = '.';
        *--first = (char)('0' + rest % 10);
    }
    append_plain(line, first);
}

void qd_log_end(qd_log_line *line)
{
    append_plain(line, line->log->format == QD_LOG_JSON ? "}\n" : "\n");
    /* A log that cannot be written is no reason to stop serving. */
    while (write(line->log->descriptor, line->text, line->size) < 0 && errno == EINTR)
        continue;
}

void qd_log_say(const qd_log *log, qd_log_level level, const char *format, ...)
{
    if (level < log->level)
        return;
    char message[QD_DETAIL_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    qd_log_line line;
    qd_log_begin(&line, log, level, message);
    qd_log_end(&line);
}
