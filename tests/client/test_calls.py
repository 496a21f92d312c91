"""Each call of the client, against numpy's arithmetic."""

import copy
import json
import os
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from quantd import Client, Error, MaxCalibrator
from support.daemon import ROOT

X = np.random.default_rng(0).standard_normal((4, 6, 8), np.float32)


@pytest.fixture
def client(quantd):
    with Client(quantd.url) as client:
        yield client


def codes(x, scale):
    return np.clip(np.rint(x / scale), -128, 127).astype(np.int8)


@pytest.mark.parametrize(
    "x",
    [
        X,
        X.T,
        X[:, ::2, 1],
        X.astype(">f4"),
        X.astype(np.float16),
        X.astype(np.float64),
        X.astype(ml_dtypes.bfloat16).T,
        (X * 3).astype(np.int16),
        np.broadcast_to(X[0], (3, 6, 8)),
        np.zeros((2, 0), np.float32),
        X[0, 0].tolist(),
        (1.5, 2),
        np.float32(1.5),
        -2.5,
    ],
    ids=lambda x: f"{np.asarray(x).dtype}{np.shape(x)}",
)
def test_any_array_is_sent_as_it_is(client, x):
    scale = np.float32(0.03)
    expected = codes(np.asarray(x).astype(np.float32), scale)
    quantized = client.quantize(x, scale=scale)
    np.testing.assert_array_equal(quantized.values, expected, strict=True)
    np.testing.assert_array_equal(client.dequantize(quantized), expected * scale, strict=True)
    np.testing.assert_array_equal(client.fake_quantize(x, scale=0.03), expected * scale, strict=True)


@pytest.mark.parametrize("x", [["a"], [1j], [True], None])
def test_what_is_no_tensor_is_refused_before_it_is_sent(client, x):
    with pytest.raises(TypeError, match="floats"):
        client.quantize(x)


def test_ranges_by_channel_and_reports(client):
    amax = np.abs(X).max((0, 2))
    scale = amax / np.float32(127)
    for source in {}, {"amax": amax}, {"amax": amax.tolist()}, {"scale": scale, "zero_point": [0] * 6}:
        quantized = client.quantize(X, axis=1, report=True, **source)
        np.testing.assert_array_equal(quantized.scale, scale, strict=True)
        np.testing.assert_array_equal(quantized.values, codes(X, scale[:, None]))
        assert quantized.scheme["dtype"] == "int8" and quantized.report["clipped"] == 0
    assert quantized.values.flags.writeable
    restored = client.dequantize(quantized.values, scale=scale, axis=1)
    np.testing.assert_array_equal(restored, quantized.values * scale[:, None])


@pytest.mark.parametrize(
    "scheme",
    [
        {"dtype": "uint8", "axis": (0, 2)},
        {"dtype": "int4", "block_size": 3, "packed": True},
        {"dtype": "int16", "convention": "pytorch"},
        {"num_bits": 5, "symmetric": False},
        {"dtype": "float8_e4m3fn", "axis": -1},
        {"dtype": "float4_e2m1fn", "packed": True},
    ],
    ids=str,
)
def test_any_result_of_quantize_can_be_dequantized(client, scheme):
    fake = client.fake_quantize(X, **{name: value for name, value in scheme.items() if name != "packed"})
    np.testing.assert_array_equal(client.dequantize(client.quantize(X, **scheme)), fake, strict=True)
    assert np.abs(fake - X).max() < 0.7


def test_binary_activation_and_other_routes(client):
    np.testing.assert_array_equal(client.quantize(X, dtype="binary").values, np.packbits(X > 0, axis=-1))
    activation = client.quantize_activation([0.0, 255.0])
    assert (activation.values.tolist(), activation.scale, activation.zero_point) == ([-128, 127], 1, -128)
    reply = client.call("/fake-quantize/gradient", input=[1.0, 500.0], gradients=[2.0, 2.0], scale=1)
    assert reply["input_gradient"].tolist() == [2, 0]


def test_a_calibrators_life(client, session):
    session = client.session(session)
    name = "/layer 1/Conv+Relu:0?%"
    session.create_calibrator(name, method="percentile", percentile=50)
    assert session.calibrator(name).amax is None

    observed = session.calibrate({name: X}, method="percentile")[name]
    assert (observed.batches, observed.count, observed.min, observed.max) == (1, X.size, X.min(), X.max())
    found = session.calibrators()[name]
    assert found.amax == pytest.approx(np.median(np.abs(X)), rel=0.002)
    assert (found.settings["method"], found.settings["percentile"], found.rank) == ("percentile", 50, 3)
    assert session.calibrator(name, percentile=100).amax == np.abs(X).max()
    np.testing.assert_array_equal(session.quantize(X, name=name).values, codes(X, found.scale))
    np.testing.assert_array_equal(session.fake_quantize(X, name=name), codes(X, found.scale) * found.scale)
    assert list(json.loads(session.export("onnxruntime"))["data"]) == [name]

    session.freeze(name)
    assert session.calibrator(name).frozen
    with pytest.raises(Error, match="frozen"):
        session.calibrate(X, name=name, method="percentile")
    session.freeze(frozen=False)
    session.reset(name)
    assert session.calibrator(name).batches == 0
    session.delete_calibrator(name)
    assert session.calibrators() == {}


def test_a_range_is_not_rounded_twice_on_its_way_back(client, session):
    x = np.array([0x15AE43FD, 0x95AE43FD, 0x15AE43FE], np.uint32).view(np.float32)
    assert np.float32(float(str(x[0]))) != x[0]
    session = client.session(session)
    session.calibrate(x, axis=0)
    assert session.calibrator().min.tobytes() == x.tobytes()


def test_sessions_are_listed_past_the_first_page(start_daemon):
    daemon = start_daemon(store="memory")
    client = Client(daemon.url)
    made = {client.create_session().id, client.create_session("named").id}
    while len(daemon.get("/sessions").json()["sessions"]) == len(made):
        made |= {client.create_session().id for _ in range(101)}
    assert [session.id for session in client.sessions()] == sorted(made)
    assert not client.session("named").info()["ttl_seconds"]
    assert client.create_session().info()["ttl_seconds"] == 86400


def test_weights_and_linear(client, session, tmp_path):
    session = client.session(session)
    w, x, bias = X[0], X[1, :2], X[2, :, 0]
    scale = np.abs(w).max(1, keepdims=True) / np.float32(127)
    assert session.quantize_weights("a/b.weight", w)["shape"] == [6, 8]
    np.testing.assert_array_equal(session.get_weights("a/b.weight"), codes(w, scale) * scale)
    stored = session.get_quantized_weights("a/b.weight")
    np.testing.assert_array_equal(stored.values, codes(w, scale))
    np.testing.assert_array_equal(client.dequantize(stored), codes(w, scale) * scale)
    output = session.linear("a/b.weight", x, bias=bias, activations="float")
    np.testing.assert_allclose(output, x @ (codes(w, scale) * scale).T + bias, atol=1e-5)
    session.quantize_weights("a/b.weight", w, block_size=8)
    x_scale = np.abs(x).max(1, keepdims=True) / np.float32(127)
    sums = codes(x, x_scale).astype(np.float32) @ codes(w, scale).T
    np.testing.assert_array_equal(session.linear("a/b.weight", x, activations="per_block"), sums * (x_scale * scale.T))
    session.delete_weights("a/b.weight")

    safetensors.numpy.save_file({"fc.weight": w, "gate.weight": w, "norm.weight": w}, tmp_path / "in")
    session.quantize_checkpoint(tmp_path / "in", exclude=["gate*", "norm*"])
    assert set(session.weights()) == {"fc.weight", "gate.weight", "norm.weight"}
    session.export_file("compressed-tensors", tmp_path / "out", activations="per_token")
    exported = safetensors.numpy.load_file(tmp_path / "out")
    np.testing.assert_array_equal(exported["fc.weight"], codes(w, scale), strict=True)
    np.testing.assert_array_equal(exported["gate.weight"], w, strict=True)


@pytest.mark.parametrize(("axis", "reduced"), [(None, None), (1, (0, 2)), ((-1, 0), (1,))])
def test_max_calibrator_keeps_dimensions_as_nvidias_does(client, axis, reduced):
    calibrator = MaxCalibrator(8, axis, False, track_amax=True, client=client)
    assert calibrator.compute_amax() is None and calibrator.amaxs == []
    calibrator.reset()
    for batch in 2 * X, X:
        calibrator.collect(batch)
    amax = np.abs(X).max(reduced, keepdims=axis is not None)
    np.testing.assert_array_equal(calibrator.compute_amax(), 2 * amax, strict=True)
    np.testing.assert_array_equal(calibrator.amaxs, [2 * amax, amax], strict=True)
    calibrator.reset()
    assert calibrator.compute_amax() is None and calibrator.amaxs == []


def test_max_calibrators_share_a_range_only_when_asked(client, session):
    first, second = (MaxCalibrator(session=client.session(session), name="shared") for _ in range(2))
    assert second.compute_amax() is None
    copy.deepcopy(first).collect([-3.0])
    assert second.compute_amax() == 3

    original = MaxCalibrator(client=client)
    original.collect([2.0])
    twin = copy.deepcopy(original)
    assert twin.compute_amax() == 2
    twin.collect([5.0])
    assert (original.compute_amax(), twin.compute_amax()) == (2, 5)


@pytest.mark.parametrize("reduce", [True, False])
def test_numpys_own_dtype_and_an_empty_list_are_understood(quantd, session, reduce):
    session = Client(quantd.url).session(session)
    session.calibrate([0.0, 255.0], dtype=np.uint8, reduce=reduce)
    assert session.quantize([200.0]).values.tolist() == [200]
    assert session.quantize_weights("w", np.eye(3), axis=[], dtype=np.int16)["stored_bytes"] == 9 * 2 + 4


def test_the_package_imports_only_what_it_depends_on():
    script = "import sys; before = {*sys.modules}; import quantd; print(*{*sys.modules} - before)"
    source = ROOT / "clients/python/src"
    loaded = subprocess.run([sys.executable, "-c", script], cwd=source, check=True, capture_output=True, text=True)
    packages = {name.split(".")[0] for name in loaded.stdout.split()}
    assert "quantd" in packages
    assert not packages & {"torch", "onnx", "onnxruntime", "ml_dtypes", "typing_extensions"}


@pytest.mark.parametrize("page", ["clients/python/README.md", "docs/python.md"])
def test_the_example_with_numpy_prints_what_it_says(start_daemon, page):
    quantd = start_daemon()
    code = re.search(r"```python\n(import numpy.*?)```", (ROOT / page).read_text(), re.S)[1]
    env = {**os.environ, "QUANTD_URL": quantd.url, "PYTHONPATH": str(ROOT / "clients/python/src")}
    printed = subprocess.run([sys.executable, "-c", code], env=env, check=True, capture_output=True, text=True).stdout
    assert code.endswith(f"# {printed}")


def test_the_curl_example(quantd):
    env = {**os.environ, "Q": quantd.url}
    printed = subprocess.run([ROOT / "examples/calibrate.sh"], env=env, check=True, capture_output=True, text=True)
    assert [json.loads(line) for line in printed.stdout.splitlines()[1::2]] == [
        {"batches": 2, "amax": 127 / 32, "scale": 1 / 32},
        {"values": [16, -40, 64, 127], "scale": 1 / 32, "zero_point": 0},
        [0.5, -1.25, 2, 127 / 32],
    ]


@pytest.mark.parametrize(
    "format",
    [
        {"dtype": "nvfp4"},
        {"dtype": "mxfp4", "convention": "torchao", "scaling_mode": "rceil"},
        {"dtype": "float8_e4m3fn", "block_size": [4, 4]},
    ],
    ids=str,
)
def test_block_scaled_codes_come_back(client, session, format):
    quantized, output = client.quantize(X, **format), client.fake_quantize(X, **format)
    assert 0 < np.abs(output - X).max() < 0.6
    assert (quantized.global_scale is not None) == (format["dtype"] == "nvfp4")
    assert np.array_equal(client.dequantize(quantized), output)
    client.session(session).quantize_weights("w", X, **format)
    assert np.array_equal(client.dequantize(client.session(session).get_quantized_weights("w")), output)
