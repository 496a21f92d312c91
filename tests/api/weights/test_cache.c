#include <criterion/criterion.h>

#include "api/weights/cache.h"

enum { ENTRY = 1 << 20, ROOM_FOR_TWO = 5 * ENTRY / 2 };

static qd_error err;
static qd_weight_cache *cache;

static void set_up(void)
{
    cache = qd_weight_cache_new(ROOM_FOR_TWO, QD_EVICT_OLDEST, &err);
}

static void tear_down(void)
{
    qd_weight_cache_free(cache);
}

TestSuite(weight_cache, .init = set_up, .fini = tear_down);

static qd_record record(int64_t version)
{
    return (qd_record){.version = version, .blob = 1, .header = {(const uint8_t *)"header", 6}};
}

/* Builds an entry whose value is the version in `state`, and fails if that version is negative. */
static qd_status build(qd_arena *arena, void *state, const void **value, qd_error *error)
{
    if (*(int64_t *)state < 0)
        return qd_fail(error, QD_UNAVAILABLE, NULL, "the store is away");
    *value = qd_arena_copy(arena, state, 1, sizeof(int64_t), error);
    return QD_OK;
}

static const int64_t *add_for(qd_arena *user, int64_t version, size_t size)
{
    const qd_record stored = record(version);
    const void *value;
    cr_assert_eq(
        qd_weight_cache_get(cache, (qd_cache_key){&stored, 0, NULL}, size, build, &version, user, &value, &err), QD_OK);
    return value;
}

static bool add(int64_t version, size_t size)
{
    qd_arena *user = qd_arena_new(NULL, &err);
    const bool is_added = add_for(user, version, size) != NULL;
    qd_arena_free(user);
    return is_added;
}

static bool has(qd_record stored, int form)
{
    qd_arena *user = qd_arena_new(NULL, &err);
    const void *value;
    cr_assert_eq(qd_weight_cache_get(cache, (qd_cache_key){&stored, form, NULL}, 0, NULL, NULL, user, &value, &err),
                 QD_OK);
    cr_assert(!value || *(const int64_t *)value == stored.version);
    qd_arena_free(user);
    return value != NULL;
}

Test(weight_cache, an_entry_answers_only_for_its_version_header_and_form)
{
    cr_assert(add(1, ENTRY));
    qd_record restored = record(1);
    restored.header.data = (const uint8_t *)"HEADER";
    cr_assert(has(record(1), 0) && !has(record(2), 0) && !has(record(1), 1) && !has(restored, 0));
}

Test(weight_cache, the_least_recently_used_goes_first)
{
    cr_assert(add(1, ENTRY) && add(2, ENTRY) && has(record(1), 0) && add(3, ENTRY));
    cr_assert(has(record(1), 0) && !has(record(2), 0) && has(record(3), 0));
}

Test(weight_cache, what_cannot_fit_evicts_nothing)
{
    cr_assert(add(1, ENTRY) && !add(2, ROOM_FOR_TWO + 1) && has(record(1), 0));
}

Test(weight_cache, entries_in_use_stay_and_count)
{
    qd_arena *user = qd_arena_new(NULL, &err);
    const int64_t *first = add_for(user, 1, ENTRY), *second = add_for(user, 2, ENTRY);
    cr_assert(!add(3, ENTRY) && *first == 1 && *second == 2);
    qd_arena_free(user);
    cr_assert(add(3, ENTRY));
}

Test(weight_cache, a_failed_build_gives_its_room_back)
{
    int64_t version = -1;
    const qd_record stored = record(version);
    const void *value;
    cr_assert_eq(
        qd_weight_cache_get(cache, (qd_cache_key){&stored, 0, NULL}, ENTRY, build, &version, NULL, &value, &err),
        QD_UNAVAILABLE);
    cr_assert(!has(stored, 0) && add(1, ENTRY) && add(2, ENTRY) && has(record(1), 0));
}

/* Uses the versions from `first` on in a cycle, and returns the share of hits. */
static double run_cycles(int64_t first, int64_t count, int64_t cycles)
{
    const uint64_t before = qd_weight_cache_stats(cache).hits;
    for (int64_t i = 0; i < cycles * count; i++)
        cr_assert(add(first + i % count, ENTRY));
    return (double)(qd_weight_cache_stats(cache).hits - before) / (double)(cycles * count);
}

Test(weight_cache, a_cycle_that_nearly_fits_mostly_hits_and_the_next_model_replaces_it)
{
    qd_weight_cache_free(cache);
    cache = qd_weight_cache_new((size_t)32 * ENTRY, QD_EVICT_FOR_CYCLES, &err); /* With their overhead, 30 fit. */
    run_cycles(1, 32, 1);
    cr_assert_gt(run_cycles(1, 32, 20), 0.8);
    run_cycles(100, 30, 8);
    cr_assert_eq(run_cycles(100, 30, 2), 1);
}
