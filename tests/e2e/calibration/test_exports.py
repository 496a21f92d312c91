"""The exports of calibrators' ranges. tests/peers loads them in the tools themselves."""

import struct

import numpy as np
import pytest
from support.calibration import calibrator_path

f32 = np.float32
RANGE_FORMATS = ["onnxruntime", "tensorrt", "pytorch_quantization"]


def export(quantd, session, to, **query):
    return quantd.get(f"/sessions/{session}/export", to=to, **query)


def amaxs(quantd, session, to, **query):
    """What an export says of each name, in the file's order."""
    reply = export(quantd, session, to, **query)
    if to == "onnxruntime":
        return {n: max(-e["lowest"]["data"][0], e["highest"]["data"][0]) for n, e in reply.json()["data"].items()}
    if to == "tensorrt":
        lines = (line.rsplit(": ", 1) for line in reply.ok().body.decode().split("\n")[1:-1])
        return {name: struct.unpack(">f", bytes.fromhex(bits))[0] * 127 for name, bits in lines}
    return {name.removesuffix("._amax"): float(amax) for name, amax in sorted(reply.tensors().items())}


def test_onnxruntime(quantd, session):
    quantd.post("/calibrate", {"tensors": {"b": [0.1, 2], "a": [-3, -1]}}, session=session).ok()

    def entry(dtype, *ends):
        low, high = ({"CLS": "numpy.array", "dtype": dtype, "data": [end]} for end in ends)
        return {"CLS": "TensorData", "lowest": low, "highest": high}

    for dtype, query in [("float32", {}), ("float16", {"model_dtype": "float16"})]:
        assert export(quantd, session, "onnxruntime", **query).json() == {
            "CLS": "TensorsData",
            "calibration_method": {"CLS": "CalibrationMethod", "value": "CalibrationMethod.MinMax"},
            "data": {"a": entry(dtype, -3, -1), "b": entry(dtype, 0.1, 2)},
        }
    quantd.post("/calibrate", [7e4], session=session, name="a").ok()
    export(quantd, session, "onnxruntime", model_dtype="float16").refused(409, "'a'", "float16")


def test_tensorrt(quantd, session):
    tensors = {"input:0": [-1, 0.5], "dead": [0], "Z": [127], "tiny": [1e-45]}
    quantd.post("/calibrate", {"tensors": tensors}, session=session, dtype="uint4").ok()
    lines = b"Z: 3f800000\ndead: 3f800000\ninput:0: 3c010204\ntiny: 3f800000\n"
    assert export(quantd, session, "tensorrt").ok().body == b"TRT-101600-EntropyCalibration2\n" + lines
    assert export(quantd, session, "tensorrt", trt_version=8601).ok().body == b"TRT-8601-EntropyCalibration2\n" + lines


@pytest.mark.parametrize(
    ("shape", "axis", "want"),
    [
        ((4, 3, 3, 3), None, ()),
        ((4, 3, 3, 3), 0, (4, 1, 1, 1)),
        ((2, 3, 4), [-1, 0], (2, 1, 4)),
        ((4,), 0, (4,)),
        ((1, 5), 0, ()),
    ],
)
def test_pytorch_quantization_shapes(quantd, session, shape, axis, want):
    x = np.random.default_rng(0).standard_normal(shape).astype(f32)
    quantd.post("/calibrate", {"input": x, "axis": axis, "name": "conv._weight_quantizer"}, session=session).ok()
    (name, amax), *others = export(quantd, session, "pytorch_quantization").tensors().items()
    assert (name, amax.shape, amax.dtype, others) == ("conv._weight_quantizer._amax", want, f32, [])
    reduced = tuple(i for i, length in enumerate(want) if length == 1) if want else None
    np.testing.assert_array_equal(amax.ravel(), np.abs(x).max(reduced).ravel())


def test_pytorch_quantization_has_the_latest_rank(quantd, session):
    for shape in [(2, 3), (5, 2, 3)]:
        quantd.post("/calibrate", np.ones(shape, f32), session=session, axis=-1).ok()
    assert export(quantd, session, "pytorch_quantization").tensors()["input._amax"].shape == (1, 1, 3)


HOSTILE = [
    "__metadata__",
    "manifest",
    "CLS",
    'q"\\u0041\\',
    "a+b %2F/../?#&=",
    "é€😀\u2028",
    "\t\x01\x7f",
    "%s%n",
    " :",
]
HOSTILE += ["[0]*", "x._amax", "x", "null", "é" * 256]
UNFIT_FOR_TENSORRT = ["a: b", "a\nb", "a\r"]


@pytest.mark.parametrize("to", RANGE_FORMATS)
def test_hostile_names(quantd, session, to):
    names = HOSTILE if to == "tensorrt" else HOSTILE + UNFIT_FOR_TENSORRT
    want = {name: 127 * 2**number for number, name in enumerate(names)}
    quantd.post("/calibrate", {"tensors": want}, session=session + "-first").ok()
    quantd.post(f"/sessions/{session}/merge", export(quantd, session + "-first", "state").ok().body).ok()
    got = amaxs(quantd, session, to)
    assert got == want
    if to != "pytorch_quantization":
        assert list(got) == sorted(names, key=str.encode)
    assert {name: quantd.get(calibrator_path(session, name)).json()["amax"] for name in names} == want


@pytest.mark.parametrize("name", UNFIT_FOR_TENSORRT)
def test_names_that_tensorrt_cannot_hold(quantd, session, name):
    quantd.post("/calibrate", {"tensors": {name: 1, "fit": 127}}, session=session).ok()
    export(quantd, session, "tensorrt").refused(409, name, "exclude")
    assert amaxs(quantd, session, "tensorrt", exclude="a*") == {"fit": 127}


@pytest.mark.parametrize("to", RANGE_FORMATS)
def test_globs(quantd, session, to):
    quantd.post("/calibrate", {"tensors": dict.fromkeys(["/a/1", "/a/2", "/b/1", "c[0]"], 127)}, session=session).ok()
    assert list(amaxs(quantd, session, to, include="/a*,c[0]")) == ["/a/1", "/a/2", "c[0]"]
    assert list(amaxs(quantd, session, to, include="*/?", exclude="*2")) == ["/a/1", "/b/1"]
    for globs in ["/a*, c*", '["/a*", "c*"]', "[/]a*,c*"]:
        assert list(amaxs(quantd, session, to, exclude=globs)) == ["/b/1"]
    export(quantd, session, to, exclude=str(["/a*", "c*"])).refused(400, "exclude", "double quotes")
    export(quantd, session, to, include="d*").refused(409, "include")
    export(quantd, session, to, exclude="*").refused(409, "exclude")


@pytest.mark.parametrize("to", RANGE_FORMATS)
def test_a_method_applies_to_the_histograms(quantd, session, to):
    x = [-1000, *[1] * 50, *[-2] * 50]
    quantd.post("/calibrate", x, session=session, name="plain").ok()
    export(quantd, session, to, method="mse").refused(409, "plain", "histogram")
    quantd.post("/calibrate", x, session=session, name="kept", method="percentile", percentile=90).ok()
    for query, want in [({}, 2), ({"percentile": 10}, 1), ({"method": "max"}, 1000)]:
        assert amaxs(quantd, session, to, **query) == pytest.approx({"kept": want, "plain": 1000}, rel=0.002)


@pytest.mark.parametrize("to", RANGE_FORMATS)
def test_nothing_is_dropped_in_silence(quantd, session, to):
    quantd.post("/sessions", {"session": session}).ok()
    export(quantd, session, to).refused(409, session)
    quantd.post("/calibrate", [127], session=session).ok()
    quantd.put(calibrator_path(session, "unused")).ok()
    export(quantd, session, to).refused(409, "unused", "exclude")
    assert amaxs(quantd, session, to, exclude="unused") == {"input": 127}
    if to != "pytorch_quantization":
        quantd.post("/calibrate", [[1, 2]], session=session, name="channels", axis=1).ok()
        export(quantd, session, to, exclude="unused").refused(409, "channels", "axis")


def test_wrong_parameters(quantd, session):
    quantd.post("/calibrate", [1], session=session).ok()
    quantd.get(f"/sessions/{session}/export").refused(400, "to")
    export(quantd, session, "gguf").refused(400, "to", "onnxruntime")
    export(quantd, session, "state", method="mse").refused(400, "method")
    export(quantd, session, "tensorrt", model_dtype="float16").refused(400, "model_dtype")
    export(quantd, session, "onnxruntime", trt_version=8601).refused(400, "trt_version")
    export(quantd, session, "compressed-tensors", include="*").refused(400, "include")


def test_onnxruntimes_file_names_the_tensors_that_were_left_out(quantd, session):
    quantd.post("/calibrate", {"tensors": {"a": [1], "b": [2], "c": [3]}}, session=session).ok()
    assert "left_out" not in export(quantd, session, "onnxruntime").json()
    file = export(quantd, session, "onnxruntime", include="a,b", exclude="a").json()
    assert (list(file["data"]), file["left_out"]) == (["b"], ["a", "c"])
