/* Partners are weights that vLLM fuses into one layer, such as the q_proj, k_proj and v_proj of one attention module.
 * They must have one scheme, and under nvfp4 one global scale, which comes from the largest magnitude among them all.
 */
#ifndef QD_API_WEIGHTS_PARTNERS_H
#define QD_API_WEIGHTS_PARTNERS_H

#include "api/route.h"
#include "api/weights/weight_record.h"

enum { QD_MOST_PARTNERS = 3 };

/* The names that a weight's partners would have, its own among them, in the order in which they are fused. */
typedef struct qd_partner_names {
    size_t count;
    size_t own;
    char names[QD_MOST_PARTNERS][QD_MAX_NAME_BYTES + 32];
} qd_partner_names;

void qd_name_partners(const char *name, qd_partner_names *out);

/* The weights of one upload that wait for the same global scale. */
typedef struct qd_partners {
    size_t count;
    qd_weight *weights[QD_MOST_PARTNERS];
    size_t measured;   /* How many of them have their `amax`. */
    float stored_amax; /* The largest magnitude of the partners that earlier calls stored. */
} qd_partners;

/* `*out` gets an entry for each weight: NULL if it needs no global scale, and otherwise its partners, which include it.
 */
qd_status qd_find_partners(qd_call *call, const char *session, qd_weight *weights, size_t count, qd_partners ***out,
                           qd_error *err);

/* Notes that one more of the partners has its `amax`. If that was the last, gives them all their global scale, and
 * returns true. */
bool qd_note_partner_measured(qd_partners *partners);

#endif
