/* Stops a web page of another site from calling, through the user's browser, a daemon that has no token. Such a page
 * can call across origins, which the browser reveals in Origin, Sec-Fetch-Site or Referer. Or it can point its own DNS
 * name at this machine (DNS rebinding), and then that name shows in Host. */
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

/* Returns QD_FORBIDDEN unless both of these hold. Host is absent, or is an IP address, localhost, a name that ends in
 * .localhost, `own_host`, or one of `allowed_hosts` (separated by commas; may be NULL). And the other headers do not
 * show that another site's page made the request, unless it was by a link that the user followed. */
qd_status qd_check_site(const qd_site_headers *headers, const char *own_host, const char *allowed_hosts, qd_error *err);

#endif
