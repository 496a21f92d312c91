/* Small things that every layer uses, and that are not part of the installed interface. */
#ifndef QD_CORE_COMMON_H
#define QD_CORE_COMMON_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "quantd/error.h"

#define QD_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define QD_PRINTF(format_index, first_argument) __attribute__((format(printf, format_index, first_argument)))

/* A borrowed run of bytes, which need not be followed by a NUL. */
typedef struct qd_bytes {
    const uint8_t *data;
    size_t size;
} qd_bytes;

/* Writes "field: message" to `err`, or the message alone if `field` is NULL. */
void qd_set_error(qd_error *err, qd_status status, const char *field, const char *format, ...) QD_PRINTF(4, 5);

/* Puts the formatted text, such as a tensor's name, and ": " before the detail of an error that is already set. */
void qd_prefix_error(qd_error *err, const char *format, ...) QD_PRINTF(2, 3);

/* Sets the error and gives its status, as in `return qd_fail(err, QD_INVALID, "axis", "...")`. It is a macro so that
 * static analysis can see which status is returned. */
#define qd_fail(err, status, ...) (qd_set_error((err), (status), __VA_ARGS__), (status))

/* The status to return after a function has filled `err` and returned NULL. It is never QD_OK. */
static inline qd_status qd_failure(const qd_error *err)
{
    return err->status != QD_OK ? err->status : QD_INTERNAL;
}

/* Returns from the calling function if `call` fails. Use it only where nothing but arena memory would leak. */
#define QD_TRY(call)                                                                                                   \
    do {                                                                                                               \
        const qd_status tried_status = (call);                                                                         \
        if (tried_status != QD_OK)                                                                                     \
            return tried_status;                                                                                       \
    } while (0)

/* QD_TRY for a call that returns a pointer, or NULL after filling the caller's `err`. Gives the pointer. */
#define QD_TRY_NEW(call)                                                                                               \
    __extension__({                                                                                                    \
        __typeof__(call) const tried_pointer = (call);                                                                 \
        if (!tried_pointer)                                                                                            \
            return qd_failure(err);                                                                                    \
        tried_pointer;                                                                                                 \
    })

static inline void qd_unlock_scoped(pthread_mutex_t *const *mutex)
{
    pthread_mutex_unlock(*mutex);
}

/* Locks `mutex` until the enclosing block ends, however it is left. */
#define QD_HOLD(mutex)                                                                                                 \
    pthread_mutex_t *const held_mutex __attribute__((cleanup(qd_unlock_scoped), unused)) = (mutex);                    \
    pthread_mutex_lock(held_mutex)

static inline size_t qd_min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t qd_max_size(size_t a, size_t b)
{
    return a > b ? a : b;
}

/* a / b rounded up, without overflow. */
static inline size_t qd_divide_up(size_t a, size_t b)
{
    return a / b + (a % b != 0);
}

#endif
