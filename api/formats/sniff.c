#include "api/formats/sniff.h"

#include <string.h>

#include "api/formats/binary/npy.h"
#include "api/formats/binary/safetensors.h"
#include "api/formats/text/text.h"

typedef struct known_start {
    const char *start;
    const char *explanation;
} known_start;

#define PICKLE                                                                                                         \
    "is a pickle (from pickle.dump, joblib or an old torch.save), and a pickle is never run; save the tensors with "   \
    "safetensors or numpy.save"
#define RECOMPRESS(name) "is compressed with " name ", which is not read; send it as it was before, or with gzip"
#define CONVERT(name) "is " name ", which is not read; load it, and save the tensors with safetensors or numpy.save"

static const known_start binary_starts[] = {
    {"\x80\x02", PICKLE},
    {"\x80\x03", PICKLE},
    {"\x80\x04", PICKLE},
    {"\x80\x05", PICKLE},
    {"\x1F\x8B", "is gzip inside gzip; compress it once"},
    {"\x28\xB5\x2F\xFD", RECOMPRESS("zstd")},
    {"\xFD\x37zXZ", RECOMPRESS("xz")},
    {"\x04\x22\x4D\x18", RECOMPRESS("lz4")},
    {"7z\xBC\xAF", RECOMPRESS("7-Zip")},
    {"BZh", RECOMPRESS("bzip2")},
    {"\x78\x9C", RECOMPRESS("zlib")},
    {"\x89HDF", CONVERT("an HDF5 file")},
    {"GGUF", CONVERT("a GGUF model")},
    {"PAR1", CONVERT("a Parquet file")},
    {"ARROW1", CONVERT("an Arrow file")},
    {"MATLAB", CONVERT("a MATLAB file")},
    {"RDX", CONVERT("an R workspace")},
    {"X\n", CONVERT("an R object from saveRDS")},
    {"\x89PNG", CONVERT("a PNG image")},
    {"\xFF\xD8\xFF", CONVERT("a JPEG image")},
    {"\xD0\xCF\x11\xE0", "is an Excel workbook or another office file; save the sheet as CSV"},
    {"\xEF\xBF\xBDNUMPY", "is an .npy file that was decoded as text, which ruins it; send its bytes as they are"},
    {"\xC2\x93NUMPY", "is an .npy file that was decoded as text, which ruins it; send its bytes as they are"},
};

#define PRINTED "is an array as Python prints it, which drops digits and values; send json.dumps(x.tolist())"
#define QUOTED "is JSON inside single quotes, which cmd.exe passes on; put the JSON in a file, and send that"
#define TWICE "is JSON that was encoded twice, into a string; pass the object itself, or call json.dumps once"

static const known_start text_starts[] = {
    {"version https://git-lfs", "is a Git LFS pointer, and not the file that it stands for; run `git lfs pull`"},
    {"<!DOCTYPE", "is a web page, as a failed download leaves; fetch the file again"},
    {"<!doctype", "is a web page, as a failed download leaves; fetch the file again"},
    {"<html", "is a web page, as a failed download leaves; fetch the file again"},
    {"array(", PRINTED},
    {"tensor(", PRINTED},
    {"tf.Tensor(", PRINTED},
    {"<tf.Tensor", PRINTED},
    {"```", "is inside a Markdown fence; remove the lines of backticks"},
    {"b'", "is Python's str() of bytes; send the bytes themselves"},
    {"'{", QUOTED},
    {"'[", QUOTED},
    {"\"{", TWICE},
    {"\"[[", TWICE},
};

static const char *explain(qd_bytes bytes, const known_start *known, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (qd_bytes_start_with(bytes, known[i].start))
            return known[i].explanation;
    return NULL;
}

/* Titles in a legacy code page may hold any byte from a tab up, but none starts with a run of 0xFF. */
static bool looks_binary(qd_bytes start)
{
    for (size_t i = 0; i < start.size; i++)
        if (start.data[i] < '\t')
            return true;
    return qd_bytes_start_with(start, "\xFF\xFF");
}

qd_container qd_sniff(qd_bytes start)
{
    /* The length of a safetensors header can begin like any other format, but its high half is zero. */
    const bool has_brace = start.size > QD_SAFETENSORS_PREFIX && start.data[QD_SAFETENSORS_PREFIX] == '{';
    if (has_brace && qd_read_little_endian(start.data + 4, 4) == 0)
        return QD_CONTAINER_SAFETENSORS;
    if (qd_bytes_start_with(start, QD_NPY_MAGIC))
        return QD_CONTAINER_NPY;
    if (qd_bytes_start_with(start, "PK\3\4") || qd_bytes_start_with(start, "PK\5\6"))
        return QD_CONTAINER_ZIP;
    if (qd_bytes_start_with(start, "\x1F\x8B"))
        return QD_CONTAINER_GZIP;
    if (qd_bytes_start_with(start, "\xFF\xFE") || qd_bytes_start_with(start, "\xFE\xFF") || !looks_binary(start))
        return QD_CONTAINER_TEXT;
    return has_brace ? QD_CONTAINER_SAFETENSORS : QD_CONTAINER_FOREIGN;
}

/* ASCII in UTF-16 or UTF-32: printable characters, with zero bytes between them. */
static bool looks_like_wide_text(qd_bytes start)
{
    size_t printable = 0;
    for (size_t i = 0; i < qd_min_size(start.size, QD_SNIFF_SIZE); i++) {
        const uint8_t byte = start.data[i];
        if (byte != 0 && (byte < '\t' || byte > '~' || (i > 0 && start.data[i - 1] != 0)))
            return false;
        printable += byte != 0;
    }
    return printable >= 5;
}

qd_status qd_refuse_binary(qd_bytes start, qd_error *err)
{
    const char *known = explain(start, binary_starts, QD_COUNT(binary_starts));
    if (known)
        return qd_fail(err, QD_UNSUPPORTED, "body", "%s", known);
    if (looks_like_wide_text(start))
        return qd_fail(err, QD_UNSUPPORTED, "body", "looks like UTF-16 with no byte order mark; save it as UTF-8");
    if (start.size <= QD_SAFETENSORS_PREFIX)
        return qd_fail(err, QD_UNREADABLE, "body", "is binary and truncated, at %zu bytes; " QD_SEND_IT_WHOLE,
                       start.size);
    return qd_fail(err, QD_UNSUPPORTED, "body",
                   "is not JSON or a table of numbers (in UTF-8 or UTF-16), .npy, .npz or safetensors; raw numbers "
                   "have no type or shape, so save them with numpy.save, and " QD_SEND_IT_WHOLE);
}

qd_status qd_check_may_be_table(qd_bytes text, qd_error *err)
{
    static const char part_header[] = "\nContent-Disposition:";
    if (qd_bytes_start_with(text, "--") &&
        memmem(text.data, qd_min_size(text.size, 512), part_header, sizeof part_header - 1))
        return qd_fail(err, QD_UNSUPPORTED, "body",
                       "is a multipart form; send the file itself as the body: curl -T FILE in place of -F, or data= "
                       "in place of files=");
    if (memchr(text.data, 0, text.size))
        return qd_refuse_binary(text, err);
    const char *known = explain(text, text_starts, QD_COUNT(text_starts));
    return known ? qd_fail(err, QD_UNSUPPORTED, "body", "%s", known) : QD_OK;
}
