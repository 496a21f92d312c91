/* Tables of numbers: CSV and its relatives. docs/formats.md has the rules. */
#ifndef QD_API_FORMATS_CSV_CSV_H
#define QD_API_FORMATS_CSV_CSV_H

#include "core/tensor.h"

/* A matrix, or a vector for a lone row or column. It is QD_F32; but QD_F64 if it holds only integers, and some are too
 * long for that, since they may be 32-bit codes. */
qd_status qd_csv_read(qd_arena *arena, qd_bytes text, qd_tensor *out, qd_error *err);

#endif
