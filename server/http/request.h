/* The life of one HTTP request, on its connection's thread: checking access and load, passing the body to the API,
 * sending the reply, and logging. These functions are libmicrohttpd's callbacks. */
#ifndef QD_SERVER_HTTP_REQUEST_H
#define QD_SERVER_HTTP_REQUEST_H

#include <microhttpd.h>

/* Is called when the request line has been read, with the qd_server as `state`. The request is created here because
 * only this callback sees the URL as it was sent: once decoded, a %2F inside a name cannot be told from a slash.
 * Returns NULL if there is no memory. The other two callbacks get the result in `*context`. */
void *qd_http_request_new(void *state, const char *target, struct MHD_Connection *http);

/* Is called once when the headers have arrived, then with each piece of the body, and last with an empty piece. `*size`
 * receives the number of bytes at the end of the piece that were not consumed. MHD_NO closes the connection. */
enum MHD_Result qd_http_request_advance(void *state, struct MHD_Connection *http, const char *decoded_path,
                                        const char *method, const char *version, const char *data, size_t *size,
                                        void **context);

/* Logs the request, counts it in the metrics and frees it, whether or not it was completed. */
void qd_http_request_end(void *state, struct MHD_Connection *http, void **context, enum MHD_RequestTerminationCode how);

#endif
