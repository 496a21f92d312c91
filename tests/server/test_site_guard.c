#include <criterion/criterion.h>
#include <string.h>

#include "server/access/site_guard.h"

static qd_status check(qd_site_headers headers)
{
    qd_error err;
    return qd_check_site(&headers, "box", "quantd, models.test:8080", &err);
}

Test(site_guard, passes_names_that_are_ours)
{
    static const char *const hosts[] = {NULL,         "127.0.0.1:8080", "192.0.2.7", "[::1]:8080",  "LOCALHOST",
                                        "localhost.", "q.localhost:1",  "box:8080",  "Quantd:8080", "models.test"};
    for (size_t i = 0; i < QD_COUNT(hosts); i++)
        cr_assert_eq(check((qd_site_headers){.host = hosts[i]}), QD_OK, "%s", hosts[i]);
}

Test(site_guard, refuses_names_that_only_look_so)
{
    char long_name[1000] = {0};
    memset(long_name, 'a', sizeof long_name - 1);
    const char *const hosts[] = {"other.test",
                                 "localhost.other.test",
                                 "127.0.0.1.other.test",
                                 "notlocalhost",
                                 "quant",
                                 "quantd.other.test",
                                 "x.models.test",
                                 "[",
                                 ":80",
                                 long_name};
    for (size_t i = 0; i < QD_COUNT(hosts); i++)
        cr_assert_eq(check((qd_site_headers){.host = hosts[i]}), QD_FORBIDDEN, "%s", hosts[i]);
}

Test(site_guard, passes_only_its_own_origin)
{
    cr_assert_eq(check((qd_site_headers){"localhost:8080", "http://localhost:8080", .fetch_site = "same-origin"}),
                 QD_OK);
    cr_assert_eq(check((qd_site_headers){.host = "models.test", .origin = "https://models.test"}), QD_OK);
    static const char *const origins[] = {"null", "", "http://localhost:3000", "http://localhost", "http://other.test"};
    for (size_t i = 0; i < QD_COUNT(origins); i++)
        cr_assert_eq(check((qd_site_headers){.host = "localhost:8080", .origin = origins[i]}), QD_FORBIDDEN);
    cr_assert_eq(check((qd_site_headers){.origin = "http://localhost"}), QD_FORBIDDEN);
}

static qd_status check_cross_site(const char *origin, const char *mode, const char *destination)
{
    return check((qd_site_headers){"localhost", origin, "cross-site", mode, .fetch_dest = destination});
}

Test(site_guard, another_site_may_link_but_not_embed)
{
    cr_assert_eq(check_cross_site(NULL, "navigate", "document"), QD_OK);
    cr_assert_eq(check_cross_site(NULL, "no-cors", "image"), QD_FORBIDDEN);
    cr_assert_eq(check_cross_site(NULL, "navigate", "iframe"), QD_FORBIDDEN);
    cr_assert_eq(check_cross_site(NULL, "navigate", "object"), QD_FORBIDDEN);
    cr_assert_eq(check_cross_site("http://other.test", "navigate", "document"), QD_FORBIDDEN);
}

static qd_status check_referer(const char *referer, const char *accept)
{
    return check((qd_site_headers){.host = "192.0.2.7:8080", .referer = referer, .accept = accept});
}

Test(site_guard, beyond_loopback_the_referer_tells)
{
    cr_assert_eq(check_referer("http://192.0.2.7:8080/", "*/*"), QD_OK);
    cr_assert_eq(check_referer("http://other.test/", "text/html,*/*;q=0.8"), QD_OK);
    cr_assert_eq(check_referer("http://other.test/", "image/webp,*/*"), QD_FORBIDDEN);
    cr_assert_eq(check_referer("http://192.0.2.7:80801/", NULL), QD_FORBIDDEN);
}
