/* Reads JSON objects, arrays and strings. For each member or item this file only finds where the value starts and
 * ends. The syntax inside a value is checked later, by the code that reads that value. */
#include "api/formats/json/json_read.h"

#include <string.h>

#include "api/formats/json/json_scan.h"

/* The extra entry is for `__metadata__`, which a safetensors header has beside its tensors. */
enum { MAX_ENTRIES = QD_MAX_TENSORS + 1, MAX_ESCAPED_STRING_BYTES = QD_MAX_HEADER_BYTES };

typedef struct scanner {
    const char *start, *at, *end;
    const char *field;
    qd_error *err;
} scanner;

static bool ends_word(char c)
{
    return qd_is_space(c) || c == ',' || c == ':' || (c | 0x20) == '{' || (c | 0x20) == '}';
}

static const char *word_end(const char *at, const char *end)
{
    while (at < end && !ends_word(*at))
        at++;
    return at;
}

qd_excerpt qd_json_token(const char *at, const char *end)
{
    return qd_excerpt_of(qd_bytes_between(at, at < end && ends_word(*at) ? at + 1 : word_end(at, end)));
}

const char *qd_json_advice(const char *at, const char *end, const char *otherwise)
{
    static const char use_tolist[] = "this is how Python prints an array; send json.dumps(x.tolist())";
    static const char use_dumps[] = "JSON spells it true, false or null; in Python, send json.dumps(x), not str(x)";
    static const char use_quotes[] = "JSON needs plain double quotes; in Python, send json.dumps(x), not str(x)";
    static const struct {
        const char *start, *advice;
    } known[] = {
        {"'", use_quotes},
        {"\xE2\x80\x9C", use_quotes},
        {"...", use_tolist},
        {"array(", use_tolist},
        {"np.", use_tolist},
        {"tensor(", use_tolist},
        {"True", use_dumps},
        {"False", use_dumps},
        {"None", use_dumps},
        {"(", "JSON has no tuples; use square brackets"},
        {"/", "JSON has no comments; remove them"},
        {"#", "JSON has no comments; remove them"},
        {"\\", "a backslash is only for use inside a string; check the quoting of the shell"},
    };
    if (at == end)
        return "the JSON is truncated; send all of it";
    for (size_t i = 0; i < QD_COUNT(known); i++)
        if (qd_bytes_start_with(qd_bytes_between(at, end), known[i].start))
            return known[i].advice;
    return otherwise;
}

static qd_status fail_here(const scanner *s, const char *expected, const char *advice)
{
    size_t line = 1;
    size_t column = 1;
    for (const char *c = s->start; c < s->at; c++) {
        line += *c == '\n';
        column = *c == '\n' ? 1 : column + ((*c & 0xC0) != 0x80);
    }
    return qd_fail(s->err, QD_UNREADABLE, s->field, "expected %s at line %zu, column %zu of the JSON, but found %s; %s",
                   expected, line, column, s->at < s->end ? qd_json_token(s->at, s->end).text : "its end",
                   qd_json_advice(s->at, s->end, advice));
}

/* Skips white space. If `mark` comes next, skips that too and returns true. */
static bool take(scanner *s, char mark)
{
    s->at = qd_json_skip_space(s->at, s->end);
    const bool found = s->at < s->end && *s->at == mark;
    s->at += found;
    return found;
}

static qd_status skip_string(scanner *s)
{
    for (s->at++; s->at < s->end; s->at++) {
        if (*s->at == '"') {
            s->at++;
            return QD_OK;
        }
        s->at += *s->at == '\\' && s->at + 1 < s->end;
    }
    return fail_here(s, "a closing quote", "");
}

/* Finds the next bracket, brace or quote. Nearly all of a large body passes through this loop, so it tests 16 bytes at
 * a time. Setting the bit 0x20 turns a square bracket into a brace, so that one comparison finds both. */
static const char *find_structure(const char *at, const char *end)
{
    typedef uint8_t byte_vector __attribute__((vector_size(16)));
    for (; end - at >= (ptrdiff_t)sizeof(byte_vector); at += sizeof(byte_vector)) {
        byte_vector bytes;
        memcpy(&bytes, at, sizeof bytes);
        const byte_vector found = (byte_vector)(((bytes | 0x20) == '{') | ((bytes | 0x20) == '}') | (bytes == '"'));
        uint64_t halves[2];
        memcpy(halves, &found, sizeof halves);
        if (halves[0] | halves[1])
            return at + (halves[0] ? __builtin_ctzll(halves[0]) : 64 + __builtin_ctzll(halves[1])) / 8;
    }
    while (at < end && (*at | 0x20) != '{' && (*at | 0x20) != '}' && *at != '"')
        at++;
    return at;
}

static qd_status skip_container(scanner *s)
{
    char closers[QD_MAX_NESTING - 1] = {0}; /* The object or array around this value uses one level. */
    size_t depth = 0;
    do {
        s->at = find_structure(s->at, s->end);
        const char mark = s->at < s->end ? *s->at : '\0';
        if (mark == '"') {
            QD_TRY(skip_string(s));
            continue;
        }
        if (mark == '[' || mark == '{') {
            if (depth == sizeof closers)
                return qd_fail(s->err, QD_TOO_LARGE, s->field,
                               "the JSON is nested more than %d deep; a tensor has at most %d dimensions",
                               QD_MAX_NESTING, QD_MAX_RANK);
            closers[depth++] = mark == '[' ? ']' : '}';
        } else if (mark != closers[--depth]) {
            return fail_here(s, closers[depth] == ']' ? "]" : "}", "close each bracket that is opened");
        }
        s->at++;
    } while (depth > 0);
    return QD_OK;
}

static qd_status scan_value(scanner *s, qd_bytes *out)
{
    const char *const first = s->at = qd_json_skip_space(s->at, s->end);
    if (first < s->end && *first == '"') {
        QD_TRY(skip_string(s));
    } else if (first < s->end && (*first | 0x20) == '{') {
        QD_TRY(skip_container(s));
    } else {
        const qd_bytes word = qd_bytes_between(first, word_end(first, s->end));
        const qd_bytes magnitude = qd_bytes_after(word, qd_bytes_start_with(word, "-"));
        if (!(magnitude.size > 0 && qd_is_digit((char)magnitude.data[0])) && !qd_bytes_spell(magnitude, "Infinity") &&
            !qd_bytes_spell(word, "NaN") && !qd_bytes_spell(word, "true") && !qd_bytes_spell(word, "false") &&
            !qd_bytes_spell(word, "null"))
            return fail_here(s, "a value",
                             word.size > 0 ? "put text in double quotes, and start a number with a digit"
                                           : "give one, or remove the comma before it");
        s->at += word.size;
    }
    *out = qd_bytes_between(first, s->at);
    return QD_OK;
}

static qd_status scan_name(qd_arena *arena, scanner *s, const char **out)
{
    const char *const first = s->at = qd_json_skip_space(s->at, s->end);
    if (first == s->end || *first != '"')
        return fail_here(s, "a name in double quotes",
                         first < s->end && *first == '}' ? "remove the comma before it"
                                                         : "check that the shell has not removed them");
    QD_TRY(skip_string(s));
    QD_TRY(qd_json_read_string(arena, qd_bytes_between(first, s->at), s->field, out, s->err));
    return take(s, ':') ? QD_OK : fail_here(s, "a colon", "put one after each name");
}

static qd_status read_entries(qd_arena *arena, qd_bytes text, bool named, const char *field, qd_entries *out,
                              qd_error *err)
{
    const char *const start = (const char *)text.data;
    scanner s = {start, start, start + text.size, field, err};
    const char closer = named ? '}' : ']';
    if (!take(&s, named ? '{' : '['))
        return qd_fail(err, QD_INVALID, field, "is '%s'; it must be a JSON %s", qd_excerpt_of(text).text,
                       named ? "object, in braces" : "array, in square brackets");

    qd_buffer entries = {.arena = arena};
    QD_TRY(qd_buffer_reserve(&entries, 4 * sizeof(qd_entry), err));
    for (bool more = !take(&s, closer); more;) {
        if (entries.size == MAX_ENTRIES * sizeof(qd_entry))
            return qd_fail(err, QD_TOO_LARGE, field, "has more than %d entries; send them in several calls",
                           QD_MAX_TENSORS);
        qd_entry entry = {.kind = QD_ENTRY_JSON};
        if (named)
            QD_TRY(scan_name(arena, &s, &entry.name));
        QD_TRY(scan_value(&s, &entry.text));
        QD_TRY(qd_buffer_append(&entries, &entry, sizeof entry, err));
        more = take(&s, ',');
        if (!more && !take(&s, closer))
            return fail_here(&s, named ? "a comma or }" : "a comma or ]", "put a comma between values");
    }
    s.at = qd_json_skip_space(s.at, s.end);
    if (s.at < s.end)
        return fail_here(&s, "nothing more", "send one JSON value in a call");
    *out = (qd_entries){(qd_entry *)(void *)entries.data, entries.size / sizeof(qd_entry)};
    return QD_OK;
}

qd_status qd_json_read_members(qd_arena *arena, qd_bytes text, const char *field, qd_entries *out, qd_error *err)
{
    return read_entries(arena, text, true, field, out, err);
}

qd_status qd_json_read_items(qd_arena *arena, qd_bytes text, const char *field, qd_entries *out, qd_error *err)
{
    return read_entries(arena, text, false, field, out, err);
}

static bool needs_decoding(qd_bytes inside)
{
    for (size_t i = 0; i < inside.size; i++)
        if (inside.data[i] < ' ' || inside.data[i] == '\\' || inside.data[i] == '"')
            return true;
    return false;
}

static qd_status decode_string(qd_arena *arena, qd_bytes text, const char *field, const char **out, qd_error *err)
{
    if (text.size > MAX_ESCAPED_STRING_BYTES)
        return qd_fail(err, QD_TOO_LARGE, field, "has a string of %zu bytes; shorten it", text.size);
    const json_t *string = NULL;
    QD_TRY(qd_json_parse(arena, text, JSON_DECODE_ANY | JSON_ALLOW_NUL, &string, err));
    if (!string)
        return qd_fail(err, QD_UNREADABLE, field,
                       "the string %s has a wrong escape or a control character; write a backslash as \\\\ and a line "
                       "break as \\n",
                       qd_excerpt_of(text).text);
    *out = json_string_value(string);
    if (strlen(*out) != json_string_length(string))
        return qd_fail(err, QD_INVALID, field, "the string %s holds a NUL; remove it", qd_excerpt_of(text).text);
    return QD_OK;
}

qd_status qd_json_read_string(qd_arena *arena, qd_bytes text, const char *field, const char **out, qd_error *err)
{
    text = qd_bytes_trim(text);
    if (text.size < 2 || text.data[0] != '"' || text.data[text.size - 1] != '"')
        return qd_fail(err, QD_INVALID, field, "is %s; it must be text in double quotes", qd_excerpt_of(text).text);
    const qd_bytes inside = {text.data + 1, text.size - 2};
    if (!qd_is_clean_text(inside))
        return qd_fail(err, QD_UNREADABLE, field, "the string %s holds a NUL or is not UTF-8; save the JSON as UTF-8",
                       qd_excerpt_of(text).text);
    if (needs_decoding(inside))
        return decode_string(arena, text, field, out, err);
    *out = qd_arena_text(arena, inside.data, inside.size, err);
    return *out ? QD_OK : qd_failure(err);
}
