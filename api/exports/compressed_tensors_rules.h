/* Checks that a session's weights would load rightly as a compressed-tensors checkpoint. */
#ifndef QD_API_EXPORTS_COMPRESSED_TENSORS_RULES_H
#define QD_API_EXPORTS_COMPRESSED_TENSORS_RULES_H

#include "api/exports/compressed_tensors_config.h"
#include "api/exports/compressed_tensors_names.h"

/* Gives the scheme that all the quantized weights have. If the checkpoint might not load rightly, it fails with
 * QD_CONFLICT, naming every cause and how to send the checkpoint instead. */
qd_status qd_checkpoint_check(const qd_call *call, const qd_checkpoint *checkpoint, const qd_model_config *config,
                              bool per_token, qd_scheme *out, qd_error *err);

#endif
