/* Reads numpy's .npz files, which are zip archives of .npy files, with libzip. */
#include <inttypes.h>
#include <string.h>
#include <zip.h>

#include "api/formats/binary/binary_file.h"
#include "api/formats/gzip.h"
#include "api/formats/text/text.h"

enum {
    BEST_DEFLATE_RATIO = 1032,
    END_RECORD_SIZE = 22,
    END_RECORD_REACH = 65535 + END_RECORD_SIZE, /* A comment of up to 65535 bytes may follow the end record. */
    MAX_END_RECORDS = 8,
    ZIP64_LOCATOR_SIZE = 20,
    ZIP64_END_RECORD_SIZE = 56,
    /* At worst, libzip makes a separate allocation for each 4 bytes of the directory. */
    LIBZIP_BYTES_PER_DIRECTORY_BYTE = 10,
};

static qd_status fail_in_libzip(zip_error_t *error, const char *field, qd_error *err)
{
    if (zip_error_code_zip(error) == ZIP_ER_MEMORY)
        return qd_fail(err, QD_NO_MEMORY, field, "there is no memory to open the .npz archive; send less at a time");
    return qd_fail(err, QD_UNREADABLE, field, "the .npz archive is truncated or damaged (%s); " QD_SEND_IT_WHOLE,
                   zip_error_strerror(error));
}

/* A zip archive closes with an end record, which gives the size of its directory of members. This returns the size that
 * the record at `at` claims, or 0 if the claim is impossible, as when a tensor's bytes merely look like a record. */
static uint64_t claimed_directory_size(qd_bytes archive, size_t at)
{
    const uint8_t *record = archive.data + at;
    uint64_t size = qd_read_little_endian(record + 12, 4);
    if (at >= ZIP64_LOCATOR_SIZE && memcmp(record - ZIP64_LOCATOR_SIZE, "PK\6\7", 4) == 0) {
        const uint64_t zip64_at = qd_read_little_endian(record - ZIP64_LOCATOR_SIZE + 8, 8);
        const bool fits = zip64_at < archive.size && archive.size - zip64_at >= ZIP64_END_RECORD_SIZE;
        size = fits ? qd_read_little_endian(archive.data + zip64_at + 40, 8) : 0;
    }
    return size <= archive.size ? size : 0;
}

/* libzip takes its memory from malloc, outside the daemon's budget, and reads a whole directory for everything near
 * the archive's end that looks like an end record. So the directories' sizes are limited first, and a block of as
 * much memory is taken from the arena, unused, to count it against the budget. */
static qd_status pay_for_directories(qd_arena *arena, qd_bytes archive, qd_error *err)
{
    size_t records = 0;
    uint64_t size = 0;
    for (size_t at = archive.size - qd_min_size(archive.size, END_RECORD_REACH); at + END_RECORD_SIZE <= archive.size;
         at++) {
        if (memcmp(archive.data + at, "PK\5\6", 4) == 0) {
            records++;
            size += claimed_directory_size(archive, at);
        }
    }
    if (records > MAX_END_RECORDS)
        return qd_fail(err, QD_UNREADABLE, "body", "the .npz archive has many directories; save it with numpy.savez");
    if (size > QD_MAX_HEADER_BYTES)
        return qd_fail(err, QD_TOO_LARGE, "body",
                       "the .npz archive's directory has %" PRIu64
                       " bytes, and the limit is %d; send fewer tensors in a call",
                       size, QD_MAX_HEADER_BYTES);
    return qd_arena_alloc(arena, size, LIBZIP_BYTES_PER_DIRECTORY_BYTE, err) ? QD_OK : qd_failure(err);
}

static qd_status open_archive(qd_bytes archive, zip_t **out, qd_error *err)
{
    zip_error_t error;
    zip_error_init(&error);
    zip_source_t *source = zip_source_buffer_create(archive.data, archive.size, 0, &error);
    *out = source ? zip_open_from_source(source, ZIP_RDONLY, &error) : NULL;
    const qd_status status = *out ? QD_OK : fail_in_libzip(&error, "body", err);
    if (!*out)
        zip_source_free(source);
    zip_error_fini(&error);
    return status;
}

static qd_status check_not_another_format(zip_t *zip, qd_error *err)
{
    if (zip_name_locate(zip, "data.pkl", ZIP_FL_NODIR) >= 0)
        return qd_fail(err, QD_UNSUPPORTED, "body",
                       "is a file from torch.save, which holds a pickle, and a pickle is never run; save it with "
                       "safetensors.torch.save_file, or with numpy.save(file, x.numpy())");
    if (zip_name_locate(zip, "[Content_Types].xml", 0) >= 0 || zip_name_locate(zip, "content.xml", 0) >= 0)
        return qd_fail(err, QD_UNSUPPORTED, "body", "is a spreadsheet or another office file; save the sheet as CSV");
    if (zip_get_num_entries(zip, 0) > QD_MAX_TENSORS)
        return qd_fail(err, QD_TOO_LARGE, "body", "has more than %d tensors; send them in several calls",
                       QD_MAX_TENSORS);
    return QD_OK;
}

/* Checks the sizes that the directory claims for its members, before any memory is allocated for them. */
static qd_status check_sizes(zip_t *zip, size_t archive_size, size_t max_body, qd_error *err)
{
    uint64_t stored = 0;
    uint64_t inflated = 0;
    for (zip_int64_t i = 0; i < zip_get_num_entries(zip, 0); i++) {
        zip_stat_t member;
        if (zip_stat_index(zip, (zip_uint64_t)i, 0, &member) != 0)
            return fail_in_libzip(zip_get_error(zip), "body", err);
        if ((member.comp_method != ZIP_CM_STORE && member.comp_method != ZIP_CM_DEFLATE) ||
            member.encryption_method != ZIP_EM_NONE)
            return qd_fail(err, QD_UNSUPPORTED, member.name,
                           "is encrypted, or compressed in a way that numpy does not use; save it with numpy.savez");
        if (member.size > max_body - inflated)
            return qd_fail(err, QD_TOO_LARGE, "body",
                           "the .npz archive inflates to more than the limit of %zu bytes; send less at a time, or "
                           "raise --max-body",
                           max_body);
        if (member.comp_size > archive_size - stored || member.size / BEST_DEFLATE_RATIO > member.comp_size)
            return qd_fail(err, QD_UNREADABLE, member.name,
                           "claims %" PRIu64 " bytes, more than the archive can hold; save it again with numpy.savez",
                           member.size);
        stored += member.comp_size;
        inflated += member.size;
    }
    return qd_check_inflation(archive_size, inflated, QD_BINARY_RATIO_FROM_BYTES, err);
}

static qd_status extract(zip_t *zip, const zip_stat_t *member, uint8_t *out, qd_error *err)
{
    zip_file_t *file = zip_fopen_index(zip, member->index, 0);
    if (!file)
        return fail_in_libzip(zip_get_error(zip), member->name, err);
    /* libzip compares the checksum only on a read past the end. */
    uint8_t beyond = 0;
    const bool whole = zip_fread(file, out, member->size) == (zip_int64_t)member->size && !zip_fread(file, &beyond, 1);
    zip_error_t *error = zip_file_get_error(file);
    if (!whole && zip_error_code_zip(error) == ZIP_ER_OK)
        zip_error_set(error, ZIP_ER_INCONS, 0);
    const qd_status status = whole ? QD_OK : fail_in_libzip(error, member->name, err);
    zip_fclose(file);
    return status;
}

static qd_status read_member(qd_arena *arena, zip_t *zip, size_t index, qd_entry *out, qd_error *err)
{
    zip_stat_t member;
    if (zip_stat_index(zip, index, 0, &member) != 0)
        return fail_in_libzip(zip_get_error(zip), "body", err);
    qd_bytes stem = {(const uint8_t *)member.name, strlen(member.name)};
    if (!qd_is_clean_text(stem))
        return qd_fail(err, QD_UNREADABLE, "body", "the name '%s' is not UTF-8; rename it", qd_excerpt_of(stem).text);
    if (stem.size >= 4 && qd_bytes_spell(qd_bytes_after(stem, stem.size - 4), ".npy"))
        stem.size -= 4;
    const char *name = QD_TRY_NEW(qd_arena_text(arena, stem.data, stem.size, err));
    uint8_t *data = QD_TRY_NEW(qd_arena_alloc(arena, member.size, 1, err));
    QD_TRY(extract(zip, &member, data, err));

    const qd_bytes bytes = {data, member.size};
    if (!qd_bytes_start_with(bytes, QD_NPY_MAGIC))
        return qd_fail(err, QD_UNSUPPORTED, name,
                       "is in a zip archive but is not an .npy file; send the file itself, or use numpy.savez");
    size_t header_size = 0;
    QD_TRY(qd_npy_header_size(bytes, name, &header_size, err));
    if (header_size > bytes.size)
        return qd_fail(err, QD_UNREADABLE, name, "is truncated in its header; save it again with numpy.savez");
    qd_binary_file file;
    QD_TRY(qd_npy_read_header(arena, (qd_bytes){data, header_size}, name, &file, err));
    QD_TRY(qd_binary_file_check_size(&file, bytes.size - header_size, name, err));
    QD_TRY(qd_binary_file_attach(arena, &file, data + header_size, err));
    *out = file.entries.items[0];
    out->name = name;
    return QD_OK;
}

static qd_status read_members(qd_arena *arena, zip_t *zip, size_t archive_size, size_t max_body, qd_entries *out,
                              qd_error *err)
{
    QD_TRY(check_not_another_format(zip, err));
    QD_TRY(check_sizes(zip, archive_size, max_body, err));
    const size_t count = (size_t)zip_get_num_entries(zip, 0);
    *out = (qd_entries){QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *out->items, err)), count};
    for (size_t i = 0; i < count; i++)
        QD_TRY(read_member(arena, zip, i, &out->items[i], err));
    return qd_check_names_differ(arena, *out, err);
}

qd_status qd_npz_read(qd_arena *arena, qd_bytes archive, size_t max_body, qd_entries *out, qd_error *err)
{
    zip_t *zip = NULL;
    QD_TRY(pay_for_directories(arena, archive, err));
    QD_TRY(open_archive(archive, &zip, err));
    const qd_status status = read_members(arena, zip, archive.size, max_body, out, err);
    zip_discard(zip);
    return status;
}
