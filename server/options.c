#include "server/options.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "api/limits.h"
#include "api/params/suggest.h"
#include "server/resources/system.h"

/* Beside each type is the C type of its member in qd_options. */
typedef enum option_type {
    OPTION_TEXT,    /* const char * */
    OPTION_SWITCH,  /* bool */
    OPTION_CHOICE,  /* unsigned: the index of the chosen word in the placeholder, which is written "a|b" */
    OPTION_COUNT,   /* uint64_t */
    OPTION_BYTES,   /* uint64_t */
    OPTION_SECONDS, /* double */
} option_type;

typedef struct option {
    const char *member; /* The name in qd_options. "max_body" gives --max-body and QUANTD_MAX_BODY. */
    size_t offset;
    const char *placeholder;
    const char *help;
    const char *default_value;
    const char *default_in_words; /* What --help shows for a default that depends on the machine. */
    const char *heading;          /* If set, --help starts a new section with this title. */
    uint64_t min, max;            /* Bounds on a number. A `max` of 0 stands for 2^53. */
    option_type type;
    bool is_command; /* The flag runs a command instead of the daemon, and has no environment variable. */
} option;

#define OPTION(name, kind, value, sentence)                                                                            \
    .member = #name, .type = OPTION_##kind, .offset = offsetof(qd_options, name), .placeholder = (value),              \
    .help = (sentence)

static const option table[] = {
    {OPTION(listen, TEXT, "HOST:PORT", "Where to serve; port 0 picks a free one"), .default_value = "127.0.0.1:8080",
     .heading = "Serving"},
    {OPTION(threads, COUNT, "N", "Threads that one large tensor is split over"), .min = 1, .max = 1024,
     .default_in_words = "the CPUs"},
    {OPTION(kernels, TEXT, "NAME", "A table of kernels, such as scalar or avx2"), .default_in_words = "the fastest"},
    {OPTION(log_format, CHOICE, "text|json", "The form of the log, on standard error"), .default_value = "text"},
    {OPTION(log_level, CHOICE, "debug|info|warning|error", "The least that is logged; requests are info"),
     .default_value = "info"},

    {OPTION(store, TEXT, "PATH|URL|memory", "A SQLite file, a postgresql:// URL, or memory"),
     .default_value = "quantd.db", .heading = "Store"},
    {OPTION(store_password_file, TEXT, "FILE", "Holds the password for PostgreSQL")},
    {OPTION(store_connections, COUNT, "N", "Database connections; 0 lets the store choose"), .default_value = "0",
     .max = 1024},
    {OPTION(max_sessions, COUNT, "N", "Quota of sessions; 0 for none"), .default_value = "0"},
    {OPTION(max_calibrators, COUNT, "N", "Quota of calibrators in one session; 0 for none"), .default_value = "0"},
    {OPTION(max_stored, BYTES, "BYTES", "Quota of stored bytes; 0 for none"), .default_value = "0"},
    {OPTION(receipt_ttl, SECONDS, "SECONDS", "How long an Idempotency-Key is remembered"), .default_value = "24h",
     .min = 1, .max = QD_MAX_TTL_SECONDS},

    {OPTION(token_file, TEXT, "FILE", "Bearer tokens, one a line; read again on SIGHUP"), .heading = "Access"},
    {OPTION(tls_cert, TEXT, "FILE", "Serve HTTPS with this PEM certificate chain")},
    {OPTION(tls_key, TEXT, "FILE", "The certificate's PEM key")},
    {OPTION(allow_no_token, SWITCH, NULL, "Listen beyond loopback although there is no token")},
    {OPTION(allow_hosts, TEXT, "NAME,...", "With no token, more names that Host may hold")},

    {OPTION(max_body, BYTES, "BYTES", "The largest body that is buffered in memory"), .default_value = "1GiB", .min = 1,
     .heading = "Limits"},
    {OPTION(max_stream, BYTES, "BYTES", "The largest streamed batch or checkpoint"), .default_value = "1TiB", .min = 1},
    {OPTION(max_memory, BYTES, "BYTES", "What all calls together may hold"), .min = 8 << 20,
     .default_in_words = "half of the memory"},
    {OPTION(weight_cache, BYTES, "BYTES", "Weights kept ready for /linear"),
     .default_in_words = "an eighth of the memory"},
    {OPTION(max_connections, COUNT, "N", "Connections that may have a call in progress"), .default_value = "1024",
     .min = 1, .max = 65536},
    {OPTION(max_work, COUNT, "N", "Work slots: heavy calls that compute at once"), .min = 1, .max = 65536,
     .default_in_words = "twice --threads"},
    {OPTION(queue_timeout, SECONDS, "SECONDS", "How long a heavy call waits for a work slot"), .default_value = "30",
     .max = 86400},
    {OPTION(client_timeout, SECONDS, "SECONDS", "How long a client may stall or stay idle"), .default_value = "60",
     .min = 1, .max = 86400},
    {OPTION(min_rate, BYTES, "BYTES", "The slowest transfer, per second, that is not a stall"), .default_value = "8KiB",
     .min = 1},
    {OPTION(drain_timeout, SECONDS, "SECONDS", "How long calls may go on after SIGTERM"), .default_value = "25",
     .max = 86400},

    {OPTION(backup, TEXT, "FILE", "Copy the SQLite store, even while in use, to a new file"), .is_command = true,
     .heading = "In place of serving"},
    {OPTION(verify, SWITCH, NULL, "Check the store against its checksums, even while in use"), .is_command = true},
    {OPTION(health_check, SWITCH, NULL, "Exit 0 if the daemon at --listen is ready, else 1"), .is_command = true},
    {OPTION(version, SWITCH, NULL, "Print the version"), .is_command = true},
    {OPTION(help, SWITCH, NULL, "Print this"), .is_command = true},
};

enum { NAME_SIZE = 48 };

typedef struct option_name {
    char text[NAME_SIZE];
} option_name;

static option_name flag_name(const option *entry)
{
    option_name name;
    snprintf(name.text, sizeof name.text, "--%s", entry->member);
    for (char *c = name.text; *c; c++)
        if (*c == '_')
            *c = '-';
    return name;
}

static option_name variable_name(const option *entry)
{
    option_name name;
    snprintf(name.text, sizeof name.text, "QUANTD_%s", entry->member);
    for (char *c = name.text; *c; c++)
        *c = (char)toupper((unsigned char)*c);
    return name;
}

/* Reading one value. */

typedef struct unit {
    const char *suffix;
    double factor;
} unit;

static const unit no_units[] = {{"", 1}, {0}};
static const unit time_units[] = {{"", 1}, {"s", 1}, {"ms", 1e-3}, {"m", 60}, {"h", 3600}, {0}};
static const unit size_units[] = {
    {"", 1},       {"B", 1},        {"K", 0x1p10},   {"KiB", 0x1p10}, {"kB", 1e3},
    {"M", 0x1p20}, {"MiB", 0x1p20}, {"MB", 1e6},     {"G", 0x1p30},   {"GiB", 0x1p30},
    {"GB", 1e9},   {"T", 0x1p40},   {"TiB", 0x1p40}, {"TB", 1e12},    {0},
};

static bool read_amount(const char *text, const unit *units, double *out)
{
    char *end = NULL;
    const double number = strtod(text, &end);
    if (end == text || end != text + strspn(text, "0123456789."))
        return false;
    end += *end == ' ';
    for (; units->suffix; units++) {
        if (strcasecmp(end, units->suffix) == 0) {
            *out = number * units->factor;
            return true;
        }
    }
    return false;
}

static qd_status read_number(const option *entry, const char *text, void *target, qd_error *err)
{
    double amount = 0;
    if (entry->type == OPTION_COUNT && (strchr(text, '.') || !read_amount(text, no_units, &amount)))
        return qd_fail(err, QD_INVALID, NULL, "'%s' is not a whole number", text);
    if (entry->type == OPTION_BYTES && !read_amount(text, size_units, &amount))
        return qd_fail(err, QD_INVALID, NULL, "'%s' is not a size; write it like 65536, 512MiB or 2GB", text);
    if (entry->type == OPTION_SECONDS && !read_amount(text, time_units, &amount))
        return qd_fail(err, QD_INVALID, NULL, "'%s' is not a time; write it like 30, 500ms or 2m", text);

    /* The default bound is 2^53: a double holds every whole number up to there, and adding a few such limits cannot
     * overflow 64 bits. */
    const uint64_t max = entry->max ? entry->max : (uint64_t)1 << 53;
    if (amount < (double)entry->min)
        return qd_fail(err, QD_INVALID, NULL, "'%s' is too small; the least is %" PRIu64, text, entry->min);
    if (amount > (double)max)
        return qd_fail(err, QD_INVALID, NULL, "'%s' is too large; the most is %" PRIu64, text, max);
    if (entry->type == OPTION_SECONDS)
        *(double *)target = amount;
    else
        *(uint64_t *)target = (uint64_t)(amount + 0.5);
    return QD_OK;
}

/* Finds `text` among `words`, which are written "a|b". */
static bool find_word(const char *words, const char *text, unsigned *index)
{
    for (*index = 0; *words; ++*index) {
        const size_t length = strcspn(words, "|");
        if (length == strlen(text) && strncasecmp(words, text, length) == 0)
            return true;
        words += length + (words[length] == '|');
    }
    return false;
}

static qd_status read_value(const option *entry, const char *text, void *target, qd_error *err)
{
    unsigned index = 0;
    switch (entry->type) {
    case OPTION_TEXT:
        *(const char **)target = text;
        return QD_OK;
    case OPTION_SWITCH:
        if (!find_word("false|true|0|1|no|yes|off|on", text, &index))
            return qd_fail(err, QD_INVALID, NULL, "'%s' is neither true nor false", text);
        *(bool *)target = index % 2 == 1;
        return QD_OK;
    case OPTION_CHOICE:
        if (!find_word(entry->placeholder, text, target))
            return qd_fail(err, QD_INVALID, NULL, "'%s' is not one of %s", text, entry->placeholder);
        return QD_OK;
    default:
        return read_number(entry, text, target, err);
    }
}

static qd_status set_option(const option *entry, option_name source, const char *text, qd_options *out, qd_error *err)
{
    const qd_status status = read_value(entry, text, (char *)out + entry->offset, err);
    if (status != QD_OK)
        qd_prefix_error(err, "%s", source.text);
    return status;
}

/* Reading the command line. getopt_long would accept abbreviations, which a later flag could make ambiguous. */

static qd_status explain_unknown_flag(const char *given, qd_error *err)
{
    if (strcmp(given, "--port") == 0 || strcmp(given, "--host") == 0)
        return qd_fail(err, QD_INVALID, given, "there is no such flag; use --listen HOST:PORT");
    option_name names[QD_COUNT(table)];
    qd_suggestion suggestion = {.word = given};
    for (size_t i = 0; i < QD_COUNT(table); i++) {
        names[i] = flag_name(&table[i]);
        qd_suggestion_offer(&suggestion, names[i].text);
    }
    if (suggestion.nearest)
        return qd_fail(err, QD_INVALID, given, "there is no such flag; did you mean %s?", suggestion.nearest);
    return qd_fail(err, QD_INVALID, given, "there is no such flag; quantd --help lists them");
}

static qd_status find_flag(const char *argument, const option **out, qd_error *err)
{
    /* Errors quote the argument only up to its first = or :, since the rest may be a URL with a password. */
    option_name given;
    snprintf(given.text, sizeof given.text, "%.*s", (int)strcspn(argument, "=:"), argument);
    if (argument[0] != '-')
        return qd_fail(err, QD_INVALID, NULL, "the argument that begins '%s' follows no flag; see quantd --help",
                       given.text);
    const char *wanted = strcmp(given.text, "-h") == 0 ? "--help" : given.text;
    for (*out = table; *out < table + QD_COUNT(table); ++*out)
        if (strcmp(wanted, flag_name(*out).text) == 0 && argument[strlen(given.text)] != ':')
            return QD_OK;
    return explain_unknown_flag(given.text, err);
}

static qd_status read_arguments(int argc, char *const *argv, bool *given, qd_options *out, qd_error *err)
{
    for (int i = 1; i < argc; i++) {
        const option *entry = NULL;
        QD_TRY(find_flag(argv[i], &entry, err));
        const char *equals = strchr(argv[i], '=');
        const char *text = "";
        if (equals)
            text = equals + 1;
        else if (entry->type == OPTION_SWITCH)
            text = "true";
        else if (i + 1 < argc && strncmp(argv[i + 1], "--", 2) != 0)
            text = argv[++i];
        if (!*text)
            return qd_fail(err, QD_INVALID, flag_name(entry).text, "needs a value: %s",
                           entry->placeholder ? entry->placeholder : "true|false");
        QD_TRY(set_option(entry, flag_name(entry), text, out, err));
        given[entry - table] = true;
    }
    return QD_OK;
}

qd_status qd_options_read(int argc, char *const *argv, qd_options *out, qd_error *err)
{
    const qd_resources usable = qd_usable_resources();
    *out = (qd_options){.threads = usable.cpus, .max_memory = usable.memory / 2, .weight_cache = usable.memory / 8};
    bool given[QD_COUNT(table)] = {0};
    QD_TRY(read_arguments(argc, argv, given, out, err));
    if (out->help || out->version)
        return QD_OK;

    for (const option *entry = table; entry < table + QD_COUNT(table); entry++) {
        if (given[entry - table] || entry->is_command)
            continue;
        const char *variable = getenv(variable_name(entry).text);
        const char *text = variable && *variable ? variable : entry->default_value;
        if (text)
            QD_TRY(set_option(entry, variable_name(entry), text, out, err));
    }
    if (!out->max_work)
        out->max_work = 2 * out->threads;
    if (!out->tls_cert != !out->tls_key)
        return qd_fail(err, QD_INVALID, NULL, "--tls-cert and --tls-key go together; give both or neither");
    return QD_OK;
}

void qd_options_print_help(FILE *out)
{
    fputs("Usage: quantd [FLAG VALUE]...\nServes exact, fast quantization over HTTP.\n", out);
    for (const option *entry = table; entry < table + QD_COUNT(table); entry++) {
        if (entry->heading)
            fprintf(out, "\n%s:\n", entry->heading);
        const int width = fprintf(out, "  %s %s", flag_name(entry).text, entry->placeholder ? entry->placeholder : "");
        fprintf(out, "%*s%s", width < 30 ? 30 - width : 2, "", entry->help);
        if (entry->default_value || entry->default_in_words)
            fprintf(out, " (default: %s)", entry->default_value ? entry->default_value : entry->default_in_words);
        fputc('\n', out);
    }
    fputs("\nEvery flag but the last four is also a variable: --max-body is QUANTD_MAX_BODY. The flag wins.\n"
          "BYTES takes K, M, G, T or KiB, MiB, GiB, TiB (powers of 1024), and kB, MB, GB, TB (of 1000).\n",
          out);
}
