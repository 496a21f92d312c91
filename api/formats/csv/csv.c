#include "api/formats/csv/csv.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

#include "api/formats/csv/csv_cell.h"
#include "api/formats/text/number_text.h"
#include "api/formats/text/text.h"

typedef struct lines {
    qd_bytes rest;
    qd_bytes line;
    size_t number; /* Of `line`, from 1. */
} lines;

/* What a row holds. Cells are counted from 1. */
typedef struct row_summary {
    size_t cells;
    size_t filled;
    size_t last_filled;
    size_t leading_empty;
    bool has_value;
} row_summary;

typedef struct place {
    size_t line, column;
    qd_bytes cell;
} place;

typedef struct table {
    const uint8_t *end;
    qd_separator separator;
    row_summary header; /* The last, if there is any. */
    lines header_row;
    size_t labels; /* How many columns, at the left, hold row labels. */
    lines first_row;
    row_summary first_summary;
    size_t width; /* With the labels, and without empty columns at the end. */

    float *numbers;
    size_t count;
    size_t rows;
    place first_with_mark[QD_MARK_COUNT];
    bool has_long_integer;
} table;

static bool is_skipped(qd_bytes line)
{
    enum { DOS_END_OF_FILE = 0x1A };
    line = qd_bytes_trim(line);
    for (size_t i = 0; i < line.size; i++) {
        const uint8_t c = line.data[i];
        if (!qd_is_space((char)c) && c != ',' && c != ';' && c != '"' && c != DOS_END_OF_FILE)
            return line.data[0] == '#' && !qd_starts_with_spreadsheet_error(line);
    }
    return true;
}

/* Moves to the next line that has something in it. A line ends in LF, CRLF or CR. */
static bool next_line(lines *l)
{
    while (l->rest.size > 0) {
        size_t length = 0;
        while (length < l->rest.size && l->rest.data[length] != '\n' && l->rest.data[length] != '\r')
            length++;
        l->line = (qd_bytes){l->rest.data, length};
        l->rest = qd_bytes_after(l->rest, length);
        l->rest = qd_bytes_after(l->rest, qd_bytes_start_with(l->rest, "\r\n") ? 2 : l->rest.size > 0);
        l->number++;
        if (!is_skipped(l->line))
            return true;
    }
    return false;
}

static bool is_number(qd_bytes cell, qd_separator separator)
{
    float value = 0;
    qd_mark mark = QD_MARK_NONE;
    return qd_cell_read(cell, separator, cell.data + cell.size, &value, &mark);
}

static row_summary summarize(qd_bytes line, qd_separator separator)
{
    row_summary row = {0};
    qd_cells cells = {.rest = line, .separator = separator};
    for (qd_bytes cell; qd_cells_next(&cells, &cell);) {
        row.filled += cell.size > 0;
        row.leading_empty += row.filled == 0;
        row.last_filled = cell.size > 0 ? cells.taken : row.last_filled;
        row.has_value = row.has_value || is_number(cell, separator) || qd_cell_is_meant_as_value(cell);
    }
    row.cells = cells.taken;
    return row;
}

static qd_bytes first_cell(qd_bytes line, qd_separator separator)
{
    qd_bytes cell;
    qd_cells_next(&(qd_cells){.rest = line, .separator = separator}, &cell);
    return cell;
}

/* Whether the line would be data under `separator`. Titles have spaces and numbers too, but seldom start with one. */
static bool could_be_data(qd_bytes line, qd_separator separator)
{
    qd_cells cells = {.rest = line, .separator = separator};
    for (qd_bytes cell; qd_cells_next(&cells, &cell);) {
        if (is_number(cell, separator))
            return true;
        if (separator == QD_SEPARATOR_SPACES && cell.size > 0)
            return false;
    }
    return false;
}

static qd_separator find_separator(qd_bytes text, size_t *line_count)
{
    qd_separator highest = QD_SEPARATOR_NONE;
    for (lines l = {.rest = text}; next_line(&l); ++*line_count) {
        const qd_separator own = qd_line_separator(l.line);
        if (own > highest && could_be_data(l.line, own))
            highest = own;
    }
    if (highest != QD_SEPARATOR_NONE)
        return highest;
    /* No row shows one, as when rows start with names, or numbers are spelt wrongly. The last is no title. */
    qd_bytes last = {text.data, 0};
    for (lines l = {.rest = text}; next_line(&l);)
        last = l.line;
    highest = qd_line_separator(last);
    return highest == QD_SEPARATOR_SPACES && !summarize(last, highest).has_value ? QD_SEPARATOR_NONE : highest;
}

static qd_status fail_on_empty(size_t line, size_t column, qd_error *err)
{
    return qd_fail(err, QD_UNREADABLE, "body",
                   "the cell at line %zu, column %zu is empty, and a missing value is not 0; fill it in, or remove "
                   "its row",
                   line, column);
}

/* What to do about text that is one line, which is seldom meant as a table. */
static const char *advice_on_one_line(qd_bytes line)
{
    return memchr(line.data, '=', line.size)
               ? "put parameters in the URL after a ?, or send them as a JSON object"
               : "to send a file, use curl's --data-binary @FILE, with the @, and not -d, which joins its lines";
}

static qd_status fail_without_numbers(qd_bytes text, qd_error *err)
{
    text = qd_bytes_trim(text);
    return qd_fail(err, QD_UNREADABLE, "body", "'%s' is not JSON, and as a table it has no row of numbers; %s",
                   qd_excerpt_of(text).text,
                   memchr(text.data, '\n', text.size) ? "write plain numbers, such as -1.5, with commas between them"
                                                      : advice_on_one_line(text));
}

/* pandas leaves one header cell empty for each level of its index, and fills all the others. */
static size_t label_columns(const row_summary *header)
{
    if (header->filled == 0)
        return 0;
    const size_t end = header->filled > 1 ? header->last_filled : header->cells;
    return header->leading_empty + header->filled == end ? header->leading_empty : header->leading_empty > 0;
}

/* R quotes names and never numbers. A decimal comma is the other reason to quote only some cells. */
static bool starts_with_quoted_name(const table *t, qd_bytes line)
{
    const qd_bytes cell = first_cell(line, t->separator);
    return t->header_row.line.data[0] == '"' && line.data[0] == '"' && isalnum(line.data[line.size - 1]) &&
           !memchr(cell.data, ',', cell.size);
}

/* R's write.table gives row names no header cell. They are told from data by their quotes, or by being words. */
static bool has_unheaded_names(const table *t)
{
    if (t->header.filled == 0 || t->header.cells != t->header.filled || t->header.cells + 1 != t->first_summary.cells)
        return false;
    lines l = t->first_row;
    do {
        const qd_bytes cell = first_cell(l.line, t->separator);
        const bool is_word = cell.size > 0 && !is_number(cell, t->separator) && !qd_cell_is_meant_as_value(cell);
        if (!(is_word && t->header.filled > 1) && !starts_with_quoted_name(t, l.line))
            return false;
    } while (next_line(&l));
    return true;
}

/* Passes over titles and headers, and finds the first row of data and the table's width. */
static qd_status find_first_row(table *t, qd_bytes text, qd_error *err)
{
    lines l = {.rest = text};
    row_summary row;
    for (;;) {
        if (!next_line(&l))
            return fail_without_numbers(text, err);
        row = summarize(l.line, t->separator);
        /* Below a header, an empty first cell is a missing value, or a missing label. */
        if (row.has_value && (row.leading_empty == 0 || t->labels || t->header.filled > 1))
            break;
        /* pandas puts the names of the index on a row of their own, below the header. */
        if (!t->labels || (row.filled > 1 && row.last_filled > t->labels)) {
            t->header = row;
            t->header_row = l;
            t->labels = label_columns(&row);
        }
    }
    if (t->header.has_value && row.leading_empty > 0)
        return qd_fail(err, QD_UNREADABLE, "body",
                       "the first column is empty, so line %zu could be a header or data; remove that column",
                       t->header_row.number);
    t->first_row = l;
    t->first_summary = row;
    t->labels += has_unheaded_names(t);
    t->width = qd_max_size(row.last_filled, t->labels + 1);
    if (t->header.filled > 1 && t->header.last_filled <= row.cells)
        t->width = qd_max_size(t->width, t->header.last_filled);
    return QD_OK;
}

static qd_status fail_on_cell(const table *t, place at, qd_error *err)
{
    const char *advice = "write a plain number there, such as -1.5 or 2e-3";
    if (t->rows == 0 && at.line == 1 && t->first_row.rest.size == 0)
        advice = advice_on_one_line(t->first_row.line);
    else if (t->rows == 0)
        advice = "a row with a value in it is data, so start a title or a header with #, remove a column of labels "
                 "or empty its header cell, and write plain numbers such as -1.5";
    return qd_fail(err, QD_UNREADABLE, "body", "'%s' at line %zu, column %zu is not a number; %s",
                   qd_excerpt_of(at.cell).text, at.line, at.column, advice);
}

static qd_status fail_on_width(const table *t, const lines *l, size_t cells, qd_error *err)
{
    if (cells > t->width && cells <= t->first_summary.cells)
        return fail_on_empty(t->first_row.number, t->width + 1, err);
    return qd_fail(err, QD_UNREADABLE, "body",
                   "the table is ragged: line %zu has %zu cell%s, and line %zu has %zu; give every row as many, with "
                   "one kind of separator, and start any note with #",
                   l->number, cells, cells == 1 ? "" : "s", t->first_row.number, t->width);
}

static qd_status read_cell(table *t, place at, qd_error *err)
{
    if (at.cell.size == 0)
        return fail_on_empty(at.line, at.column, err);
    qd_mark mark = QD_MARK_NONE;
    float value = 0;
    if (!qd_cell_read(at.cell, t->separator, t->end, &value, &mark))
        return fail_on_cell(t, at, err);
    t->numbers[t->count++] = value;
    t->has_long_integer |= mark == QD_MARK_NONE && fabsf(value) >= 0x1p24F;
    if (t->first_with_mark[mark].line == 0)
        t->first_with_mark[mark] = at;
    return QD_OK;
}

/* In "3,05", a second number would not be written with a zero in front. */
static bool looks_like_one_number(qd_bytes line)
{
    line = qd_bytes_trim(line);
    const uint8_t *comma = memchr(line.data, ',', line.size);
    const bool first_is_padded = line.size > 1 && line.data[0] == '0' && qd_is_digit((char)line.data[1]);
    return comma && line.data + line.size - comma > 2 && comma[1] == '0' && qd_is_digit((char)comma[2]) &&
           !first_is_padded && !memchr(line.data, '.', line.size) && is_number(line, QD_SEPARATOR_SEMICOLON);
}

static qd_status read_row(table *t, const lines *l, qd_error *err)
{
    if (t->separator == QD_SEPARATOR_COMMA && t->width == 2 && !t->labels && looks_like_one_number(l->line))
        return qd_fail(err, QD_UNREADABLE, "body",
                       "'%s' at line %zu could be one number or two; use a decimal point and no thousands separator, "
                       "or drop the leading zero",
                       qd_excerpt_of(l->line).text, l->number);
    qd_cells cells = {.rest = l->line, .separator = t->separator};
    for (qd_bytes cell; qd_cells_next(&cells, &cell);) {
        if (cells.taken > t->width && cell.size > 0)
            return fail_on_width(t, l, summarize(l->line, t->separator).last_filled, err);
        if (cells.taken == 1 && cell.size > 0 && t->first_summary.leading_empty > 0)
            return qd_fail(err, QD_UNREADABLE, "body",
                           "line %zu has no row label and line %zu has one, so the former could be a second header or "
                           "data; save the table with one header row, or with none and no labels",
                           t->first_row.number, l->number);
        if (cells.taken > t->labels && cells.taken <= t->width)
            QD_TRY(read_cell(t, (place){l->number, cells.taken, cell}, err));
    }
    if (cells.taken < t->width)
        return fail_on_width(t, l, cells.taken, err);
    t->rows++;
    return QD_OK;
}

/* 1,234 and 1.234 were read as decimals. That stands only if the rest of the table does not speak against it. */
static qd_status check_decimal_marks(const table *t, qd_error *err)
{
    const place *first = t->first_with_mark;
    const bool comma_is_decimal = t->separator >= QD_SEPARATOR_SEMICOLON || first[QD_MARK_COMMA].line;
    const place *doubtful = NULL;
    if (first[QD_MARK_COMMA_OR_THOUSANDS].line &&
        (!comma_is_decimal || first[QD_MARK_POINT].line || first[QD_MARK_POINT_OR_THOUSANDS].line))
        doubtful = &first[QD_MARK_COMMA_OR_THOUSANDS];
    else if (first[QD_MARK_POINT_OR_THOUSANDS].line && first[QD_MARK_COMMA].line)
        doubtful = &first[QD_MARK_POINT_OR_THOUSANDS];
    if (!doubtful)
        return QD_OK;
    return qd_fail(err, QD_UNREADABLE, "body",
                   "'%s' at line %zu, column %zu is ambiguous: its mark could be decimal, or set off thousands; save "
                   "the table with decimal points and no thousands separators",
                   qd_excerpt_of(doubtful->cell).text, doubtful->line, doubtful->column);
}

/* Cells that would be labels, in one row or column. */
typedef struct label_run {
    size_t count, rises, falls;
    float last;
    bool has_word;
    bool has_measurement; /* A number that is negative, or has a fraction. */
} label_run;

static void extend_run(label_run *run, qd_bytes cell, qd_separator separator)
{
    float value = 0;
    qd_mark mark = QD_MARK_NONE;
    if (!qd_cell_read(cell, separator, cell.data + cell.size, &value, &mark)) {
        run->has_word |= cell.size > 0 && !qd_cell_is_meant_as_value(cell);
        return;
    }
    run->rises += run->count > 0 && value > run->last;
    run->falls += run->count > 0 && value < run->last;
    run->has_measurement |= value != floorf(fabsf(value));
    run->last = value;
    run->count++;
}

/* Any two numbers rise or fall, so a fall takes three. */
static bool is_in_order(const label_run *run)
{
    return run->rises + 1 == run->count || (run->falls + 1 == run->count && run->count > 2);
}

/* A header of numbers is also what a missing first value looks like. Labels with fractions, such as times and
 * wavelengths, come in order, and data seldom does both across and down. */
static qd_status check_header_is_not_data(const table *t, qd_error *err)
{
    if (!t->header.has_value || starts_with_quoted_name(t, t->first_row.line))
        return QD_OK;
    label_run across = {0}, down = {0};
    qd_cells cells = {.rest = t->header_row.line, .separator = t->separator};
    for (qd_bytes cell; qd_cells_next(&cells, &cell);)
        extend_run(&across, cell, t->separator);
    if (across.has_word || !across.has_measurement)
        return QD_OK;
    lines l = t->first_row;
    do
        extend_run(&down, first_cell(l.line, t->separator), t->separator);
    while (next_line(&l));
    if (down.has_word || !down.has_measurement || (is_in_order(&across) && is_in_order(&down)))
        return QD_OK;
    return qd_fail(err, QD_UNREADABLE, "body",
                   "the first cell of line %zu is empty, as a header's is, but its row and column look like data; fill "
                   "it in, or remove the header and the labels",
                   t->header_row.number);
}

/* A printed data frame, and R's write.table without quotes, give the row numbers no header cell. */
static qd_status check_no_row_numbers(const table *t, qd_error *err)
{
    if (t->labels || t->header.filled + 1 != t->width || t->header.cells != t->header.filled || t->header.filled < 2 ||
        t->rows < 2)
        return QD_OK;
    const float start = t->numbers[0] == 0 ? 0 : 1;
    for (size_t row = 0; row < t->rows; row++)
        if (t->numbers[row * t->width] != start + (float)row)
            return QD_OK;
    return qd_fail(err, QD_UNREADABLE, "body",
                   "the header is one cell short and the first column counts the rows, so it could be labels or data; "
                   "save the table without row names, or name that column");
}

/* Reads the table again as doubles, and uses those if every cell is a plain integer that a double holds. */
static qd_status keep_integers_whole(qd_arena *arena, const table *t, qd_tensor *out, qd_error *err)
{
    for (qd_mark mark = QD_MARK_POINT; mark < QD_MARK_COUNT; mark++)
        if (t->first_with_mark[mark].line)
            return QD_OK;
    double *const integers = qd_arena_alloc(arena, t->count, sizeof *integers, err);
    if (!integers)
        return qd_failure(err);
    double *next = integers;
    lines l = t->first_row;
    do {
        qd_cells cells = {.rest = l.line, .separator = t->separator};
        for (qd_bytes cell; qd_cells_next(&cells, &cell) && cells.taken <= t->width;) {
            if (cells.taken <= t->labels)
                continue;
            const char *const end = (const char *)cell.data + cell.size;
            if (qd_parse_double((const char *)cell.data, end, next) != end || !(fabs(*next) < 0x1p53) ||
                *next != floor(*next))
                return QD_OK;
            next++;
        }
    } while (next_line(&l));
    *out = (qd_tensor){QD_F64, out->shape, integers};
    return QD_OK;
}

qd_status qd_csv_read(qd_arena *arena, qd_bytes text, qd_tensor *out, qd_error *err)
{
    size_t line_count = 0;
    table t = {.end = text.data + text.size, .separator = find_separator(text, &line_count)};
    QD_TRY(find_first_row(&t, text, err));
    QD_TRY(check_header_is_not_data(&t, err));

    /* A number takes two bytes with what ends it, which bounds a table whose first row alone is wide. */
    const size_t columns = t.width - t.labels;
    const size_t most = text.size / 2 + 1;
    t.numbers = qd_arena_alloc(arena, line_count > most / columns ? most : line_count * columns, sizeof(float), err);
    if (!t.numbers)
        return qd_failure(err);
    lines l = t.first_row;
    do
        QD_TRY(read_row(&t, &l, err));
    while (next_line(&l));
    QD_TRY(check_decimal_marks(&t, err));
    QD_TRY(check_no_row_numbers(&t, err));

    const qd_shape matrix = {.rank = 2, .dims = {t.rows, columns}};
    *out = (qd_tensor){QD_F32, t.rows == 1 || columns == 1 ? qd_vector_shape(t.count) : matrix, t.numbers};
    return t.has_long_integer ? keep_integers_whole(arena, &t, out, err) : QD_OK;
}
