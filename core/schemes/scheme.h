/* What quantd's own code derives from a scheme. The scheme must have passed qd_scheme_check. */
#ifndef QD_CORE_SCHEMES_SCHEME_H
#define QD_CORE_SCHEMES_SCHEME_H

#include "core/plan.h"
#include "core/schemes/dtype.h"

extern const char *const qd_convention_names[]; /* Indexed by qd_convention, and ended by NULL. */
extern const size_t qd_convention_count;

/* Whether it is one of the conventions that the block-scaled dtypes follow. */
static inline bool qd_is_block_convention(qd_convention convention)
{
    return convention == QD_COMPRESSED_TENSORS || convention == QD_MODELOPT || convention == QD_TORCHAO;
}

/* qd_scheme_check for work that needs a scale, so the `binary` dtype is refused too. */
qd_status qd_scheme_check_scaled(const qd_scheme *scheme, qd_error *err);

/* The part of a plan that does not depend on the data: the lowest and highest code, the rounding and the element. */
qd_plan qd_scheme_codes(const qd_scheme *scheme);

/* Whether negative data is refused. */
bool qd_scheme_refuses_negatives(const qd_scheme *scheme);

static inline qd_status qd_scheme_layout(const qd_scheme *scheme, const qd_shape *shape, qd_layout *out, qd_error *err)
{
    return qd_layout_init(shape, scheme->axis_count, scheme->axes, scheme->block_size, out, err);
}

#endif
