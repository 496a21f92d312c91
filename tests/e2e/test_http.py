"""The protocol: framing, refusals that a client can read, the log and the metrics."""

import io
import json
import re
import socket
import struct
from urllib.parse import quote

import numpy as np
import pytest
from support.daemon import npy
from support.wire import log_line, metrics, read_reply, read_to_end, send_head, wait_for

ODD_NAMES = ['say "hi"', "two\r\nX-Injected: 1", "100%s%n", "../..", "<script>x</script>", "\x1b[2J\\", "a\u2028b"]


def test_a_connection_serves_many_requests_and_refusals(quantd):
    ids = set()
    with send_head(quantd, "GET /healthz") as connection:
        read_reply(connection).ok()
        for path, body, status in [("/quantize", "[1]", 200), ("/nope", "[1]", 404), ("/quantize", "[1,", 400)] * 2:
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall((head + body).encode())
            reply = read_reply(connection)
            assert reply.status == status
            ids.add(reply.headers["X-Request-Id"])
    assert len(ids) == 6


def test_head_is_get_without_the_body(quantd):
    with send_head(quantd, "HEAD /info", "Connection: close") as connection:
        head, _, body = read_to_end(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200") and body == b""
    assert f"Content-Length: {len(quantd.get('/info').body)}".encode() in head


def test_a_target_in_absolute_form_is_served(quantd):
    with send_head(quantd, "GET http://me:hunter2@localhost/healthz") as connection:
        line = log_line(quantd, read_reply(connection).ok().headers["X-Request-Id"] + " ")
    assert "path=/healthz " in line


def test_a_chunked_body_equals_a_plain_one(quantd):
    body = npy(np.random.default_rng(0).standard_normal(100_000, np.float32))
    chunked = quantd.post("/fake-quantize", (body[i : i + 7001] for i in range(0, len(body), 7001)))
    assert chunked.ok().body == quantd.post("/fake-quantize", body).ok().body


def test_a_long_query_is_read(quantd):
    scales = ",".join(["0.125000000"] * 4000)
    reply = quantd.post(f"/quantize?axis=0&scale={scales}", [1] * 4000)
    assert reply.json()["values"] == [8] * 4000


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        (["Content-Length: 3", "Transfer-Encoding: chunked"], "one of the two"),
        (["Transfer-Encoding: gzip"], "only chunked"),
        (["Content-Length: 3", "Content-Length: 4"], "came twice"),
    ],
)
def test_a_body_of_unclear_length_is_refused_and_the_connection_closed(quantd, headers, words):
    with send_head(quantd, "POST /quantize", *headers) as connection:
        reply = read_reply(connection)
        if "X-Request-Id" in reply.headers:
            reply.refused(400, words)
        else:  # From version 1.0, libmicrohttpd refuses some of these by itself.
            assert reply.status in (400, 501)
        assert read_to_end(connection) == b""


def test_a_call_whose_headers_leave_no_room_for_a_reply_is_not_made(quantd, session):
    quantd.post("/calibrate", [1], session=session, headers={"X-Padding": "a" * 120_000}).refused(413, "112 KiB")
    quantd.get(f"/sessions/{session}").refused(404)
    quantd.post("/calibrate", [1], session=session, headers={"X-Padding": "a" * 110_000}).ok()


def test_malformed_http_is_logged_as_such(quantd, session):
    with send_head(quantd, f"POST /{session}", "Content-Length: many") as connection:
        assert read_to_end(connection).startswith(b"HTTP/1.1 400")
    assert re.search("status=400 .* cut_short=broken", log_line(quantd, session))


def test_a_client_that_sends_all_before_it_reads_sees_its_refusal(start_daemon):
    daemon = start_daemon("--max-body", "1MiB")
    batch = np.zeros(13_000_000, np.float32)
    daemon.post("/quantize", batch).refused(413, "--max-body")
    daemon.post("/quantize", iter([npy(batch)])).refused(413, "--max-body")
    daemon.post("/nope", batch).refused(404)
    batch[5] = np.nan
    daemon.post("/calibrate", batch).refused(422, "nan")


@pytest.mark.parametrize(
    "headers", [["Content-Length: 2000000000", "Expect: 100-continue"], [f"Content-Length: {2**63}"]]
)
def test_a_refusal_does_not_wait_for_a_body_that_need_not_come(quantd, headers):
    with send_head(quantd, "POST /quantize", *headers) as connection:
        read_reply(connection).refused(413)


def test_a_client_that_leaves_changes_and_holds_nothing(start_daemon):
    daemon = start_daemon()
    body = npy(np.ones(1_000_000, np.float32))
    for path, resets in [("/calibrate", False), ("/fake-quantize", True)]:
        with send_head(daemon, f"POST {path}?session=s", f"Content-Length: {len(body)}") as connection:
            connection.sendall(body[:-4])
            # Wait until the daemon has read the headers, since a reset would discard them.
            wait_for(lambda: metrics(daemon)["quantd_calls"] == 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
        assert re.search(r"status=499 .* cut_short=(disconnected|broken)", log_line(daemon, f"path={path} "))
    daemon.get("/sessions/s").refused(404)
    wait_for(lambda: metrics(daemon)["quantd_calls"] == 0)
    assert metrics(daemon)["quantd_memory_held_bytes"] < 100_000


@pytest.mark.large
def test_the_defaults_take_a_body_of_300_mib(start_daemon):
    batch = np.tile(np.float32([-127, 3, 64]), 25 << 20)
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(batch))
    headers = {"Content-Length": str(file.tell() + batch.nbytes)}
    reply = start_daemon().post("/quantize", iter([file.getvalue(), batch.data]), headers=headers, format="npy")
    assert np.array_equal(reply.array(), batch)


def test_a_request_is_one_line_of_the_log(quantd):
    reply = quantd.post("/quantize?axis=9", [1])
    request_id = reply.headers["X-Request-Id"]
    assert re.fullmatch(
        rf"\d{{4}}-\d\d-\d\dT[\d:.]{{12}}Z info request id={request_id} client=127.0.0.1 method=POST path=/quantize "
        rf"status=400 ms=[\d.]+ bytes_in=3 bytes_out={len(reply.body)} "
        rf'code={reply.refused(400)["code"]} detail="axis.*"',
        log_line(quantd, f"id={request_id} "),
    )


def test_only_a_plain_request_id_is_adopted(quantd):
    assert quantd.get("/healthz", headers={"X-Request-Id": "job-7.a"}).headers["X-Request-Id"] == "job-7.a"
    for unfit in ['a"b', "a b", "a" * 65]:
        assert unfit not in quantd.get("/healthz", headers={"X-Request-Id": unfit}).headers["X-Request-Id"]


def test_a_higher_log_level_leaves_requests_out(start_daemon):
    daemon = start_daemon("--log-level", "warning")
    daemon.get("/info").ok()
    daemon.stop()
    assert [line for line in daemon.log().splitlines() if "listening on" not in line] == []


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_odd_names_stay_text_in_the_log_the_metrics_and_headers(start_daemon, log_format):
    daemon = start_daemon("--log-format", log_format)
    replies = []
    for name in ODD_NAMES:
        path = f"/sessions/s/calibrators/{quote(name, safe='')}"
        replies += [daemon.put(path, {}).ok(), daemon.get(path).ok(), daemon.get(path + "x")]
        replies.append(daemon.post("/calibrate", {"session": "s", "tensors": {name: [float("nan")]}}))
        assert name in replies[-1].refused(422)["detail"]
    with send_head(daemon, 'B"\x1bD /a"\x1b\xff{}\\') as connection:
        replies.append(read_reply(connection))
    for reply in replies:
        assert "X-Injected" not in reply.headers and reply.headers["X-Content-Type-Options"] == "nosniff"

    wait_for(lambda: daemon.log().count("\n") == 1 + len(replies))
    labels = set(re.findall(r'(?:route|method)="(.*?)"', daemon.get("/metrics").body.decode()))
    assert labels == {
        "/sessions/{session}/calibrators/{name}",
        "/calibrate",
        "unmatched",
        "GET",
        "PUT",
        "POST",
        "other",
    }

    daemon.stop()
    lines = daemon.log_path.read_text(encoding="utf-8").splitlines()
    assert len(lines) == len(replies) + 4 and all(line.isprintable() for line in lines)
    if log_format == "json":
        details = [json.loads(line).get("detail", "") for line in lines]
        assert all(any(name in detail for detail in details) for name in ODD_NAMES if name.isascii())


def test_metrics_count_requests(start_daemon):
    daemon = start_daemon()
    replies = [daemon.post("/calibrate", [1, 2], session="s") for _ in range(3)] + [
        daemon.post("/calibrate", b"[1,,2]")
    ]
    wait_for(lambda: daemon.log().count("path=/calibrate") == 4)
    samples = metrics(daemon)
    labels = 'route="/calibrate",method="POST"'
    assert samples[f'quantd_requests_total{{{labels},status="200"}}'] == 3
    assert samples[f'quantd_requests_total{{{labels},status="400"}}'] == 1
    assert samples[f'quantd_request_duration_seconds_bucket{{{labels},le="600"}}'] == 4
    assert samples[f"quantd_request_bytes_total{{{labels}}}"] == 24
    assert samples[f"quantd_response_bytes_total{{{labels}}}"] == sum(len(reply.body) for reply in replies)
    assert samples["quantd_store_writes_total"] >= 3
