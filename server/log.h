/* The log has one line for each event, as text or JSON. Values are escaped, so a client cannot forge a line or a field.
 */
#ifndef QD_SERVER_LOG_H
#define QD_SERVER_LOG_H

#include "server/log_queue.h"

typedef enum qd_log_format { QD_LOG_TEXT, QD_LOG_JSON } qd_log_format;
typedef enum qd_log_level { QD_LOG_DEBUG, QD_LOG_INFO, QD_LOG_WARNING, QD_LOG_ERROR } qd_log_level;

typedef struct qd_log {
    int descriptor;
    qd_log_format format;
    qd_log_level level;  /* Events below this level are not logged. */
    qd_log_queue *queue; /* NULL if each thread writes its own lines. */
} qd_log;

/* Gives the log a queue, unless it goes to a file. A file has no reader to wait for, and keeps every line even if the
 * daemon is killed. */
qd_status qd_log_start_queue(qd_log *log, qd_error *err);

/* Linux never interleaves writes of up to 4096 bytes to a pipe, so threads can log without a lock. Long values are
 * cut to keep a line within that size. */
enum { QD_LOG_LINE_SIZE = 4096 };

typedef struct qd_log_line {
    const qd_log *log;
    size_t size;
    char text[QD_LOG_LINE_SIZE];
} qd_log_line;

/* To log a line with fields, begin it, add each field, and end it. The caller checks the log's level first. */
void qd_log_begin(qd_log_line *line, const qd_log *log, qd_log_level level, const char *message);
void qd_log_text(qd_log_line *line, const char *name, const char *text); /* Adds no field if `text` is NULL. */
void qd_log_number(qd_log_line *line, const char *name, double number,
                   int decimals); /* `number` must not be negative. */
void qd_log_end(qd_log_line *line);

/* Logs a message with no fields, unless `level` is below the log's level. */
void qd_log_say(const qd_log *log, qd_log_level level, const char *format, ...) QD_PRINTF(3, 4);

#endif
