/* Copying into a buffer that is too large for the caches. */
#ifndef QD_API_FORMATS_COPY_H
#define QD_API_FORMATS_COPY_H

#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* As memcpy. But that reads each line of `to` before it writes it, not knowing that the piece is part of much more. */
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
