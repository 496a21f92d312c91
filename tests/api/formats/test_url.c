#include "api/formats/text/text.h"
#include "api/formats/url.h"
#include "tests/api/formats/fixture.h"

FORMAT_SUITE(url);

Test(url, a_query_becomes_decoded_entries)
{
    const char *const expected[][2] = {{"a", "1 2+3"}, {"bare", ""}, {"b&c", "=\u00E9"}, {"a", ""}};
    qd_entries entries;
    cr_assert(qd_url_read_query(arena, bytes_of("&a=1+2%2b3&bare&&b%26c==%C3%A9&a="), &entries, &err) == QD_OK);
    cr_assert(entries.count == QD_COUNT(expected));
    for (size_t i = 0; i < entries.count; i++) {
        cr_expect_str_eq(entries.items[i].name, expected[i][0]);
        cr_expect(qd_bytes_spell(entries.items[i].text, expected[i][1]));
    }
}

Test(url, a_segment_keeps_its_plus_and_is_decoded_once)
{
    qd_bytes name;
    cr_assert(qd_url_decode(arena, bytes_of("a+b%2F%252F"), '+', "name", &name, &err) == QD_OK);
    cr_expect_str_eq((const char *)name.data, "a+b/%2F");
}

Test(url, what_is_not_text_is_refused)
{
    const char *const cases[][2] = {
        {"x=50%", "%25"},     {"x=%4", "%25"},       {"x=%zz", "%25"},         {"x=a%00", "NUL"},
        {"x=%E9", "x: '%E9"}, {"x=%C0%80", "UTF-8"}, {"x=%ED%A0%80", "UTF-8"}, {"%F4%90%80%80", "UTF-8"},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_entries entries;
        err.status = qd_url_read_query(arena, bytes_of(cases[i][0]), &entries, &err);
        expect_error(&err, QD_INVALID, cases[i][1], cases[i][0]);
    }
}
