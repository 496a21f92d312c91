/* Reads a model's config.json, and writes it again with a quantization_config. */
#ifndef QD_API_EXPORTS_COMPRESSED_TENSORS_CONFIG_H
#define QD_API_EXPORTS_COMPRESSED_TENSORS_CONFIG_H

#include "api/route.h"

/* What the config tells the export. All is zero if the caller sent none. */
typedef struct qd_model_config {
    size_t vocab_size;
    bool may_tie_head;
    bool is_encoder_decoder;
    bool is_float16;
} qd_model_config;

/* Fails if `body` is not a JSON object, or is the config of a model that is already quantized. */
qd_status qd_read_model_config(qd_arena *arena, const qd_body *body, qd_model_config *out, qd_error *err);

/* Answers with the members of the call's body, each value's text unchanged, and then `quantization_config`. */
qd_status qd_send_merged_config(qd_call *call, const qd_value *quantization_config, qd_error *err);

#endif
