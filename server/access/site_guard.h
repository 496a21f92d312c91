/* Keeps another site's page from using a browser against a daemon that has no token. Such a page either calls across
 * origins, which the browser admits to, or points a name of its own at this machine, which Host shows. */
#ifndef QD_SERVER_ACCESS_SITE_GUARD_H
#define QD_SERVER_ACCESS_SITE_GUARD_H

#include "core/common.h"

/* An absent header is NULL. */
typedef struct qd_site_headers {
    const char *host;
    const char *origin;
    const char *fetch_site; /* Sec-Fetch-Site */
    const char *fetch_mode; /* Sec-Fetch-Mode */
    const char *fetch_dest; /* Sec-Fetch-Dest */
    const char *referer;
    const char *accept;
} qd_site_headers;

/* QD_FORBIDDEN unless the request is for an IP address, localhost, `own_host` or one of `allowed_hosts` (separated by
 * commas; may be NULL), and comes from no page or from one that this daemon served. */
qd_status qd_check_site(const qd_site_headers *headers, const char *own_host, const char *allowed_hosts, qd_error *err);

#endif
