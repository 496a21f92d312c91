/* Splits a line of CSV into cells, and reads a cell's number in the spellings that people and spreadsheets use. */
#ifndef QD_API_FORMATS_CSV_CSV_CELL_H
#define QD_API_FORMATS_CSV_CSV_CELL_H

#include "core/common.h"

/* If a line contains several of these, the one that is last in this list is taken as its separator. A tab does not
 * count if it only pads a comma or a semicolon. */
typedef enum qd_separator {
    QD_SEPARATOR_NONE,
    QD_SEPARATOR_SPACES,
    QD_SEPARATOR_COMMA,
    QD_SEPARATOR_SEMICOLON,
    QD_SEPARATOR_TAB,
} qd_separator;

/* Returns the separator of `line`, ignoring any character inside quotes. */
qd_separator qd_line_separator(qd_bytes line);

/* An iterator over the cells of a line. To start, set `rest` to the line, set `separator`, and zero the others. */
typedef struct qd_cells {
    qd_bytes rest;
    qd_separator separator;
    size_t taken;
    bool ended;
} qd_cells;

/* Gives the next cell, without its padding and quotes. Returns false at the end of the line. */
bool qd_cells_next(qd_cells *cells, qd_bytes *out);

/* The decimal mark that a number's spelling implies. _OR_THOUSANDS means that it could also be a thousands
 * separator. */
typedef enum qd_mark {
    QD_MARK_NONE,
    QD_MARK_POINT,
    QD_MARK_COMMA,
    QD_MARK_POINT_OR_THOUSANDS, /* As in 1.234. */
    QD_MARK_COMMA_OR_THOUSANDS, /* As in 1,234. */
    QD_MARK_COUNT,
} qd_mark;

/* Reads a cell that is exactly one number, or returns false. A mark that could set off thousands is read as decimal. */
bool qd_cell_read(qd_bytes cell, qd_separator separator, float *out, qd_mark *mark);

/* Whether `text` starts with an error such as #N/A. A line that starts so is a row of data, not a comment. */
bool qd_starts_with_spreadsheet_error(qd_bytes text);

/* Whether a cell that is not a number was still meant as a value, such as 12%, $5 or NA. A row with such a cell is
 * refused as bad data, where otherwise it could be skipped as a header. */
bool qd_cell_is_meant_as_value(qd_bytes cell);

#endif
