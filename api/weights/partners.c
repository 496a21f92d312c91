#include "api/weights/partners.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "api/formats/text/text.h"
#include "core/schemes/block_scales.h"

static const char *const fused_layers[][QD_MOST_PARTNERS] = {
    {"q_proj", "k_proj", "v_proj"},
    {"query", "key", "value"},
    {"wq", "wk", "wv"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
    {"wq_a", "wkv"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_b", "in_proj_a"},
};

/* Whether `name` is "LAYER.weight" or "PARENT.LAYER.weight". If so, `*parent` gets the length of all before LAYER. */
static bool is_layer(const char *name, const char *layer, int *parent)
{
    const size_t length = strlen(name), tail = strlen(layer) + strlen(".weight");
    if (length < tail || (length > tail && name[length - tail - 1] != '.'))
        return false;
    *parent = (int)(length - tail);
    return strncmp(name + *parent, layer, strlen(layer)) == 0 && strcmp(name + *parent + strlen(layer), ".weight") == 0;
}

void qd_name_partners(const char *name, qd_partner_names *out)
{
    out->count = 1;
    out->own = 0;
    snprintf(out->names[0], sizeof out->names[0], "%s", name);
    for (size_t set = 0; set < QD_COUNT(fused_layers); set++) {
        const char *const *layers = fused_layers[set];
        for (size_t own = 0; own < QD_MOST_PARTNERS && layers[own]; own++) {
            int parent = 0;
            if (!is_layer(name, layers[own], &parent))
                continue;
            out->own = own;
            for (out->count = 0; out->count < QD_MOST_PARTNERS && layers[out->count]; out->count++)
                snprintf(out->names[out->count], sizeof out->names[0], "%.*s%s.weight", parent, name,
                         layers[out->count]);
            return;
        }
    }
}

typedef struct listed_weight {
    const char *name; /* It comes first, for qd_compare_names. */
    size_t index;
} listed_weight;

typedef struct partner_search {
    qd_arena *arena;
    const char *session;
    qd_weight *weights;
    listed_weight *by_name;
    size_t count;
    qd_partners **found;
} partner_search;

static bool needs_global_scale(const qd_weight *weight)
{
    return !weight->kept && qd_format_lacks_global_scale(&weight->format);
}

static qd_status add_stored_partner(qd_txn *txn, const partner_search *search, const char *name, qd_partners *partners,
                                    qd_error *err)
{
    qd_record record;
    qd_weight stored;
    const qd_status status =
        qd_store_get_record(txn, search->arena, QD_RECORD_WEIGHT, search->session, name, false, &record, err);
    /* A record that cannot be read is no reason to refuse another weight. An export will name it. */
    if (status == QD_OK && qd_weight_decode(&record, &stored, err) == QD_OK)
        partners->stored_amax = fmaxf(partners->stored_amax, stored.amax);
    return status == QD_NOT_FOUND ? QD_OK : status;
}

static qd_status gather_partners(qd_txn *txn, void *state, qd_error *err)
{
    const partner_search *search = state;
    for (size_t i = 0; i < search->count; i++) {
        if (search->found[i] || !needs_global_scale(&search->weights[i]))
            continue;
        qd_partners *partners = QD_TRY_NEW(qd_arena_zeroed(search->arena, 1, sizeof *partners, err));
        qd_partner_names all;
        qd_name_partners(search->weights[i].name, &all);
        for (size_t k = 0; k < all.count; k++) {
            const listed_weight *sent = bsearch(&(const char *){all.names[k]}, search->by_name, search->count,
                                                sizeof *search->by_name, qd_compare_names);
            if (!sent) {
                QD_TRY(add_stored_partner(txn, search, all.names[k], partners, err));
            } else if (needs_global_scale(&search->weights[sent->index])) {
                search->found[sent->index] = partners;
                partners->weights[partners->count++] = &search->weights[sent->index];
            }
        }
    }
    return QD_OK;
}

qd_status qd_find_partners(qd_call *call, const char *session, qd_weight *weights, size_t count, qd_partners ***out,
                           qd_error *err)
{
    qd_arena *arena = call->context.arena;
    *out = QD_TRY_NEW(qd_arena_zeroed(arena, count, sizeof(qd_partners *), err));
    bool is_needed = false;
    for (size_t i = 0; i < count; i++)
        is_needed |= needs_global_scale(&weights[i]);
    if (!is_needed)
        return QD_OK;
    listed_weight *by_name = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *by_name, err));
    for (size_t i = 0; i < count; i++)
        by_name[i] = (listed_weight){weights[i].name, i};
    qsort(by_name, count, sizeof *by_name, qd_compare_names);
    partner_search search = {arena, session, weights, by_name, count, *out};
    return qd_store_read(call->service->store, gather_partners, &search, err);
}

bool qd_note_partner_measured(qd_partners *partners)
{
    if (++partners->measured < partners->count)
        return false;
    float amax = partners->stored_amax;
    for (size_t i = 0; i < partners->count; i++)
        amax = fmaxf(amax, partners->weights[i]->amax);
    /* Partners may have been sent in different types, so one of them decides how the scale is rounded. */
    const float global_scale = qd_global_scale_for(&partners->weights[0]->format, amax);
    for (size_t i = 0; i < partners->count; i++)
        partners->weights[i]->format.blocks.global_scale = global_scale;
    return true;
}
