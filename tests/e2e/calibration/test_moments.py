"""Calibrators of method=moments: their sums, their state files, and their life in the store."""

import json
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.moments import correlated_inputs, gram, state_file, stored_moments
from support.wire import metrics, wait_for


def feed(client, session, batch, name="x", **options):
    return client.post("/calibrate", batch, session=session, name=name, method="moments", **options)


def small_integers(shape, seed=0):
    """Their sums of products are exact in float32, in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def state(client, session):
    return client.get(f"/sessions/{session}/export", to="state").ok().body


@pytest.mark.parametrize("shape", [(1,), (5,), (3, 1), (2, 3, 7), (513, 256), (700, 257), (20, 1100)], ids=str)
@pytest.mark.parametrize("element", [np.float32, np.float16, np.float64, np.int8])
def test_the_sums_are_numpys(quantd, session, shape, element):
    batches = [small_integers(shape, seed).astype(element) for seed in range(2)]
    for batch in batches:
        progress = feed(quantd, session, batch).json()["calibrators"]["x"]
    np.testing.assert_array_equal(stored_moments(quantd, session), gram(batches[0]) + gram(batches[1]))
    assert (progress["inputs"], progress["rows"]) == (shape[-1], 2 * batches[0].size // shape[-1])
    assert (progress["min"], progress["max"]) == (np.min(batches), np.max(batches))


def test_real_inputs_are_summed_in_float32_whatever_they_came_in(quantd, session):
    batch = (correlated_inputs(2000, 40) + 300).astype(np.float16)
    feed(quantd, session, batch).ok()
    np.testing.assert_allclose(stored_moments(quantd, session), gram(batch), rtol=1e-5)


def test_one_call_feeds_moments_and_other_calibrators(quantd, session):
    quantd.put(f"/sessions/{session}/calibrators/a", {"method": "moments"}).ok()
    quantd.put(f"/sessions/{session}/calibrators/c", {"method": "moments"}).ok()
    tensors = {name: small_integers((90, 30 + i), i).astype(ml_dtypes.bfloat16) for i, name in enumerate("abc")}
    for _ in range(2):
        reply = quantd.post("/calibrate", safetensors.numpy.save(tensors), session=session).json()
    assert [item.get("rows") for item in reply["calibrators"].values()] == [180, None, 180]
    for name in "ac":
        np.testing.assert_array_equal(stored_moments(quantd, session, name), 2 * gram(tensors[name]))


def test_later_batches_need_not_name_the_method(quantd, session):
    feed(quantd, session, [[1, 2]]).ok()
    quantd.post("/calibrate", [[3, 4]], session=session, name="x").ok()
    reply = quantd.post("/fake-quantize", [[5, 127]], session=session, name="x", observe=True).json()
    assert reply["output"] == [[5, 127]]
    np.testing.assert_array_equal(stored_moments(quantd, session), gram(np.array([[1, 2], [3, 4], [5, 127]])))


def test_a_batch_of_no_rows_fixes_the_inputs_and_adds_nothing(quantd, session):
    assert feed(quantd, session, np.zeros((0, 3), np.float32)).json()["calibrators"]["x"]["rows"] == 0
    quantd.post(f"/sessions/{session}-copy/merge", state(quantd, session)).ok()
    feed(quantd, f"{session}-copy", [[1, 2]]).refused(409, "2 here", "3 in the earlier")


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize(
    ("value", "inputs", "status", "words"),
    [
        (np.inf, 4, 422, ["infinity"]),
        (np.nan, 4, 422, ["NaN"]),
        (3e19, 4, 422, ["not finite", "scale the inputs"]),
        (1, 5, 409, ["5 here", "4 in the earlier"]),
    ],
)
def test_a_refused_batch_changes_nothing(quantd, session, rows, value, inputs, status, words):
    feed(quantd, session, small_integers((9, 4))).ok()
    before = state(quantd, session)
    batch = np.ones((rows, inputs), np.float32)
    batch[-1, 2] = value
    assert "non_finite=skip" not in feed(quantd, session, batch).refused(status, *words)["detail"]
    assert state(quantd, session) == before


def test_sums_that_overflow_only_together_are_refused(quantd, session):
    feed(quantd, session, [[1.5e19, 1]]).ok()
    feed(quantd, session, [[1.5e19, 1]]).refused(422, "input 0")
    assert quantd.get(f"/sessions/{session}/calibrators/x").json()["rows"] == 1


@pytest.mark.parametrize(
    ("batch", "options", "status", "words"),
    [
        (np.ones((2, 2)), {"axis": 1}, 400, ["axis", "leave"]),
        (np.ones((2, 2)), {"non_finite": "skip"}, 400, ["whole rows"]),
        (np.array(1.0), {}, 400, ["[rows, inputs]"]),
        (np.ones((2, 0)), {}, 400, ["[rows, inputs]"]),
        (np.ones((1, 32769), np.int8), {}, 413, ["32768"]),
    ],
)
def test_what_moments_cannot_take(quantd, session, batch, options, status, words):
    feed(quantd, session, batch, **options).refused(status, *words)
    quantd.get(f"/sessions/{session}").refused(404)


def test_a_small_body_cannot_ask_for_endless_triangles(quantd, session):
    tensors = {str(i): np.ones((1, 32768), np.int8) for i in range(17)}
    quantd.post("/calibrate", safetensors.numpy.save(tensors), session=session, method="moments").refused(413, "fewer")


def test_moments_past_the_memory_budget_are_refused(start_daemon):
    feed(start_daemon("--max-memory=64M"), "s", np.ones((1, 8192), np.float32)).refused(413, "--max-memory")


def test_a_histogram_cannot_be_read_as_moments(quantd, session):
    quantd.post("/calibrate", [1, 2], session=session, method="percentile").ok()
    quantd.get(f"/sessions/{session}/calibrators/input", method="moments").refused(409, "moments")


def test_freezing_keeps_the_sums_and_resetting_forgets_them(quantd, session):
    batch = small_integers((50, 9))
    feed(quantd, session, batch).ok()
    quantd.post(f"/sessions/{session}/freeze").ok()
    feed(quantd, session, batch).refused(409, "frozen")
    np.testing.assert_array_equal(stored_moments(quantd, session), gram(batch))
    quantd.post(f"/sessions/{session}/freeze", frozen=False).ok()
    quantd.post(f"/sessions/{session}/reset").ok()
    feed(quantd, session, batch[:, :4]).ok()
    np.testing.assert_array_equal(stored_moments(quantd, session), gram(batch[:, :4]))


def test_a_retry_counts_once_and_the_sums_outlast_a_crash(start_daemon, store):
    daemon, batch = start_daemon(store=store), small_integers((40, 800))
    for key in "aab":
        feed(daemon, "s", batch, headers={"Idempotency-Key": key}).ok()
    daemon.kill()
    daemon.start()
    daemon.post("/sessions/s/freeze").ok()
    assert feed(daemon, "s", batch, headers={"Idempotency-Key": "a"}).json()["calibrators"]["x"]["rows"] == 40
    np.testing.assert_array_equal(stored_moments(daemon, "s"), 2 * gram(batch))


def test_the_stored_size_does_not_grow_with_the_batches(start_daemon, postgres):
    url = postgres.new_database()
    daemon = start_daemon(store=url)
    for _ in range(12):
        feed(daemon, "s", small_integers((4, 1000))).ok()
    one_copy = 4 * (1000 * 1001 // 2 + 1000)
    wait_for(lambda: int(postgres.sql("SELECT sum(length(bytes)) FROM quantd.chunks", url)) == one_copy)
    daemon.delete("/sessions/s/calibrators/x").ok()
    wait_for(lambda: int(postgres.sql("SELECT count(*) FROM quantd.chunks", url)) == 0)


@pytest.mark.concurrent
def test_many_workers_lose_nothing(start_daemon, store):
    replicas = [start_daemon(store=store) for _ in range(1 if store == "quantd.db" else 2)]
    batches = [{name: small_integers((seed % 5 * 40 + 1, 64), seed) for name in "ab"} for seed in range(36)]

    def send(index):
        body = safetensors.numpy.save(batches[index] if index % 3 else {"b": batches[index]["b"]})
        replica = replicas[index % len(replicas)]
        while (reply := replica.post("/calibrate", body, session="s", method="moments")).status == 429:
            pass
        assert len(json.loads(reply.ok().body, object_pairs_hook=list)[1][1]) == (2 if index % 3 else 1)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(send, range(len(batches))))
    expected = [gram(batch["b"]) for batch in batches]
    np.testing.assert_array_equal(stored_moments(replicas[0], "s", "b"), sum(expected))
    np.testing.assert_array_equal(stored_moments(replicas[-1], "s", "a"), sum(expected) - sum(expected[::3]))


def test_the_sums_do_not_depend_on_the_threads(start_daemon):
    batch, files = correlated_inputs(600, 700), set()
    for threads in (1, 3):
        daemon = start_daemon(f"--threads={threads}", store="memory")
        feed(daemon, "s", batch).ok()
        files.add(state(daemon, "s"))
    assert len(files) == 1


def test_a_state_file_carries_moments_beside_other_calibrators(quantd, session):
    feed(quantd, session, small_integers((7, 900)), name="wide").ok()
    feed(quantd, session, small_integers((7, 3)), name="a").ok()
    quantd.post("/calibrate", [1, 2, 3], session=session, name="histogram", method="entropy").ok()
    quantd.put(f"/sessions/{session}/calibrators/empty", {"method": "moments"}).ok()
    file = state(quantd, session)
    quantd.post(f"/sessions/{session}-copy/merge", file).ok()
    assert state(quantd, f"{session}-copy") == file
    quantd.post(f"/sessions/{session}-copy/merge", file).ok()
    np.testing.assert_array_equal(stored_moments(quantd, f"{session}-copy", "wide"), 2 * gram(small_integers((7, 900))))
    assert b'"quantd_state":"2"' in file
    assert b'"quantd_state":"1"' in quantd.get(f"/sessions/{session}/export", to="state", include="histogram").body


def test_a_state_file_need_not_fit_in_memory(start_daemon):
    daemon = start_daemon("--max-body=1M", "--max-memory=32M")
    moments = gram(small_integers((3, 4200)))
    for _ in range(2):
        daemon.post("/sessions/s/merge", state_file(moments, 3)).ok()
    np.testing.assert_array_equal(stored_moments(daemon, "s"), 2 * moments)
    wait_for(lambda: metrics(daemon)["quantd_memory_held_bytes"] < 1 << 20)


SOUND = np.array([[4.0, 1], [1, 9]])


@pytest.mark.parametrize(
    ("file", "status", "words"),
    [
        (
            state_file(SOUND, 2, tensors={"moments.0": np.float32([[4, 1], [2, 9]])}),
            400,
            ["lower triangle", "symmetric"],
        ),
        (state_file(SOUND, 2, tensors={"moments.0": np.float32([4, 1, 1, 9])}), 400, ["4 numbers", "lower triangle"]),
        (state_file(SOUND, 2, tensors={"moments.0": np.float64([4, 1, 9])}), 400, ["float32"]),
        (state_file(SOUND, 2, tensors={"moments.0": np.float32([])}), 400, ["3 numbers", "has 0"]),
        (state_file(SOUND, 2, tensors={"moments.1": np.float32([1])}), 400, ["moments.1", "1 entries"]),
        (state_file(SOUND, 2, tensors={"moments.01": np.float32([1])}), 400, ["moments.01"]),
        (state_file(np.array([[4.0, 7], [7, 9]]), 2), 400, ["row 1", "diagonal"]),
        (state_file(np.array([[4.0, 0], [0, -9]]), 2), 400, ["[1, 1] is -9"]),
        (state_file(np.array([[4.0, 0], [np.nan, 9]]), 2), 422, ["not finite"]),
        (state_file(SOUND, 2, inputs=4), 400, ["10 numbers", "has 3"]),
        (state_file(SOUND, 2, count=5), 400, ["count", "multiple"]),
        (state_file(SOUND, 2, settings={}), 409, ["method moments"]),
        (state_file(np.zeros((0, 0)), 2, count=2), 409, ["file has none"]),
    ],
    ids=range(13),
)
def test_a_wrong_state_file_is_refused_by_name(quantd, session, file, status, words):
    quantd.post(f"/sessions/{session}/merge", file).refused(status, *words)
    quantd.get(f"/sessions/{session}").refused(404)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/calibrate?session=s&name=x&method=moments", np.ones((2, 400), np.float32)),
        ("/calibrate?method=moments", np.ones((2, 400), np.float32)),
        ("/calibrate?session=s&name=x&method=moments", np.ones((1, 250), np.float32)),
        ("/fake-quantize?session=s&name=x&method=moments&observe=true", np.ones((2, 400), np.float32)),
        ("/sessions/s/merge", state_file(np.eye(400), 1)),
        ("/sessions/s/weights", safetensors.numpy.save({"kept": np.zeros(5 << 20, np.uint8)})),
    ],
    ids=range(6),
)
def test_a_retry_gets_its_first_reply_from_a_full_store(start_daemon, tmp_path, path, body):
    store, key = str(tmp_path / "full.db"), {"Idempotency-Key": "k"}
    roomy = start_daemon(store=store)
    first = roomy.post(path, body, headers=key).ok()
    roomy.kill()
    full = start_daemon("--max-stored=1K", store=store)
    assert full.post(path, body, headers=key).ok().body == first.body
    full.post(path, body, headers={"Idempotency-Key": "new"}).refused(507, "--max-stored")
