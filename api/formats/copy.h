/* Copies pieces into a buffer that is too large for the CPU's caches. */
#ifndef QD_API_FORMATS_COPY_H
#define QD_API_FORMATS_COPY_H

#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Copies as memcpy does, but with stores that bypass the caches. For a small piece memcpy uses ordinary stores, which
 * first fetch each cache line of `to` from memory: wasted work when the whole buffer will not stay cached. */
static inline void qd_copy_past_caches(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t done = 0;
#ifdef __SSE2__
    enum { LINE = 64 };
    const size_t head = -(uintptr_t)to % LINE;
    if (size >= head + LINE) {
        memcpy(to, from, head);
        for (done = head; done + LINE <= size; done += LINE)
            for (size_t at = done; at < done + LINE; at += sizeof(__m128i))
                _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
        _mm_sfence();
    }
#endif
    memcpy(to + done, from + done, size - done);
}

#endif
