"""The rules of Idempotency-Key, on both stores."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.daemon import Daemon


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def daemon(request, tmp_path_factory):
    store = "quantd.db" if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    with Daemon(tmp_path_factory.mktemp("quantd"), store=store) as started:
        yield started


def keyed(key="key"):
    return {"Idempotency-Key": key}


def batches(daemon, session):
    return daemon.get(f"/sessions/{session}/calibrators/input").json()["batches"]


@pytest.mark.parametrize("batch", [[1, 2], np.ones(3, np.float32)], ids=["json", "npy"])
def test_a_retry_counts_once_and_gets_the_first_reply(daemon, session, batch):
    first = daemon.post("/calibrate", batch, session=session, headers=keyed()).ok()
    daemon.post("/calibrate", [7], session=session).ok()
    retry = daemon.post("/calibrate", batch, session=session, headers=keyed()).ok()
    assert (retry.body, retry.headers["Content-Type"]) == (first.body, first.headers["Content-Type"])
    assert (first.headers["Idempotent-Replayed"], retry.headers["Idempotent-Replayed"]) == (None, "true")
    assert batches(daemon, session) == 2


@pytest.mark.parametrize("rows", [2, 200])
def test_a_retry_gets_its_reply_though_the_batch_would_now_be_refused(daemon, session, rows):
    batch = np.ones((rows, 3), np.float32)
    first = daemon.post("/calibrate", batch, session=session, axis=1, headers=keyed()).ok()

    def retry():
        return daemon.post("/calibrate", batch, session=session, axis=1, headers=keyed()).ok().body

    daemon.post(f"/sessions/{session}/freeze").ok()
    assert retry() == first.body
    daemon.delete(f"/sessions/{session}/calibrators/input").ok()
    daemon.post("/calibrate", [1], session=session, method="entropy").ok()
    assert retry() == first.body


def test_a_retry_gets_the_first_replys_headers(daemon, session):
    def lasting_headers(reply):
        return sorted(item for item in reply.headers.items() if item[0] not in ("Date", "X-Request-Id"))

    # The two keys are as long as keys may be, and differ only at the end.
    keys = {name: keyed("k" * 254 + name) for name in "ab"}
    first = {name: daemon.put(f"/sessions/{session}/calibrators/{name}", headers=keys[name]).ok() for name in keys}
    for name, reply in first.items():
        path = f"/sessions/{session}/calibrators/{name}"
        daemon.post("/calibrate", [1], session=session, name=name).ok()
        assert reply.headers["ETag"] not in (None, daemon.get(path).headers["ETag"])
        retry = daemon.put(path, headers=keys[name]).ok()
        assert lasting_headers(retry) == sorted([*lasting_headers(reply), ("Idempotent-Replayed", "true")])


def test_a_key_with_another_request_is_refused(daemon, session):
    daemon.post("/calibrate", [1], session=session, headers=keyed()).ok()
    daemon.post("/calibrate", [2], session=session, headers=keyed()).refused(422, "Idempotency-Key")
    daemon.post("/calibrate", [1], session=session, name="other", headers=keyed()).refused(422, "Idempotency-Key")
    assert batches(daemon, session) == 1
    assert daemon.get(f"/sessions/{session}").json()["calibrator_count"] == 1


def test_a_key_belongs_to_its_session_and_goes_with_it(daemon, session):
    daemon.post("/calibrate", [1], session=session, headers=keyed()).ok()
    daemon.post("/calibrate", [2], session=session + "-other", headers=keyed()).ok()
    daemon.delete(f"/sessions/{session}").ok()
    assert daemon.post("/calibrate", [3], session=session, headers=keyed()).json()["calibrators"]["input"]["max"] == 3


def test_a_refused_call_does_not_use_up_its_key(daemon, session):
    daemon.post("/calibrate", [[1, 2]], session=session, axis=1).ok()
    daemon.post("/calibrate", [[1, 2, 3]], session=session, headers=keyed()).refused(409)
    daemon.post("/calibrate", [[3, 4]], session=session, headers=keyed()).ok()
    assert batches(daemon, session) == 2


def test_a_retry_without_a_session_finds_the_one_that_was_made(daemon):
    headers = keyed(uuid.uuid4().hex)
    first, retry = (daemon.post("/calibrate", [1], headers=headers).json() for _ in range(2))
    assert first == retry
    assert batches(daemon, first["session"]) == 1


def test_a_merge_counts_once(daemon, session):
    daemon.post("/calibrate", [1], session=session).ok()
    state = daemon.get(f"/sessions/{session}/export", to="state").ok().body
    for _ in range(2):
        daemon.post(f"/sessions/{session}/merge", state, headers=keyed()).ok()
    assert batches(daemon, session) == 2


@pytest.mark.concurrent
def test_retries_that_overlap_count_once(daemon, session):
    def send(key):
        return daemon.post("/calibrate", [1], session=session, headers=keyed(key)).ok().body

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(send, [f"key-{number // 8}" for number in range(40)]))
    assert len(set(replies)) == batches(daemon, session) == 5
