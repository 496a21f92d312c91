#include "server/store/drivers/checksums.h"

#include <endian.h>
#include <xxhash.h>

/* Where the library has this header, it picks the widest vector instructions of the CPU. The results are the same. */
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>

/* Those functions of xxHash 0.8.1 leave the upper halves of the vector registers in use, which halves the speed of the
 * SSE loops that run after them. */
static void clear_vector_state(void)
{
    if (__builtin_cpu_supports("avx"))
        __asm__ volatile("vzeroupper");
}
#else
static void clear_vector_state(void)
{
}
#endif

/* Each piece is hashed with the hash of the pieces before it as its seed. */
static uint64_t add_bytes(uint64_t hash, qd_bytes bytes)
{
    const uint64_t result = XXH3_64bits_withSeed(bytes.data, bytes.size, hash);
    clear_vector_state();
    return result;
}

static uint64_t add_number(uint64_t hash, int64_t number)
{
    const uint64_t little_endian = htole64((uint64_t)number);
    return XXH3_64bits_withSeed(&little_endian, sizeof little_endian, hash);
}

int64_t qd_chunk_checksum(int64_t blob, int64_t number, qd_bytes bytes)
{
    return (int64_t)add_bytes(add_number(add_number(0, blob), number), bytes);
}

int64_t qd_record_checksum(qd_record_identity record, qd_bytes part)
{
    const uint64_t hash = add_number(add_number(add_number(0, record.session), record.kind), record.blob);
    return (int64_t)add_bytes(add_bytes(hash, record.name), part);
}

int64_t qd_receipt_checksum(const qd_receipt_row *receipt)
{
    uint64_t hash = add_number(add_number(0, receipt->session), receipt->status);
    const qd_bytes parts[] = {receipt->key, receipt->content_type, receipt->fingerprint, receipt->body};
    for (size_t i = 0; i < QD_COUNT(parts); i++)
        hash = add_bytes(hash, parts[i]);
    return (int64_t)hash;
}
