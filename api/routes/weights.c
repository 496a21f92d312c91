/* The routes that read, list and delete a session's weights. */
#include "api/params/scheme_args.h"
#include "api/routes/routes.h"
#include "api/weights/stream.h"

/* A binary reply of at least this many bytes is streamed from the store, and never built in memory. */
enum { STREAMED_FROM = 1 << 20 };

typedef struct weight_args {
    qd_text_arg session; /* It comes first, for qd_handle_write. */
    qd_text_arg name;
    qd_bool_arg quantized;
} weight_args;

/* The tensors of a reply, in order. */
typedef struct weight_reply {
    qd_weight_source source;
    size_t count;
    qd_stream_part parts[4];
    qd_tensor tensors[4];
    size_t size;
} weight_reply;

static void add_view(weight_reply *reply, qd_weight_view view)
{
    const qd_tensor tensor = qd_view_tensor(&reply->source.weight, view);
    reply->tensors[reply->count] = tensor;
    reply->parts[reply->count++] = (qd_stream_part){&reply->source, view, .size = qd_tensor_size(&tensor)};
    reply->size += qd_tensor_size(&tensor);
}

static void choose_views(weight_reply *reply, bool quantized)
{
    const qd_weight *weight = &reply->source.weight;
    if (weight->kept) {
        /* Unless `quantized` asks for the tensor as it is stored, narrow floats are widened to float32, because .npy
         * has no type for most of them. Integers and float64 are always sent unchanged, because float32 would lose
         * digits. */
        const bool widens = qd_element_is_float(weight->element) && weight->element != QD_F64;
        add_view(reply, widens && !quantized ? QD_VIEW_FLOATS : QD_VIEW_CODES);
    } else if (quantized) {
        add_view(reply, QD_VIEW_CODES);
        add_view(reply, QD_VIEW_SCALES);
        add_view(reply, QD_VIEW_ZERO_POINTS);
        if (qd_dtype_has_global_scale(weight->format.scheme.dtype))
            add_view(reply, QD_VIEW_GLOBAL_SCALE);
    } else {
        add_view(reply, QD_VIEW_FLOATS);
    }
}

static void put_views(qd_value *object, const weight_reply *reply, bool quantized)
{
    const qd_weight *weight = &reply->source.weight;
    const qd_tensor *tensors = reply->tensors;
    if (!quantized) {
        qd_put_tensor(object, "output", &tensors[0]);
    } else if (weight->kept) {
        qd_put_tensor(object, "values", &tensors[0]);
        qd_put_bool(object, "kept", true);
    } else {
        qd_put_quantized(
            object, &(qd_quantized){weight->format.scheme, weight->shape, false, tensors[0], tensors[1], tensors[2]},
            &weight->format.blocks, &tensors[3]);
        if (weight->signed_scales)
            qd_put_bool(object, "signed_scales", true);
    }
}

static qd_status read_views(const qd_call *call, weight_reply *reply, qd_error *err)
{
    qd_cursor *cursor = NULL;
    for (size_t i = 0; i < reply->count; i++) {
        const qd_stream_part *part = &reply->parts[i];
        void *data = QD_TRY_NEW(qd_arena_alloc(call->context.arena, part->size, 1, err));
        reply->tensors[i].data = data;
        QD_TRY(qd_cursor_open(&call->context, part->source, part->view, &cursor, err));
        QD_TRY(qd_cursor_read(cursor, part->size, data, err));
    }
    return QD_OK;
}

static qd_status handle_get(qd_call *call, const void *arguments, qd_error *err)
{
    const weight_args *args = arguments;
    weight_reply *reply = QD_TRY_NEW(qd_arena_zeroed(call->context.arena, 1, sizeof(*reply), err));
    QD_TRY(qd_weight_open(call->context.arena, call->service->store, args->session.value, args->name.value, true,
                          &reply->source, err));
    choose_views(reply, args->quantized.value);

    if (qd_call_wants_binary(call) && reply->size >= STREAMED_FROM) {
        put_views(call->reply, reply, args->quantized.value);
        qd_binary_header header;
        QD_TRY(qd_call_binary_header(call, &header, err));
        return qd_stream_weights(call, header.content_type, header.bytes, reply->parts,
                                 header.main_only ? 1 : reply->count, err);
    }
    const size_t most = qd_max_json_weight(&call->service->limits);
    const qd_shape *shape = &reply->source.weight.shape;
    if (!qd_call_wants_binary(call) && qd_shape_count(shape) > most)
        return qd_fail(err, QD_TOO_LARGE, "format",
                       "the weight is %s, and a JSON reply holds at most %zu numbers; ask with ?format=npy or "
                       "?format=safetensors, which have no limit",
                       qd_shape_text(shape).text, most);
    QD_TRY(read_views(call, reply, err));
    put_views(call->reply, reply, args->quantized.value);
    return QD_OK;
}

static qd_status list_weights(qd_txn *txn, void *state, qd_error *err)
{
    qd_call *call = state;
    const char *session = ((const weight_args *)call->args)->session.value;
    qd_record *records;
    size_t count;
    QD_TRY(qd_store_use_session(txn, session, err));
    QD_TRY(qd_store_list_records(txn, call->context.arena, QD_RECORD_WEIGHT, session, false, &records, &count, err));
    qd_weight *weights;
    QD_TRY(qd_weight_decode_all(call->context.arena, records, count, &weights, err));
    qd_put_text(call->reply, "session", session);
    qd_put_weight_sizes(call->reply, weights, count);
    qd_value *members = qd_put_object(call->reply, "weights");
    for (size_t i = 0; i < count; i++)
        qd_put_weight(qd_put_object(members, weights[i].name), &weights[i]);
    return QD_OK;
}

static qd_status delete_weight(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    const weight_args *args = state;
    qd_put_text(call->reply, "session", session->id);
    qd_put_text(call->reply, "name", args->name.value);
    qd_put_bool(call->reply, "deleted", true);
    return qd_store_delete_record(txn, QD_RECORD_WEIGHT, session->id, args->name.value, err);
}

static const qd_field list_fields[] = {
    {QD_FIELD(weight_args, session, SESSION), .required = true, .help = "The session."},
    {0},
};

static const qd_field weight_fields[] = {
    {.type = QD_FIELD_GROUP, .fields = list_fields},
    {QD_FIELD(weight_args, name, NAME), .required = true, .help = "The weight's name."},
    {0},
};

static const qd_field get_fields[] = {
    {.type = QD_FIELD_GROUP, .fields = weight_fields},
    {QD_FIELD(weight_args, quantized, BOOL), .fallback = "false",
     .help = "Gives the codes, scales and scheme, as /quantize does, in place of the dequantized output."},
    {0},
};

const qd_route qd_weight_routes[] = {
    {.methods = QD_GET,
     .path = "/sessions/{session}/weights",
     .access = QD_READS_SESSION,
     .summary = "List the weights, with their sizes and reports",
     .fields = list_fields,
     .args_size = sizeof(weight_args),
     .handle = qd_handle_read,
     .variant = &(const qd_store_work){list_weights}},
    {.methods = QD_GET,
     .path = "/sessions/{session}/weights/{name}",
     .access = QD_READS_SESSION,
     .summary = "Read a weight, dequantized or as codes",
     .flags = QD_ROUTE_TENSORS | QD_ROUTE_ALWAYS_HEAVY,
     .fields = get_fields,
     .args_size = sizeof(weight_args),
     .handle = handle_get},
    {.methods = QD_DELETE,
     .path = "/sessions/{session}/weights/{name}",
     .access = QD_WRITES_SESSION,
     .summary = "Delete a weight",
     .fields = weight_fields,
     .args_size = sizeof(weight_args),
     .handle = qd_handle_write,
     .variant = &(const qd_write){.kind = QD_WRITE_REMOVING, .work = delete_weight}},
    {0},
};
