"""A solve is listed while it runs, takes its memory first, and stops when nobody waits for it."""

import io

import numpy as np
import pytest
from support.checkpoints import gaussian
from support.daemon import npy
from support.moments import correlated_inputs
from support.wire import log_line, read_reply, reset_once_at_work, send_head, wait_for

pytestmark = pytest.mark.concurrent

INPUTS = 3072
SOLVE = "/sessions/s/weights/w?dtype=int4&method=gptq&calibrator=x"


def calibrated(start_daemon, *flags):
    daemon = start_daemon(*flags, store="memory")
    daemon.post("/calibrate", correlated_inputs(8, INPUTS), session="s", name="x", method="moments").ok()
    return daemon


def calls(daemon):
    return daemon.get("/calls").json()["calls"]


def begin_solve(daemon, outputs=8192, target=SOLVE):
    """Returns the connection, once the solve is listed. It takes some hundred billion operations."""
    body = npy(np.tile(gaussian((64, INPUTS), np.float16), (outputs // 64, 1)))
    connection = send_head(daemon, f"PUT {target}", f"Content-Length: {len(body)}", "X-Request-Id: mine")
    connection.sendall(body)
    wait_for(lambda: calls(daemon))
    return connection


def weight_count(daemon):
    return daemon.get("/sessions/s").json()["weight_count"]


def test_a_solve_is_listed_with_growing_progress(start_daemon):
    daemon, seen = calibrated(start_daemon), []
    assert calls(daemon) == []
    with begin_solve(daemon, 2048) as connection:
        wait_for(lambda: seen.extend(listed := calls(daemon)) or not listed, 300)
        read_reply(connection).ok()
    progress = [call["progress"] for call in seen]
    assert progress == sorted(progress) and 0 <= progress[0] < progress[-1] < 1
    assert {(call["id"], call["session"]) for call in seen} == {("mine", "s")}
    assert (seen[-1]["stage"], seen[-1]["name"]) == ("rounding", "w")


def test_a_scoped_token_sees_only_the_solves_in_its_sessions(start_daemon, tmp_path):
    (tmp_path / "tokens").write_text("ours sessions=s\ntheirs sessions=t*\n")
    daemon = start_daemon("--token-file", str(tmp_path / "tokens"), "--threads=1", store="memory")
    ours, theirs = {"Authorization": "Bearer ours"}, {"Authorization": "Bearer theirs"}
    daemon.post("/calibrate?session=s&name=x&method=moments", correlated_inputs(8, INPUTS), headers=ours).ok()
    body = npy(np.tile(gaussian((64, INPUTS), np.float16), (128, 1)))
    with send_head(daemon, f"PUT {SOLVE}", f"Content-Length: {len(body)}", "Authorization: Bearer ours") as connection:
        connection.sendall(body)
        wait_for(lambda: daemon.get("/calls", headers=ours).json()["calls"])
        assert daemon.get("/calls", headers=theirs).json()["calls"] == []


@pytest.mark.parametrize("stage", ["factoring", "rounding"])
def test_a_solve_stops_when_its_client_goes(start_daemon, stage):
    daemon = calibrated(start_daemon)
    with begin_solve(daemon):
        wait_for(lambda: stage == "factoring" or calls(daemon)[0]["stage"] == stage, 300)
    assert "hung up" in log_line(daemon, "mine")
    assert calls(daemon) == [] and weight_count(daemon) == 0
    # A factoring that was stopped must not be found in the cache.
    report = daemon.put(SOLVE, gaussian((2, INPUTS))).json()["report"]
    assert report["output_sqnr_db"] > report["sqnr_db"]


def test_rounding_with_a_calibrator_makes_progress_and_stops_too(start_daemon):
    daemon = start_daemon("--threads=1", "--kernels=scalar", store="memory")
    daemon.put("/sessions/s/calibrators/x", {"method": "moments"}).ok()
    with begin_solve(daemon, target=SOLVE + "&block_size=32"):
        seen = set()
        wait_for(lambda: seen.add(calls(daemon)[0]["progress"]) or len(seen) == 3, 300)
    wait_for(lambda: not seen.update(call["progress"] for call in calls(daemon)) and not calls(daemon), 300)
    assert max(seen) < 0.9 and "hung up" in log_line(daemon, "mine") and weight_count(daemon) == 0


def test_summing_a_buffered_batch_stops_when_its_client_goes(start_daemon):
    daemon, body = start_daemon("--threads=1", "--max-memory=2G", store="memory"), io.BytesIO()
    np.savez(body, x=np.ones((16384, 6144), np.int8))  # Some hundred billion operations.
    headers = [f"Content-Length: {body.tell()}", "X-Request-Id: mine"]
    with send_head(daemon, "POST /calibrate?session=s&method=moments", *headers) as connection:
        connection.sendall(body.getbuffer())
        assert "hung up" in reset_once_at_work(daemon, connection)
    daemon.get("/sessions/s").refused(404)


def test_a_solve_stops_when_the_drain_ends(start_daemon):
    daemon = calibrated(start_daemon, "--drain-timeout=1ms", "--threads=1")
    with begin_solve(daemon) as connection:
        daemon.process.terminate()
        read_reply(connection).refused(503, "stopping", "nothing changed")
    assert daemon.process.wait(60) == 0


def test_a_session_that_is_deleted_meanwhile_stays_deleted(start_daemon):
    daemon = calibrated(start_daemon, "--threads=1")
    with begin_solve(daemon, 1024) as connection:
        daemon.delete("/sessions/s").ok()
        read_reply(connection).refused(404, "session")
    daemon.get("/sessions/s").refused(404)


def test_a_matrix_past_the_memory_budget_is_refused(start_daemon):
    daemon = calibrated(start_daemon, "--max-memory=64M")
    body = npy(np.zeros((8192, INPUTS), np.float16))
    daemon.put(SOLVE, body).refused(413, "--max-memory")
    assert weight_count(daemon) == 0
