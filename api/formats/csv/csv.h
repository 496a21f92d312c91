/* Reads numbers from CSV, whether commas, semicolons, tabs or spaces separate them. docs/formats.md has the rules. */
#ifndef QD_API_FORMATS_CSV_CSV_H
#define QD_API_FORMATS_CSV_CSV_H

#include "core/tensor.h"

/* Gives a matrix, or a vector if there is only one row or column. The elements are QD_F32, except that a file of
 * integers, some too large for a float32 to hold exactly, gives QD_F64 so that 32-bit codes are not rounded. */
qd_status qd_csv_read(qd_arena *arena, qd_bytes text, qd_tensor *out, qd_error *err);

#endif
