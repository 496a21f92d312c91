/* The page at /, which assemble.cmake makes from this folder. */
#ifndef QD_SERVER_WEB_PAGE_H
#define QD_SERVER_WEB_PAGE_H

#include "core/common.h"

extern const qd_bytes qd_page_html;
extern const char qd_page_policy[]; /* Its Content-Security-Policy. */

#endif
