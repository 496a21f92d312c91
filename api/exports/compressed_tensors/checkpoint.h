/* Exports a session's weights as a compressed-tensors checkpoint, which transformers loads. */
#ifndef QD_API_EXPORTS_COMPRESSED_TENSORS_CHECKPOINT_H
#define QD_API_EXPORTS_COMPRESSED_TENSORS_CHECKPOINT_H

#include "api/weights/stream.h"

/* A tensor of one number that comes from a calibrator, such as a layer's `input_scale`. */
typedef struct qd_calibrated_scale {
    const char *name;
    qd_element element;
    float value;
} qd_calibrated_scale;

typedef struct qd_checkpoint {
    qd_call *call;
    const char *session;
    qd_input_mode input_mode; /* For the weights that were stored without one. */
    bool has_kv_cache;
    bool is_vllm_only;  /* The caller accepts a checkpoint that transformers would load wrongly. */
    qd_weight *weights; /* In the order of their names' bytes. */
    size_t count;
    bool has_blocks; /* Some name has a block number, like the 0 of "layers.0.fc.weight", as in every whole model. */

    /* What the model's config.json says. All is zero if the caller sent none. */
    size_t vocab_size;
    bool may_tie_head;
    bool is_encoder_decoder;
    bool is_float16;

    /* What qd_checkpoint_check finds. */
    /* The shape of a bias shows that layers with the names of GPT-2's Conv1D are Linear here, as in StarCoder. */
    bool conv1d_names_are_linear;
    const char **faults;           /* For each weight, why it cannot be exported as it is stored, or NULL. */
    const qd_weight *first;        /* The first quantized weight with no fault. */
    const qd_weight *first_expert; /* The same among the experts, or NULL. */

    /* What qd_find_calibrated_scales finds. */
    qd_calibrated_scale *scales;
    size_t scale_count;
} qd_checkpoint;

/* Reads the config.json in the call's body. Fails if that is not a JSON object, or if its model is already quantized.
 */
qd_status qd_read_model_config(qd_checkpoint *checkpoint, qd_error *err);

/* If the checkpoint might not load rightly, this fails with QD_CONFLICT. */
qd_status qd_checkpoint_check(qd_checkpoint *checkpoint, qd_error *err);

/* The last step of that check, for what no `exclude` can cure: schemes that do not suit the inputs' mode, each other or
 * the loader. */
qd_status qd_check_schemes_agree(const qd_checkpoint *checkpoint, qd_error *err);

/* Derives the scales of static inputs and of the KV cache from the session's calibrators. QD_CONFLICT if one is
 * missing. */
qd_status qd_find_calibrated_scales(qd_checkpoint *checkpoint, qd_error *err);

/* Finds a weight with no fault whose scales would be harmed by being rounded to float16, by the export or by the
 * loader. `*out` is NULL if there is none. */
qd_status qd_find_harmed_weight(const qd_checkpoint *checkpoint, const qd_weight **out, qd_error *err);

/* Fails if any weight has a fault, or `harmed` is not NULL. The error names as many causes as fit, and says how to send
 * the checkpoint instead. */
qd_status qd_refuse_faults(const qd_checkpoint *checkpoint, const qd_weight *harmed, qd_error *err);

/* These answer the call for a checkpoint that has passed the check. The config file holds only `quantization_config`.
 * With `merges`, the members of the config.json that was sent come before that, with each value's text unchanged. */
qd_status qd_send_model_file(const qd_checkpoint *checkpoint, qd_error *err);
qd_status qd_send_config_file(const qd_checkpoint *checkpoint, bool merges, qd_error *err);

/* Appends to the array `ignore` the names and `re:` patterns of the layers that the loader must leave in float. */
qd_status qd_put_ignored(qd_arena *arena, qd_value *ignore, const qd_checkpoint *checkpoint, qd_error *err);

/* Appends a pattern for the module that the first `length` bytes of `name` spell, under any of the names that the
 * loader may give it. `*tail` gets the start of the part of the name that all of those have. */
qd_status qd_append_module_pattern(qd_buffer *pattern, const char *name, size_t length, size_t *tail, qd_error *err);

/* Appends text to a pattern so that it matches only itself. */
qd_status qd_append_escaped(qd_buffer *pattern, const char *text, size_t length, qd_error *err);

/* Adds `format`, `config_groups` and any `kv_cache_scheme` to the config. `*count` gets the number of groups. */
qd_status qd_put_config_groups(qd_arena *arena, qd_value *config, const qd_checkpoint *checkpoint, size_t *count,
                               qd_error *err);

/* Whether a loader treats two quantized weights alike, so that they belong to one config group. */
bool qd_load_alike(const qd_checkpoint *checkpoint, const qd_weight *a, const qd_weight *b);

static inline qd_input_mode qd_input_mode_of(const qd_checkpoint *checkpoint, const qd_weight *weight)
{
    return weight->has_input_mode ? weight->input_mode : checkpoint->input_mode;
}

/* Whether the file holds the weight's codes packed in 32-bit words. */
static inline bool qd_is_packed_in_words(const qd_checkpoint *checkpoint, const qd_weight *weight)
{
    return weight->format.scheme.dtype.kind == QD_DTYPE_INT && qd_input_mode_of(checkpoint, weight) == QD_INPUT_FLOAT;
}

static inline bool qd_has_one_scale(const qd_weight *weight)
{
    const qd_quant_format *format = &weight->format;
    return format->scheme.axis_count == 0 && format->scheme.block_size == 0 && !qd_format_has_tiles(format);
}

/* The file's global scale is one to divide by, as under the convention compressed_tensors. */
static inline float qd_exported_global_scale(const qd_weight *weight)
{
    const float scale = weight->format.blocks.global_scale;
    return weight->format.scheme.convention == QD_COMPRESSED_TENSORS ? scale : 1 / scale;
}

/* The type of a weight's scales in the file. Without a scale_dtype it is what the loader expects: float16 or bfloat16
 * for a weight that was sent in that type, and float32 for any other. */
static inline qd_element qd_exported_scale_element(const qd_weight *weight)
{
    return weight->has_scale_dtype ? weight->format.scale_element : qd_scale_element_for(weight->element);
}

/* Gives the bits of a scale rounded to float16 or bfloat16. It never gives 0. */
uint16_t qd_narrow_scale(float scale, qd_element element);

/* For a matrix named "MODULE.weight", the length of "MODULE". For any other tensor, 0. */
size_t qd_module_length(const qd_weight *weight);

/* For such a matrix, the last part of its module's name and what follows: "q_proj.weight". */
const char *qd_layer_name(const qd_weight *weight);

/* The weight whose name is the first `length` bytes of `prefix` and then `suffix`, or NULL. */
const qd_weight *qd_checkpoint_find(const qd_checkpoint *checkpoint, const char *prefix, size_t length,
                                    const char *suffix);

/* Whether `name` matches one of `globs`, which have commas between them. */
bool qd_matches_any(const char *globs, const char *name);

/* Points to the first number between two dots in `name`, such as the 0 of "layers.0.fc.weight", or is NULL. */
const char *qd_block_number(const char *name);

/* Whether the name is that of the layer that chooses among experts. */
bool qd_is_router(const char *name);

/* Whether it is a matrix of one numbered expert. transformers joins these into one tensor as it loads, and in a
 * quantized checkpoint it cannot load one that was left in float. */
bool qd_is_expert(const qd_weight *weight);

#endif
