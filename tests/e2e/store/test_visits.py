"""A session outlives the calls that are using it, and a call does not bring back one that was deleted."""

import numpy as np
import pytest
import safetensors.numpy
from support.daemon import npy
from support.wire import read_reply, send_head, wait_for

pytestmark = pytest.mark.concurrent
MATRIX = np.random.default_rng(0).standard_normal((128, 128)).astype(np.float32)


def slow_calls(daemon):
    """The first line and the body of each kind of call that writes to the session `s`."""
    daemon.post("/calibrate", MATRIX, session="source", name="x", axis=0).ok()
    state = daemon.get("/sessions/source/export", to="state").ok().body
    return [
        ("PUT /sessions/s/weights", safetensors.numpy.save({"a.weight": MATRIX})),
        ("PUT /sessions/s/weights/b", npy(MATRIX)),
        ("POST /calibrate?session=s&name=c", npy(MATRIX)),
        ("POST /calibrate?session=s&name=d", b"[1, 2]"),
        ("POST /fake-quantize?session=s&name=e&observe=true", npy(MATRIX)),
        ("POST /sessions/s/merge", state),
    ]


def begin(daemon, first_line, body):
    """Returns once the daemon has begun the call, with a function that sends the body and gives the reply."""
    connection = send_head(daemon, first_line, "Transfer-Encoding: chunked", "Expect: 100-continue")
    with connection.makefile("rb", buffering=0) as lines:
        assert b" 100 " in lines.readline() and lines.readline() == b"\r\n"

    def finish():
        with connection:
            connection.sendall(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))
            return read_reply(connection)

    return finish


def outlast_a_time_to_live(daemon):
    """Gives `s` a second to live, and waits until a session that was given the same after it has expired."""
    daemon.post("/sessions", session="s", ttl_seconds=1).ok()
    daemon.post("/sessions", session="unused", ttl_seconds=1).ok()
    wait_for(lambda: daemon.get("/sessions/unused").status == 404)


def test_a_session_expires_only_after_its_calls(store, start_daemon):
    daemon = start_daemon("--client-timeout=10m", store=store)
    daemon.put("/sessions/s/weights/earlier", MATRIX).ok()
    *calls, last = [begin(daemon, *call) for call in slow_calls(daemon)]
    outlast_a_time_to_live(daemon)
    for finish in calls:
        finish().ok()
    session = daemon.get("/sessions/s").json()
    assert (session["weight_count"], session["calibrator_count"], session["ttl_seconds"]) == (3, 3, 1)
    last().ok()
    wait_for(lambda: daemon.get("/sessions/s").status == 404)


def test_a_session_outlives_its_export(store, start_daemon):
    daemon = start_daemon("--client-timeout=10m", store=store)
    daemon.put("/sessions/s/weights/w", np.ones((4096, 4096), np.float16)).ok()
    with send_head(daemon, "GET /sessions/s/weights/w?format=npy") as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"  # The rest is too large for the sockets' buffers.
        outlast_a_time_to_live(daemon)
        daemon.get("/sessions/s").ok()
    wait_for(lambda: daemon.get("/sessions/s").status == 404)


@pytest.mark.parametrize("is_made_again", [False, True])
def test_calls_fail_if_their_session_is_deleted(store, start_daemon, is_made_again):
    daemon = start_daemon("--client-timeout=10m", store=store)
    other = daemon if store == "quantd.db" else start_daemon(store=store)
    daemon.post("/sessions", session="s").ok()
    calls = [begin(daemon, *call) for call in slow_calls(daemon)]
    other.delete("/sessions/s").ok()
    if is_made_again:
        other.post("/sessions", session="s").ok()
    for finish in calls:
        finish().refused(404, "was deleted")
    if is_made_again:
        session = daemon.get("/sessions/s").json()
        assert (session["weight_count"], session["calibrator_count"]) == (0, 0)
    else:
        daemon.get("/sessions/s").refused(404)


def test_a_small_body_that_comes_in_pieces_counts_too(store, start_daemon):
    daemon = start_daemon("--client-timeout=10m", store=store)
    expiry = daemon.post("/sessions", session="s", ttl_seconds=3600).json()["expires_at"]
    with send_head(daemon, "POST /calibrate?session=s", "Content-Length: 6") as connection:
        connection.sendall(b"[1, ")
        wait_for(lambda: daemon.get("/sessions/s").json()["expires_at"] > expiry)
        daemon.delete("/sessions/s").ok()
        connection.sendall(b"2]")
        read_reply(connection).refused(404, "was deleted")
