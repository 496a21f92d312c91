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
    size_t number; /* The line number of `line`, counted from 1. */
} lines;

typedef struct row_summary {
    size_t cells;
    size_t filled;        /* How many cells are not empty. */
    size_t last_filled;   /* The column of the last cell that is not empty, counted from 1. */
    size_t leading_empty; /* How many empty cells the row starts with. */
    bool has_value;       /* Some cell is a number, or looks like a value, such as 12% or NA. */
} row_summary;

typedef struct place {
    size_t line, column;
    qd_bytes cell;
} place;

typedef struct csv_reader {
    qd_separator separator;
    row_summary header; /* The last title or header row above the data. It is all zeros if there is none. */
    lines header_row;
    size_t labels; /* How many columns, at the left, hold row labels. */
    lines first_row;
    row_summary first_summary;
    size_t width; /* How many columns a row has, counting labels but not empty columns at the right. */

    float *numbers;
    size_t count;
    size_t rows;
    place first_with_mark[QD_MARK_COUNT];
    bool has_long_integer;
} csv_reader;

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

/* Moves to the next line that is not blank, a comment or a row of empty cells. A line ends in LF, CRLF or CR. */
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
    return qd_cell_read(cell, separator, &value, &mark);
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

/* Whether the line has a number in it when split at `separator`. With spaces as the separator the number must come
 * first, or a title such as "Layer 3" would count as data. */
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
    qd_bytes last = {text.data, 0};
    for (lines l = {.rest = text}; next_line(&l); ++*line_count) {
        last = l.line;
        const qd_separator own = qd_line_separator(l.line);
        if (own > highest && could_be_data(l.line, own))
            highest = own;
    }
    if (highest != QD_SEPARATOR_NONE)
        return highest;
    /* No line of data showed a separator. That happens with a single column, with rows that start with a name and a
     * space, and with misspelt numbers. The last line decides, since it is the least likely to be a title. */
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

/* A single line that cannot be read is seldom meant as CSV. It is usually parameters, or a mistake with curl. */
static const char *advice_on_one_line(qd_bytes line)
{
    return memchr(line.data, '=', line.size)
               ? "put parameters in the URL after a ?, or send them as a JSON object"
               : "to send a file, use curl's --data-binary @FILE, with the @, and not -d, which joins its lines";
}

static qd_status fail_without_numbers(qd_bytes text, qd_error *err)
{
    text = qd_bytes_trim(text);
    return qd_fail(err, QD_UNREADABLE, "body", "'%s' is not JSON, and as CSV it has no row of numbers; %s",
                   qd_excerpt_of(text).text,
                   memchr(text.data, '\n', text.size) ? "write plain numbers, such as -1.5, with commas between them"
                                                      : advice_on_one_line(text));
}

/* Returns how many columns hold row labels. pandas leaves one leading header cell empty for each level of its index,
 * and fills all the others. A header with gaps elsewhere is not from pandas, and gets at most one such column. */
static size_t label_columns(const row_summary *header)
{
    if (header->filled == 0)
        return 0;
    const size_t end = header->filled > 1 ? header->last_filled : header->cells;
    return header->leading_empty + header->filled == end ? header->leading_empty : header->leading_empty > 0;
}

/* R quotes its header and its row names, but not its numbers. So if the header starts with a quote, a quoted first cell
 * in a row that ends unquoted is a name. The exception is a cell with a comma in it, which may be a number that was
 * quoted for its decimal comma. */
static bool starts_with_quoted_name(const csv_reader *r, qd_bytes line)
{
    const qd_bytes cell = first_cell(line, r->separator);
    return r->header_row.line.data[0] == '"' && line.data[0] == '"' && isalnum(line.data[line.size - 1]) &&
           !memchr(cell.data, ',', cell.size);
}

/* Whether the first column holds row names that have no header cell, as R's write.table saves them. The header must be
 * one cell short, and every row must start with a quoted name. Under a header of several cells, a bare word will do. */
static bool has_unheaded_names(const csv_reader *r)
{
    if (r->header.filled == 0 || r->header.cells != r->header.filled || r->header.cells + 1 != r->first_summary.cells)
        return false;
    lines l = r->first_row;
    do {
        const qd_bytes cell = first_cell(l.line, r->separator);
        const bool is_word = cell.size > 0 && !is_number(cell, r->separator) && !qd_cell_is_meant_as_value(cell);
        if (!(is_word && r->header.filled > 1) && !starts_with_quoted_name(r, l.line))
            return false;
    } while (next_line(&l));
    return true;
}

/* Passes over titles and headers, and finds the first row of data and the number of columns. */
static qd_status find_first_row(csv_reader *r, qd_bytes text, qd_error *err)
{
    lines l = {.rest = text};
    row_summary row;
    for (;;) {
        if (!next_line(&l))
            return fail_without_numbers(text, err);
        row = summarize(l.line, r->separator);
        /* A row with a value is data, unless its first cell is empty, as in pandas' header ",0,1". Below a header that
         * has label columns or several names, even such a row is data, with its first value or label missing. */
        if (row.has_value && (row.leading_empty == 0 || r->labels || r->header.filled > 1))
            break;
        /* This row becomes the header. The exception is below a header with label columns, where a row is passed over
         * if it fills only one cell, or only those columns: pandas writes the index's names in such a row. */
        if (!r->labels || (row.filled > 1 && row.last_filled > r->labels)) {
            r->header = row;
            r->header_row = l;
            r->labels = label_columns(&row);
        }
    }
    if (r->header.has_value && row.leading_empty > 0)
        return qd_fail(err, QD_UNREADABLE, "body",
                       "the first column is empty, so line %zu could be a header or data; remove that column",
                       r->header_row.number);
    r->first_row = l;
    r->first_summary = row;
    r->labels += has_unheaded_names(r);
    r->width = qd_max_size(row.last_filled, r->labels + 1);
    if (r->header.filled > 1 && r->header.last_filled <= row.cells)
        r->width = qd_max_size(r->width, r->header.last_filled);
    return QD_OK;
}

static qd_status fail_on_cell(const csv_reader *r, place at, qd_error *err)
{
    const char *advice = "write a plain number there, such as -1.5 or 2e-3";
    if (r->rows == 0 && at.line == 1 && r->first_row.rest.size == 0)
        advice = advice_on_one_line(r->first_row.line);
    else if (r->rows == 0)
        advice = "a row with a value in it is data, so start a title or a header with #, remove a column of labels "
                 "or empty its header cell, and write plain numbers such as -1.5";
    return qd_fail(err, QD_UNREADABLE, "body", "'%s' at line %zu, column %zu is not a number; %s",
                   qd_excerpt_of(at.cell).text, at.line, at.column, advice);
}

static qd_status fail_on_width(const csv_reader *r, const lines *l, size_t cells, qd_error *err)
{
    if (cells > r->width && cells <= r->first_summary.cells)
        return fail_on_empty(r->first_row.number, r->width + 1, err);
    return qd_fail(err, QD_UNREADABLE, "body",
                   "the table is ragged: line %zu has %zu cell%s, and line %zu has %zu; give every row as many, with "
                   "one kind of separator, and start any note with #",
                   l->number, cells, cells == 1 ? "" : "s", r->first_row.number, r->width);
}

static qd_status read_cell(csv_reader *r, place at, qd_error *err)
{
    if (at.cell.size == 0)
        return fail_on_empty(at.line, at.column, err);
    qd_mark mark = QD_MARK_NONE;
    float value = 0;
    if (!qd_cell_read(at.cell, r->separator, &value, &mark))
        return fail_on_cell(r, at, err);
    r->numbers[r->count++] = value;
    r->has_long_integer |= mark == QD_MARK_NONE && fabsf(value) >= 0x1p24F;
    if (r->first_with_mark[mark].line == 0)
        r->first_with_mark[mark] = at;
    return QD_OK;
}

/* A line such as "3,05" is probably one number with a decimal comma, since few people would write 5 as 05. */
static bool looks_like_one_number(qd_bytes line)
{
    line = qd_bytes_trim(line);
    const uint8_t *comma = memchr(line.data, ',', line.size);
    const bool first_is_padded = line.size > 1 && line.data[0] == '0' && qd_is_digit((char)line.data[1]);
    return comma && line.data + line.size - comma > 2 && comma[1] == '0' && qd_is_digit((char)comma[2]) &&
           !first_is_padded && !memchr(line.data, '.', line.size) && is_number(line, QD_SEPARATOR_SEMICOLON);
}

static qd_status read_row(csv_reader *r, const lines *l, qd_error *err)
{
    if (r->separator == QD_SEPARATOR_COMMA && r->width == 2 && !r->labels && looks_like_one_number(l->line))
        return qd_fail(err, QD_UNREADABLE, "body",
                       "'%s' at line %zu could be one number or two; use a decimal point and no thousands separator, "
                       "or drop the leading zero",
                       qd_excerpt_of(l->line).text, l->number);
    qd_cells cells = {.rest = l->line, .separator = r->separator};
    for (qd_bytes cell; qd_cells_next(&cells, &cell);) {
        if (cells.taken > r->width && cell.size > 0)
            return fail_on_width(r, l, summarize(l->line, r->separator).last_filled, err);
        if (cells.taken == 1 && cell.size > 0 && r->first_summary.leading_empty > 0)
            return qd_fail(err, QD_UNREADABLE, "body",
                           "line %zu has no row label and line %zu has one, so the former could be a second header or "
                           "data; save the table with one header row, or with none and no labels",
                           r->first_row.number, l->number);
        if (cells.taken > r->labels && cells.taken <= r->width)
            QD_TRY(read_cell(r, (place){l->number, cells.taken, cell}, err));
    }
    if (cells.taken < r->width)
        return fail_on_width(r, l, cells.taken, err);
    r->rows++;
    return QD_OK;
}

/* Cells such as 1,234 and 1.234 have been read as decimals. This refuses the file if its separator or its other
 * numbers suggest that the mark sets off thousands instead. */
static qd_status check_decimal_marks(const csv_reader *r, qd_error *err)
{
    const place *first = r->first_with_mark;
    const bool comma_is_decimal = r->separator >= QD_SEPARATOR_SEMICOLON || first[QD_MARK_COMMA].line;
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

/* What is known of the cells, in the header or in the label columns, that would be dropped as labels. */
typedef struct label_run {
    size_t count, rises, falls; /* How many numbers there are, and how many are above or below the one before. */
    float first, last;
    bool skips; /* Some number is not one more than the number before it. */
    bool has_word;
    bool has_measurement; /* Some number is negative or has a fraction. */
} label_run;

static void extend_run(label_run *run, qd_bytes cell, qd_separator separator)
{
    float value = 0;
    qd_mark mark = QD_MARK_NONE;
    if (!qd_cell_read(cell, separator, &value, &mark)) {
        run->has_word |= cell.size > 0 && !qd_cell_is_meant_as_value(cell);
        return;
    }
    if (run->count++ == 0) {
        run->first = value;
    } else {
        run->rises += value > run->last;
        run->falls += value < run->last;
        run->skips |= value != run->last + 1;
    }
    run->has_measurement |= value != floorf(fabsf(value));
    run->last = value;
}

static bool counts_from(const label_run *run, float first)
{
    return run->count > 0 && run->first == first && !run->skips;
}

/* Whether the numbers look like an axis of times or wavelengths: measurements that only rise or only fall. Any two
 * numbers do one or the other, so falling numbers count only if there are three or more. */
static bool is_axis(const label_run *run)
{
    return run->has_measurement && (run->rises + 1 == run->count || (run->falls + 1 == run->count && run->count > 2));
}

/* A header of numbers with an empty first cell looks the same as a row of data whose first value is missing. Reading it
 * as a header drops a row and a column, so the file is refused unless something shows that they are labels. */
static qd_status check_header_is_not_data(const csv_reader *r, qd_error *err)
{
    if (!r->header.has_value || starts_with_quoted_name(r, r->first_row.line))
        return QD_OK;
    label_run across = {0}, down = {0}, further_down = {0};
    qd_cells cells = {.rest = r->header_row.line, .separator = r->separator};
    for (qd_bytes cell; qd_cells_next(&cells, &cell);)
        extend_run(&across, cell, r->separator);
    /* pandas numbers columns and rows from 0 by default. R numbers rows from 1. */
    if (across.has_word || counts_from(&across, 0))
        return QD_OK;
    lines l = r->first_row;
    do {
        cells = (qd_cells){.rest = l.line, .separator = r->separator};
        for (qd_bytes cell; cells.taken < r->labels && qd_cells_next(&cells, &cell);)
            extend_run(cells.taken == 1 ? &down : &further_down, cell, r->separator);
    } while (next_line(&l));
    const bool counts_rows = counts_from(&down, 0) || (counts_from(&down, 1) && down.count > 1);
    if (down.has_word || further_down.has_word || counts_rows || (is_axis(&across) && is_axis(&down)))
        return QD_OK;
    return qd_fail(err, QD_UNREADABLE, "body",
                   "the first cell of line %zu is empty, so its row and column could be labels, or data with a missing "
                   "value; fill it in, or remove the header and the labels (in pandas, header=False, index=False)",
                   r->header_row.number);
}

/* A printed data frame, and R's write.table without quotes, start each row with its number and give that column no
 * header cell. Such a file is refused, since the row numbers would otherwise be read as data. */
static qd_status check_no_row_numbers(const csv_reader *r, qd_error *err)
{
    if (r->labels || r->header.filled + 1 != r->width || r->header.cells != r->header.filled || r->header.filled < 2 ||
        r->rows < 2)
        return QD_OK;
    const float start = r->numbers[0] == 0 ? 0 : 1;
    for (size_t row = 0; row < r->rows; row++)
        if (r->numbers[row * r->width] != start + (float)row)
            return QD_OK;
    return qd_fail(err, QD_UNREADABLE, "body",
                   "the header is one cell short and the first column counts the rows, so it could be labels or data; "
                   "save the table without row names, or name that column");
}

/* A float32 rounds integers above 2^24. If every cell is a plain integer that a double holds exactly, this reads the
 * cells again as doubles and puts them in `out`. Otherwise it leaves `out` as it is. */
static qd_status keep_integers_whole(qd_arena *arena, const csv_reader *r, qd_tensor *out, qd_error *err)
{
    for (qd_mark mark = QD_MARK_POINT; mark < QD_MARK_COUNT; mark++)
        if (r->first_with_mark[mark].line)
            return QD_OK;
    double *const integers = QD_TRY_NEW(qd_arena_alloc(arena, r->count, sizeof *integers, err));
    double *next = integers;
    lines l = r->first_row;
    do {
        qd_cells cells = {.rest = l.line, .separator = r->separator};
        for (qd_bytes cell; qd_cells_next(&cells, &cell) && cells.taken <= r->width;) {
            if (cells.taken <= r->labels)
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
    csv_reader r = {.separator = find_separator(text, &line_count)};
    QD_TRY(find_first_row(&r, text, err));
    QD_TRY(check_header_is_not_data(&r, err));

    /* One very wide row above many short ones would make lines times columns huge. A number and its separator take at
     * least two bytes, so the size of the text also bounds the allocation. */
    const size_t columns = r.width - r.labels;
    const size_t most = text.size / 2 + 1;
    r.numbers = QD_TRY_NEW(
        qd_arena_alloc(arena, line_count > most / columns ? most : line_count * columns, sizeof(float), err));
    lines l = r.first_row;
    do
        QD_TRY(read_row(&r, &l, err));
    while (next_line(&l));
    QD_TRY(check_decimal_marks(&r, err));
    QD_TRY(check_no_row_numbers(&r, err));

    const qd_shape matrix = {.rank = 2, .dims = {r.rows, columns}};
    *out = (qd_tensor){QD_F32, r.rows == 1 || columns == 1 ? qd_vector_shape(r.count) : matrix, r.numbers};
    return r.has_long_integer ? keep_integers_whole(arena, &r, out, err) : QD_OK;
}
