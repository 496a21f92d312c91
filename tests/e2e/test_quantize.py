"""The stateless routes, against the same arithmetic in numpy."""

import numpy as np
import pytest
import safetensors.numpy

X = np.random.default_rng(1).standard_normal((3, 5, 8)).astype(np.float32)


def onnx_codes(x, scale):
    return np.clip(np.rint(x / np.float32(scale)), -128, 127)


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_dynamic_int8_along_any_axis(quantd, axis):
    others = tuple(i for i in range(3) if axis is None or i != axis % 3)
    scale = np.abs(X).max(others, keepdims=True) / np.float32(127)
    reply = quantd.post("/quantize", X, axis=axis).tensors()
    assert reply["values"].dtype == np.int8
    assert np.array_equal(reply["scale"], scale.squeeze(others))
    assert np.array_equal(reply["values"], onnx_codes(X, scale))
    assert np.array_equal(quantd.post("/fake-quantize", X, axis=axis).array(), onnx_codes(X, scale) * scale)


def test_every_source_of_range_agrees(quantd, session):
    quantd.post("/calibrate", [-2.54, 1], session=session).ok()
    scale = np.float32(2.54) / np.float32(127)
    codes = onnx_codes(X, scale).astype(np.int8)
    for source in [{"scale": scale}, {"amax": 2.54}, {"min": -1, "max": 2.54}, {"session": session}]:
        assert np.array_equal(quantd.post("/quantize", X, **source).tensors()["values"], codes), source
        assert np.array_equal(quantd.post("/dequantize", codes, **source).array(), codes * scale), source
        assert np.array_equal(quantd.post("/fake-quantize", X, **source).array(), codes * scale), source


def test_report_matches_numpy(quantd):
    error = (X - onnx_codes(X, 0.01) * np.float32(0.01)).astype(np.float64)
    rounded = np.rint(X / np.float32(0.01))
    expected = {
        "sqnr_db": 10 * np.log10((X.astype(np.float64) ** 2).sum() / (error**2).sum()),
        "max_abs": np.abs(error).max(),
        "mse": (error**2).mean(),
        "clipped": ((rounded > 127) | (rounded < -128)).sum(),
    }
    for route in ["/quantize", "/fake-quantize"]:
        assert quantd.post(route, X, scale=0.01, report=True, format="json").json()["report"] == pytest.approx(expected)


@pytest.mark.parametrize("reply_format", ["json", "safetensors"])
@pytest.mark.parametrize(
    "scheme",
    [
        {},
        {"dtype": "uint8", "axis": -1},
        {"unsigned": True, "num_bits": 5},
        {"dtype": "int4", "block_size": 3, "packed": True},
        {"dtype": "uint2", "axis": "2,0", "packed": True},
        {"dtype": "int16", "symmetric": False, "convention": "pytorch"},
        {"dtype": "float8_e4m3fn", "axis": 0},
        {"dtype": "float8_e5m2", "scale": 30000},
        {"dtype": "float4_e2m1fn"},
        {"dtype": "float4_e2m1fn", "packed": True},
    ],
    ids=str,
)
def test_dequantize_takes_any_reply_of_quantize(quantd, scheme, reply_format):
    x = np.abs(X) if scheme.get("unsigned") else X
    reply = quantd.post("/quantize", x, report=True, format=reply_format, **scheme).ok()
    expected = quantd.post("/fake-quantize", x, **{k: v for k, v in scheme.items() if k != "packed"}).array()
    assert np.array_equal(quantd.post("/dequantize", reply.body, format="npy").array(), expected)


@pytest.mark.parametrize(
    "scheme", [{"axis": 1}, {"axis": -1}, {"block_size": 2, "dtype": "int4", "packed": True}], ids=str
)
def test_dequantize_takes_the_json_reply_for_an_empty_batch(quantd, scheme):
    reply = quantd.post("/quantize", np.zeros((0, 3), np.float32), format="json", **scheme).ok()
    assert quantd.post("/dequantize", reply.body).json() == {"output": []}


def test_binary_codes_name_their_own_dtype(quantd):
    codes = np.array([0, 128, 255], np.uint8)
    assert quantd.post("/dequantize", codes, scale=0.5, zero_point=128).array().tolist() == [-64, 0, 63.5]


def test_binary_is_packed_as_numpy_does(quantd):
    x = X.reshape(10, 12)
    assert np.array_equal(quantd.post("/quantize", x, dtype="binary").array(), np.packbits(x > 0, axis=-1))


def test_quantize_activation_is_asymmetric_unless_told(quantd):
    reply = quantd.post("/quantize-activation", [0.0, 2.55]).json()
    assert (reply["values"], reply["zero_point"], reply["symmetric"]) == ([-128, 127], -128, False)
    assert quantd.post("/quantize-activation", [0.0, 2.55], symmetric=True).json()["values"] == [0, 127]


def test_gradient_takes_its_tensors_by_name(quantd):
    body = safetensors.numpy.save({"input": np.float32([0.5, 200]), "gradients": np.float32([2, 3])})
    assert quantd.post("/fake-quantize/gradient", body, scale=1).array().tolist() == [2, 0]


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("/quantize", {"input": [[1, float("nan")]]}, 422, ["NaN", "[0, 1]"]),
        ("/quantize", {"input": [[1, 2], [3]]}, 400, ["ragged"]),
        ("/quantize", {"input": [1], "axis": 1}, 400, ["axis"]),
        ("/quantize", {"input": [1], "scale": 1, "session": "s"}, 400, ["only one"]),
        ("/quantize", {"input": [1], "name": "a"}, 400, ["session"]),
        ("/quantize", {"input": [1], "session": "nobody"}, 404, ["nobody"]),
        ("/quantize", {"input": [1], "dtype": "int8", "num_bits": 4}, 400, ["num_bits", "int8"]),
        ("/quantize", {"input": [1], "dtype": "int8", "unsigned": True}, 400, ["unsigned"]),
        ("/quantize", {"dtype": "int8"}, 400, ["input", "missing"]),
        ("/dequantize", {"values": [1], "dtype": "binary"}, 400, ["binary", "no way back"]),
        ("/dequantize", {"values": [1]}, 400, ["scale", "missing"]),
        ("/dequantize", {"values": [1], "scale": 1, "dtype": "int4", "packed": True}, 400, ["shape"]),
        ("/dequantize", {"values": [1], "scale": 1, "dtype": "int4", "shape": [2]}, 400, ["packed=true"]),
        ("/fake-quantize", {"input": [1], "observe": True}, 400, ["session"]),
        ("/fake-quantize", {"input": [1], "method": "moving_average"}, 400, ["observe=true"]),
    ],
)
def test_refusals_name_the_cause(quantd, route, body, status, words):
    quantd.post(route, body).refused(status, *words)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0, 3)])
@pytest.mark.parametrize("scheme", ["axis=-1", "block_size=2", "dtype=int4&packed=true&block_size=2"])
@pytest.mark.parametrize("form", ["json", "safetensors"])
def test_the_reply_for_an_empty_tensor_can_be_sent_back(quantd, shape, scheme, form):
    reply = quantd.post(f"/quantize?{scheme}&format={form}", np.zeros(shape, np.float32)).ok()
    assert quantd.post("/dequantize?format=npy", reply.body).array().shape == shape
