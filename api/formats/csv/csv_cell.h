/* The cells of a table's row, and the ways in which people spell a number in one. */
#ifndef QD_API_FORMATS_CSV_CSV_CELL_H
#define QD_API_FORMATS_CSV_CSV_CELL_H

#include "core/common.h"

/* In rising order of precedence. */
typedef enum qd_separator {
    QD_SEPARATOR_NONE,
    QD_SEPARATOR_SPACES,
    QD_SEPARATOR_COMMA,
    QD_SEPARATOR_SEMICOLON,
    QD_SEPARATOR_TAB,
} qd_separator;

/* The highest separator that `line` holds outside quotes. */
qd_separator qd_line_separator(qd_bytes line);

/* Start from the first two members. */
typedef struct qd_cells {
    qd_bytes rest;
    qd_separator separator;
    size_t taken;
    bool ended;
} qd_cells;

/* Takes the next cell, without its padding and quotes. */
bool qd_cells_next(qd_cells *cells, qd_bytes *out);

/* What a number shows of the table's decimal mark. */
typedef enum qd_mark {
    QD_MARK_NONE,
    QD_MARK_POINT,
    QD_MARK_COMMA,
    QD_MARK_POINT_OR_THOUSANDS, /* 1.234 */
    QD_MARK_COMMA_OR_THOUSANDS, /* 1,234 */
    QD_MARK_COUNT,
} qd_mark;

/* Reads a cell that is one number and nothing else. A mark that could also set off thousands is read as decimal.
 * Bytes up to `readable_end`, which is past the cell's end or at it, may be looked at: that is faster. */
bool qd_cell_read(qd_bytes cell, qd_separator separator, const uint8_t *readable_end, float *out, qd_mark *mark);

/* #N/A and its like stand where a value should, and so start no comment. */
bool qd_starts_with_spreadsheet_error(qd_bytes text);

/* Whether a cell that is no number was still meant as a value, such as 12%, $5 or NA, and so is no title. */
bool qd_cell_is_meant_as_value(qd_bytes cell);

#endif
