/* Reads a body in a chosen way, and compares the outcomes. The fuzz targets use it too. */
#ifndef QD_TESTS_API_FORMATS_READING_H
#define QD_TESTS_API_FORMATS_READING_H

#include "api/formats/body.h"
#include "api/formats/write.h"

/* How a body is fed to the reader. With all members zero, the body comes in one piece with no declared size, is
 * buffered and not streamed, and has limits of 1 MiB. */
typedef struct delivery {
    size_t first; /* The size of the first piece, if not 0. */
    size_t later; /* The size of each later piece, if not 0. */
    size_t misalignment;
    bool declared;
    bool streamed;
    bool declared_gzip;
    qd_limits limits;
} delivery;

typedef struct outcome {
    qd_error error;
    qd_body body; /* Streamed tensors have been given the data that the sink got. */
    bool was_streamed;
    size_t bytes_fed;
} outcome;

/* Aborts if the reader breaks its promises to the sink. */
outcome read_body(qd_arena *arena, qd_bytes bytes, delivery how);

bool same_tensor(const qd_tensor *a, const qd_tensor *b);
bool same_body(const qd_body *a, const qd_body *b);
bool same_outcome(const outcome *a, const outcome *b);

qd_bytes join_pieces(qd_arena *arena, qd_pieces pieces);

/* Aborts as assert does, even in a build with NDEBUG. */
#define REQUIRE(condition) ((condition) ? (void)0 : fail_requirement(#condition, __FILE__, __LINE__))
_Noreturn void fail_requirement(const char *condition, const char *file, int line);

#endif
