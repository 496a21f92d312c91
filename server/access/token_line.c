#include "server/access/token_line.h"

#include <string.h>

#include "api/formats/text/text.h"

#define FLAG "--token-file"

typedef enum setting { SETTING_NAME, SETTING_ACCESS, SETTING_SESSIONS, SETTING_UNKNOWN } setting;
static const char *const prefixes[] = {"name=", "access=", "sessions="};

bool qd_grants_equal(const qd_grant *one, const qd_grant *other)
{
    return strcmp(one->name, other->name) == 0 && one->rights.is_read_only == other->rights.is_read_only &&
           strcmp(one->rights.scope, other->rights.scope) == 0;
}

static qd_bytes take_word(qd_bytes *text)
{
    qd_bytes word = {text->data, 0};
    while (word.size < text->size && word.data[word.size] != ' ' && word.data[word.size] != '\t')
        word.size++;
    *text = qd_bytes_trim(qd_bytes_after(*text, word.size));
    return word;
}

static setting setting_of(qd_bytes word)
{
    for (size_t i = 0; i < QD_COUNT(prefixes); i++)
        if (qd_bytes_start_with(word, prefixes[i]))
            return (setting)i;
    return SETTING_UNKNOWN;
}

/* False if `value` is empty, or does not fit in `size` bytes with a NUL. */
static bool copy_value(qd_bytes value, char *out, size_t size)
{
    if (value.size == 0 || value.size >= size)
        return false;
    memcpy(out, value.data, value.size);
    out[value.size] = '\0';
    return true;
}

static qd_status read_name(qd_bytes value, size_t line, qd_grant *out, qd_error *err)
{
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.@";
    if (!copy_value(value, out->name, sizeof out->name) || strspn(out->name, allowed) != value.size)
        return qd_fail(err, QD_INVALID, FLAG, "line %zu: give name= 1 to %d letters, digits, -, _, . and @", line,
                       QD_MAX_TOKEN_NAME_BYTES);
    return QD_OK;
}

static qd_status read_access(qd_bytes value, size_t line, qd_rights *out, qd_error *err)
{
    char text[sizeof "write"];
    if (!copy_value(value, text, sizeof text) || (strcmp(text, "read") != 0 && strcmp(text, "write") != 0))
        return qd_fail(err, QD_INVALID, FLAG, "line %zu: write access=read or access=write", line);
    out->is_read_only = strcmp(text, "read") == 0;
    return QD_OK;
}

static qd_status read_scope(qd_bytes value, size_t line, qd_rights *out, qd_error *err)
{
    if (!copy_value(value, out->scope, sizeof out->scope) || out->scope[0] == ',' ||
        out->scope[value.size - 1] == ',' || strstr(out->scope, ",,"))
        return qd_fail(err, QD_INVALID, FLAG,
                       "line %zu: give sessions= one or more globs, with one comma and no space between them, in at "
                       "most %d bytes",
                       line, QD_MAX_SCOPE_BYTES);
    return QD_OK;
}

static qd_status read_settings(qd_bytes text, size_t line, qd_grant *out, qd_error *err)
{
    bool is_seen[QD_COUNT(prefixes)] = {false};
    while (text.size > 0) {
        const qd_bytes word = take_word(&text);
        const setting which = setting_of(word);
        if (which == SETTING_UNKNOWN)
            return qd_fail(err, QD_INVALID, FLAG,
                           "line %zu has an unknown word after its token; write one token a line, followed only by "
                           "name=NAME, access=read or sessions=GLOB,...",
                           line);
        if (is_seen[which])
            return qd_fail(err, QD_INVALID, FLAG, "line %zu has %s twice; give it once", line, prefixes[which]);
        is_seen[which] = true;
        const qd_bytes value = qd_bytes_after(word, strlen(prefixes[which]));
        if (which == SETTING_NAME)
            QD_TRY(read_name(value, line, out, err));
        else if (which == SETTING_ACCESS)
            QD_TRY(read_access(value, line, &out->rights, err));
        else
            QD_TRY(read_scope(value, line, &out->rights, err));
    }
    return QD_OK;
}

qd_status qd_token_line_read(qd_bytes text, size_t line, qd_bytes *token, qd_grant *out, qd_error *err)
{
    for (size_t i = 0; i < text.size; i++)
        if ((text.data[i] < ' ' && text.data[i] != '\t') || text.data[i] > '~')
            return qd_fail(err, QD_INVALID, FLAG, "line %zu holds a character that is not printable ASCII; remove it",
                           line);
    *token = take_word(&text);
    /* A line that lacks its token would otherwise make a token of something as easy to guess as "name=ci". A line of
     * one word is always a token, since older files may have any. */
    if (text.size > 0 && setting_of(*token) != SETTING_UNKNOWN)
        return qd_fail(err, QD_INVALID, FLAG, "line %zu begins with a setting; put the token first", line);
    *out = (qd_grant){0};
    return read_settings(text, line, out, err);
}
