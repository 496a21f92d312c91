/* jansson mishandles a failed allocation: its lexer drops bytes in silence, or reports a syntax error. So the allocator
 * here never returns NULL to jansson, and leaves the parse by longjmp instead. Nothing leaks, because all of the
 * parse's memory belongs to an arena. */
#include "api/formats/json/json_scan.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>

typedef struct parse {
    qd_arena *arena;
    qd_error *err;
    jmp_buf out_of_memory;
} parse;

/* The parse that this thread is running, if any. jansson passes its allocator no argument that could point to it. */
static _Thread_local parse *current;

static void *allocate(size_t size)
{
    if (!current)
        return malloc(size);
    void *memory = qd_arena_alloc(current->arena, size, 1, current->err);
    if (!memory)
        longjmp(current->out_of_memory, 1);
    return memory;
}

static void release(void *memory)
{
    if (!current)
        free(memory);
}

static void install_allocator(void)
{
    json_set_alloc_funcs(allocate, release);
    json_object_seed(0);
}

qd_status qd_json_parse(qd_arena *scratch, qd_bytes text, size_t flags, const json_t **out, qd_error *err)
{
    static pthread_once_t installed = PTHREAD_ONCE_INIT;
    pthread_once(&installed, install_allocator);

    parse running = {.arena = scratch, .err = err};
    if (setjmp(running.out_of_memory) != 0) {
        current = NULL;
        return qd_failure(err);
    }
    current = &running;
    *out = json_loadb((const char *)text.data, text.size, flags, NULL);
    current = NULL;
    return QD_OK;
}
