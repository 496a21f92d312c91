#include "api/formats/sniff.h"

#include <string.h>

#include "api/formats/binary/binary_file.h"
#include "api/formats/text/text.h"

typedef struct known_start {
    const char *start;
    const char *explanation;
} known_start;

#define PICKLE                                                                                                         \
    "is a pickle (from pickle.dump, joblib or an old torch.save), and a pickle is never run; save the tensors with "   \
    "safetensors or numpy.save"
#define CONVERT(name) "is " name ", which is not read; load it, and save the tensors with safetensors or numpy.save"

static const known_start binary_starts[] = {
    {"\x80\x02", PICKLE},
    {"\x80\x03", PICKLE},
    {"\x80\x04", PICKLE},
    {"\x80\x05", PICKLE},
    {"\x1F\x8B", "is gzip inside gzip; compress it once"},
    {"\x28\xB5\x2F\xFD", "is compressed with zstd, which is not read; send it as it was before, or with gzip"},
    {"\x89HDF", CONVERT("an HDF5 file")},
    {"GGUF", CONVERT("a GGUF model")},
};

#define WEB_PAGE "is a web page, as a failed download leaves; fetch the file again"

static const known_start text_starts[] = {
    {"version https://git-lfs", "is a Git LFS pointer, and not the file that it stands for; run `git lfs pull`"},
    {"<!DOCTYPE", WEB_PAGE},
    {"<!doctype", WEB_PAGE},
    {"<html", WEB_PAGE},
};

static qd_status refuse_if_known(qd_bytes bytes, const known_start *known, size_t count, qd_error *err)
{
    for (size_t i = 0; i < count; i++)
        if (qd_bytes_start_with(bytes, known[i].start))
            return qd_fail(err, QD_UNSUPPORTED, "body", "%s", known[i].explanation);
    return QD_OK;
}

/* Only bytes below 9, the tab, count as binary, because a CSV file's title may be in a legacy code page. So does a
 * start of two 0xFF bytes, which no title has, though a raw integer such as -1 does. */
static bool looks_binary(qd_bytes start)
{
    for (size_t i = 0; i < start.size; i++)
        if (start.data[i] < '\t')
            return true;
    return qd_bytes_start_with(start, "\xFF\xFF");
}

qd_container qd_sniff(qd_bytes start)
{
    /* safetensors starts with its header's length in 8 bytes, and the low bytes can equal another format's signature.
     * So safetensors is tested first, by the four high bytes, which are zero, and the brace that opens the header. */
    const bool has_brace = start.size > QD_SAFETENSORS_PREFIX && start.data[QD_SAFETENSORS_PREFIX] == '{';
    if (has_brace && qd_read_little_endian(start.data + 4, 4) == 0)
        return QD_CONTAINER_SAFETENSORS;
    if (qd_bytes_start_with(start, QD_NPY_MAGIC))
        return QD_CONTAINER_NPY;
    if (qd_bytes_start_with(start, "PK\3\4") || qd_bytes_start_with(start, "PK\5\6"))
        return QD_CONTAINER_ZIP;
    if (qd_bytes_start_with(start, "\x1F\x8B"))
        return QD_CONTAINER_GZIP;
    if (qd_has_utf16_mark(start) || !looks_binary(start))
        return QD_CONTAINER_TEXT;
    return has_brace ? QD_CONTAINER_SAFETENSORS : QD_CONTAINER_FOREIGN;
}

qd_status qd_refuse_binary(qd_bytes start, qd_error *err)
{
    QD_TRY(refuse_if_known(start, binary_starts, QD_COUNT(binary_starts), err));
    if (start.size <= QD_SAFETENSORS_PREFIX)
        return qd_fail(err, QD_UNREADABLE, "body", "is binary and truncated, at %zu bytes; " QD_SEND_IT_WHOLE,
                       start.size);
    return qd_fail(
        err, QD_UNSUPPORTED, "body",
        "is not JSON, CSV, .npy, .npz or safetensors; save numbers with numpy.save, save text as UTF-8 (UTF-16 needs "
        "a byte order mark), compress only with gzip, and " QD_SEND_IT_WHOLE);
}

qd_status qd_check_may_be_csv(qd_bytes text, qd_error *err)
{
    static const char part_header[] = "\nContent-Disposition:";
    if (qd_bytes_start_with(text, "--") &&
        memmem(text.data, qd_min_size(text.size, 512), part_header, sizeof part_header - 1))
        return qd_fail(err, QD_UNSUPPORTED, "body",
                       "is a multipart form; send the file itself as the body: curl -T FILE in place of -F, or data= "
                       "in place of files=");
    if (memchr(text.data, 0, text.size))
        return qd_refuse_binary(text, err);
    /* Text that starts with one of these is refused here, with the HTTP status 415. The CSV reader would refuse it with
     * 400, and a client may depend on the 415. */
    static const char *const wrapped[] = {"array(", "tensor(", "tf.Tensor(", "<tf.Tensor", "b'", "'{",
                                          "'[",     "\"{",     "\"[[",       "```",        NULL};
    if (qd_known_prefix(text, wrapped) > 0)
        return qd_fail(err, QD_UNSUPPORTED, "body",
                       "'%s' is printed or quoted data, not JSON or CSV; send json.dumps(x.tolist()), not encoded "
                       "twice, and with no single quotes or backticks around it",
                       qd_excerpt_of(text).text);
    return refuse_if_known(text, text_starts, QD_COUNT(text_starts), err);
}
