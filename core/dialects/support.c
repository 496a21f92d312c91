#include "core/dialects/support.h"

#include "core/convert.h"

qd_status qd_terms_new(qd_arena *arena, size_t groups, qd_terms *out, qd_error *err)
{
    float **arrays[] = {&out->input_low, &out->input_high, &out->origin, &out->factor, &out->before,
                        &out->after,     &out->zero,       &out->step,   &out->base};
    float *room = QD_TRY_NEW(qd_arena_alloc(arena, groups, QD_COUNT(arrays) * sizeof(float), err));
    for (size_t i = 0; i < QD_COUNT(arrays); i++)
        *arrays[i] = room + i * groups;
    return QD_OK;
}

qd_status qd_single_float(qd_arena *arena, const qd_shape *shape, float value, qd_tensor *out, qd_error *err)
{
    *out = (qd_tensor){QD_F32, *shape, QD_TRY_NEW(qd_arena_copy(arena, &value, 1, sizeof value, err))};
    return QD_OK;
}

qd_status qd_read_single(const qd_context *context, const qd_tensor *tensor, const char *field, float *out,
                         qd_error *err)
{
    if (qd_tensor_count(tensor) != 1)
        return qd_fail(err, QD_INVALID, field, "has the shape %s; send one number", qd_shape_text(&tensor->shape).text);
    *out = *(const float *)tensor->data;
    return qd_tensor_check_finite(context, tensor, field, err);
}
