#include "server/access/site_guard.h"

#include <arpa/inet.h>
#include <string.h>
#include <strings.h>

typedef struct host_name {
    char text[256];
} host_name;

/* Returns the name in "name:port", without a final dot or an IPv6 address's brackets. The result is empty if the name
 * is too long. */
static host_name name_in(const char *authority, size_t size)
{
    const bool is_bracketed = authority[0] == '[';
    size_t length = qd_min_size(strcspn(authority, is_bracketed ? "]" : ":"), size) - is_bracketed;
    const char *start = authority + is_bracketed;
    length -= length > 0 && start[length - 1] == '.';
    host_name name = {0};
    if (length < sizeof name.text)
        memcpy(name.text, start, length);
    return name;
}

/* IP addresses and localhost names are not looked up in public DNS, so another site cannot point them at this
 * machine. */
static bool cannot_be_rebound(const char *name)
{
    struct in6_addr address;
    const char *last_dot = strrchr(name, '.');
    return inet_pton(AF_INET, name, &address) == 1 || inet_pton(AF_INET6, name, &address) == 1 ||
           strcasecmp(last_dot ? last_dot + 1 : name, "localhost") == 0;
}

static bool is_listed(const char *name, const char *list)
{
    while (list && *(list += strspn(list, ", "))) {
        const size_t length = strcspn(list, ", ");
        if (*name && strcasecmp(name, name_in(list, length).text) == 0)
            return true;
        list += length;
    }
    return false;
}

/* Whether `url` has the host and port of the Host header. Its scheme is ignored, since the browser may speak HTTPS to a
 * proxy that speaks HTTP to us. */
static bool is_own_url(const char *url, const char *host)
{
    const char *separator = strstr(url, "://");
    if (!host || !separator)
        return false;
    const char *authority = separator + 3;
    return strcspn(authority, "/") == strlen(host) && strncasecmp(authority, host, strlen(host)) == 0;
}

/* Checking Origin is not enough, since a request made by an image or script tag has none. Sec-Fetch-Site reveals those,
 * but browsers send it only to loopback or over TLS, so elsewhere Referer is checked. */
static bool comes_from_elsewhere(const qd_site_headers *headers)
{
    if (headers->fetch_site)
        return strcmp(headers->fetch_site, "same-origin") != 0 && strcmp(headers->fetch_site, "none") != 0;
    return headers->referer && !is_own_url(headers->referer, headers->host);
}

/* Following a link from another site is allowed: the user has to click, and that site cannot read the reply. Loading a
 * frame also counts as "navigate" but takes no click, so Sec-Fetch-Dest must not show a frame. Without the Sec-Fetch
 * headers the two look alike, and any request that accepts HTML counts as a link. */
static bool follows_link(const qd_site_headers *headers)
{
    if (!headers->fetch_site)
        return headers->accept && strstr(headers->accept, "text/html");
    return headers->fetch_mode && strcmp(headers->fetch_mode, "navigate") == 0 &&
           (!headers->fetch_dest || strcmp(headers->fetch_dest, "document") == 0);
}

qd_status qd_check_site(const qd_site_headers *headers, const char *own_host, const char *allowed_hosts, qd_error *err)
{
    if (headers->host && *headers->host) {
        const host_name name = name_in(headers->host, strlen(headers->host));
        if (!cannot_be_rebound(name.text) && !is_listed(name.text, own_host) && !is_listed(name.text, allowed_hosts))
            return qd_fail(err, QD_FORBIDDEN, "Host",
                           "'%s' is not a name of this daemon; call it by its IP address, or start it with "
                           "--allow-hosts naming it, or with --token-file",
                           name.text);
    }
    if (headers->origin && !is_own_url(headers->origin, headers->host))
        return qd_fail(err, QD_FORBIDDEN, "Origin",
                       "a page of '%.200s' may not call this daemon; call it from a program, or from its own page",
                       headers->origin);
    if (comes_from_elsewhere(headers) && !follows_link(headers))
        return qd_fail(err, QD_FORBIDDEN, headers->fetch_site ? "Sec-Fetch-Site" : "Referer",
                       "another site's page may not call this daemon; call it from a program, or from its own page");
    return QD_OK;
}
