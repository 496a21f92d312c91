/* Fails the Nth allocation that quantd's code makes on this thread. */
#ifndef QD_TESTS_FAILING_HEAP_H
#define QD_TESTS_FAILING_HEAP_H

#include "core/arena.h"

/* Makes allocation `n` from now fail, counting from 1, and all later ones too if `persists`. With `n` 0, none fails. */
void fail_allocation(int64_t n, bool persists);
bool allocation_failed(void);

/* An allocator for arenas that counts its blocks, so that a leak shows without a sanitizer too. */
extern const qd_allocator counting_allocator;
long blocks_held(void);

#endif
