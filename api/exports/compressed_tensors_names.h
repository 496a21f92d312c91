/* What the names and shapes in a checkpoint tell about its layers. */
#ifndef QD_API_EXPORTS_COMPRESSED_TENSORS_NAMES_H
#define QD_API_EXPORTS_COMPRESSED_TENSORS_NAMES_H

#include "api/weights/weight_record.h"

/* A session's weights, in the order of their names' bytes. */
typedef struct qd_checkpoint {
    const char *session;
    const qd_weight *weights;
    size_t count;
    bool has_blocks; /* Some tensor is in a numbered block, as in every whole model. */
} qd_checkpoint;

/* For a matrix named "MODULE.weight", the length of "MODULE". For any other tensor, 0. */
size_t qd_module_length(const qd_weight *weight);

/* For such a matrix, the last part of its module's name and what follows: "q_proj.weight". */
const char *qd_layer_name(const qd_weight *weight);

/* The weight whose name is the first `length` bytes of `prefix` and then `suffix`, or NULL. */
const qd_weight *qd_checkpoint_find(const qd_checkpoint *checkpoint, const char *prefix, size_t length,
                                    const char *suffix);

/* Whether `name` matches one of `globs`, which have commas between them. */
bool qd_matches_any(const char *globs, const char *name);

/* The first number between two dots in `name`, as in "layers.0.fc.weight", or NULL. */
const char *qd_block_number(const char *name);

/* Whether the name is that of the layer that chooses among experts. */
bool qd_is_router(const char *name);

#endif
