/* Chooses a reply's format, and encodes it. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "api/call/exchange.h"

static const char *const format_names[] = {"json", "npy", "safetensors", NULL};
static const char *const media_types[] = {"application/json", "application/x-npy", "application/x-safetensors"};

const qd_field qd_common_fields[] = {
    {.name = "format",
     .type = QD_FIELD_CHOICE,
     .choices = format_names,
     .help = "The format of a reply that has tensors. By default it follows Accept, or else the body."},
    {0},
};

/* Reads the weight of one media type in an Accept header, such as the 0.5 of ";q=0.5". It is 1 if none comes before the
 * next comma. */
static double read_quality(const char *parameters)
{
    const char *found = strstr(parameters, "q=");
    return found && found < parameters + strcspn(parameters, ",") ? strtod(found + 2, NULL) : 1;
}

qd_reply_format qd_read_accept(const char *accept)
{
    qd_reply_format best = QD_REPLY_ANY;
    double best_quality = 0;
    while (accept && *accept) {
        accept += strspn(accept, ", \t");
        const size_t length = strcspn(accept, ",; \t");
        for (size_t i = 0; i < QD_COUNT(media_types); i++) {
            if (length != strlen(media_types[i]) || strncasecmp(accept, media_types[i], length) != 0)
                continue;
            const double quality = read_quality(accept + length);
            if (quality > best_quality) {
                best = (qd_reply_format)i;
                best_quality = quality;
            }
        }
        accept += strcspn(accept, ",");
    }
    return best;
}

bool qd_call_wants_binary(const qd_call *call)
{
    const int64_t asked = qd_exchange_of(call)->format.value;
    if (asked != QD_REPLY_ANY)
        return asked != QD_REPLY_JSON;
    const qd_body_format sent = call->body.format;
    return sent == QD_BODY_NPY || sent == QD_BODY_NPZ || sent == QD_BODY_SAFETENSORS;
}

static const qd_tensor *first_tensor(const qd_value *reply)
{
    for (const qd_value *member = reply->as.children.first; member; member = member->next) {
        if (member->kind == QD_VALUE_TENSOR)
            return member->as.tensor;
    }
    return NULL;
}

static qd_reply_format choose_format(const qd_exchange *exchange)
{
    const qd_call *call = &exchange->call;
    if (!(call->route->flags & QD_ROUTE_TENSORS) || !qd_call_wants_binary(call) || !first_tensor(call->reply))
        return QD_REPLY_JSON;
    if (exchange->format.value != QD_REPLY_ANY)
        return (qd_reply_format)exchange->format.value;

    /* A reply with a second tensor or a report needs safetensors, since an .npy file holds one tensor and nothing
     * else. */
    size_t results = 0;
    for (const qd_value *member = call->reply->as.children.first; member; member = member->next)
        results += member->kind == QD_VALUE_TENSOR || member->kind == QD_VALUE_OBJECT;
    return results == 1 ? QD_REPLY_NPY : QD_REPLY_SAFETENSORS;
}

qd_status qd_call_restart_reply(qd_call *call, qd_error *err)
{
    qd_exchange_of(call)->response.content_type = NULL;
    call->reply = qd_value_new_root(call->context.arena, err);
    return call->reply ? QD_OK : qd_failure(err);
}

qd_status qd_call_encode_as(qd_call *call, qd_reply_format format, qd_error *err)
{
    qd_response *response = &qd_exchange_of(call)->response;
    QD_TRY(qd_value_check(call->reply, err));
    if (format == QD_REPLY_NPY)
        QD_TRY(qd_write_npy(call->context.arena, first_tensor(call->reply), &response->pieces, err));
    else if (format == QD_REPLY_SAFETENSORS)
        QD_TRY(qd_write_safetensors(&call->context, call->reply, &response->pieces, err));
    else
        QD_TRY(qd_write_json(&call->context, call->reply, &response->pieces, err));
    response->content_type = media_types[format];
    return QD_OK;
}

qd_status qd_call_encode_reply(qd_call *call, qd_error *err)
{
    if (qd_exchange_of(call)->response.content_type)
        return QD_OK;
    const qd_reply_format format = choose_format(qd_exchange_of(call));
    if (format == QD_REPLY_SAFETENSORS)
        qd_put_text(call->reply, QD_METADATA_MARK, "1");
    return qd_call_encode_as(call, format, err);
}

qd_status qd_call_binary_header(qd_call *call, qd_binary_header *out, qd_error *err)
{
    const qd_reply_format format = choose_format(qd_exchange_of(call));
    *out = (qd_binary_header){.content_type = media_types[format], .main_only = format == QD_REPLY_NPY};
    qd_put_text(call->reply, QD_METADATA_MARK, "1");
    QD_TRY(qd_value_check(call->reply, err));
    if (!out->main_only)
        return qd_write_safetensors_header(&call->context, call->reply, &out->bytes, err);

    qd_pieces pieces;
    QD_TRY(qd_write_npy(call->context.arena, first_tensor(call->reply), &pieces, err));
    out->bytes = pieces.items[0];
    return QD_OK;
}

qd_status qd_call_send_bytes(qd_call *call, const char *content_type, qd_bytes bytes, qd_error *err)
{
    qd_response *response = &qd_exchange_of(call)->response;
    response->content_type = content_type;
    response->pieces = (qd_pieces){qd_arena_copy(call->context.arena, &bytes, 1, sizeof bytes, err), 1};
    return response->pieces.items ? QD_OK : qd_failure(err);
}

void qd_call_stream(qd_call *call, const char *content_type, qd_stream stream)
{
    qd_response *response = &qd_exchange_of(call)->response;
    response->content_type = content_type;
    response->stream = stream;
}

qd_status qd_call_add_header(qd_call *call, const char *name, const char *value, qd_error *err)
{
    const char *copy = QD_TRY_NEW(qd_arena_text(call->context.arena, value, strlen(value), err));
    qd_response_add_header(&qd_exchange_of(call)->response, name, copy);
    return QD_OK;
}
