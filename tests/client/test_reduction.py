"""However values reach a calibrator, it ends up with the same bits."""

import uuid
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from quantd import Client, Error
from quantd._histogram import Histogram
from quantd._http import Transport

SEEDS = range(24)


@pytest.fixture
def client(quantd):
    with Client(quantd.url) as client:
        yield client


def fresh(client):
    return client.session(uuid.uuid4().hex)


def outcome(session, **question):
    """The fields of a calibrator that must not depend on how its values were split into batches, as bytes."""
    found = vars(session.calibrator("x", **question))
    return {
        name: (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
        for name, value in found.items()
        if name != "batches"
    }


def send_reduced(session, batch, settings):
    """Checks that the summary was accepted. Otherwise the client would send the raw batch, and hide the fault."""
    with mock.patch.object(Transport, "write", autospec=True, side_effect=Transport.write) as write:
        session.calibrate({"x": batch}, **settings)
    routes = [call.args[2].rsplit("/")[-1] for call in write.call_args_list]
    assert routes == ["merge" if batch.size else "calibrate"]


def awkward_values(random, shape, non_finite):
    kind = random.integers(4)
    if kind == 0:
        x = random.integers(0, 1 << 32, shape, dtype=np.uint32).view(np.float32)
        x = np.where(np.abs(x) < 1e37, x, np.float32(1))
    else:
        x = (random.standard_t(3, shape) * 10.0 ** random.integers(-6, 4)).astype(np.float32)
        x = np.maximum(x, 0) if kind == 1 else -np.abs(x) if kind == 2 else x
    specials = [0.0, -0.0, 1e-45, -1e-45, 1e-41, 1.0, np.nextafter(np.float32(1), np.float32(0))]
    specials += [np.nan, np.inf, -np.inf] * non_finite
    chosen = random.random(shape) < random.choice([0, 0.02, 0.5])
    x[chosen] = random.choice(np.array(specials, np.float32), chosen.sum())
    with np.errstate(over="ignore"):
        dtype = [np.float32, np.float32, np.float64, ml_dtypes.bfloat16, np.float16][random.integers(5)]
        narrowed = x.astype(dtype)
    return narrowed if non_finite or np.isfinite(narrowed.astype(np.float32)).all() else x


def scattered(random, x):
    """The rows of `x` in another order, cut into batches, some of which may be empty or not contiguous."""
    cuts = np.sort(random.integers(0, len(x) + 1, random.integers(0, 6)))
    batches = np.split(x[random.permutation(len(x))], cuts)
    return [np.asfortranarray(batch) if random.random() < 0.3 else batch[::-1] for batch in batches]


def every_way(client, random, x, settings):
    """Sessions that got `x` as one raw batch, as raw batches, as summaries, as a mix, and by merging two sessions."""
    whole, raw, reduced, mixed, merged, other = (fresh(client) for _ in range(6))
    whole.calibrate({"x": x}, reduce=False, **settings)
    for batch in scattered(random, x):
        raw.calibrate({"x": batch}, reduce=False, **settings)
    for batch in scattered(random, x):
        send_reduced(reduced, batch, settings)
    for batch in scattered(random, x):
        mixed.calibrate({"x": batch}, reduce=random.random() < 0.5, **settings)
    cut = random.integers(1, len(x))
    merged.calibrate({"x": x[cut:]}, **settings)
    other.calibrate({"x": x[:cut]}, reduce=False, **settings)
    merged.merge(other.export("state"))
    return whole, raw, reduced, mixed, merged


@pytest.mark.parametrize("seed", SEEDS)
def test_max_is_the_same_for_any_order_split_and_route(client, seed):
    random = np.random.default_rng(seed)
    skip = bool(seed % 2)
    axis = [None, 1, -1, (2, 1)][seed // 2 % 4]
    x = awkward_values(random, (random.integers(8, 60), *random.integers(1, 40, 2)), skip)
    whole, *others = every_way(client, random, x, {"axis": axis, "non_finite": "skip" if skip else "error"})

    for session in others:
        assert outcome(session) == outcome(whole)
    floats = x.astype(np.float32)
    reduced = tuple(sorted({0, 1, 2} - {a % 3 for a in np.atleast_1d(axis if axis else [])}))
    expected = np.abs(floats).max(reduced, initial=0, where=np.isfinite(floats))
    assert np.array_equal(whole.calibrator("x").amax, expected)
    assert whole.calibrator("x").count == np.isfinite(floats).sum()


@pytest.mark.parametrize("seed", SEEDS)
def test_histograms_are_the_same_for_any_order_split_and_route(client, seed):
    random = np.random.default_rng(1000 + seed)
    skip = bool(seed % 2)
    method = ["percentile", "entropy", "mse"][seed % 3]
    x = awkward_values(random, (random.integers(8, 60), random.choice([3, 200, 3000])), skip)
    whole, *others = every_way(client, random, x, {"method": method, "non_finite": "skip" if skip else "error"})

    expected = outcome(whole, histogram=True)
    assert expected["histogram"] and expected["amax"]
    for session in others:
        assert outcome(session, histogram=True) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"track_amax": True},
        {"track_amax": True, "axis": (0, -1), "non_finite": "skip"},
        {"method": "percentile", "percentile": 99.9, "dtype": "uint4", "non_finite": "skip"},
        {"method": "moving_average", "averaging_constant": 0.25, "axis": np.int64(0)},
    ],
    ids=str,
)
def test_the_same_batches_leave_the_same_state_file(client, settings):
    random = np.random.default_rng(7)
    batches = [random.standard_normal((3, 50, 2)), np.zeros((3, 1, 2), np.float32), np.zeros((3, 0, 2), np.float32)]
    batches += [random.integers(-(2**40), 2**40, (3, 9, 2)), np.full((3, 40_000, 2), 0.5, ">f4")]
    if "non_finite" in settings:
        batches += [np.full((3, 2, 2), np.nan), np.float64([[[1e300, 1]], [[2, -np.inf]], [[np.nan, 3]]])]
    raw, reduced = fresh(client), fresh(client)
    for batch in batches:
        raw.calibrate({"a": batch, "b/é:+%": -batch}, reduce=False, **settings)
        reduced.calibrate({"a": batch, "b/é:+%": -batch}, **settings)
    assert reduced.export("state") == raw.export("state")
    assert reduced.calibrator("b/é:+%").batches == len(batches)


@pytest.mark.parametrize(
    "settings", [{"axis": 1}, {"method": "mse"}, {"track_amax": True}, {"method": "moving_average"}], ids=str
)
def test_a_batch_inherits_stored_settings_and_its_replay_counts_once(client, settings):
    x = np.random.default_rng(0).standard_normal((5, 4), np.float32)
    raw, reduced = fresh(client), fresh(client)
    for session in raw, reduced:
        session.create_calibrator("x", **settings)
        for _ in range(2):
            session.calibrate(x, name="x", reduce=session is reduced, key="the one batch")
    assert reduced.export("state") == raw.export("state")
    assert reduced.calibrator("x").batches == 1


@pytest.mark.parametrize(
    ("batch", "settings", "status"),
    [
        ([[1, np.nan]], {}, 422),
        ([[1, np.inf]], {"method": "entropy"}, 422),
        ([[1, -1]], {"unsigned": True}, 422),
        ([[1, 2]], {"axis": 2}, 400),
        ([[1, 2]], {"axis": (0, -2)}, 400),
        ([[1, 2]], {"method": "percentile", "axis": 0}, 400),
        ([[1, 2]], {"metod": "max"}, 400),
    ],
    ids=str,
)
@pytest.mark.parametrize("reduce", [False, True])
def test_a_bad_batch_is_refused_either_way_and_changes_nothing(client, batch, settings, status, reduce):
    session = client.create_session()
    with pytest.raises(Error) as refusal:
        session.calibrate({"good": [[1.0, 2.0]], "bad": batch}, reduce=reduce, **settings)
    assert refusal.value.status == status
    assert session.calibrators() == {}


def test_a_mean_is_right_whether_or_not_a_batch_names_the_method(client):
    x = np.random.default_rng(0).integers(-99, 99, (16, 40)).astype(np.float32)
    session = fresh(client)
    session.calibrate(x[:5], method="mean", axis=-1)
    session.calibrate(x[5:9], axis=-1, key="once")
    session.calibrate(x[5:9], axis=-1, key="once")
    session.calibrate(x[9:])
    mean = session.calibrator().mean
    assert np.array_equal(mean, x.mean(0))
    bits = np.packbits(x > mean, axis=-1)
    assert np.array_equal(session.quantize(x, dtype="binary").values, bits)
    assert np.array_equal(client.quantize(x, dtype="binary", threshold=mean).values, bits)


def test_a_reduced_histogram_gives_the_sqnr_of_its_values(client):
    x = np.random.default_rng(0).standard_normal(100_000).astype(np.float32)
    session = fresh(client)
    session.calibrate(x, method="mse")
    session.calibrate(x, name="plain")
    found = session.calibrators(dtype="int4")
    measured = session.quantize(x, dtype="int4", report=True).report["sqnr_db"]
    assert found["input"].sqnr_db == pytest.approx(measured, abs=0.05)
    assert found["plain"].sqnr_db is None


def test_a_bucket_may_pass_32_bits():
    histogram = Histogram()
    histogram.add(np.float32([-1]))
    histogram.count = histogram._counts[histogram._counts.argmax()] = 2**32 - 1
    histogram.add(np.float32([-1, -1, 0]))
    assert histogram.encode()[1].tolist()[-5:] == [0x81, 0x80, 0x80, 0x80, 0x10]  # 2^32 + 1, as a varint.
    assert histogram.rectified().zeros == 2**32 + 2
