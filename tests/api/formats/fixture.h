/* An arena and an error for each test, and ways to make bodies. */
#ifndef QD_TESTS_API_FORMATS_FIXTURE_H
#define QD_TESTS_API_FORMATS_FIXTURE_H

#include <criterion/criterion.h>
#include <string.h>

#include "tests/api/formats/reading.h"

extern qd_arena *arena;
extern qd_error err;

void open_arena(void);
void close_arena(void);

#define FORMAT_SUITE(name) TestSuite(name, .init = open_arena, .fini = close_arena)

qd_bytes bytes_of(const char *text); /* Copies `text` without its NUL, so a sanitizer sees a read past the end. */
qd_bytes joined(qd_bytes a, qd_bytes b);
qd_bytes npy_file(const char *descr, bool fortran_order, const char *shape, const void *data, size_t size);
qd_bytes safetensors_file(const char *header, const void *data, size_t size);
qd_bytes gzipped(qd_bytes bytes);

void expect_error(const qd_error *error, qd_status status, const char *words, const char *subject);
void expect_refusal(qd_bytes body, delivery how, qd_status status, const char *words);

/* Reads a body and returns its tensor. The test fails unless the body holds exactly one tensor. */
qd_tensor tensor_in(qd_bytes body);

/* Returns the tensor as the JSON writer prints it. */
const char *tensor_text(const qd_tensor *tensor);

#endif
