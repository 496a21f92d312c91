#include "server/log.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <unistr.h>

#include "api/formats/text/number_text.h"

enum {
    VALUE_ROOM = 1200, /* A value is cut once its escaped text reaches this many bytes. */
    FIELD_ROOM = 96,   /* Enough for a field's name, a number, their punctuation and the end of the line. */
};

/* A line has some twenty fixed pieces, and copying them is cheaper than passing each through vsnprintf. */
static void append(qd_log_line *line, const char *text)
{
    const size_t length = qd_min_size(strlen(text), sizeof line->text - line->size - 1);
    memcpy(line->text + line->size, text, length);
    line->size += length;
}

/* Appends a point and `fraction` / `unit`, where `unit` is a power of ten: 7 and 1000 give ".007". Printing a line's
 * time and numbers with printf instead adds over a tenth to the CPU time of a small request. */
static void append_fraction(qd_log_line *line, uint64_t fraction, uint64_t unit)
{
    char text[QD_NUMBER_TEXT_SIZE];
    *qd_print_unsigned(unit + fraction, text) = '\0';
    text[0] = '.'; /* Adding `unit` kept the leading zeros, and the point replaces its 1. */
    append(line, text);
}

/* Returns the length in bytes of the character at `text`, or 0 if it must be escaped: it is not UTF-8, or is a control
 * code, or is one of Unicode's line separators or direction marks, with which a client could disguise a log line. */
static size_t printable_length(const uint8_t *text)
{
    ucs4_t point = text[0];
    const int length = point < 0x80 ? 1 : u8_strmbtouc(&point, text);
    const bool is_control = point < ' ' || (point >= 0x7f && point < 0xa0);
    const bool breaks_or_reorders = (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
    return length > 0 && !is_control && !breaks_or_reorders ? (size_t)length : 0;
}

/* Appends `text`, writing each byte of an unprintable character as \u00XX. With `quoted`, it is put in quotes, and its
 * own quotes and backslashes are escaped. A long text is cut, and ends in "...". */
static void append_escaped(qd_log_line *line, const char *text, bool quoted)
{
    const size_t end = qd_min_size(line->size + VALUE_ROOM, sizeof line->text - FIELD_ROOM);
    if (quoted)
        line->text[line->size++] = '"';
    while (*text && line->size < end) {
        const size_t length = printable_length((const uint8_t *)text);
        if (length == 0) {
            line->size += (size_t)snprintf(line->text + line->size, sizeof "\\u00ff", "\\u%04x", (uint8_t)*text++);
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

/* Formatting a date is slow, so each thread keeps the text of the last second in which it logged. */
static void append_time(qd_log_line *line)
{
    static _Thread_local time_t second = -1;
    static _Thread_local char up_to_second[32];
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (now.tv_sec != second) {
        struct tm parts;
        strftime(up_to_second, sizeof up_to_second, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
        second = now.tv_sec;
    }
    append(line, up_to_second);
    append_fraction(line, (uint64_t)now.tv_nsec / 1000000, 1000);
    append(line, "Z");
}

void qd_log_begin(qd_log_line *line, const qd_log *log, qd_log_level level, const char *message)
{
    static const char *const level_names[] = {"debug", "info", "warning", "error"};
    const bool is_json = log->format == QD_LOG_JSON;
    line->log = log;
    line->size = 0;
    append(line, is_json ? "{\"time\":\"" : "");
    append_time(line);
    append(line, is_json ? "\",\"level\":\"" : " ");
    append(line, level_names[level]);
    append(line, is_json ? "\",\"message\":" : " ");
    append_escaped(line, message, is_json);
}

static bool begin_field(qd_log_line *line, const char *name)
{
    if (line->size + FIELD_ROOM > sizeof line->text)
        return false;
    const bool is_json = line->log->format == QD_LOG_JSON;
    append(line, is_json ? ",\"" : " ");
    append(line, name);
    append(line, is_json ? "\":" : "=");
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
    const uint64_t unit = (uint64_t)pow(10, decimals);
    const uint64_t scaled = (uint64_t)llround(number * (double)unit);
    char whole[QD_NUMBER_TEXT_SIZE];
    *qd_print_unsigned(scaled / unit, whole) = '\0';
    append(line, whole);
    if (decimals > 0)
        append_fraction(line, scaled % unit, unit);
}

void qd_log_end(qd_log_line *line)
{
    append(line, line->log->format == QD_LOG_JSON ? "}\n" : "\n");
    if (line->log->queue) {
        qd_log_queue_add(line->log->queue, (qd_bytes){(const uint8_t *)line->text, line->size});
        return;
    }
    /* A log that cannot be written is no reason to stop serving. */
    while (write(line->log->descriptor, line->text, line->size) < 0 && errno == EINTR)
        continue;
}

qd_status qd_log_start_queue(qd_log *log, qd_error *err)
{
    struct stat about;
    if (fstat(log->descriptor, &about) == 0 && !S_ISREG(about.st_mode))
        log->queue = QD_TRY_NEW(qd_log_queue_start(log->descriptor, err));
    return QD_OK;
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
