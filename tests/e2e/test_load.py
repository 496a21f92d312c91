"""Bounds and deadlines, with many clients or slow ones."""

import contextlib
import http.client
import io
import resource
import select
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from support.daemon import npy
from support.wire import connect, log_line, metrics, read_reply, read_to_end, send_head, wait_for

pytestmark = pytest.mark.concurrent
MIB = 1 << 20


def batch_of(mebibytes):
    """Whole numbers with an amax of 127, which fake quantization leaves as they are."""
    return npy(np.tile(np.float32([127, -3, 50, 0]), int(mebibytes * MIB) // 16))


def stall(daemon, body):
    """Begins a call, and never sends the body's last byte."""
    connection = send_head(daemon, "POST /fake-quantize", f"Content-Length: {len(body)}")
    connection.sendall(memoryview(body)[:-1])
    return connection


def assert_busy(reply, *words):
    reply.refused(429, *words)
    assert int(reply.headers["Retry-After"]) > 0


def test_calls_past_the_bound_get_429_and_health_checks_and_metrics_do_not(start_daemon):
    daemon = start_daemon("--max-connections", "2")
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            upload = stack.enter_context(
                send_head(daemon, "PUT /quantize", "Content-Length: 3", "Expect: 100-continue")
            )
            assert b"100 Continue" in upload.recv(100)
        assert_busy(daemon.post("/quantize", batch_of(8)), "--max-connections")
        daemon.get("/healthz").ok()
        daemon.get("/readyz").ok()
        assert metrics(daemon)["quantd_calls"] == 2
    wait_for(lambda: daemon.post("/quantize", [1]).status == 200)


def test_a_client_does_not_meet_its_own_last_call(start_daemon):
    daemon = start_daemon("--max-connections", "1")
    assert Counter(daemon.post("/quantize", [1]).status for _ in range(1000)) == {200: 1000}


def test_idle_connections_cannot_lock_others_out(start_daemon):
    daemon = start_daemon("--max-connections", "4")
    with contextlib.ExitStack() as stack:
        upload = stack.enter_context(stall(daemon, b"[1]"))
        wait_for(lambda: metrics(daemon)["quantd_calls"] == 1)
        for _ in range(8):
            for _ in range(50):
                stack.enter_context(connect(daemon))
            daemon.get("/healthz").ok()
        assert metrics(daemon)["quantd_connections_cut_total"] > 250
        upload.sendall(b"]")
        read_reply(upload).ok()


def test_memory_is_refused_for_now_or_for_good(start_daemon):
    daemon = start_daemon("--max-memory", "32MiB")
    daemon.post("/fake-quantize", batch_of(30)).refused(413, "--max-memory")
    daemon.post("/dequantize?scale=1", np.zeros(7 * MIB, np.int8)).refused(413, "--max-memory")
    with stall(daemon, batch_of(24)):
        wait_for(lambda: metrics(daemon)["quantd_memory_held_bytes"] > 24 * MIB)
        assert_busy(daemon.post("/fake-quantize", batch_of(8)), "memory")
        daemon.post("/quantize", [1]).ok()
    wait_for(lambda: daemon.post("/fake-quantize", batch_of(8)).status == 200)


@pytest.mark.parametrize("form", ["npy", "json"])
def test_a_slow_upload_holds_only_what_has_arrived(start_daemon, form):
    daemon = start_daemon("--max-memory", "64MiB", "--client-timeout", "10m")
    body = batch_of(20) if form == "npy" else b"[127," + b" " * (20 * MIB) + b"-3]"
    with send_head(daemon, "POST /fake-quantize", f"Content-Length: {len(body)}") as slow:
        slow.sendall(body[: 3 * MIB])
        wait_for(lambda: 3 * MIB < metrics(daemon)["quantd_memory_held_bytes"] < 5 * MIB)
        daemon.post("/fake-quantize", batch_of(20)).ok()
        wait_for(lambda: metrics(daemon)["quantd_memory_held_bytes"] < 5 * MIB)
        slow.sendall(body[3 * MIB :])
        reply = read_reply(slow).ok()
    assert reply.body.endswith(body[-20 * MIB :]) if form == "npy" else reply.json()["output"] == [127, -3]
    wait_for(lambda: metrics(daemon)["quantd_memory_held_bytes"] < MIB)


def test_heavy_calls_wait_for_a_work_slot_or_get_429(start_daemon):
    body = b"[" + b"1.5," * 300_000 + b"1]"

    def crowd(daemon):
        with ThreadPoolExecutor(6) as pool:
            return Counter(pool.map(lambda _: daemon.post("/fake-quantize", body).status, range(12)))

    assert crowd(start_daemon("--max-work", "1")) == {200: 12}
    no_queue = start_daemon("--max-work", "1", "--queue-timeout", "0")
    wait_for(lambda: crowd(no_queue).keys() == {200, 429})


@pytest.mark.parametrize("reads_wait", [False, True])
def test_a_call_whose_client_left_the_queue_is_not_run(start_daemon, postgres, reads_wait):
    url = postgres.new_database()
    daemon = start_daemon("--max-work", "1", store=url)
    body = batch_of(0.125)

    def observe(name):
        first_line = f"POST /fake-quantize?observe=true&session=s&name={name}"
        connection = send_head(daemon, first_line, f"Content-Length: {len(body)}", f"X-Request-Id: {name}")
        connection.sendall(body)
        return connection

    with postgres.locked(url, for_reads_too=reads_wait):
        running = observe("running")
        wait_for(lambda: metrics(daemon)["quantd_work_running"] == 1)
        with observe("left"):
            stayed = observe("stayed")
            wait_for(lambda: metrics(daemon)["quantd_work_waiting"] == 2)
    with running, stayed:
        assert read_reply(running).status == read_reply(stayed).status == 200
    assert "hung up" in log_line(daemon, "id=left ")
    assert list(daemon.get("/sessions/s/calibrators").json()["calibrators"]) == ["running", "stayed"]


def test_a_large_body_needs_a_work_slot_on_every_route(start_daemon, postgres):
    url = postgres.new_database()
    daemon = start_daemon("--max-work", "1", "--queue-timeout", "0", store=url)
    calls = [
        (method.upper(), path.format(session="s", name="n"))
        for path, operations in daemon.get("/openapi.json").json()["paths"].items()
        for method in operations.keys() & {"post", "put"}
    ]
    assert ("POST", "/sessions/s/merge") in calls
    table, archive = b"1,2\n" * 20_000, io.BytesIO()
    np.savez_compressed(archive, input=np.zeros(MIB, np.float32))
    daemon.post("/calibrate", np.ones((2, 20_000), np.float32), session="wide", axis=1).ok()
    state = daemon.get("/sessions/wide/export", to="state").ok().body

    with ThreadPoolExecutor(1) as pool:
        with postgres.locked(url):
            running = pool.submit(daemon.post, "/sessions/s/merge", state)
            wait_for(lambda: metrics(daemon)["quantd_work_running"] == 1)
            for method, path in calls:
                assert_busy(daemon.call(method, path, table), "--queue-timeout")
            assert_busy(daemon.post("/quantize", archive.getvalue()), "--queue-timeout")
            daemon.post("/quantize", [1]).ok()
        running.result().ok()


def trickle(connection, data):
    """Sends a byte now and then, and returns whether the daemon hung up before all were sent."""
    with connection:
        for byte in data:
            if select.select([connection], [], [], 0.2)[0]:
                return read_to_end(connection) == b""
            connection.sendall(bytes([byte]))
    return False


def test_stalled_and_trickling_clients_are_cut_and_a_steady_one_is_not(start_daemon):
    daemon = start_daemon("--client-timeout", "2", "--min-rate", "10KiB")
    body = batch_of(16)

    def send_nothing():
        with connect(daemon) as connection:
            return read_to_end(connection) == b""

    def stall_after_a_burst():
        with stall(daemon, body) as connection:
            return read_to_end(connection) == b""

    def never_read():
        with stall(daemon, body) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
            connection.sendall(body[-1:])
            wait_for(lambda: [x for x in daemon.log().splitlines() if "status=200" in x and "=stalled" in x])
        return True

    def read_steadily():
        with stall(daemon, body) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
            connection.sendall(body[-1:])
            with http.client.HTTPResponse(connection) as response:
                response.begin()
                received = 0
                while piece := response.read(MIB // 4):
                    received += len(piece)
                    time.sleep(0.06)
        return received > 16 * MIB

    def upload_steadily():
        with send_head(daemon, "POST /calibrate", f"Content-Length: {len(body)}") as connection:
            for start in range(0, len(body), MIB // 4):
                connection.sendall(body[start : start + MIB // 4])
                time.sleep(0.06)
            return read_reply(connection).status == 200

    clients = [
        send_nothing,
        stall_after_a_burst,
        never_read,
        read_steadily,
        upload_steadily,
        lambda: trickle(connect(daemon), b"GET /" + b"a" * 200),
        lambda: trickle(connect(daemon), b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 40),
        lambda: trickle(send_head(daemon, "POST /quantize", "Content-Length: 999"), b" " * 200),
    ]
    with ThreadPoolExecutor(len(clients)) as pool:
        assert list(pool.map(lambda client: client(), clients)) == [True] * len(clients)
    assert "status=408" in log_line(daemon, "path=/quantize ")


def serve_500_clients(daemon):
    """100 stall, 100 have 4 MiB in flight at once, 300 make small calls, and one more watches /healthz."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    large, partial = batch_of(4), batch_of(0.25)
    start = Barrier(400)

    def call(client):
        if client % 4 == 0:
            with stall(daemon, large) as upload:
                start.wait(120)
                upload.sendall(large[-1:])
                reply = read_reply(upload)
            assert reply.status != 200 or reply.body[-4 * MIB :] == large[-4 * MIB :]
            return [("large", reply.status)]
        start.wait(120)
        return [("small", daemon.post("/calibrate", [client], session="crowd").status) for _ in range(2)]

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(400) as pool:
        for _ in range(100):
            stack.enter_context(stall(daemon, partial))
        calls = [pool.submit(call, client) for client in range(400)]
        while not all(each.done() for each in calls):
            daemon.get("/healthz").ok()
            time.sleep(0.02)
    outcomes = Counter(outcome for each in calls for outcome in each.result())

    assert {status for _, status in outcomes} <= {200, 429}, outcomes
    assert outcomes["large", 200] > 0 and outcomes["large", 429] > 0, outcomes
    assert daemon.get("/sessions/crowd/calibrators/input").json()["batches"] == outcomes["small", 200] > 0
    wait_for(lambda: metrics(daemon)["quantd_calls"] == 0)
    assert metrics(daemon)["quantd_memory_held_bytes"] < MIB
    return outcomes


def test_500_clients_each_get_an_answer(start_daemon):
    serve_500_clients(start_daemon("--max-memory", "128MiB", "--max-connections", "300", "--client-timeout", "10m"))


@pytest.mark.large
def test_500_clients_keep_memory_within_the_stated_bound(start_daemon):
    daemon = start_daemon("--max-memory", "128MiB", "--client-timeout", "10m")
    outcomes = serve_500_clients(daemon)
    print(outcomes, f"peak {daemon.peak_memory() / MIB:.0f} MiB")
    # The formula of docs/operating.md.
    assert daemon.peak_memory() < 128 * MIB + 501 * 192 * 1024 + 48 * MIB
