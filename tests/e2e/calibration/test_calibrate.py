"""POST /calibrate, and computing with what it stored."""

import contextlib
import io
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.calibration import calibrator_path, fake_symmetric, state_file
from support.daemon import npy
from support.exact import assert_same

f32 = np.float32


def same(got, want):
    assert_same(np.array(got, f32), np.asarray(want, f32))


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2), (-1, 1), (0, 1, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.int16])
def test_extremes_equal_numpys(quantd, session, axis, dtype):
    batches = (np.random.default_rng(1).standard_normal((3, 5, 37, 211)) * 50).astype(dtype)
    settings = {} if axis is None else {"axis": ",".join(map(str, np.atleast_1d(axis)))}
    for batch in batches:
        quantd.post("/calibrate", batch, session=session, track_amax=True, **settings).ok()

    kept = set() if axis is None else set(np.atleast_1d(axis) % 3)
    within = tuple(1 + dimension for dimension in range(3) if dimension not in kept)
    x = batches.astype(f32)
    got = quantd.get(calibrator_path(session)).json()
    assert (got["batches"], got["count"], got["skipped"], got["rank"]) == (3, x.size, 0, 3)
    same(got["min"], x.min((0, *within)))
    same(got["max"], x.max((0, *within)))
    same(got["amaxs"], np.abs(x).max(within))
    same(got["amax"], np.abs(x).max((0, *within)))
    same(got["scale"], np.abs(x).max((0, *within)) / f32(127))


@pytest.mark.parametrize("settings", [{"axis": 1}, {"method": "mse"}], ids=str)
def test_a_body_may_be_split_anywhere(quantd, session, settings):
    x = np.random.default_rng(2).standard_normal((7, 13, 101)).astype(ml_dtypes.bfloat16)
    tensors = {"a": x, "empty": x[:0], "b": x[:2].astype(np.float64), "c": x[:1, :, :3].copy()}
    body = safetensors.numpy.save(tensors)
    pieces = (body[start : start + 777] for start in range(0, len(body), 777))
    quantd.post("/calibrate", pieces, session=session, **settings).ok()
    for name, tensor in tensors.items():
        quantd.post("/calibrate", tensor.astype(f32), session=session + "-whole", name=name, **settings).ok()
    states = [quantd.get(f"/sessions/{each}/export?to=state").ok().body for each in (session, session + "-whole")]
    assert states[0] == states[1]


def test_names(quantd, session):
    x = np.ones(2, f32)
    archive = io.BytesIO()
    np.savez(archive, first=x, second=x)
    for body, query, names in [
        ([1, 2], {}, ["input"]),
        (safetensors.numpy.save({"own": x}), {}, ["own"]),
        (safetensors.numpy.save({"own": x}), {"name": "given"}, ["given"]),
        (archive.getvalue(), {}, ["first", "second"]),
        ({"tensors": {"name": [1], "axis": 2}}, {}, ["axis", "name"]),
    ]:
        assert list(quantd.put("/calibrate", body, session=session, **query).json()["calibrators"]) == names


def test_thousands_of_histograms_in_one_call(quantd, session):
    x = np.random.default_rng(3).standard_normal((2000, 300)).astype(f32)
    tensors = {f"t{i}": row[: 64 if i % 2 else 300] for i, row in enumerate(x)}
    quantd.post("/calibrate", safetensors.numpy.save(tensors), session=session, method="percentile", percentile=50).ok()
    got = quantd.get(f"/sessions/{session}/calibrators").json()["calibrators"]
    want = [np.median(np.abs(tensor)) for tensor in tensors.values()]
    np.testing.assert_allclose([got[name]["amax"] for name in tensors], want, rtol=0.002)


GOOD = np.arange(6, dtype=f32).reshape(2, 3)
REFUSALS = {
    "nan": ({"input": [[1, 2, 3], [4, float("nan"), 6]]}, 422, ["input", "NaN", "[1, 1]", "non_finite=skip"]),
    "infinity": (np.array([[1, 2, -np.inf]], f32), 422, ["input", "infini"]),
    "float64 beyond float32": (np.array([[1, 2, 1e300]]), 422, ["input"]),
    "nan in the last of many": ({"tensors": {"input": GOOD, "new": GOOD, "z": [float("nan")]}}, 422, ["z", "NaN"]),
    "ragged": ({"input": [[1, 2, 3], [4]]}, 400, ["input"]),
    "cut off": (npy(GOOD * 100)[:-3], 400, ["bytes"]),
    "cut off in the second tensor": (safetensors.numpy.save({"input": GOOD, "z": GOOD})[:-3], 400, ["bytes"]),
    "wrong axis": ({"name": "new", "input": GOOD, "axis": 2}, 400, ["axis"]),
    "repeated axis": ({"name": "new", "input": GOOD, "axis": [1, -1]}, 400, ["axis"]),
    "rank below the stored axis": ([1, 2, 3], 400, ["axis"]),
    "no channels": ({"name": "new", "input": [], "axis": 0}, 400, ["axis", "length 0"]),
    "misspelt": ({"input": GOOD, "num_bit": 4}, 400, ["num_bit", "num_bits"]),
    "channel count": (np.ones((2, 4), f32), 409, ["[4]", "[3]"]),
    "channel count in the last of many": ({"tensors": {"a": GOOD, "input": GOOD.T}}, 409, ["input", "[2]", "[3]"]),
    "another axis": ({"input": GOOD, "axis": 0}, 409, ["axis", "[1]"]),
    "another method": ({"input": GOOD, "method": "moving_average"}, 409, ["method", "max"]),
    "another width": ({"input": GOOD, "num_bits": 4}, 409, ["num_bits", "int8"]),
    "another convention": ({"input": GOOD, "convention": "pytorch"}, 409, ["convention", "onnx"]),
    "another symmetry": ({"input": GOOD, "symmetric": False}, 409, ["symmetric"]),
    "another non_finite": ({"input": GOOD, "non_finite": "skip"}, 409, ["non_finite"]),
    "another track_amax": ({"input": GOOD, "track_amax": False}, 409, ["track_amax"]),
    "negative but unsigned": ({"name": "new", "input": [1, -1], "unsigned": True}, 422, ["negative"]),
    "blocks": ({"name": "new", "input": GOOD, "block_size": 2}, 400, ["block_size"]),
    "binary": ({"name": "new", "input": GOOD, "dtype": "binary"}, 400, ["binary"]),
    "histogram per channel": ({"name": "new", "input": GOOD, "method": "mse", "axis": 0}, 400, ["axis"]),
    "entropy of floats": ({"name": "new", "input": 1, "method": "entropy", "dtype": "float8_e5m2"}, 400, ["entropy"]),
    "percentile of 0": ({"name": "new", "input": 1, "method": "percentile", "percentile": 0}, 400, ["percentile"]),
    "percentile over 100": ({"input": GOOD, "method": "percentile", "percentile": 100.1}, 400, ["percentile"]),
    "percentile with no method": ({"name": "new", "input": 1, "percentile": 99}, 400, ["method=percentile"]),
    "weight of 0": ({"input": GOOD, "method": "moving_average", "averaging_constant": 0}, 400, ["averaging_constant"]),
    "unknown method": ({"input": GOOD, "method": "minmax"}, 400, ["method", "percentile"]),
    "no tensor": ({}, 400, ["input"]),
    "no tensors": ({"tensors": {}}, 400, ["tensors"]),
    "both forms": ({"input": GOOD, "tensors": {"a": 1}}, 400, ["input", "tensors"]),
    "one name for many": ({"name": "n", "tensors": {"a": 1, "b": 2}}, 400, ["name"]),
    "a name twice": (b'{"tensors": {"a": 1, "a": 2}}', 400, ["twice"]),
    "long name": ({"name": "n" * 513, "input": 1}, 400, ["512"]),
    "too many channels": ({"name": "new", "input": {"data": [], "shape": [0, 2**20 + 1]}, "axis": 1}, 413, []),
    "too many channels in all": (
        {"tensors": {f"t{i}": {"data": [], "shape": [0, 2**20]} for i in range(17)}, "axis": 1},
        413,
        ["channels"],
    ),
}


# The same refusals for a batch that is reduced as it arrives, after a read of the stored settings.
REFUSALS |= {
    f"{case}, large": (body | {"input": np.tile(GOOD, (50, 1))}, status, words)
    for case, (body, status, words) in REFUSALS.items()
    if isinstance(body, dict) and body.get("input") is GOOD
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_names_its_cause_and_changes_nothing(quantd, session, case):
    body, status, words = REFUSALS[case]
    quantd.post("/calibrate", GOOD, session=session, axis=1, track_amax=True).ok()

    def state():
        tag = quantd.get(calibrator_path(session)).headers["ETag"]
        return tag, quantd.get(f"/sessions/{session}/export?to=state").ok().body

    before = state()
    quantd.post("/calibrate", body, session=session).refused(status, *words)
    assert state() == before


def test_a_refused_first_batch_makes_no_session(quantd, session):
    quantd.post("/calibrate", [float("nan")], session=session).refused(422)
    quantd.get(f"/sessions/{session}").refused(404)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"axis": -1}, {"axis": 2}),
        ({"axis": [0, 2]}, {"axis": [-1, 0]}),
        ({"num_bits": 8}, {"dtype": "int8", "symmetric": True, "method": "max", "non_finite": "error"}),
        ({"num_bits": 4, "unsigned": True}, {"dtype": "uint4"}),
        ({"dtype": "uint8", "convention": "pytorch_quantization"}, {"num_bits": 8, "unsigned": True}),
        ({"method": "percentile"}, {"percentile": 99.99}),
        ({"method": "moving_average"}, {"averaging_constant": 0.01}),
    ],
    ids=json.dumps,
)
def test_spellings_of_one_setting_agree(quantd, session, first, later):
    for settings in (first, later, {}):
        quantd.post("/calibrate", {"input": np.ones((2, 3, 4)), **settings}, session=session).ok()
    assert quantd.get(calibrator_path(session)).json()["batches"] == 3


@pytest.mark.parametrize(("settings", "status"), [({"num_bits": 4}, 200), ({"axis": 0}, 429), ({"method": "mse"}, 429)])
def test_a_calibrator_that_is_made_while_a_batch_arrives(quantd, session, settings, status):
    # More than a socket buffers, so the daemon has read the settings by the time the first piece is sent.
    body = npy(np.ones((2, 1 << 22), f32))

    def pieces():
        yield body[:-4]
        quantd.put(calibrator_path(session), settings).ok()
        yield body[-4:]

    assert quantd.post("/calibrate", pieces(), session=session).status == status
    assert quantd.get(calibrator_path(session)).json()["batches"] == (status == 200)


@pytest.mark.parametrize("method", ["max", "moving_average"])
def test_a_channel_with_no_values(quantd, session, method):
    settings = {"session": session, "axis": 1, "non_finite": "skip", "track_amax": True, "method": method}
    got = quantd.post("/calibrate", np.zeros((0, 2), f32), **settings).json()["calibrators"]["input"]
    assert got == {"batches": 1, "count": 0, "skipped": 0, "min": None, "max": None, "observed_amax": None}
    quantd.post("/quantize", [[1, 2]], session=session).refused(409, "empty")

    quantd.post("/calibrate", np.array([[np.nan, 254], [-np.inf, 3]], f32), **settings).ok()
    got = quantd.get(calibrator_path(session)).json()
    assert (got["count"], got["skipped"]) == (2, 2)
    assert (got["min"], got["max"], got["amax"], got["scale"]) == ([0, 3], [0, 254], [0, 254], [1, 2])

    # The 0 of a channel without values is not stored, so the channel's first value sets its range.
    quantd.post("/calibrate", np.array([[5, np.inf]], f32), **settings).ok()
    got = quantd.get(calibrator_path(session)).json()
    assert (got["min"], got["max"], got["amaxs"]) == ([5, 3], [5, 254], [[0, 0], [0, 254], [5, 0]])


def test_moving_average(quantd, session):
    batches = np.random.default_rng(4).standard_normal((6, 9, 4)).astype(f32) * f32([1, 9, 2, 1, 1, 3])[:, None, None]
    low, high, weight = batches[0].min(0), batches[0].max(0), f32(0.3)
    for number, batch in enumerate(batches):
        if number:
            low, high = low + weight * (batch.min(0) - low), high + weight * (batch.max(0) - high)
        quantd.post("/calibrate", batch, session=session, method="moving_average", averaging_constant=0.3, axis=1).ok()
    got = quantd.get(calibrator_path(session)).json()
    same(got["min"], low)
    same(got["max"], high)
    same(got["amax"], np.maximum(-low, high))
    same(got["observed_amax"], np.abs(batches).max((0, 1)))


def test_moving_averages_that_overflow_or_cross(quantd, session):
    settings = {"session": session, "method": "moving_average", "averaging_constant": 1}
    quantd.post("/calibrate", [-3e38], name="huge", **settings).ok()
    quantd.post("/calibrate", [3e38], name="huge", **settings).refused(422, "overflows")

    quantd.post("/calibrate", [-1, 1e9], **settings).ok()
    got = quantd.post("/calibrate", [0.5], **settings).json()["calibrators"]["input"]
    assert (got["min"], got["max"]) == (0.5, 0)
    # As in PyTorch, each end is widened to hold 0, which here leaves nothing.
    assert quantd.post("/quantize", [0.5], session=session).json()["scale"] == 1


def test_a_range_with_no_scale_can_still_be_read(quantd, session):
    quantd.post("/calibrate", [-3e38, 3e38], session=session, dtype="uint8").ok()
    got = quantd.get(calibrator_path(session)).json()
    assert (got["max"], got["scale"], got["zero_point"]) == (3e38, None, None)
    quantd.post("/quantize", [1], session=session).refused(422)


def test_quantizing_needs_the_calibrators_channels(quantd, session):
    quantd.post("/calibrate", [[127, 254, 508]], session=session, axis=1).ok()
    assert quantd.post("/quantize", [[8, 8, 8]], session=session).json()["values"] == [[8, 4, 2]]
    assert quantd.post("/quantize", [8, 8, 8], session=session, axis=0).json()["values"] == [8, 4, 2]
    quantd.post("/quantize", [[8, 8]], session=session).refused(409, "[2]", "[3]")
    quantd.post("/quantize", [[8, 8, 8]], session=session, block_size=2).refused(400, "block_size")
    quantd.post("/quantize", [[8, 8, 8]], session=session, name="other").refused(404, "other")
    quantd.post("/quantize", [[8, 8, 8]], session=session + "x").refused(404, "session")


@pytest.mark.parametrize("route", ["/calibrate", "/fake-quantize?observe=true"])
def test_a_retry_gets_its_first_reply_whatever_has_changed(quantd, session, route):
    key = {"Idempotency-Key": "k"}
    first = quantd.post(route, [1, 2], headers=key, session=session, num_bits=4).ok().body
    quantd.post(f"/sessions/{session}/freeze").ok()
    assert quantd.post(route, [1, 2], headers=key, session=session, num_bits=4).ok().body == first
    assert quantd.get(calibrator_path(session)).json()["batches"] == 1

    quantd.delete(calibrator_path(session)).ok()
    quantd.put(calibrator_path(session), {"num_bits": 8}).ok()
    assert quantd.post(route, [1, 2], headers=key, session=session, num_bits=4).ok().body == first
    quantd.post(route, [1, 2], session=session, num_bits=4).refused(409, "num_bits")


@pytest.mark.parametrize("route", ["/calibrate", "/fake-quantize?observe=true"])
@pytest.mark.parametrize(("settings", "status"), [({"num_bits": 8, "unsigned": True}, 422), ({"axis": 1}, 400)])
def test_a_retry_gets_its_first_reply_though_its_values_no_longer_fit(quantd, session, route, settings, status):
    key = {"Idempotency-Key": "k"}
    first = quantd.post(route, [-1, 2], headers=key, session=session).ok().body
    quantd.delete(calibrator_path(session)).ok()
    quantd.put(calibrator_path(session), settings).ok()
    assert quantd.post(route, [-1, 2], headers=key, session=session).ok().body == first
    quantd.post(route, [-1, 2], session=session).refused(status)


def test_a_small_batch_goes_by_the_stored_settings_where_the_defaults_would_refuse_it(quantd, session):
    quantd.put(calibrator_path(session), {"non_finite": "skip", "method": "percentile", "percentile": 90}).ok()
    quantd.post("/calibrate", [1, float("nan")], session=session).ok()
    got = quantd.post("/calibrate", [2], session=session, percentile=90).json()["calibrators"]["input"]
    assert (got["batches"], got["count"], got["skipped"]) == (2, 2, 1)


@pytest.mark.parametrize("method", ["max", "moving_average", "percentile"])
def test_observing_is_calibrating_and_then_rounding(quantd, session, method):
    for batch in np.random.default_rng(5).standard_normal((3, 500)).astype(f32) * f32([[1], [4], [2]]):
        output = quantd.post("/fake-quantize", batch, session=session, observe=True, method=method).array()
        quantd.post("/calibrate", batch, session=session, name="plain", method=method).ok()
        same(output, fake_symmetric(batch, quantd.get(calibrator_path(session, "plain")).json()["amax"]))
    both = quantd.get(f"/sessions/{session}/calibrators").json()["calibrators"]
    assert both["input"] == both["plain"]


def test_an_observation_that_cannot_be_answered_is_not_kept(quantd, session):
    quantd.post("/fake-quantize", [1, 2], session=session, observe=True, dtype="uint8").ok()
    quantd.post("/fake-quantize", [-3e38, 3e38], session=session, observe=True).refused(422)
    quantd.post("/fake-quantize", [float("nan")], session=session, observe=True).refused(422, "NaN")
    quantd.post("/fake-quantize", [9], session=session, observe=True, dtype="int4").refused(409, "dtype")
    got = quantd.get(calibrator_path(session)).json()
    assert (got["batches"], got["max"]) == (1, 2)


@pytest.mark.concurrent
def test_each_of_many_observers_rounds_with_the_range_that_it_committed(quantd, session):
    batches = {f32(top): np.linspace(0, top, 20000, dtype=f32) for top in range(1, 49)}
    settings = {"observe": True, "method": "moving_average", "averaging_constant": 0.5, "track_amax": True}

    def observe(batch):
        return quantd.post("/fake-quantize", batch, session=session, **settings).array()

    with ThreadPoolExecutor(6) as pool:
        outputs = dict(zip(batches, pool.map(observe, batches.values()), strict=True))
    order = f32(quantd.get(calibrator_path(session)).json()["amaxs"])
    assert sorted(order) == list(batches)
    average = order[0]
    for top in order:
        average += f32(0.5) * (top - average)
        same(outputs[top], fake_symmetric(batches[top], average))


@pytest.mark.concurrent
def test_an_observer_that_is_overtaken_within_the_same_range_keeps_its_reply(quantd, session):
    batch = np.linspace(0, 5, 200_000, dtype=f32)
    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(quantd.post, "/fake-quantize", batch, session=session, observe=True) for _ in range(48)]
    for call in calls:
        same(call.result().array(), fake_symmetric(batch, f32(5)))


@pytest.mark.concurrent
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_large_observation_gets_through_a_stream_of_small_batches(start_daemon, postgres, replicas):
    store = "quantd.db" if replicas == 1 else postgres.new_database()
    daemons = [start_daemon(store=store) for _ in range(replicas)]
    settings = {"session": "s", "method": "moving_average", "averaging_constant": 0.25, "track_amax": True}
    batches = {f32(top): np.linspace(0, top, 1 << 21, dtype=f32) for top in (100, 200, 300)}
    is_feeding, is_done = Event(), Event()

    def feed():
        for number in range(20_000):
            daemons[-1].post("/calibrate", [1 + number % 7], **settings).ok()
            is_feeding.set()
            if is_done.is_set():
                return
        pytest.fail("the observations are still waiting")

    with ThreadPoolExecutor(2) as pool:
        feeders = [pool.submit(feed) for _ in range(2)]
        try:
            assert is_feeding.wait(60)
            replies = {
                top: daemons[0].post("/fake-quantize", x, observe=True, **settings) for top, x in batches.items()
            }
        finally:
            is_done.set()
        for feeder in feeders:
            feeder.result()
    order = f32(daemons[0].get(calibrator_path("s")).json()["amaxs"])
    assert [top for top in order if top in batches] == list(batches)
    average = order[0]
    for top in order:
        average += f32(0.25) * (top - average)
        if top in batches:
            same(replies[top].array(), fake_symmetric(batches[top], average))


MAKERS = {
    "small batch": lambda daemon, session, axis: daemon.post("/calibrate", [[1, 2]], session=session, axis=axis),
    "large batch": lambda daemon, session, axis: daemon.post(
        "/calibrate", np.ones((2, 500), f32), session=session, axis=axis
    ),
    "observe": lambda daemon, session, axis: daemon.post(
        "/fake-quantize", [[1, 2]], session=session, axis=axis, observe=True
    ),
    "state file": lambda daemon, session, axis: daemon.post(
        f"/sessions/{session}/merge",
        state_file(
            [{"name": "input", "settings": {"axis": axis}, "batches": 1, "rank": 2, "channels": [1, 1], "count": 1}],
            min=[1],
            max=[1],
        ),
    ),
    "put": lambda daemon, session, axis: daemon.put(calibrator_path(session), axis=axis),
}


# Without a batch the rank is unknown, and 0 and -2 may be different axes.
@pytest.mark.parametrize(
    ("maker", "axis"),
    [(maker, "0,0") for maker in MAKERS] + [(m, "0,-2") for m in MAKERS if m != "put"],
)
def test_a_repeated_axis_makes_no_calibrator(quantd, session, maker, axis):
    MAKERS[maker](quantd, session, axis).refused(400, "axis")
    quantd.get(f"/sessions/{session}").refused(404)
    MAKERS[maker](quantd, session, "0,1").ok()


def test_a_stored_calibrator_with_a_repeated_axis_can_be_read_and_deleted(start_daemon):
    daemon = start_daemon()
    daemon.put(calibrator_path("s"), axis="0,1").ok()
    daemon.post("/calibrate", [3], session="s", name="sound").ok()
    daemon.stop()
    # The header that the first release stored for a PUT with axis=0,0.
    header = bytes.fromhex("0100080000010200008fc2f5285cff58400ad7233c")
    with contextlib.closing(sqlite3.connect(daemon.directory / "quantd.db")) as database, database:
        assert database.execute("UPDATE records SET header = ? WHERE name = 'input'", [header]).rowcount == 1
        # That release had no checksums, so the tables go back to its version too.
        database.executescript(
            "ALTER TABLE records DROP header_checksum; ALTER TABLE records DROP state_checksum;"
            "ALTER TABLE chunks DROP checksum; ALTER TABLE receipts DROP checksum;"
            "ALTER TABLE sessions DROP receipt_size; ALTER TABLE totals DROP receipt_size;"
            "DROP TABLE migrated_checksums; PRAGMA user_version = 1"
        )
    daemon.start()

    listed = daemon.get("/sessions/s/calibrators").json()["calibrators"]
    assert (listed["input"]["axis"], listed["sound"]["amax"]) == ([0, 0], 3)
    assert daemon.get(calibrator_path("s")).json()["axis"] == [0, 0]
    daemon.post("/calibrate", [[1, 2]], session="s").refused(400, "axis")
    daemon.post("/sessions/copy/merge", daemon.get("/sessions/s/export", to="state").ok().body).ok()
    assert daemon.get("/sessions/copy/calibrators").json()["calibrators"] == listed
    daemon.delete(calibrator_path("s")).ok()
    daemon.post("/calibrate", [[1, 2]], session="s").ok()
