/* A read keeps its session alive, but must not wait for the writer or fail with the disk. So it leaves a note in
 * memory, which the sweeper writes down. Notes are sorted by session. */
#include <stdlib.h>

#include "server/store/internal.h"

enum {
    URGENT_MS = 5000, /* A session this near its end cannot wait for the sweeper's next round. */
    MAX_USES = 1 << 16,
};

struct qd_use {
    int64_t session;
    int64_t used_ms;
};

/* Where `session` is, or belongs. */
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

static qd_use *find(const qd_uses *uses, int64_t session)
{
    const size_t position = position_of(uses, session);
    return position < uses->count && uses->items[position].session == session ? &uses->items[position] : NULL;
}

/* Returns NULL if there is no room. */
static qd_use *insert(qd_uses *uses, int64_t session)
{
    if (uses->count == uses->capacity) {
        const size_t capacity = qd_max_size(64, uses->capacity * 2);
        qd_use *items = capacity <= MAX_USES ? realloc(uses->items, capacity * sizeof *items) : NULL;
        if (!items)
            return NULL;
        uses->items = items;
        uses->capacity = capacity;
    }
    const size_t position = position_of(uses, session);
    qd_use *use = &uses->items[position];
    memmove(use + 1, use, (uses->count++ - position) * sizeof *use);
    *use = (qd_use){.session = session};
    return use;
}

void qd_note_use(qd_txn *txn)
{
    qd_uses *uses = &txn->store->uses;
    pthread_mutex_lock(&uses->mutex);
    qd_use *use = find(uses, txn->session.id);
    if (!use)
        use = insert(uses, txn->session.id);
    if (use && use->used_ms < txn->now_ms)
        use->used_ms = txn->now_ms;
    pthread_mutex_unlock(&uses->mutex);

    if (txn->session.expires_ms - txn->now_ms < URGENT_MS)
        qd_sweeper_wake(txn->store);
}

int64_t qd_noted_use(qd_store *store, int64_t session)
{
    pthread_mutex_lock(&store->uses.mutex);
    const qd_use *use = find(&store->uses, session);
    const int64_t used_ms = use ? use->used_ms : 0;
    pthread_mutex_unlock(&store->uses.mutex);
    return used_ms;
}

typedef struct batch {
    qd_use items[QD_SWEEP_ROWS];
    size_t count;
} batch;

static void copy_batch(qd_uses *uses, int64_t first_session, batch *out)
{
    pthread_mutex_lock(&uses->mutex);
    const size_t start = position_of(uses, first_session);
    out->count = qd_min_size(uses->count - start, QD_COUNT(out->items));
    for (size_t i = 0; i < out->count; i++)
        out->items[i] = uses->items[start + i];
    pthread_mutex_unlock(&uses->mutex);
}

static qd_status write_batch(qd_txn *txn, void *state, qd_error *err)
{
    const batch *noted = state;
    QD_TRY(qd_take_sweepers_turn(txn, err));
    /* To enter a session by its id applies its note. */
    for (size_t i = 0; i < noted->count; i++)
        QD_TRY(qd_enter_session_by_id(txn, noted->items[i].session, err));
    return QD_OK;
}

/* Keeps the notes that have been renewed meanwhile. */
static void forget_batch(qd_uses *uses, const batch *written)
{
    pthread_mutex_lock(&uses->mutex);
    for (size_t i = 0; i < written->count; i++) {
        qd_use *use = find(uses, written->items[i].session);
        if (use && use->used_ms == written->items[i].used_ms)
            memmove(use, use + 1, (size_t)(uses->items + --uses->count - use) * sizeof *use);
    }
    pthread_mutex_unlock(&uses->mutex);
}

qd_status qd_record_uses(qd_store *store, qd_error *err)
{
    batch noted;
    for (int64_t first = 0;; first = noted.items[noted.count - 1].session + 1) {
        copy_batch(&store->uses, first, &noted);
        if (noted.count == 0)
            return QD_OK;
        QD_TRY(qd_run_in_background(store, QD_ACCESS_REMOVE, write_batch, &noted, err));
        forget_batch(&store->uses, &noted);
    }
}
