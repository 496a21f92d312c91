#include "server/access/certificate.h"

#include <stdlib.h>
#include <string.h>

#include "server/resources/system.h"

void qd_certificate_release(qd_certificate *certificate)
{
    if (!certificate || --certificate->holders > 0)
        return;
    if (certificate->credentials)
        gnutls_certificate_free_credentials(certificate->credentials);
    if (certificate->key)
        explicit_bzero(certificate->key, strlen(certificate->key));
    free(certificate->key);
    free(certificate->chain);
    free(certificate);
}

static qd_status read_files(const qd_tls *tls, qd_certificate *out, qd_error *err)
{
    QD_TRY(qd_read_small_file(tls->chain_path, "--tls-cert", &out->chain, err));
    QD_TRY(qd_read_small_file(tls->key_path, "--tls-key", &out->key, err));
    const gnutls_datum_t chain = {(unsigned char *)out->chain, (unsigned)strlen(out->chain)};
    const gnutls_datum_t key = {(unsigned char *)out->key, (unsigned)strlen(out->key)};
    int result = gnutls_certificate_allocate_credentials(&out->credentials);
    if (result >= 0)
        result = gnutls_certificate_set_x509_key_mem(out->credentials, &chain, &key, GNUTLS_X509_FMT_PEM);
    if (result < 0)
        return qd_fail(err, QD_INVALID, NULL,
                       "--tls-cert and --tls-key must be a PEM certificate and its key, with no passphrase: %s",
                       gnutls_strerror(result));
    return QD_OK;
}

qd_status qd_tls_load(qd_tls *tls, qd_error *err)
{
    qd_certificate *loaded = calloc(1, sizeof *loaded);
    if (!loaded)
        return qd_fail(err, QD_NO_MEMORY, "--tls-cert", "there is no memory for the certificate");
    loaded->holders = 1;
    const qd_status status = read_files(tls, loaded, err);
    if (status != QD_OK) {
        qd_certificate_release(loaded);
        return status;
    }
    QD_HOLD(&tls->lock);
    qd_certificate_release(tls->current);
    tls->current = loaded;
    return QD_OK;
}

qd_certificate *qd_tls_hold(qd_tls *tls)
{
    QD_HOLD(&tls->lock);
    tls->current->holders++;
    return tls->current;
}
