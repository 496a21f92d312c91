"""method=mean against exact fractions, and the thresholds of dtype=binary against numpy."""

from fractions import Fraction

import numpy as np
import pytest
import safetensors.numpy
from support.calibration import calibrator_path, state_file

RANDOM = np.random.default_rng(5)
VECTORS = (RANDOM.standard_normal((300, 77)) + RANDOM.standard_normal(77)).astype(np.float32)


def units(values):
    """The exact sum, in units of 2^-150."""
    return int(sum(map(Fraction, values.tolist())) * 2**150)


def sum_bytes(*sums):
    return b"".join(total.to_bytes(48, "little", signed=True) for total in sums)


def exact_means(x):
    return np.array([units(column) / (2**150 * len(column)) for column in x.T], np.float32)


def mean_of(daemon, session):
    return np.array(daemon.get(calibrator_path(session)).json()["mean"], np.float32)


def state(daemon, session):
    return daemon.get(f"/sessions/{session}/export", to="state").ok()


def any_finite_floats(shape):
    x = np.random.default_rng(1).integers(0, 1 << 32, shape, np.uint32).view(np.float32)
    return np.where(np.isfinite(x), x, np.float32(0))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((90, 77), 1), ((5000, 3), 1), ((3, 5000), 0), ((2, 4500), 1), ((30, 4, 21), 1), ((9000,), None)],
)
def test_sums_are_exact_over_all_of_float32(quantd, session, shape, axis):
    x = any_finite_floats(shape)
    quantd.post("/calibrate", x, session=session, method="mean", **({} if axis is None else {"axis": axis})).ok()
    channels = x[None] if axis is None else np.moveaxis(x, axis, 0).reshape(shape[axis], -1)
    assert state(quantd, session).tensors()["sums"].tobytes() == sum_bytes(*map(units, channels))
    assert np.array_equal(mean_of(quantd, session).ravel(), exact_means(channels.T))


@pytest.mark.parametrize(
    ("values", "mean"), [([3e38, -3, -3e38], -1), ([-1e-45] * 3, -1e-45), ([3.4028235e38] * 5, 3.4028235e38), ([0], 0)]
)
def test_nothing_cancels_or_overflows(quantd, session, values, mean):
    for value in values:
        quantd.post("/calibrate", [value], session=session, method="mean").ok()
    assert mean_of(quantd, session) == np.float32(mean)


def test_any_order_split_retry_merge_and_restart_give_the_same_mean(start_daemon, store):
    daemon = start_daemon(store=store)
    x = VECTORS.astype(np.float16)
    daemon.put(calibrator_path("parts"), method="mean", axis=-1).ok()
    assert daemon.get(calibrator_path("parts")).json()["mean"] is None
    for i, part in enumerate(np.split(x[:99:-1], [0, 1, 3, 150])):
        for _ in range(2):
            daemon.post("/calibrate", part, session="parts", headers={"Idempotency-Key": str(i)}).ok()
    daemon.post("/calibrate", x[:100].reshape(4, 25, -1), session="other", method="mean", axis=-1).ok()
    daemon.post("/sessions/parts/merge", state(daemon, "other").body).ok()
    daemon.kill()
    daemon.start()
    assert np.array_equal(mean_of(daemon, "parts"), exact_means(x))
    daemon.post("/sessions/parts/reset").ok()
    daemon.post("/calibrate", [[1, 2], [2, 4]], session="parts").ok()
    assert mean_of(daemon, "parts").tolist() == [1.5, 3]


def test_each_tensor_of_a_call_has_its_own_sums(quantd, session):
    quantd.put(calibrator_path(session, "b")).ok()
    for name in "ac":
        quantd.put(calibrator_path(session, name), method="mean").ok()
    quantd.post("/calibrate", {"tensors": {"a": [1, 2], "b": [5], "c": [8]}}, session=session).ok()
    found = quantd.get(f"/sessions/{session}/calibrators").json()["calibrators"]
    assert [found[name].get("mean") for name in "abc"] == [1.5, None, 8]
    assert b'"quantd_state":"3"' in state(quantd, session).body


@pytest.mark.parametrize(
    ("entry", "sums", "status", "words"),
    [
        ({}, sum_bytes(7 << 150), 400, "outside its min and max"),
        ({}, sum_bytes(-(1 << 383)), 400, "outside its min and max"),
        ({}, sum_bytes(4 << 150)[:-1], 400, "too short"),
        ({}, sum_bytes(4 << 150, 0), 400, "too long"),
        ({"sums": False}, None, 409, "no sums"),
    ],
)
def test_a_state_file_with_wrong_sums_is_refused(quantd, session, entry, sums, status, words):
    good = {"name": "input", "settings": {"method": "mean"}, "batches": 1, "rank": 1, "count": 2, "sums": True}
    merge = f"/sessions/{session}/merge"
    quantd.post(merge, state_file([good], "3", min=[1], max=[3], sums=sum_bytes(4 << 150))).ok()
    quantd.post(merge, state_file([good | entry], "3", min=[1], max=[3], sums=sums)).refused(status, words)
    assert mean_of(quantd, session) == 2


def test_a_mean_skips_nothing_and_comes_from_no_histogram(quantd, session):
    quantd.post("/calibrate", [1], session=session, method="mean", non_finite="skip").refused(400, "whole rows")
    problem = quantd.post("/calibrate", [float("nan")], session=session, method="mean").refused(422, "NaN")
    assert "skip" not in problem["detail"]
    quantd.post("/calibrate", [1], session=session, dtype="binary").refused(400, "method=mean")
    quantd.post("/calibrate", [1], session=session, method="mse").ok()
    quantd.get(calibrator_path(session), method="mean").refused(409, "mean cannot be read")


@pytest.mark.parametrize("shape", [(5,), (7, 8), (0, 9), (3, 2, 77), (2000, 384), (70, 9001)])
def test_thresholds_give_numpys_bits(quantd, shape):
    x = RANDOM.integers(-3, 4, shape).astype(np.float32)  # Many values equal their threshold.
    for threshold in np.array(1, np.float32), RANDOM.integers(-2, 3, shape[-1]).astype(np.float16):
        body = safetensors.numpy.save({"input": x, "threshold": threshold})
        bits = quantd.post("/quantize", body, dtype="binary").array()
        assert np.array_equal(bits, np.packbits(x > threshold, axis=-1))


def test_a_calibrated_mean_is_the_threshold(quantd, session):
    quantd.post("/calibrate", VECTORS, session=session, method="mean", axis=1).ok()
    for x in VECTORS, VECTORS[0]:
        bits = quantd.post("/quantize", x, session=session, dtype="binary").array()
        assert np.array_equal(bits, np.packbits(x > exact_means(VECTORS), axis=-1))
    quantd.post("/calibrate", [1, 3], session=session, name="one", method="mean").ok()
    assert quantd.post("/quantize", [3, 2, 1], session=session, name="one", dtype="binary").json()["values"] == [128]


@pytest.mark.parametrize(
    ("query", "status", "words"),
    [
        ({"threshold": "[1,2,3]"}, 400, "a vector of 2"),
        ({"threshold": "NaN"}, 422, "threshold"),
        ({"threshold": 1, "dtype": "int8"}, 400, "only by dtype=binary"),
        ({"threshold": 1, "amax": 1}, 400, "amax"),
        ({"threshold": 1, "report": True}, 400, "report"),
        ({"threshold": 1, "name": "wide"}, 400, "takes the place"),
        ({"name": "max"}, 409, "method=mean"),
        ({"name": "empty"}, 409, "is empty"),
        ({"name": "rows"}, 409, "axis=-1"),
        ({"name": "wide"}, 409, "3 channels"),
        ({"name": "missing"}, 404, "missing"),
    ],
)
def test_a_threshold_that_does_not_fit_is_refused(quantd, session, query, status, words):
    quantd.post("/calibrate", [1], session=session, name="max").ok()
    quantd.put(calibrator_path(session, "empty"), method="mean").ok()
    for name, axis in ("rows", 0), ("wide", 1):
        quantd.post("/calibrate", np.ones((2, 3)), session=session, name=name, method="mean", axis=axis).ok()
    source = {"session": session} if "name" in query else {}
    quantd.post("/quantize", [[1, 2], [3, 4]], **{"dtype": "binary", **source, **query}).refused(status, words)
