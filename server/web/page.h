/* The web page served at /. At build time, assemble.cmake joins the files of this folder into these two constants. */
#ifndef QD_SERVER_WEB_PAGE_H
#define QD_SERVER_WEB_PAGE_H

#include "core/common.h"

extern const qd_bytes qd_page_html;
extern const char qd_page_policy[]; /* The page's Content-Security-Policy header. */

#endif
