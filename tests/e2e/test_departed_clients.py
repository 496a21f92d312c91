"""Work stops when its client has gone, and goes on for a client that closed only its sending side."""

import http.client
import io
import socket
import ssl
import time

import numpy as np
import pytest
from support.daemon import Daemon, npy
from support.wire import connect, log_line, make_certificate, read_to_end, wait_for

INTERIM = b"HTTP/1.1 100 Continue\r\n\r\n"
INPUTS = 2048


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    """For each scheme, a daemon with slow kernels and a function that connects to it."""
    folder = tmp_path_factory.mktemp("departed")
    certificate, key = make_certificate(folder, "own")
    trusting = ssl.create_default_context(cafile=certificate)
    flags = ["--threads=1", "--kernels=scalar", "--max-memory=2G", "--client-timeout=10m"]
    with (
        Daemon(folder / "http", *flags, store="memory") as plain,
        Daemon(folder / "https", *flags, "--tls-cert", certificate, "--tls-key", key, store="memory") as secure,
    ):
        ways = {
            "http": (plain, lambda: connect(plain)),
            "https": (secure, lambda: trusting.wrap_socket(connect(secure), server_hostname="127.0.0.1")),
        }
        for _, open_connection in ways.values():
            for name, outputs in [("small", 16), ("large", 4096)]:
                body = npy(np.ones((outputs, INPUTS), np.float16))
                with open_connection() as connection:
                    connection.sendall(head(f"PUT /sessions/s/weights/{name} HTTP/1.1", body, name) + body)
                    assert connection.recv(12) == b"HTTP/1.1 200"
        yield ways


def head(first_line, body, request_id, *more):
    headers = ["Host: localhost", f"Content-Length: {len(body)}", f"X-Request-Id: {request_id}", "Connection: close"]
    return "\r\n".join([first_line, *headers, *more, "", ""]).encode()


def send_product(connection, weights, rows, version, request_id, seconds=0):
    """Takes at least `seconds` over the request, and closes the sending side. The FIN goes with the body's last byte,
    so that the daemon has it before any work begins."""
    body = npy(np.ones((rows, INPUTS), np.float16))
    first_line = f"POST /linear?session=s&weights={weights}&activations=dynamic HTTP/{version}"
    connection.sendall(head(first_line, body, request_id, "Expect: 100-continue"))
    if version == "1.1":
        assert connection.recv(100) == INTERIM  # The daemon has begun the call, so the pause counts.
    connection.sendall(body[:-1])
    time.sleep(seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    connection.sendall(body[-1:])
    socket.socket.shutdown(connection, socket.SHUT_WR)  # An SSLSocket's own method would drop its keys.


def send_long_product(connection, version, request_id):
    send_product(connection, "large", 8192, version, request_id)  # 140 billion operations.


def assert_stopped(daemon, request_id):
    wait_for(lambda: request_id in daemon.log(), 300)
    assert "hung up" in log_line(daemon, request_id)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_work_stops_after_an_ordinary_close(daemons, session, scheme):
    daemon, open_connection = daemons[scheme]
    with open_connection() as connection:
        send_long_product(connection, "1.1", session)
    assert_stopped(daemon, session)


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_keepalives_find_a_client_that_no_interim_reply_can(daemons, session, version):
    daemon, open_connection = daemons["http"]
    with open_connection() as connection:
        # The kernel then forgets the closed socket after a second, and not after a minute.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_LINGER2, 1)
        send_long_product(connection, version, session)
        if version == "1.1":
            assert connection.recv(100) == INTERIM
    assert_stopped(daemon, session)


class Received:
    def __init__(self, data):
        self.makefile = lambda _: io.BytesIO(data)


@pytest.mark.concurrent
@pytest.mark.parametrize(("scheme", "version"), [("http", "1.1"), ("https", "1.1"), ("http", "1.0")])
def test_a_client_that_closed_only_its_sending_side_is_answered(daemons, session, scheme, version):
    with daemons[scheme][1]() as connection:
        send_product(connection, "small", 32, version, session, seconds=1)
        received = read_to_end(connection)
    assert received.startswith((INTERIM if version == "1.1" else b"") + b"HTTP/1.1 200 ")
    response = http.client.HTTPResponse(Received(received))
    response.begin()
    np.testing.assert_allclose(np.load(io.BytesIO(response.read())), np.full((32, 16), INPUTS), rtol=1e-5)
