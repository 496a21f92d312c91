#include "api/routes/routes.h"
#include "server/http/http.h"
#include "tests/server/ask.h"

static qd_server server;
static qd_http http = {.listener = -1};

static void start_with_token(void)
{
    char token_file[] = "/tmp/quantd-tokens-XXXXXX";
    const int file = mkstemp(token_file);
    dprintf(file, "right\n");
    close(file);
    char *argv[] = {"quantd",  "--listen=127.0.0.1:0", "--store=memory", "--log-level=error", "--token-file",
                    token_file};
    qd_options options;
    qd_error err;
    const bool started = qd_options_read(QD_COUNT(argv), argv, &options, &err) == QD_OK &&
                         qd_server_open(&server, &options, &err) == QD_OK &&
                         qd_http_open(&http, &server, &err) == QD_OK && qd_server_open_store(&server, &err) == QD_OK &&
                         qd_http_start(&http, &server, &err) == QD_OK;
    unlink(token_file);
    cr_assert(started, "%s", err.detail);
}

static void stop(void)
{
    qd_http_close(&http);
    qd_server_close(&server);
}

static void check_route(const char *method, const char *pattern)
{
    char path[256] = {0};
    size_t length = 0;
    for (const char *c = pattern; *c; c++)
        if (*c != '{' && *c != '}')
            path[length++] = *c;
    const bool is_open = !strcmp(path, "/healthz") || !strcmp(path, "/readyz") || !strcmp(path, "/");
    const int expected = is_open ? 200 : 401;
    cr_assert_eq(ask(&server.address, method, path, "").status, expected, "%s %s", method, path);
    cr_assert_eq(ask(&server.address, method, path, "Authorization: Bearer wrong\r\n").status, expected);
    const int status = ask(&server.address, method, path, "Authorization: Bearer right\r\n").status;
    cr_assert(status != 401 && status != 405 && status < 500, "%s %s gave %d", method, path, status);
}

Test(route_access, every_route_but_the_health_checks_and_the_page_needs_the_token, .init = start_with_token,
     .fini = stop)
{
    static const struct {
        qd_method bit;
        const char *name;
    } methods[] = {{QD_GET, "GET"}, {QD_GET, "HEAD"}, {QD_POST, "POST"}, {QD_PUT, "PUT"}, {QD_DELETE, "DELETE"}};
    size_t count = 0;
    for (qd_route_cursor cursor = {.lists = qd_routes}; qd_route_next(&cursor); count++)
        for (size_t i = 0; i < QD_COUNT(methods); i++)
            if (cursor.route->methods & methods[i].bit)
                check_route(methods[i].name, cursor.route->path);
    cr_assert_geq(count, 25);
}
