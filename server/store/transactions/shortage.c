#include "server/store/transactions/shortage.h"

#include "api/clock.h"

enum {
    SHORTAGE_MS = 60000,
    ENOUGH_BYTES = 8 << 20, /* This is twice what an upload writes in one transaction. */
};

void qd_note_refusal(qd_shortage *shortage, qd_limit limit, int64_t bytes)
{
    if (limit == QD_LIMIT_DISK) {
        shortage->disk_room = 0;
        shortage->disk_until_ms = qd_steady_ms() + SHORTAGE_MS;
    } else if (limit == QD_LIMIT_BYTES) {
        shortage->refused_bytes = bytes;
        shortage->quota_until_ms = qd_steady_ms() + SHORTAGE_MS;
    }
}

bool qd_lacks_room(const qd_shortage *shortage, int64_t quota_room)
{
    const int64_t now_ms = qd_steady_ms();
    if (now_ms < shortage->disk_until_ms && shortage->disk_room < ENOUGH_BYTES)
        return true;
    return now_ms < shortage->quota_until_ms && (quota_room < ENOUGH_BYTES || quota_room < shortage->refused_bytes);
}

void qd_forget_shortage(qd_shortage *shortage)
{
    shortage->disk_until_ms = 0;
    shortage->quota_until_ms = 0;
}
