"""scale_dtype and linear, and what a checkpoint's kept tensors may hold."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import gaussian, read_checkpoint

NARROW = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def upload(quantd, session, model, **query):
    return quantd.post(f"/sessions/{session}/weights", safetensors.numpy.save(model), **query)


def stored(quantd, session, name):
    reply = quantd.get(f"/sessions/{session}/weights/{name}", quantized=True, format="safetensors")
    return read_checkpoint(reply.ok().body)


def exported(quantd, session, **query):
    return read_checkpoint(quantd.get(f"/sessions/{session}/export", to="compressed-tensors", **query).ok().body)


@pytest.mark.parametrize("name", NARROW)
def test_symmetric_codes_are_chosen_for_the_rounded_scale(quantd, session, name):
    weight = gaussian((700, 300))
    upload(quantd, session, {"p.weight": weight}, scale_dtype=name).ok()
    scale = (np.abs(weight).max(1) / np.float32(127)).astype(NARROW[name]).astype("f4")
    got = stored(quantd, session, "p.weight")
    np.testing.assert_array_equal(got["scale"], scale)
    np.testing.assert_array_equal(got["values"], np.clip(np.rint(weight / scale[:, None]), -128, 127))
    assert quantd.get(f"/sessions/{session}/weights").json()["weights"]["p.weight"]["scale_dtype"] == name


@pytest.mark.parametrize("name", NARROW)
def test_zero_points_are_chosen_for_the_rounded_scale(quantd, session, name):
    weight = gaussian((2000, 64))
    upload(quantd, session, {"p.weight": weight}, scale_dtype=name, symmetric=False).ok()
    scale = ((weight.max(1) - weight.min(1)) / np.float32(255)).astype(NARROW[name]).astype("f4")
    got = stored(quantd, session, "p.weight")
    np.testing.assert_array_equal(got["scale"], scale)
    np.testing.assert_array_equal(got["zero_point"], np.rint(-128 - weight.min(1) / scale))


@pytest.mark.parametrize("size", [1, 1e-3, 2e-6])
@pytest.mark.parametrize("element", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(
    "scheme",
    [{}, {"method": "mse"}, {"convention": "pytorch"}, {"convention": "pytorch_quantization"}, {"dtype": "f8_e4m3"}],
)
def test_the_report_is_of_what_is_exported(quantd, session, size, element, scheme):
    weight = (gaussian((16, 64)) * size).astype(element)
    report = upload(quantd, session, {"p.weight": weight}, scale_dtype="original", **scheme).ok().json()["report"]
    file = exported(quantd, session, activations="per_token")
    codes = file["p.weight"].view(ml_dtypes.float8_e4m3fn) if "dtype" in scheme else file["p.weight"]
    assert file["p.weight_scale"].dtype == element
    want, got = weight.astype("f8"), codes.astype("f8") * file["p.weight_scale"].astype("f8")
    assert report["mse"] == pytest.approx(((got - want) ** 2).mean(), rel=1e-3, abs=0)
    assert report["mse"] < 0.003 * (want**2).mean()


def test_float32_scales_are_exported_as_they_are(quantd, session):
    upload(quantd, session, {"p.weight": gaussian((4, 8), np.float16)}, scale_dtype="float32").ok()
    scale = stored(quantd, session, "p.weight")["scale"].reshape(4, 1)
    np.testing.assert_array_equal(exported(quantd, session)["p.weight_scale"], scale, strict=True)


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_scale_that_float16_cannot_hold_is_refused(quantd, session, symmetric):
    model = {"p.weight": np.float32([[1, 2], [3, 1e8]])}
    reply = upload(quantd, session, model, scale_dtype="float16", symmetric=symmetric)
    reply.refused(422, "p.weight", "group 1", "scale_dtype=float32")
    upload(quantd, session, model, scale_dtype="float32", symmetric=symmetric).ok()


def test_linear_drops_the_default_exclude_but_not_a_given_one(quantd, session):
    model = {name: gaussian((4, 8)) for name in ("embed_proj.weight", "other.weight")}
    assert upload(quantd, session, model).ok().json()["kept"] == 1
    assert upload(quantd, session, model, linear=True).ok().json()["kept"] == 0
    upload(quantd, session, model, linear=True, exclude="other*").ok()
    weights = quantd.get(f"/sessions/{session}/weights").json()["weights"]
    assert weights["embed_proj.weight"]["linear"]
    assert weights["other.weight"]["kept"]


@pytest.mark.parametrize("element", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_kept_tensors_that_are_not_finite_are_named(quantd, session, element):
    late = np.ones(300_000, element)
    late[200_000] = np.nan
    model = {"fine": np.ones(3, element), "late": late, "mask": np.array([0, -np.inf], element), "ids": np.arange(3)}
    assert sorted(upload(quantd, session, model).ok().json()["non_finite"]) == ["late", "mask"]
    assert "non_finite" not in upload(quantd, session, {"fine": model["fine"]}).ok().json()


def file_of(dtype, shape, data):
    header = json.dumps({"t": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    return len(header).to_bytes(8, "little") + header + data


@pytest.mark.parametrize(
    ("dtype", "name", "size"),
    [
        ("F8_E8M0", "float8_e8m0fnu", 8),
        ("F8_E4M3FNUZ", "float8_e4m3fnuz", 8),
        ("F8_E5M2FNUZ", "float8_e5m2fnuz", 8),
        ("F4", "float4_e2m1fn", 4),
        ("F6_E2M3", "float6_e2m3fn", 6),
        ("F6_E3M2", "float6_e3m2fn", 6),
        ("C64", "complex64", 64),
    ],
)
def test_types_that_quantd_cannot_compute_with_are_kept(quantd, session, dtype, name, size):
    data = bytes(range(200 - size, 200))
    file = file_of(dtype, [2, 4], data)
    assert quantd.post(f"/sessions/{session}/weights", file).ok().json()["kept"] == 1
    listed = quantd.get(f"/sessions/{session}/weights").json()["weights"]["t"]
    assert (listed["shape"], listed["original_dtype"], listed["stored_bytes"]) == ([2, 4], name, size)
    assert quantd.get(f"/sessions/{session}/weights/t", format="npy").array().tobytes() == data
    for path in ("/quantize", "/calibrate", f"/sessions/{session}/weights/t"):
        quantd.put(path, file).refused(415, dtype, "F32")


@pytest.mark.parametrize("shape", [[], [2, 3]])
def test_packed_rows_must_fill_whole_bytes(quantd, session, shape):
    quantd.post(f"/sessions/{session}/weights", file_of("F4", shape, b"abc")).refused(415, "whole bytes")
