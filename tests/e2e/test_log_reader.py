"""The log, when its reader stalls and when a reply is cut."""

import re
import socket
import subprocess

import numpy as np
import pytest
from support.daemon import BINARY, Client, npy
from support.wire import log_line, metrics, send_head

pytestmark = pytest.mark.concurrent


@pytest.fixture
def piped():
    """A daemon whose log is a pipe that nobody reads, and a client of it."""
    with subprocess.Popen([BINARY, "--listen=127.0.0.1:0", "--store=memory"], stderr=subprocess.PIPE) as process:
        try:
            line = next(line for line in process.stderr if b"listening on" in line)
            yield process, Client(int(re.search(rb"127\.0\.0\.1:(\d+)", line)[1]))
        finally:
            process.kill()


def overfill_log(client):
    """Makes calls with long lines until some are dropped."""
    for _ in range(30):
        for _ in range(100):
            client.get("/" + "x" * 1200).refused(404)
        if metrics(client)["quantd_log_lines_dropped_total"] > 0:
            return
    pytest.fail("no line was dropped")


def test_a_stalled_reader_holds_up_neither_calls_nor_the_exit(piped):
    process, client = piped
    overfill_log(client)
    process.terminate()
    assert process.wait(120) == 0


def test_a_reader_that_comes_back_gets_whole_lines(piped):
    process, client = piped
    overfill_log(client)
    for _ in range(500):
        assert re.fullmatch(rb"\S+Z info request id=\S+ client=[^Z]*\n", process.stderr.readline())


def test_a_cut_reply_is_logged_with_the_bytes_that_left(start_daemon):
    daemon = start_daemon()
    body = npy(np.ones(12 << 20, np.float32))
    with send_head(daemon, "POST /fake-quantize", f"Content-Length: {len(body)}", "X-Request-Id: cut") as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.sendall(body)
        received = 0
        while received < 1 << 20:
            piece = connection.recv(65536)
            assert piece
            received += len(piece)
    line = log_line(daemon, "id=cut ")
    sent = int(re.search(r"bytes_out=(\d+)", line)[1])
    assert "cut_short" in line and received <= sent < len(body) - (1 << 20)
    assert metrics(daemon)['quantd_response_bytes_total{route="/fake-quantize",method="POST"}'] == sent
