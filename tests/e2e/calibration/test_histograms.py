"""percentile, entropy and mse: against numpy, their definitions, and pytorch_quantization's methods."""

import http.client

import ml_dtypes
import numpy as np
import pytest
from support.calibration import (
    DISTRIBUTIONS,
    calibrator_path,
    entropy_by_definition,
    entropy_upstream,
    fake_symmetric,
    mse_by_definition,
    mse_upstream,
    reduced,
    sample,
    squared_error,
)
from support.daemon import npy

f32 = np.float32


def calibrate(quantd, session, *batches):
    """Sends the batches, and returns a function that asks for a threshold."""
    for batch in batches:
        quantd.post("/calibrate", batch, session=session, method="percentile").ok()
    return lambda **query: float(f32(quantd.get(calibrator_path(session), **query).json()["amax"]))


def awkward_values(rng):
    size = int(rng.choice([5, 300, 20000]))
    x = (rng.standard_t(2, size) * 10.0 ** rng.integers(-42, 30)).astype(f32)
    x[rng.random(size) < rng.choice([0, 0.5])] = 0
    x[rng.random(size) < 0.05] = -0.0
    return np.abs(x) * rng.choice([-1, 1]).astype(f32) if rng.random() < 0.3 else x


@pytest.mark.parametrize("seed", range(24))
def test_order_split_and_route_change_no_bit(quantd, session, seed):
    rng = np.random.default_rng(seed)
    x = awkward_values(rng)
    settings = {"method": ["max", "percentile", "entropy", "mse"][seed % 4]}

    def split():
        return np.split(rng.permutation(x), np.sort(rng.integers(0, x.size + 1, 5)))

    for name in ("raw", "reordered"):
        for batch in split():
            quantd.post("/calibrate", batch, session=f"{session}-{name}", **settings).ok()
    for batch in split():
        quantd.post(f"/sessions/{session}-reduced/merge", reduced(batch, settings)).ok()
    for number, batch in enumerate(split()):
        quantd.post("/calibrate", batch, session=f"{session}-{['joined', 'site'][number % 2]}", **settings).ok()
    quantd.post(f"/sessions/{session}-joined/merge", quantd.get(f"/sessions/{session}-site/export?to=state").body).ok()

    for route in ("export?to=state", "export?to=tensorrt", "export?to=onnxruntime"):
        names = ("raw", "reordered", "reduced", "joined")
        assert len({quantd.get(f"/sessions/{session}-{name}/{route}").ok().body for name in names}) == 1

    quantd.post("/calibrate", x, session=session, **settings).ok()
    whole, parts = (quantd.get(calibrator_path(each)).json() for each in (session, f"{session}-raw"))
    assert whole | {"batches": 6, "session": f"{session}-raw"} == parts


def test_the_bins(quantd, session):
    x = np.concatenate([sample("laplace", 0, 3000), f32([0, -0.0, 1e-44, np.finfo(f32).max, np.nan, -np.inf])])
    quantd.post("/calibrate", x, session=session, method="entropy", non_finite="skip").ok()
    got = quantd.get(calibrator_path(session), histogram=True).json()["histogram"]
    low, high, counts = f32(got["low"]), f32(got["high"]), np.array(got["counts"])
    values = np.sort(x[np.isfinite(x) & (x != 0)])
    assert (got["zeros"], counts.sum(), low[0], high[-1]) == (2, values.size, values[0], values[-1])
    assert np.all((np.repeat(low, counts) <= values) & (values <= np.repeat(high, counts)))
    assert np.all(high[:-1] <= low[1:])
    assert np.all(high - low <= np.maximum(np.abs(low) / 256, 1e-40))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_percentile_is_numpys_even_after_a_late_outlier(quantd, session, distribution):
    x = sample(distribution, 1, 1 << 18)
    outlier = f32([1e6]) * np.abs(x).max()
    for batch, seen in [(x, x), (outlier, np.concatenate([x, outlier]))]:
        threshold = calibrate(quantd, session, batch)
        percentiles = [0.001, 25, 50.5, 90, 99.9, 99.99, 99.9999, 100]
        want = np.percentile(np.abs(seen).astype(np.float64), percentiles)
        np.testing.assert_allclose([threshold(percentile=each) for each in percentiles], want, rtol=0.002)
        assert threshold(method="max") == threshold(percentile=100) == np.abs(seen).max()


def test_a_threshold_clips_an_asymmetric_range_on_each_side(quantd, session):
    x = np.concatenate([np.linspace(-1, 4, 1000), [1000]]).astype(f32)
    quantd.post("/calibrate", x, session=session, method="percentile", percentile=99, dtype="uint8").ok()
    got = quantd.get(calibrator_path(session)).json()
    assert f32(got["scale"]) == (f32(got["amax"]) + f32(1)) / f32(255)
    assert quantd.post("/quantize", [-1, 0, 1000], session=session).json()["values"] == [0, got["zero_point"], 255]


@pytest.mark.parametrize("method", ["percentile", "entropy", "mse"])
@pytest.mark.parametrize("value", [0, 5, -5, 1e-45, 3e38])
def test_constant_data(quantd, session, method, value):
    threshold = calibrate(quantd, session, np.full(10, value, f32))
    assert threshold(method=method, narrow_range=True) == pytest.approx(abs(float(f32(value))), rel=0.002, abs=0)


SHAPES = {name: sample(name, 2, 1 << 16) for name in DISTRIBUTIONS} | {
    "far from zero": np.random.default_rng(3).uniform(5, 6, 5000).astype(f32),
    "few values": f32([0.1] * 60 + [1] * 40),
    "few, spread": sample("student", 4, 200),
    "sixty octaves": (sample("gaussian", 5, 1 << 14) * 2.0 ** np.linspace(-60, 0, 1 << 14)).astype(f32),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_entropy_follows_its_definition(quantd, session, shape):
    x = SHAPES[shape]
    threshold = calibrate(quantd, session, x)
    for dtype, levels in [("int4", 8), ("uint8", 256 if x.min() >= 0 else 128), ("int12", 2048)]:
        assert threshold(method="entropy", dtype=dtype) == pytest.approx(entropy_by_definition(x, levels), rel=0.005)


def fake_uint4(x, low, high):
    low, high = min(low, f32(0)), max(high, f32(0))
    scale = (high - low) / f32(15)
    zero = np.rint(np.clip(-low / scale, 0, 15))
    return (np.clip(np.rint(x / scale) + zero, 0, 15) - zero) * scale


def fake_e5m2(x, threshold):
    scale = threshold / f32(57344)
    return np.clip(x / scale, -57344, 57344).astype(ml_dtypes.float8_e5m2).astype(f32) * scale


@pytest.mark.parametrize("shape", SHAPES)
def test_mse_follows_its_definition(quantd, session, shape):
    x = SHAPES[shape]
    threshold = calibrate(quantd, session, x)
    for dtype, fake in {
        "int8": fake_symmetric,
        "int2": lambda values, t: fake_symmetric(values, t, 2),
        "uint4": lambda values, t: fake_uint4(values, max(x.min(), -t), min(x.max(), t)),
        "float8_e5m2": fake_e5m2,
    }.items():
        # Candidate thresholds lie at least 0.8% apart, so this check is stricter than the 2% in the manual.
        assert threshold(method="mse", dtype=dtype) == pytest.approx(mse_by_definition(x, fake), rel=0.005), dtype


@pytest.mark.large
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_mse_loses_no_more_than_upstream(quantd, session, distribution):
    x = sample(distribution, 6)
    threshold = calibrate(quantd, session, x)
    for bits in (8, 4):
        ours, theirs = threshold(method="mse", num_bits=bits), mse_upstream(x, bits)
        assert squared_error(x, ours, bits) <= 1.02 * squared_error(x, theirs, bits)


@pytest.mark.large
def test_entropy_is_near_upstream(quantd, session):
    ratios = []
    for seed, distribution in enumerate(list(DISTRIBUTIONS) * 5):
        x = sample(distribution, seed)
        ratios.append(calibrate(quantd, f"{session}-{seed}", x)(method="entropy") / entropy_upstream(x))
    assert np.all(np.abs(np.array(ratios) - 1) <= 0.25), ratios
    assert np.median(ratios) == pytest.approx(1, abs=0.02)


@pytest.mark.large
def test_ten_thousand_batches_take_no_more_memory_than_a_thousand(start_daemon):
    daemon = start_daemon(store="memory")
    rng = np.random.default_rng(7)
    connection = http.client.HTTPConnection("127.0.0.1", daemon.port)
    peaks = []
    for _ in range(10):
        for _ in range(1000):
            connection.request("POST", "/calibrate?session=s&method=entropy", npy(rng.standard_normal(4096, f32)))
            reply = connection.getresponse()
            assert reply.status == 200, reply.read()
            reply.read()
        peaks.append(daemon.peak_memory())
    connection.close()
    assert peaks[-1] - peaks[0] < 1 << 20
    assert daemon.get(calibrator_path("s")).json()["count"] == 10_000 * 4096
    # A state file holds the stored buckets unchanged, so its size is an upper bound on theirs.
    assert len(daemon.get("/sessions/s/export?to=state").ok().body) < 128_000
