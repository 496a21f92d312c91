/* What must hold for any input. Each check aborts if it does not. */
#ifndef QD_TESTS_FUZZ_PROPERTIES_H
#define QD_TESTS_FUZZ_PROPERTIES_H

#include "tests/api/formats/reading.h"

/* libFuzzer's entry point, which each target defines. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Runs `check` with an arena of its own, and returns what the entry point should. */
int fuzz_with_arena(const uint8_t *data, size_t size, void (*check)(const qd_context *context, qd_bytes input));

/* A refusal must have a client error's status, and must give a way out after a semicolon. */
void check_refusal(const qd_error *error);

/* A body must give the same outcome in one piece or many, and buffered or streamed. Returns that outcome. */
outcome check_any_delivery(qd_arena *arena, qd_bytes body);

/* A body's tensors come back unchanged through the .npy writer and the safetensors writer. */
void check_binary_round_trips(const qd_context *context, const qd_body *body);

/* A finite tensor of floats or doubles comes back unchanged through the JSON writer. */
void check_json_round_trip(const qd_context *context, const qd_tensor *tensor);

#endif
