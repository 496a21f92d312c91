"""Connections, retries and errors, seen from a scripted proxy between the client and the daemon."""

import contextlib
import http.server
import multiprocessing
import pickle
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import quantd._http
import safetensors.numpy
from quantd import Client, Error, MaxCalibrator, Unreachable
from quantd._connection import Connection

X = np.float32([1, -2, 3])


@dataclass
class Seen:
    path: str
    key: str | None
    body: bytes
    port: int
    range: str | None


class Handler(http.server.BaseHTTPRequestHandler):
    """Follows the script: "lose" or "cut" the daemon's reply, or answer (status, headers). With no step, relays.

    A function in the script is called before the step that follows it.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.seen.append(
            Seen(self.path, self.headers["Idempotency-Key"], body, self.client_address[1], self.headers["Range"])
        )
        while callable(step := proxy.script.pop(0) if proxy.script else None):
            step()
        for name in proxy.dropped_headers:
            del self.headers[name]
        if isinstance(step, tuple):
            status, headers, content = *step, b"<h1>not now</h1>"
        else:
            reply = proxy.daemon.call(self.command, self.path.removeprefix("/prefix"), body or None, self.headers)
            kept = [
                name
                for name in ("ETag", "Content-Range")
                if name in reply.headers and name not in proxy.dropped_headers
            ]
            status, headers, content = reply.status, {name: reply.headers[name] for name in kept}, reply.body
        length = {} if "Content-Length" in proxy.dropped_headers else {"Content-Length": len(content)}
        self.close_connection = step in ("lose", "cut") or not length
        if step != "lose":
            self.send_response(status)
            for name, value in (headers | length).items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # The client leaves a file that has changed unread.
                self.wfile.write(content[: len(content) // 2] if step == "cut" else content)

    do_GET = do_POST = do_PUT = do_DELETE = relay

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(quantd):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon, server.script, server.seen, server.dropped_headers = quantd, [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}/prefix/"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    """Records the client's pauses, which advance a fake clock and take no real time."""
    taken = []

    class Clock:
        sleep = taken.append
        monotonic = staticmethod(lambda: 1 + sum(taken))
        time = staticmethod(lambda: 784111777)  # Sun, 06 Nov 1994 08:49:37 GMT

    monkeypatch.setattr(quantd._http, "time", Clock)
    return taken


def test_calls_share_one_connection(proxy, session):
    client = Client(proxy.url)
    client.quantize(X)
    client.session(session).calibrate(X)
    with pytest.raises(Error):
        client.quantize(X, axis=3)
    client.session(session).delete()
    client.info()
    assert len(proxy.seen) == 5
    assert len({request.port for request in proxy.seen}) == 1


def test_a_reduced_batch_is_kilobytes(proxy, session):
    x = np.random.default_rng(0).standard_normal(1 << 20, np.float32)
    Client(proxy.url).session(session).calibrate(x, method="entropy")
    (request,) = proxy.seen
    assert request.path == f"/prefix/sessions/{session}/merge"
    assert len(request.body) < 20_000


WRITES = {
    "reduced": lambda s, _: s.calibrate(X),
    "raw": lambda s, _: s.calibrate(np.ones(300_000, np.float32), reduce=False),
    "observe": lambda s, _: s.fake_quantize(X, observe=True),
    "merge": lambda s, state: s.merge(state),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_batch_whose_reply_is_lost_counts_once(proxy, pauses, session, write):
    session = Client(proxy.url).session(session)
    session.calibrate(X)
    state = session.export("state")
    proxy.seen.clear()
    proxy.script += ["lose", (503, {}), "cut"]

    WRITES[write](session, state)

    assert len(proxy.seen) == 4
    assert proxy.seen[0].key
    assert len({(request.path, request.key, request.body) for request in proxy.seen}) == 1
    assert session.calibrator().batches == 2


def test_every_other_write_survives_a_lost_reply(proxy, pauses, session, tmp_path):
    client = Client(proxy.url)
    checkpoint = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"fc.weight": np.eye(4, dtype=np.float32)}, checkpoint)
    named = client.session(session)
    for write in [
        lambda: client.create_session(session),
        lambda: named.create_calibrator("x"),
        lambda: named.reset(),
        lambda: named.freeze(),
        lambda: named.freeze(frozen=False),
        lambda: named.quantize_weights("w", np.eye(4)),
        lambda: named.quantize_checkpoint(checkpoint),
        lambda: named.delete_weights("w"),
        lambda: named.delete_calibrator("x"),
        lambda: named.delete(),
    ]:
        proxy.script.append("lose")
        write()
        first, second = proxy.seen[-2:]
        assert first.key and (first.key, first.body) == (second.key, second.body)
    assert len({request.key for request in proxy.seen}) == 10
    with pytest.raises(Error, match="404"):
        named.delete()


def test_an_export_that_is_cut_off_is_fetched_again(proxy, pauses, session, tmp_path):
    session = Client(proxy.url).session(session)
    session.calibrate(X)
    proxy.script.append("cut")
    session.export_file("state", tmp_path / "state")
    assert (tmp_path / "state").read_bytes() == session.export("state")
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


@pytest.fixture
def model(proxy, session):
    """A session whose export has 4 MiB, and a function that replaces its weight with one of the same shape."""

    def put(seed):
        matrix = np.random.default_rng(seed).standard_normal((2048, 2048), np.float32)
        proxy.daemon.put(f"/sessions/{session}/weights/fc.weight", matrix).ok()

    put(0)
    return Client(proxy.url, retry_seconds=1).session(session), put


def whole_export(proxy, session):
    return proxy.daemon.get(f"/sessions/{session.id}/export?to=compressed-tensors").ok().body


@pytest.mark.parametrize("into_file", [False, True])
def test_a_cut_export_is_resumed(proxy, pauses, model, tmp_path, into_file):
    session, _ = model
    proxy.script += ["cut", "lose", (503, {}), "cut"] * 2
    if into_file:
        session.export_file("compressed-tensors", tmp_path / "model")
    file = (tmp_path / "model").read_bytes() if into_file else session.export("compressed-tensors")
    assert file == whole_export(proxy, session)
    starts = [int(request.range.removeprefix("bytes=").removesuffix("-")) for request in proxy.seen]
    assert len(starts) == 9 and starts == sorted(starts) and starts[1] > len(file) / 3 and starts[-1] > len(file) * 0.8


def test_a_cut_is_noticed_behind_a_proxy_that_drops_the_length(proxy, pauses, model):
    proxy.dropped_headers.append("Content-Length")
    proxy.script += ["cut", "cut"]
    assert model[0].export("compressed-tensors") == whole_export(proxy, model[0])


def test_a_busy_daemon_at_the_start_leaves_time_for_a_restart(proxy, pauses, model):
    session, put = model
    proxy.script += [(429, {}), lambda: pauses.append(600), "cut", lambda: put(1)]
    assert session.export("compressed-tensors") == whole_export(proxy, session)


def test_an_export_that_keeps_changing_is_given_up_for_that_cause(proxy, pauses, model):
    session, put = model
    proxy.script += ["cut", lambda: put(1), "cut", "cut", lambda: put(2), lambda: pauses.append(600), "cut"]
    with pytest.raises(Unreachable, match=r"^a download .* was cut, and the file has changed"):
        session.export("compressed-tensors")


@pytest.mark.parametrize("dropped", [[], ["If-Range"], ["Range"], ["ETag"]])
def test_two_versions_of_an_export_are_never_joined(proxy, pauses, model, tmp_path, dropped):
    session, put = model
    proxy.dropped_headers += dropped
    proxy.script += ["cut", lambda: put(1)]
    session.export_file("compressed-tensors", tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == whole_export(proxy, session)


def test_an_export_starts_again_behind_a_proxy_that_drops_range(proxy, pauses, model):
    proxy.dropped_headers.append("Range")
    proxy.script.append("cut")
    assert model[0].export("compressed-tensors") == whole_export(proxy, model[0])


@pytest.mark.parametrize("script", [["cut"] * 100, ["cut"] + ["lose"] * 100])
def test_an_export_that_stops_growing_is_given_up(proxy, pauses, model, tmp_path, script):
    proxy.script += script
    with pytest.raises(Unreachable):
        model[0].export_file("compressed-tensors", tmp_path / "model")
    assert proxy.script and not list(tmp_path.iterdir())


def test_an_export_whose_session_goes_midway_is_refused(proxy, pauses, model):
    session, _ = model
    proxy.script += ["cut", lambda: proxy.daemon.delete(f"/sessions/{session.id}")]
    with pytest.raises(Error, match="does not exist"):
        session.export("compressed-tensors")


def test_pauses_grow_and_honour_retry_after(proxy, pauses):
    proxy.script += [(502, {})] * 4 + [(429, {"Retry-After": "7"})]
    proxy.script += [(503, {"Retry-After": "Sun, 06 Nov 1994 08:49:47 GMT"}), (503, {"Retry-After": "soon"})]
    Client(proxy.url, retry_seconds=60).info()
    assert pauses[:4] == sorted(pauses[:4]) and pauses[3] >= 4 * pauses[0]
    assert 7 <= pauses[4] < 9 and 10 <= pauses[5] < 14 and pauses[6] <= 5


def test_retries_end_with_the_last_failure(proxy, pauses):
    proxy.script += [(503, {})] * 50
    with pytest.raises(Error, match="not now") as failure:
        Client(proxy.url, retry_seconds=2).info()
    assert (failure.value.status, failure.value.code) == (503, "http_error")
    assert sum(pauses) == pytest.approx(2)

    proxy.script[:] = ["lose"] * 50
    with pytest.raises(Unreachable, match=str(proxy.server_port)):
        Client(proxy.url, retry_seconds=2).info()


@pytest.mark.parametrize("step", [(400, {}), (500, {}), (507, {}), (307, {}), (429, {"Retry-After": "3600"})])
def test_what_waiting_cannot_cure_is_raised_at_once(proxy, pauses, step):
    proxy.script.append(step)
    with pytest.raises(Error) as failure:
        Client(proxy.url).info()
    assert (failure.value.status, pauses, len(proxy.seen)) == (step[0], [], 1)


def test_a_missing_checkpoint_is_not_retried(proxy, pauses, tmp_path):
    with pytest.raises(FileNotFoundError):
        Client(proxy.url).session("s").quantize_checkpoint(tmp_path / "absent")
    assert (pauses, proxy.seen) == ([], [])


def test_an_error_carries_the_daemons_problem_across_processes(quantd):
    problem = quantd.post("/quantize", X, dtype="int1").refused(400, "dtype")
    with pytest.raises(Error) as failure:
        Client(quantd.url).quantize(X, dtype="int1")
    error = pickle.loads(pickle.dumps(failure.value))
    assert (error.status, error.code, error.detail) == (400, problem["code"], problem["detail"])
    assert problem["detail"] in str(error)
    assert error.request_id


def test_a_call_waits_for_the_daemon_to_come_back(start_daemon, caplog):
    daemon = start_daemon()
    session = Client(daemon.url).session("s")
    session.calibrate(X)
    daemon.kill()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(session.calibrate, X * 2)
        while not call.done() and "trying again" not in caplog.text:
            time.sleep(0.01)
        daemon.start()
        observed = call.result()["input"]
    assert (observed.batches, observed.observed_amax) == (2, 6)


def test_url_and_token_come_from_arguments_or_the_environment(start_daemon, tmp_path, monkeypatch):
    token = "0123456789abcdef0123456789abcdef"
    (tmp_path / "token").write_text(token + "\n")
    daemon = start_daemon("--token-file", str(tmp_path / "token"))
    with pytest.raises(Error, match="401"):
        Client(daemon.url, token="wrong").quantize(np.ones(4 << 20, np.float32))
    assert Client(daemon.url, token=token).quantize(X).values[2] == 127
    monkeypatch.setenv("QUANTD_URL", daemon.url)
    monkeypatch.setenv("QUANTD_TOKEN", token)
    assert Client().quantize(X).values[2] == 127
    assert token not in repr(Client())


def test_https_trusts_only_the_given_certificate(start_daemon, tmp_path, pauses):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=quantd"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    url = f"https://127.0.0.1:{start_daemon('--tls-cert', cert, '--tls-key', key).port}"
    assert Client(url, ca_file=cert).quantize(X).values[2] == 127
    with pytest.raises(Unreachable, match="certificate"):
        Client(url).info()
    assert pauses == []


def test_each_piece_of_a_body_has_the_whole_timeout(quantd, session, monkeypatch):
    sent, send = [], Connection.send

    def record(connection, data):
        send(connection, data)
        sent.append((len(data), connection.sock.gettimeout()))

    monkeypatch.setattr(Connection, "send", record)
    own = Client(quantd.url, timeout=600).session(session)
    for _ in ["a new connection", "a kept one"]:
        sent.clear()
        own.calibrate(np.ones(1 << 20, np.float32), reduce=False)
        sizes, timeouts = zip(*sent, strict=True)
        assert set(timeouts) == {600} and max(sizes) <= 1 << 20 and sum(sizes) > 4 << 20


def test_the_history_is_fetched_only_when_it_is_wanted(proxy, session):
    own = Client(proxy.url).session(session)
    calibrator = MaxCalibrator(8, None, False, track_amax=True, session=own)
    calibrator.collect(X)
    assert calibrator.compute_amax() == 3 and "amaxs=false" in proxy.seen[-1].path
    assert calibrator.amaxs == [3]
    assert own.calibrator(amaxs=False).amaxs is None


def hammer(session, worker):
    """Each reply must be the answer to this worker's own request."""
    for step in range(1, 11):
        assert session.client.quantize(np.float32([worker, step]), scale=1).values.tolist() == [worker, step]
        session.calibrate(np.float32([worker * step]))


def test_threads_and_forked_children_share_a_client(quantd, session):
    session = Client(quantd.url).session(session)
    session.calibrate(X)  # Leaves a connection for the children to inherit.
    children = [multiprocessing.get_context("fork").Process(target=hammer, args=(session, n)) for n in range(4)]
    for child in children:
        child.start()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(hammer, [session] * 3 + [pickle.loads(pickle.dumps(session))], range(4, 8)))
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4
    assert (session.calibrator().batches, session.calibrator().amax) == (81, 70)
