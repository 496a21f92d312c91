#include "api/formats/csv/csv_cell.h"

#include <string.h>

#include "api/formats/text/number_text.h"
#include "api/formats/text/text.h"

#define NO_BREAK_SPACE "\xC2\xA0"
#define NARROW_NO_BREAK_SPACE "\xE2\x80\xAF"
#define EN_DASH "\xE2\x80\x93"
#define MINUS_SIGN "\xE2\x88\x92"

enum { MAX_RESPELT_BYTES = 128 };

static bool is_blank(uint8_t c)
{
    return c == ' ' || c == '\t';
}

static qd_bytes trim(qd_bytes text)
{
    for (;;) {
        text = qd_bytes_trim(text);
        if (text.size >= 2 && text.data[0] == 0xC2 && text.data[1] == 0xA0)
            text = qd_bytes_after(text, 2);
        else if (text.size >= 2 && text.data[text.size - 2] == 0xC2 && text.data[text.size - 1] == 0xA0)
            text.size -= 2;
        else
            return text;
    }
}

qd_separator qd_line_separator(qd_bytes line)
{
    qd_separator highest = QD_SEPARATOR_NONE;
    bool quoted = false;
    bool after_mark = false;
    line = qd_bytes_trim(line);
    for (size_t i = 0; i < line.size; i++) {
        const uint8_t c = line.data[i];
        quoted ^= c == '"';
        qd_separator found = QD_SEPARATOR_NONE;
        if (c == '\t' && !after_mark) /* A tab after a comma or a semicolon is only padding. */
            found = QD_SEPARATOR_TAB;
        else if (c == ';' || c == ',' || c == ' ')
            found = c == ';' ? QD_SEPARATOR_SEMICOLON : c == ',' ? QD_SEPARATOR_COMMA : QD_SEPARATOR_SPACES;
        if (!quoted && found > highest)
            highest = found;
        after_mark = c == ',' || c == ';' || (after_mark && is_blank(c));
    }
    return highest;
}

/* Returns the offset just past the closing quote of the first cell in `text`, or 0 if that cell is not in quotes. */
static size_t quoted_length(qd_bytes text, uint8_t separator)
{
    size_t i = 0;
    while (i < text.size && is_blank(text.data[i]) && text.data[i] != separator)
        i++;
    if (i == text.size || text.data[i] != '"')
        return 0;
    for (i++; i < text.size; i++)
        if (text.data[i] == '"' && (++i == text.size || text.data[i] != '"'))
            return i;
    return 0;
}

bool qd_cells_next(qd_cells *cells, qd_bytes *out)
{
    static const uint8_t marks[] = {'\n', ' ', ',', ';', '\t'};
    if (cells->ended)
        return false;
    const uint8_t mark = marks[cells->separator];
    const qd_bytes rest = mark == ' ' ? qd_bytes_trim(cells->rest) : cells->rest;
    const size_t quoted = quoted_length(rest, mark);
    const uint8_t *end = memchr(rest.data + quoted, mark, rest.size - quoted);
    const size_t length = end ? (size_t)(end - rest.data) : rest.size;
    cells->ended = !end;
    cells->rest = qd_bytes_after(rest, length + (end != NULL));
    cells->taken++;

    *out = trim((qd_bytes){rest.data, length});
    if (quoted > 0 && out->size >= 2 && out->data[out->size - 1] == '"')
        *out = trim((qd_bytes){out->data + 1, out->size - 2});
    return true;
}

static size_t count_digits(qd_bytes text)
{
    size_t count = 0;
    while (count < text.size && qd_is_digit((char)text.data[count]))
        count++;
    return count;
}

static size_t sign_length(qd_bytes text)
{
    if (text.size > 0 && (text.data[0] == '-' || text.data[0] == '+'))
        return 1;
    return text.size > 0 && text.data[0] == 0xE2 && qd_bytes_start_with(text, MINUS_SIGN) ? strlen(MINUS_SIGN) : 0;
}

static bool could_lead_thousands(qd_bytes digits, size_t count)
{
    return count >= 1 && count <= 3 && digits.data[0] != '0';
}

/* Returns the decimal mark of a number, assuming that the number has no thousands separators. */
static qd_mark mark_of(qd_bytes number)
{
    number = qd_bytes_after(number, sign_length(number));
    const size_t whole = count_digits(number);
    if (whole == number.size || (number.data[whole] != '.' && number.data[whole] != ','))
        return QD_MARK_NONE;
    const bool doubtful = number.size == whole + 4 && could_lead_thousands(number, whole) &&
                          count_digits(qd_bytes_after(number, whole + 1)) == 3;
    if (number.data[whole] == '.')
        return doubtful ? QD_MARK_POINT_OR_THOUSANDS : QD_MARK_POINT;
    return doubtful ? QD_MARK_COMMA_OR_THOUSANDS : QD_MARK_COMMA;
}

/* Returns the thousands separator of an unsigned number, such as the comma of 1,234.5. Returns NULL if there is none,
 * or if the mark could be a decimal mark, as in 1,234. */
static const char *find_thousands_mark(qd_bytes number, qd_separator separator)
{
    static const char *const marks[] = {",", ".", "'", "\xE2\x80\x99", NO_BREAK_SPACE, NARROW_NO_BREAK_SPACE, " "};
    const size_t whole = count_digits(number);
    if (!could_lead_thousands(number, whole))
        return NULL;
    const qd_bytes rest = qd_bytes_after(number, whole);
    /* The space, last in the list, counts only with semicolons or tabs. In a file with commas, "1 234" is more likely
     * two numbers with a comma missing. */
    for (size_t i = 0; i < QD_COUNT(marks) - (separator < QD_SEPARATOR_SEMICOLON); i++) {
        if (!qd_bytes_start_with(rest, marks[i]))
            continue;
        const bool could_be_decimal = i < 2;
        const bool another_follows = rest.size > 4 && (rest.data[4] == ',' || rest.data[4] == '.');
        return !could_be_decimal || another_follows ? marks[i] : NULL;
    }
    return NULL;
}

/* Rewrites `cell` in C's spelling, so that 1.234,5 becomes 1234.5. The result is never longer than the cell. Returns
 * where it ends, or NULL if a thousands separator is not followed by exactly three digits. */
static char *respell(qd_bytes cell, qd_separator separator, char *out, qd_mark *mark)
{
    *mark = mark_of(cell);
    if (sign_length(cell) > 0)
        *out++ = cell.data[0] == '+' ? '+' : '-';
    cell = qd_bytes_after(cell, sign_length(cell));

    const char *thousands_mark = find_thousands_mark(cell, separator);
    if (thousands_mark) {
        for (size_t digits = count_digits(cell);; digits = 3) {
            out = mempcpy(out, cell.data, digits);
            cell = qd_bytes_after(cell, digits);
            if (!qd_bytes_start_with(cell, thousands_mark))
                break;
            cell = qd_bytes_after(cell, strlen(thousands_mark));
            if (count_digits(cell) != 3)
                return NULL;
        }
        if (*thousands_mark == '.' || qd_bytes_start_with(cell, ","))
            *mark = QD_MARK_COMMA;
        else
            *mark = *thousands_mark == ',' || qd_bytes_start_with(cell, ".") ? QD_MARK_POINT : QD_MARK_NONE;
    }
    for (size_t i = 0; i < cell.size; i++) {
        const char c = (char)cell.data[i];
        /* Fortran writes an exponent as in 1.5D+03. The sign is required, because 2D3 is more likely a name. */
        const bool exponent = (c | 0x20) == 'd' && sign_length(qd_bytes_after(cell, i + 1)) > 0;
        const size_t sign = sign_length(qd_bytes_after(cell, i));
        *out++ = (char)(c == ',' ? '.' : exponent ? 'e' : sign > 1 ? '-' : c);
        i += sign > 1 ? sign - 1 : 0;
    }
    return out;
}

bool qd_cell_read(qd_bytes cell, qd_separator separator, float *out, qd_mark *mark)
{
    const char *const first = (const char *)cell.data;
    if (cell.size == 0)
        return false;
    if (qd_parse_float(first, first + cell.size, out) == first + cell.size) {
        *mark = mark_of(cell);
        return true;
    }
    char plain[MAX_RESPELT_BYTES];
    const char *const end = cell.size <= sizeof plain ? respell(cell, separator, plain, mark) : NULL;
    return end && qd_parse_float(plain, end, out) == end;
}

/* If `text` starts with a character that people write beside a number, such as % or $, returns its length, else 0. */
static size_t ornament_length(qd_bytes text)
{
    if (text.data[0] != 0 && strchr(" ,.;'\"_%$()[]|<>+", text.data[0]))
        return 1;
    static const char *const ornaments[] = {"€", "£", "¥", EN_DASH, MINUS_SIGN, NO_BREAK_SPACE, NARROW_NO_BREAK_SPACE,
                                            NULL};
    return qd_known_prefix(text, ornaments);
}

bool qd_starts_with_spreadsheet_error(qd_bytes text)
{
    static const char *const errors[] = {"#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!", NULL};
    return qd_known_prefix(text, errors) > 0;
}

bool qd_cell_is_meant_as_value(qd_bytes cell)
{
    static const char *const missing[] = {"NA",   "N/A",  "n/a",   "<NA>", "null", "NULL",
                                          "None", "True", "False", "TRUE", "FALSE"};
    for (size_t i = 0; i < QD_COUNT(missing); i++)
        if (qd_bytes_spell(cell, missing[i]))
            return true;
    if (qd_starts_with_spreadsheet_error(cell))
        return true;
    bool any_digit = false;
    bool after_digit = false;
    while (cell.size > 0) {
        const char c = (char)cell.data[0];
        /* After a digit, a hyphen is a sign only if it ends the cell, as in 5-. In 2024-01 it is part of a date. */
        const bool is_sign = c == '-' && (!after_digit || cell.size == 1);
        const bool is_exponent = (c | 0x20) == 'e' && after_digit;
        after_digit = qd_is_digit(c);
        any_digit |= after_digit;
        const size_t length = after_digit || is_sign || is_exponent ? 1 : ornament_length(cell);
        if (length == 0)
            return false;
        cell = qd_bytes_after(cell, length);
    }
    return any_digit;
}
