#include "api/calibration/threshold_cache.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/random.h>
#include <xxhash.h>

enum { SETS = 8192, WAYS = 6 };

typedef struct entry {
    XXH128_hash_t key;
    float threshold;
    bool is_used;
} entry;

struct qd_threshold_cache {
    pthread_mutex_t lock;
    XXH64_hash_t seed;      /* It is random, so that a client cannot craft data whose hash collides with another's. */
    entry sets[SETS][WAYS]; /* A key belongs to one set, in which the newest entry comes first. */
};

qd_threshold_cache *qd_threshold_cache_new(qd_error *err)
{
    qd_threshold_cache *cache = calloc(1, sizeof *cache);
    if (!cache || getentropy(&cache->seed, sizeof cache->seed) != 0) {
        free(cache);
        qd_set_error(err, QD_NO_MEMORY, NULL, "the system gave no memory, or no random bytes, to start with");
        return NULL;
    }
    cache->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    return cache;
}

static XXH128_hash_t key_of(XXH64_hash_t seed, const qd_calibrator_settings *settings, const qd_summary *summary)
{
    const qd_quant_format format = qd_format_of(&settings->scheme);
    const qd_histogram *histogram = &summary->histogram;
    const struct {
        XXH128_hash_t buckets;
        qd_encoded_format format;
        double rest[6]; /* Doubles hold each of these exactly, and leave no padding bytes to be hashed. */
    } inputs = {
        XXH3_128bits_withSeed(histogram->bytes.data, histogram->bytes.size, seed),
        qd_format_encode(&format),
        {(double)histogram->zeros, (double)summary->count, summary->min[0], summary->max[0], settings->method,
         settings->percentile},
    };
    return XXH3_128bits_withSeed(&inputs, sizeof inputs, seed);
}

qd_status qd_recall_range(const qd_call *call, const qd_calibrator_settings *settings, const qd_summary *summary,
                          qd_chosen_range *out, qd_error *err)
{
    qd_threshold_cache *cache = call->service->threshold_cache;
    if (!cache || !qd_keeps_histogram(settings))
        return qd_choose_range(&call->context, settings, summary, out, err);

    entry known = {.key = key_of(cache->seed, settings, summary)};
    entry *set = cache->sets[known.key.low64 % SETS];
    pthread_mutex_lock(&cache->lock);
    for (size_t way = 0; way < WAYS && !known.is_used; way++)
        if (XXH128_isEqual(set[way].key, known.key))
            known = set[way];
    pthread_mutex_unlock(&cache->lock);

    if (!known.is_used) {
        QD_TRY(qd_call_check_wanted(call, err));
        QD_TRY(qd_find_threshold(&call->context, settings, summary, &known.threshold, err));
        pthread_mutex_lock(&cache->lock);
        memmove(set + 1, set, (WAYS - 1) * sizeof *set);
        set[0] = (entry){known.key, known.threshold, true};
        pthread_mutex_unlock(&cache->lock);
    }
    return qd_range_within(call->context.arena, summary, known.threshold, out, err);
}
