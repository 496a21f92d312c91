/* How every quantd function reports a failure: a status to branch on, and a sentence to show. */
#ifndef QUANTD_ERROR_H
#define QUANTD_ERROR_H

#include "quantd/export.h"

/* A status keeps its number for ever, and new ones are added at the end. */
typedef enum qd_status {
    QD_OK = 0,
    QD_INVALID,    /* A parameter or a shape is wrong. */
    QD_NOT_FINITE, /* A NaN or an infinity was given, or arose in the arithmetic. */
    QD_UNUSABLE,   /* Other values that cannot be used, such as negative data in an unsigned scheme. */
    QD_CONFLICT,   /* The call contradicts existing state. */
    QD_TOO_LARGE,  /* A size is past a limit, or overflows. */
    QD_NO_MEMORY,
    QD_INTERNAL, /* A fault of quantd's own. */

    /* Only the daemon gives these. */
    QD_UNREADABLE,        /* A malformed or truncated body. */
    QD_UNKNOWN_PARAMETER, /* A name that the route does not take. */
    QD_UNSUPPORTED,       /* A body in a format that is not read. */
    QD_UNAUTHORIZED,
    QD_FORBIDDEN,
    QD_NOT_FOUND,
    QD_WRONG_METHOD,
    QD_FROZEN,
    QD_KEY_REUSED,          /* An idempotency key was used again for a different request. */
    QD_BUSY,                /* The same call may succeed shortly. */
    QD_UNAVAILABLE,         /* The store cannot be reached. */
    QD_OUTCOME_UNKNOWN,     /* The store was lost during a commit, which may or may not have happened. */
    QD_FULL,                /* The disk or a quota is full. */
    QD_PRECONDITION_FAILED, /* If-Match names another version of the file. */
    QD_RANGE_PAST_END,      /* Range asks for none of the file's bytes. */
} qd_status;

enum { QD_DETAIL_SIZE = 1536 };

/* Filled by the call that fails, and left alone by one that succeeds. Never pass NULL for it. */
typedef struct qd_error {
    qd_status status;
    char detail[QD_DETAIL_SIZE]; /* The field, the cause and the way out. */
} qd_error;

#endif
