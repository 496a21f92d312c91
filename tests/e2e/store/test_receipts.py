"""Receipts that keep only the fact of a call, how long receipts last, and how much room they take."""

import numpy as np
import pytest
import quantd
from support.daemon import Daemon
from support.wire import metrics, wait_for

FACT = {"Idempotency-Key": "key", "Idempotency-Keep": "fact"}
WIDE = np.arange(4000, dtype=np.float32).reshape(2, 2000)


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def daemon(request, tmp_path_factory):
    store = "quantd.db" if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    with Daemon(tmp_path_factory.mktemp("quantd"), store=store) as started:
        yield started


def receipt_bytes(daemon, session):
    return daemon.get(f"/sessions/{session}").json()["receipt_bytes"]


def state_of(daemon, session):
    return daemon.get(f"/sessions/{session}/calibrators").json()


def retried(daemon, session, call):
    """The reply to `call`, which must be a replay that changes nothing."""
    before = state_of(daemon, session)
    reply = call().ok()
    assert reply.headers["Idempotent-Replayed"] == "true" and state_of(daemon, session) == before
    return reply


@pytest.mark.parametrize("route", ["calibrate", "merge"])
def test_a_retried_batch_is_answered_from_the_calibrators_as_they_are(daemon, session, route):
    daemon.post("/calibrate", {"tensors": {"a": WIDE, "b": -WIDE}}, session=session + "-source", axis=1).ok()
    state = daemon.get(f"/sessions/{session}-source/export", to="state").ok().body

    def send():
        if route == "merge":
            return daemon.post(f"/sessions/{session}/merge", state, headers=FACT)
        return daemon.post("/calibrate", {"tensors": {"a": WIDE, "b": -WIDE}}, session=session, axis=1, headers=FACT)

    first = send().ok()
    assert receipt_bytes(daemon, session) == len("key") + 16
    assert retried(daemon, session, send).body == first.body

    later = daemon.post("/calibrate", 2 * WIDE, session=session, name="a").json()["calibrators"]["a"]
    daemon.post(f"/sessions/{session}/freeze").ok()
    assert retried(daemon, session, send).json()["calibrators"] == {"a": later, "b": first.json()["calibrators"]["b"]}

    daemon.delete(f"/sessions/{session}/calibrators/a").ok()
    daemon.delete(f"/sessions/{session}/calibrators/b").ok()
    daemon.post("/calibrate", [9], session=session, name="b").ok()
    now = retried(daemon, session, send).json()["calibrators"]
    assert (now["a"]["batches"], now["a"]["max"], now["b"]["max"]) == (0, None, 9)


def test_a_retried_observation_is_rounded_with_the_range_as_it_is(daemon, session):
    def send():
        return daemon.post("/fake-quantize", [-7, 2.4], session=session, observe=True, dtype="int4", headers=FACT)

    assert send().json()["output"] == retried(daemon, session, send).json()["output"] == [-7, 2]
    daemon.post("/calibrate", [28], session=session).ok()
    assert retried(daemon, session, send).json()["output"] == [-8, 4]
    daemon.post(f"/sessions/{session}/reset").ok()
    daemon.post(f"/sessions/{session}/freeze").ok()
    assert retried(daemon, session, send).json()["output"] == [-7, 2]
    daemon.delete(f"/sessions/{session}/calibrators/input").ok()
    assert retried(daemon, session, send).json()["output"] == [-7, 2]
    daemon.post("/calibrate", [[1, 2, 3]], session=session, axis=-1).ok()
    send().refused(409, "has counted already", "channels")


@pytest.mark.parametrize("action", ["reset", "freeze"])
def test_a_retried_reset_or_freeze_is_not_done_again(daemon, session, action):
    def send():
        return daemon.post(f"/sessions/{session}/{action}", name="input", headers=FACT)

    daemon.post("/calibrate", WIDE, session=session, axis=1).ok()
    send().ok()
    daemon.post(f"/sessions/{session}/freeze", frozen=False).ok()
    later = daemon.post("/calibrate", WIDE, session=session).json()["calibrators"]["input"]
    assert retried(daemon, session, send).json()["calibrators"] == {"input": {**later, "frozen": False}}
    daemon.delete(f"/sessions/{session}/calibrators/input").ok()
    assert retried(daemon, session, send).json()["calibrators"] == {}


def test_a_retried_creation_does_not_bring_a_calibrator_back(daemon, session):
    path = f"/sessions/{session}/calibrators/input"

    def send():
        return daemon.put(path, method="entropy", headers=FACT)

    first = send().ok()
    daemon.post("/calibrate", [1], session=session).ok()
    retry, now = retried(daemon, session, send), daemon.get(path)
    assert (retry.body, retry.headers["ETag"]) == (now.body, now.headers["ETag"])
    daemon.delete(path).ok()
    retry = retried(daemon, session, send)
    assert (retry.body, retry.headers["ETag"]) == (first.body, None)


def test_a_reply_about_the_call_itself_is_kept(daemon, session):
    path = f"/sessions/{session}/weights/w"
    first = daemon.put(path, [[1, 2]], headers=FACT).ok()
    daemon.delete(path).ok()
    assert daemon.put(path, [[1, 2]], headers=FACT).ok().body == first.body
    daemon.get(path).refused(404)


def test_the_first_call_decides_what_is_kept(daemon, session):
    def send(key, keep):
        headers = {"Idempotency-Key": key, "Idempotency-Keep": keep}
        return daemon.post("/calibrate", [1], session=session, headers=headers).json()["calibrators"]["input"][
            "batches"
        ]

    assert [send("a", "reply"), send("b", "fact"), send("c", "fact")] == [1, 2, 3]
    assert [send("a", "fact"), send("b", "reply")] == [1, 3]
    daemon.post("/calibrate", [2], session=session, headers={**FACT, "Idempotency-Key": "b"}).refused(422, "another")


def test_a_retry_without_a_session_finds_the_one_that_was_made(daemon, session):
    first, retry = (daemon.post("/calibrate", [1], headers={**FACT, "Idempotency-Key": session}) for _ in range(2))
    assert first.json() == retry.json()


@pytest.mark.parametrize("reduce", [True, False])
def test_the_client_has_only_the_fact_kept_and_returns_the_whole_reply(daemon, session, reduce):
    with quantd.Client(daemon.url) as client:
        for _ in range(2):
            seen = client.session(session).calibrate(WIDE, axis=1, reduce=reduce, key="key")["input"]
            assert seen.batches == 1 and np.array_equal(seen.max, WIDE[1])
    assert receipt_bytes(daemon, session) == len("key") + 16


def test_a_wrong_request_for_what_to_keep_is_refused(daemon, session):
    daemon.post("/calibrate", [1], session=session, headers={**FACT, "Idempotency-Keep": "no"}).refused(400, "or fact")
    daemon.post("/calibrate", [1], session=session, headers={"Idempotency-Keep": "fact"}).refused(
        400, "Idempotency-Key"
    )
    daemon.get(f"/sessions/{session}").refused(404)


def test_moments_are_recalled_from_a_store_that_has_no_room_for_them(start_daemon, store):
    # The triangle takes 4.5 MB, so a part of it is written before the file's manifest arrives.
    daemon = start_daemon("--max-stored", "6M", store=store)
    session = quantd.Client(daemon.url, retry_seconds=0).session("s")
    for _ in range(2):
        assert session.merge_moments(np.eye(1500, dtype=np.float32), rows=7, key="once").batches == 1
    with pytest.raises(quantd.Error, match="quota"):
        session.merge_moments(np.eye(1500, dtype=np.float32), rows=7, key="other")


@pytest.mark.large
def test_a_reply_too_large_to_keep_names_the_way_out(start_daemon):
    daemon = start_daemon(store="memory")
    x = np.ones(17 << 20, np.float32)
    headers = {"Idempotency-Key": "key"}
    daemon.post("/fake-quantize", x, session="s", observe=True, headers=headers).refused(413, "Idempotency-Keep: fact")
    session = quantd.Client(daemon.url).session("s")
    assert np.array_equal(session.fake_quantize(x, observe=True), x) and session.calibrator().batches == 1


def test_receipts_are_counted_and_named_when_the_store_is_full(start_daemon, store):
    daemon = start_daemon("--max-stored", "100000", store=store)

    def send(key):
        return daemon.post("/calibrate", WIDE, session="s", axis=1, headers={"Idempotency-Key": key})

    kept = sum(len(key) + 16 + len(send(key).ok().body) for key in "ab")
    send("c").refused(507, f"take {kept} of the", "--receipt-ttl", "Idempotency-Keep: fact")
    daemon.post("/calibrate", WIDE, session="s", headers=FACT).ok()
    kept += len("key") + 16
    send("a").ok()
    (listed,) = daemon.get("/sessions").json()["sessions"]
    assert listed["receipt_bytes"] == kept and 2 * WIDE[0].nbytes < listed["stored_bytes"] - kept < 3 * WIDE[0].nbytes
    wait_for(lambda: metrics(daemon)["quantd_store_receipt_size_bytes"] == kept)
    wait_for(lambda: metrics(daemon)["quantd_store_size_bytes"] == listed["stored_bytes"])
    assert metrics(daemon)["quantd_store_receipt_hits_total"] == 1
    daemon.delete("/sessions/s").ok()
    wait_for(lambda: metrics(daemon)["quantd_store_receipt_size_bytes"] == 0)


def test_a_receipt_lasts_as_long_as_the_flag_says(start_daemon, store):
    daemon = start_daemon("--receipt-ttl", "1", store=store)
    assert daemon.get("/info").json()["limits"]["receipt_ttl"] == 1
    daemon.post("/calibrate", [1], session="s", headers=FACT).ok()
    wait_for(lambda: receipt_bytes(daemon, "s") == 0 == metrics(daemon)["quantd_store_receipt_size_bytes"])
    assert daemon.post("/calibrate", [1], session="s", headers=FACT).json()["calibrators"]["input"]["batches"] == 2


def test_the_size_on_the_disk_follows_what_is_stored(start_daemon, store):
    daemon = start_daemon(store=store)
    wait_for(lambda: 0 < metrics(daemon)["quantd_store_disk_size_bytes"] < 4 << 20)
    daemon.put("/sessions/s/weights/w", np.random.default_rng(0).standard_normal((2048, 4096), np.float32)).ok()
    wait_for(lambda: 8 << 20 < metrics(daemon)["quantd_store_disk_size_bytes"] < 32 << 20)
