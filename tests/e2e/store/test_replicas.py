"""Replicas on one PostgreSQL database act as one daemon."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from support.daemon import Daemon


@pytest.fixture
def replicas(postgres, start_daemon):
    url = postgres.new_database()
    return [start_daemon(store=url) for _ in range(2)]


@pytest.mark.concurrent
def test_two_replicas_give_the_bits_of_one_daemon(replicas, quantd, session):
    chance = np.random.default_rng(5)
    calls = []
    for _ in range(30):
        tensors = {
            name: chance.standard_t(3, size=(9, 4)).astype(np.float32) for name in chance.permutation(["a", "B"])
        }
        calls.append((safetensors.numpy.save({str(name): tensor for name, tensor in tensors.items()}), {"axis": 1}))
        calls.append((chance.standard_t(3, size=500).astype(np.float32), {"name": "h", "method": "entropy"}))

    def send(daemon, call):
        daemon.post("/calibrate", call[0], session=session, **call[1]).ok()

    for call in calls:
        send(quantd, call)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(send, [replicas[i] for i in chance.integers(2, size=len(calls))], calls[::-1]))

    def results(daemon):
        state = daemon.get(f"/sessions/{session}/export", to="state").ok().body
        return state, daemon.post("/quantize", calls[1][0], session=session, name="h").tensors()["values"].tobytes()

    assert results(replicas[0]) == results(replicas[1]) == results(quantd)


def test_no_replica_serves_a_weight_that_another_replaced(replicas):
    for step in range(6):
        writer = replicas[step % 2]
        if step == 3:
            writer.delete("/sessions/s").ok()
            replicas[0].post("/linear", {"session": "s", "weights": "w", "input": [1] * 4}).refused(404)
        value = 127.0 * 2**step  # int8 represents this exactly.
        writer.put("/sessions/s/weights/w", np.full((3, 4), value, np.float32)).ok()
        for replica in replicas:
            assert replica.get("/sessions/s/weights/w").json()["output"] == [[value] * 4] * 3
            product = replica.post("/linear", {"session": "s", "weights": "w", "input": [1] * 4}).json()["output"]
            assert product == pytest.approx([4 * value] * 3, rel=1e-6)


def test_ten_replicas_start_at_once_on_an_empty_database(postgres, tmp_path):
    url = postgres.new_database()
    with ThreadPoolExecutor(10) as pool:
        starts = [pool.submit(Daemon, tmp_path / str(number), store=url) for number in range(10)]
    try:
        replicas = [start.result() for start in starts]
        with ThreadPoolExecutor(10) as pool:
            replies = list(pool.map(lambda replica: replica.post("/sessions", {"session": "s"}).json(), replicas))
        assert sum(reply["created"] for reply in replies) == 1
        for replica in replicas:
            replica.stop()
    finally:
        for start in starts:
            if not start.exception():
                start.result().kill()


def check_store_is_away(daemon):
    calls = [
        lambda: daemon.post("/calibrate", [9], session="s"),
        lambda: daemon.get("/sessions/s"),
        lambda: daemon.get("/readyz"),
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        replies = [pool.submit(call) for call in calls]
        assert daemon.post("/quantize", [1, -127]).json()["values"] == [1, -127]
        daemon.get("/healthz").ok()
        daemon.get("/metrics").ok()
    for reply in replies:
        reply.result().refused(503, "PostgreSQL")
    assert b"127.0.0.1" not in replies[-1].result().body


def check_store_is_back(daemon):
    daemon.get("/readyz").ok()
    calibrator = daemon.post("/calibrate", [2], session="s").json()["calibrators"]["input"]
    assert (calibrator["batches"], calibrator["observed_amax"]) == (2, 2)


def test_the_database_goes_away_and_comes_back(postgres, start_daemon):
    daemon = start_daemon(store=postgres.new_database())
    daemon.post("/calibrate", [1], session="s").ok()
    postgres.stop()
    try:
        check_store_is_away(daemon)
    finally:
        postgres.start()
    check_store_is_back(daemon)


@pytest.mark.large  # This test mostly waits for timeouts, so the sanitizer runs leave it out.
def test_a_frozen_database_blocks_no_call_for_ever(postgres, start_daemon):
    daemon = start_daemon(store=postgres.new_database() + "?connect_timeout=2")
    daemon.post("/calibrate", [1], session="s").ok()
    time.sleep(0.2)  # Let the daemon's first sweep finish.
    with postgres.frozen():
        check_store_is_away(daemon)
    check_store_is_back(daemon)
