/* The log: one line an event, as text or JSON. Whatever a value holds, it cannot end its line or its quotes. */
#ifndef QD_SERVER_LOG_H
#define QD_SERVER_LOG_H

#include "core/common.h"

typedef enum qd_log_format { QD_LOG_TEXT, QD_LOG_JSON } qd_log_format;
typedef enum qd_log_level { QD_LOG_DEBUG, QD_LOG_INFO, QD_LOG_WARNING, QD_LOG_ERROR } qd_log_level;

typedef struct qd_log {
    int descriptor;
    qd_log_format format;
    qd_log_level level; /* The least that is written. */
} qd_log;

/* One write of this size reaches a pipe whole, so threads need no lock. Long values are cut to fit. */
enum { QD_LOG_LINE_SIZE = 4096 };

typedef struct qd_log_line {
    const qd_log *log;
    size_t size;
    char text[QD_LOG_LINE_SIZE];
} qd_log_line;

/* Begin, add fields, end. These ignore the log's level. */
void qd_log_begin(qd_log_line *line, const qd_log *log, qd_log_level level, const char *message);
void qd_log_text(qd_log_line *line, const char *name, const char *text);              /* Leaves out NULL. */
void qd_log_number(qd_log_line *line, const char *name, double number, int decimals); /* Not negative. */
void qd_log_end(qd_log_line *line);

/* A line with no fields, if `level` is logged. */
void qd_log_say(const qd_log *log, qd_log_level level, const char *format, ...) QD_PRINTF(3, 4);

#endif
