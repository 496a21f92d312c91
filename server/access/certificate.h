/* The certificate and key of --tls-cert and --tls-key, which can be replaced while connections use the earlier ones. */
#ifndef QD_SERVER_ACCESS_CERTIFICATE_H
#define QD_SERVER_ACCESS_CERTIFICATE_H

#include <gnutls/gnutls.h>
#include <pthread.h>

#include "core/common.h"

typedef struct qd_certificate {
    char *chain, *key; /* PEM text. */
    gnutls_certificate_credentials_t credentials;
    _Atomic size_t holders;
} qd_certificate;

/* Start from the two paths and `.lock = PTHREAD_MUTEX_INITIALIZER`. All threads share it. When none uses it any more,
 * release `current`. */
typedef struct qd_tls {
    const char *chain_path, *key_path;
    pthread_mutex_t lock;
    qd_certificate *current; /* NULL without TLS. */
} qd_tls;

/* Replaces the current certificate with that in the files, or keeps it if that fails. */
qd_status qd_tls_load(qd_tls *tls, qd_error *err);

/* Returns the current certificate, which lasts until it is released. */
qd_certificate *qd_tls_hold(qd_tls *tls);
void qd_certificate_release(qd_certificate *certificate); /* Accepts NULL. */

#endif
