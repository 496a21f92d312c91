#include "server/store/transactions/uses.h"

#include <string.h>

/* Returns the index of the session's note, or the index at which to insert one. */
static size_t position_of(const qd_uses *uses, int64_t session)
{
    size_t low = 0, high = uses->count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (uses->items[middle].session < session)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static qd_use *find(qd_uses *uses, int64_t session)
{
    const size_t position = position_of(uses, session);
    return position < uses->count && uses->items[position].session == session ? &uses->items[position] : NULL;
}

void qd_note_use(qd_uses *uses, qd_use use)
{
    QD_HOLD(&uses->mutex);
    qd_use *note = find(uses, use.session);
    if (!note && uses->count < QD_COUNT(uses->items)) {
        note = &uses->items[position_of(uses, use.session)];
        memmove(note + 1, note, (size_t)(uses->items + uses->count++ - note) * sizeof *note);
        *note = use;
    }
    if (note && note->used_ms < use.used_ms)
        note->used_ms = use.used_ms;
}

int64_t qd_noted_use(qd_uses *uses, int64_t session)
{
    QD_HOLD(&uses->mutex);
    const qd_use *note = find(uses, session);
    return note ? note->used_ms : 0;
}

size_t qd_copy_uses(qd_uses *uses, int64_t after, qd_use *out, size_t capacity)
{
    QD_HOLD(&uses->mutex);
    const size_t start = position_of(uses, after + 1);
    const size_t count = qd_min_size(uses->count - start, capacity);
    memcpy(out, uses->items + start, count * sizeof *out);
    return count;
}

void qd_forget_uses(qd_uses *uses, const qd_use *saved, size_t count)
{
    QD_HOLD(&uses->mutex);
    for (size_t i = 0; i < count; i++) {
        qd_use *note = find(uses, saved[i].session);
        if (note && note->used_ms == saved[i].used_ms)
            memmove(note, note + 1, (size_t)(uses->items + --uses->count - note) * sizeof *note);
    }
}
