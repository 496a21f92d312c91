#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "server/http/address.h"
#include "server/options.h"

static qd_options options;
static qd_error err;

static qd_status read_two(const char *first, const char *second)
{
    char *argv[] = {"quantd", (char *)first, (char *)second};
    return qd_options_read(1 + (first != NULL) + (second != NULL), argv, &options, &err);
}

Test(options, defaults_are_those_of_the_contract)
{
    cr_assert_eq(read_two(NULL, NULL), QD_OK);
    cr_assert_str_eq(options.listen, "127.0.0.1:8080");
    cr_assert_str_eq(options.store, "quantd.db");
    cr_assert_eq(options.max_body, 1 << 30);
    cr_assert_geq(options.threads, 1);
    cr_assert_eq(options.max_work, 2 * options.threads);
    cr_assert(!options.token_file && !options.allow_no_token);
}

Test(options, sizes_and_times_take_suffixes)
{
    static const struct {
        const char *text;
        uint64_t bytes;
    } sizes[] = {{"1000", 1000},     {"4k", 4096},         {"4KiB", 4096},      {"4kB", 4000},
                 {"3 MiB", 3145728}, {"1.5G", 1610612736}, {"2GB", 2000000000}, {"1T", 1099511627776}};
    for (size_t i = 0; i < QD_COUNT(sizes); i++) {
        cr_assert_eq(read_two("--max-body", sizes[i].text), QD_OK, "%s", err.detail);
        cr_assert_eq(options.max_body, sizes[i].bytes, "%s", sizes[i].text);
    }
    cr_assert_eq(read_two("--queue-timeout=250ms", "--drain-timeout=2m"), QD_OK);
    cr_assert(options.queue_timeout == 0.25 && options.drain_timeout == 120);
}

Test(options, a_flag_wins_over_its_variable)
{
    setenv("QUANTD_THREADS", "not a number", 1);
    setenv("QUANTD_MAX_STREAM", "2K", 1);
    setenv("QUANTD_ALLOW_NO_TOKEN", "Yes", 1);
    setenv("QUANTD_STORE", "", 1);
    setenv("QUANTD_VERSION", "1", 1);
    cr_assert_eq(read_two("--threads=3", NULL), QD_OK, "%s", err.detail);
    cr_assert(options.threads == 3 && options.max_stream == 2048 && options.allow_no_token && !options.version);
    cr_assert_str_eq(options.store, "quantd.db");

    cr_assert_eq(read_two("--threads=3", "--allow-no-token=false"), QD_OK);
    cr_assert_not(options.allow_no_token);
    cr_assert_eq(read_two(NULL, NULL), QD_INVALID);
    cr_assert_str_eq(err.detail, "QUANTD_THREADS: 'not a number' is not a whole number");
}

Test(options, mistakes_are_explained)
{
    static const char *const cases[][3] = {
        {"--max-bdoy", "1", "did you mean --max-body?"},
        {"--max_body=1", NULL, "did you mean --max-body?"},
        {"--token", "x", "did you mean --token-file?"},
        {"--port", "80", "use --listen"},
        {"--frobnicate", NULL, "--help"},
        {"--listen", NULL, "needs a value"},
        {"--store", "--help", "needs a value"},
        {"--token-file=", NULL, "needs a value"},
        {"--threads", "0", "the least is 1"},
        {"--threads", "1.5", "whole number"},
        {"--max-body", "-1", "not a size"},
        {"--max-body", "0x10", "not a size"},
        {"--max-body", "12 bananas", "not a size"},
        {"--max-body", "99999999T", "too large"},
        {"--drain-timeout", "nan", "not a time"},
        {"--log-format", "xml", "text|json"},
        {"--tls-key", "key.pem", "go together"},
        {"--stoer=postgresql://me:secret@db/x", NULL, "did you mean --store?"},
        {"postgresql://me:secret@db/x", NULL, "follows no flag"},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        cr_assert_eq(read_two(cases[i][0], cases[i][1]), QD_INVALID, "%s", cases[i][0]);
        cr_assert(strstr(err.detail, cases[i][2]) && !strstr(err.detail, "secret"), "%s", err.detail);
    }
}

Test(address, knows_loopback)
{
    static const struct {
        const char *text;
        bool is_loopback;
    } cases[] = {{"127.0.0.1:81", true}, {"127.9.9.9:81", true}, {"localhost:81", true}, {"[::1]:81", true},
                 {"0.0.0.0:81", false},  {"[::]:81", false},     {"192.0.2.1:81", false}};
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_address address;
        cr_assert_eq(qd_address_read(cases[i].text, &address, &err), QD_OK, "%s", err.detail);
        cr_assert_eq(qd_address_is_loopback(&address), cases[i].is_loopback, "%s", cases[i].text);
        cr_assert_eq(qd_address_port(&address), 81);
    }
}

Test(address, refuses_what_is_not_host_and_port)
{
    static const char *const cases[] = {
        "8080", ":8080", "127.0.0.1", "127.0.0.1:", "127.0.0.1:65536", "::1:80", "http://127.0.0.1:80"};
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_address address;
        cr_assert_eq(qd_address_read(cases[i], &address, &err), QD_INVALID, "%s", cases[i]);
        cr_assert(strstr(err.detail, "HOST:PORT"));
    }
}
