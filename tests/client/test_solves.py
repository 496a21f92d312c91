"""Moments and solves through the client, and how long it waits for one."""

import http.server
import json
import threading
import time

import numpy as np
import pytest
from quantd import Client, Unreachable

X = np.random.default_rng(0).integers(-4, 5, (300, 200)).astype(np.float32)  # Its sums are exact in any order.
W = np.random.default_rng(1).standard_normal((16, 200), np.float32)


@pytest.fixture
def named(quantd, session):
    with Client(quantd.url) as client:
        yield client.session(session)


def test_moments_summed_here_give_the_codes_of_those_summed_there(named):
    named.calibrate(X, name="there", method="moments")
    for part in (X[:100], X[100:], X[100:]):
        observed = named.merge_moments(part.T @ part, rows=len(part), name="here", key=str(len(part)))
    assert (observed.rows, observed.inputs) == (300, 200)
    replies = [named.quantize_weights(name, W, method="gptq", calibrator=name) for name in ("here", "there")]
    np.testing.assert_array_equal(named.get_weights("here"), named.get_weights("there"))
    noise = np.square(X @ (W - named.get_weights("here")).T).sum()
    expected = 10 * np.log10(np.square(X @ W.T).sum() / noise)
    assert (replies[0]["method"], replies[0]["rows"]) == ("gptq", 300)
    assert replies[0]["report"]["output_sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert named.client.calls() == []


def changed(row, column, value):
    moments = (X.T @ X).astype(np.float64)
    moments[row, column] = value
    return moments


@pytest.mark.parametrize(
    ("moments", "rows", "cause"),
    [
        (np.tril(X.T @ X), 300, "not symmetric"),
        (changed(3, 150, 500), 300, r"not symmetric, as at \[150, 3\]"),
        (changed(3, 150, np.inf), 300, "not finite"),
        (changed(7, 7, 1e39), 300, "not finite in float32"),
        (changed(7, 7, -1), 300, "negative"),
        (X, 300, "square"),
        (X.T @ X, 0, "rows is 0"),
    ],
    ids=range(7),
)
def test_unfit_moments_are_refused_by_name(named, moments, rows, cause):
    with pytest.raises(ValueError, match=cause):
        named.merge_moments(moments, rows=rows)
    assert named.id not in [each.id for each in named.client.sessions()]


class Solver(http.server.BaseHTTPRequestHandler):
    """Stands for a daemon whose solve ends after it has been polled so many times, which outlasts the timeout."""

    protocol_version = "HTTP/1.1"

    def answer(self, reply):
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.ids.append(self.headers["X-Request-Id"])
        while self.server.polls < 50 and not self.server.is_over:
            time.sleep(0.01)
        if not self.server.is_over:
            self.answer({"method": "gptq"})

    def do_GET(self):
        self.server.polls += 1
        ours = [{"id": id, "stage": "rounding", "progress": self.server.progress()} for id in self.server.ids]
        other = {"id": "other", "stage": "rounding", "progress": self.server.polls / 100}
        # As behind a balancer, most polls reach a replica that does not have the call.
        self.answer({"calls": [other, *(ours if self.server.polls % 3 == 0 else [])]})

    def log_message(self, *_):
        pass


@pytest.fixture
def solver():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Solver) as server:
        server.ids, server.polls, server.is_over = [], 0, False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.is_over = True
        server.shutdown()


def solve(solver):
    client = Client(f"http://127.0.0.1:{solver.server_port}", timeout=1, retry_seconds=0)
    return client.session("s").quantize_weights("w", W, method="gptq", calibrator="x")


def test_a_solve_that_makes_progress_outlasts_the_timeout(solver):
    solver.progress = lambda: solver.polls / 100
    assert solve(solver) == {"method": "gptq"}
    assert len(solver.ids) == 1


def test_a_solve_that_stands_still_is_given_up(solver):
    solver.progress = lambda: 0.5
    with pytest.raises(Unreachable, match="timed out"):
        solve(solver)
