#include "api/weights/cache.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "api/clock.h"

/* Each entry counts as this much larger than its value, for its arena's overhead. That also limits the number of
 * entries, so a linear search is fast enough. */
enum { ENTRY_OVERHEAD = 64 << 10 };

/* An entry is stale once the cache has answered this many times as many calls as it has entries, without using it. */
enum { STALE_AFTER_CYCLES = 4 };

typedef struct entry {
    TAILQ_ENTRY(entry) link;
    qd_weight_cache *cache;
    qd_arena *arena; /* The entry itself is in this arena too. */
    size_t size;
    size_t users;
    uint64_t last_use; /* The cache's count of uses at that time. */
    int64_t version, blob;
    qd_bytes header;
    int form;
    const void *value; /* NULL while a call is still building the value. */
} entry;

struct qd_weight_cache {
    pthread_mutex_t lock;
    pthread_cond_t built;
    TAILQ_HEAD(entry_list, entry) entries; /* The least recently used entry is first. */
    size_t capacity;
    size_t size;
    qd_eviction eviction;
    unsigned seed;
    uint64_t hits, misses, evictions;
};

qd_weight_cache *qd_weight_cache_new(size_t capacity_bytes, qd_eviction eviction, qd_error *err)
{
    qd_weight_cache *cache = malloc(sizeof(*cache));
    if (!cache) {
        qd_set_error(err, QD_NO_MEMORY, NULL, "there is no memory for the cache of weights");
        return NULL;
    }
    *cache = (qd_weight_cache){.lock = PTHREAD_MUTEX_INITIALIZER,
                               .built = PTHREAD_COND_INITIALIZER,
                               .capacity = capacity_bytes,
                               .eviction = eviction};
    TAILQ_INIT(&cache->entries);
    return cache;
}

static void remove_entry(qd_weight_cache *cache, entry *removed)
{
    TAILQ_REMOVE(&cache->entries, removed, link);
    cache->size -= removed->size;
    qd_arena_free(removed->arena);
}

void qd_weight_cache_free(qd_weight_cache *cache)
{
    if (!cache)
        return;
    while (!TAILQ_EMPTY(&cache->entries))
        remove_entry(cache, TAILQ_FIRST(&cache->entries));
    pthread_cond_destroy(&cache->built);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

qd_cache_stats qd_weight_cache_stats(qd_weight_cache *cache)
{
    QD_HOLD(&cache->lock);
    return (qd_cache_stats){cache->hits, cache->misses, cache->evictions, cache->size};
}

static uint64_t count_uses(const qd_weight_cache *cache)
{
    return cache->hits + cache->misses;
}

/* A restored backup could give out a version a second time, so the headers are compared too. A header has the sums of
 * the weight's quantization error, which differ between weights. */
static bool matches(const entry *candidate, qd_cache_key key)
{
    const qd_record *record = key.record;
    return candidate->blob == record->blob && candidate->version == record->version && candidate->form == key.form &&
           candidate->header.size == record->header.size &&
           memcmp(candidate->header.data, record->header.data, record->header.size) == 0;
}

static entry *find_entry(qd_weight_cache *cache, qd_cache_key key)
{
    entry *candidate = TAILQ_LAST(&cache->entries, entry_list);
    while (candidate && !matches(candidate, key))
        candidate = TAILQ_PREV(candidate, entry_list, link);
    return candidate;
}

/* The caller has locked the cache. If another call is building the entry, this waits, so that it is built only once. */
static entry *use_entry(qd_weight_cache *cache, qd_cache_key key)
{
    entry *found;
    while ((found = find_entry(cache, key)) && !found->value) {
        if (!qd_advance(key.monitor, 0))
            return NULL;
        const struct timespec until = qd_deadline_after(100);
        pthread_cond_clockwait(&cache->built, &cache->lock, CLOCK_MONOTONIC, &until);
    }
    if (found) {
        cache->hits++;
        found->users++;
        found->last_use = count_uses(cache);
        TAILQ_REMOVE(&cache->entries, found, link);
        TAILQ_INSERT_TAIL(&cache->entries, found, link);
    }
    return found;
}

static void release_entry(void *state)
{
    entry *used = state;
    qd_weight_cache *cache = used->cache;
    QD_HOLD(&cache->lock);
    used->users--;
}

/* Returns an entry that is not in use, or NULL if there is none. */
static entry *choose_victim(qd_weight_cache *cache)
{
    entry *oldest = NULL, *drawn = NULL;
    size_t count = 0, unused = 0;
    for (entry *each = TAILQ_FIRST(&cache->entries); each; each = TAILQ_NEXT(each, link), count++) {
        if (each->users > 0)
            continue;
        oldest = oldest ? oldest : each;
        if ((size_t)rand_r(&cache->seed) % ++unused == 0)
            drawn = each;
    }
    const bool is_stale = oldest && count_uses(cache) - oldest->last_use > STALE_AFTER_CYCLES * count;
    return cache->eviction == QD_EVICT_OLDEST || is_stale ? oldest : drawn;
}

/* The caller has locked the cache. Nothing is dropped unless dropping can make enough room. */
static bool make_room(qd_weight_cache *cache, size_t size)
{
    size_t in_use = 0;
    for (const entry *each = TAILQ_FIRST(&cache->entries); each; each = TAILQ_NEXT(each, link))
        in_use += each->users > 0 ? each->size : 0;
    if (size > cache->capacity - in_use)
        return false;
    for (entry *victim; size > cache->capacity - cache->size && (victim = choose_victim(cache)); cache->evictions++)
        remove_entry(cache, victim);
    return true;
}

/* The caller has locked the cache, and made room. Returns NULL if memory runs out. */
static entry *add_entry(qd_weight_cache *cache, qd_cache_key key, size_t size, qd_error *err)
{
    const qd_record *record = key.record;
    qd_arena *arena = qd_arena_new(NULL, err);
    entry *made = arena ? qd_arena_alloc(arena, 1, sizeof(*made), err) : NULL;
    const uint8_t *header = made ? qd_arena_copy(arena, record->header.data, record->header.size, 1, err) : NULL;
    if (!header) {
        qd_arena_free(arena);
        return NULL;
    }
    *made = (entry){.cache = cache,
                    .arena = arena,
                    .size = size,
                    .users = 1,
                    .last_use = count_uses(cache),
                    .version = record->version,
                    .blob = record->blob,
                    .header = {header, record->header.size},
                    .form = key.form};
    TAILQ_INSERT_TAIL(&cache->entries, made, link);
    cache->size += size;
    return made;
}

static qd_status build_entry(entry *made, qd_cache_build build, void *state, qd_error *err)
{
    qd_weight_cache *cache = made->cache;
    const void *value = NULL;
    const qd_status status = build(made->arena, state, &value, err);
    QD_HOLD(&cache->lock);
    if (status == QD_OK)
        made->value = value;
    else
        remove_entry(cache, made);
    pthread_cond_broadcast(&cache->built);
    return status;
}

qd_status qd_weight_cache_get(qd_weight_cache *cache, qd_cache_key key, size_t size, qd_cache_build build, void *state,
                              qd_arena *user, const void **value, qd_error *err)
{
    pthread_mutex_lock(&cache->lock);
    entry *used = use_entry(cache, key);
    cache->misses += !used && build;
    const bool is_new = !used && build && qd_advance(key.monitor, 0) && make_room(cache, size + ENTRY_OVERHEAD);
    if (is_new)
        used = add_entry(cache, key, size + ENTRY_OVERHEAD, err);
    pthread_mutex_unlock(&cache->lock);

    if (is_new)
        QD_TRY(used ? build_entry(used, build, state, err) : qd_failure(err));
    *value = used ? used->value : NULL;
    return used ? qd_arena_defer(user, release_entry, used, err) : QD_OK;
}
