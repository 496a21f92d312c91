/* Spreads the blocks of a matrix product over the workers. */
#ifndef QD_CORE_WEIGHTS_TASKS_H
#define QD_CORE_WEIGHTS_TASKS_H

#include "quantd/context.h"

/* Runs all `count` tasks. Below a few million `multiplications` in all, waking a thread costs more than it saves. */
static inline void qd_run_products(const qd_context *context, double multiplications, size_t count,
                                   void (*task)(void *argument, size_t index), void *argument)
{
    if (context->workers && count > 1 && multiplications >= 4e6) {
        context->workers->run(context->workers->state, count, task, argument);
        return;
    }
    for (size_t index = 0; index < count; index++)
        task(argument, index);
}

#endif
