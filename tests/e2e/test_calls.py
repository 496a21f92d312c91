"""The rules that every call shares: parameters, reply formats, and errors."""

import re

import numpy as np
import pytest
import safetensors.numpy
from support.daemon import ROOT, npy

X = np.float32([[1, -2], [3, 4]])


@pytest.mark.parametrize(
    ("query", "field", "value"),
    [
        ("dtype=INT8", "dtype", "int8"),
        ("dtype=torch.int8", "dtype", "int8"),
        ("dtype=np.uint8", "dtype", "uint8"),
        ("symmetric=False", "symmetric", False),
        ("narrow_range=True", "narrow_range", True),
        ("narrow_range", "narrow_range", True),
        ("convention=PyTorch", "convention", "pytorch"),
        ("axis=None", "axis", None),
        ("dtype=None", "dtype", "int8"),
        ("axis=(1,+0)", "axis", [1, 0]),
        ("axis=(1,)", "axis", 1),
        ("axis=1,0", "axis", [1, 0]),
        ("axis=[0,+1]", "axis", [0, 1]),
        ("num_bits=4.0", "dtype", "int4"),
        ("scale=1e+5", "scale", 1e5),
        ("axis=0&scale=1e+1,0.5", "scale", [10, 0.5]),
        ("axis=0,1&scale=[[1,2],[3,4]]", "scale", [[1, 2], [3, 4]]),
        ("axis=0&axis=0", "axis", 0),
    ],
)
def test_parameters_mean_what_they_say(quantd, query, field, value):
    assert quantd.post(f"/quantize?{query}", X.tolist()).json()[field] == value


def test_a_json_string_may_hold_a_list(quantd):
    assert quantd.post("/quantize", {"input": X, "axis": "1,0"}).json()["axis"] == [1, 0]


def test_null_is_absent(quantd):
    body = {"input": [1], "axis": None, "scale": None, "dtype": None}
    assert quantd.post("/quantize", body).json() == quantd.post("/quantize", [1]).json()


def test_a_json_number_is_rounded_to_float32_once(quantd):
    # Through a double, this decimal would become the next float32 up.
    reply = quantd.post("/quantize", b'{"input": [0], "scale": 7.038531e-26}', format="safetensors")
    assert reply.tensors()["scale"].view(np.uint32) == np.float32(7.038531e-26).view(np.uint32) - 1


@pytest.mark.parametrize(
    ("query", "body", "code", "words"),
    [
        ("axsi=0", [1], "unknown_parameter", ["axsi", "did you mean 'axis'"]),
        ("bits=4", [1], "unknown_parameter", ["did you mean 'num_bits'"]),
        ("", {"input": [1], "zeropoint": 0}, "unknown_parameter", ["did you mean 'zero_point'"]),
        ("", {"inputs": [1]}, "unknown_parameter", ["did you mean 'input'"]),
        ("axis=0", {"input": [1], "axis": -1}, "invalid_parameter", ["axis", "twice"]),
        ("axis=0&axis=1", [[1]], "invalid_parameter", ["twice", "commas"]),
        ("axis=0.5", [1], "invalid_parameter", ["axis", "whole number"]),
        ("axis=1e30", [1], "invalid_parameter", ["axis", "at most"]),
        ("scale=", [1], "invalid_parameter", ["scale", "empty"]),
        ("scale=big", [1], "invalid_parameter", ["scale", "not a number"]),
        ("narrow_range=", [1], "invalid_parameter", ["narrow_range", "true or false"]),
        ("", {"input": [1], "unsigned": ""}, "invalid_parameter", ["unsigned", "true or false"]),
        ("axis=()", [1], "invalid_parameter", ["axis", "whole number"]),
        ("scale=1%0A2", [1], "invalid_parameter", [r"'1\x0a2' is not a number"]),
        ("report=maybe", [1], "invalid_parameter", ["true or false"]),
        ("convention=torch", [1], "invalid_parameter", ["did you mean pytorch"]),
        ("block_size=0", [1], "invalid_parameter", ["at least 1"]),
        ("", {"input": [1], "dtype": 8}, "invalid_parameter", ["dtype", "string"]),
        ("session=" + "s" * 129, [1], "invalid_parameter", ["session", "128"]),
        ("session=s&name=" + "n" * 513, [1], "invalid_parameter", ["name", "512"]),
    ],
)
def test_wrong_parameters_are_explained(quantd, query, body, code, words):
    assert quantd.post(f"/quantize?{query}", body).refused(400, *words)["code"] == code


@pytest.mark.parametrize(
    ("route", "body", "options", "content_type"),
    [
        ("/quantize", X.tolist(), {}, "application/json"),
        ("/quantize", X, {}, "application/x-safetensors"),
        ("/fake-quantize", X, {}, "application/x-npy"),
        ("/fake-quantize", X, {"report": True}, "application/x-safetensors"),
        ("/calibrate", X, {}, "application/json"),
        ("/quantize", X, {"format": "json"}, "application/json"),
        ("/quantize", X.tolist(), {"headers": {"Accept": "application/x-npy"}}, "application/x-npy"),
        ("/quantize", X, {"headers": {"Accept": "*/*"}}, "application/x-safetensors"),
        ("/quantize", X, {"headers": {"Accept": "application/x-npy;q=0.5, application/json"}}, "application/json"),
        ("/quantize", X, {"headers": {"Accept": "application/json"}, "format": "npy"}, "application/x-npy"),
    ],
)
def test_the_reply_format(quantd, route, body, options, content_type):
    assert quantd.post(route, body, **options).ok().headers["Content-Type"] == content_type


def test_npy_of_several_tensors_is_the_main_one(quantd):
    assert quantd.put("/quantize", X, scale=1, format="npy").array().tolist() == X.tolist()


def test_a_lone_tensor_is_the_main_one_whatever_its_name(quantd):
    body = safetensors.numpy.save({"fc.weight": X})
    assert quantd.post("/quantize", body, scale=1).tensors()["values"].tolist() == X.tolist()


def test_several_tensors_go_by_name(quantd):
    body = safetensors.numpy.save({"input": X, "scales": np.float32([1, 2])})
    quantd.post("/quantize", body, axis=0).refused(400, "unknown tensor 'scales'", "did you mean 'scale'")


def test_only_our_own_metadata_holds_parameters(quantd):
    body = safetensors.numpy.save({"input": X}, metadata={"format": "pt", "dtype": "float32"})
    assert quantd.post("/quantize", body).tensors()["values"].dtype == np.int8


def test_a_report_in_a_reply_is_not_a_parameter_of_the_next_call(quantd):
    rounded = quantd.post("/fake-quantize", X, scale=2, report=True).ok().body
    assert quantd.post("/quantize", rounded, scale=1).tensors()["values"].tolist() == [[0, -2], [4, 4]]


def test_a_list_in_metadata_is_bounded(quantd):
    body = safetensors.numpy.save({"input": X}, metadata={"quantd": "1", "scale": "1," * 65536 + "1"})
    quantd.post("/quantize", body).refused(413, "scale", "65536")


def test_a_session_called_null_is_a_place_in_the_list(start_daemon):
    daemon = start_daemon()
    for name in ["null", "other"]:
        daemon.post("/sessions", session=name).ok()
    assert [item["session"] for item in daemon.get("/sessions", after="null").json()["sessions"]] == ["other"]


def test_a_cut_off_file_is_refused(quantd):
    quantd.post("/quantize", npy(X)[:-3]).refused(400, "truncated")


def test_wrong_routes_are_explained(quantd):
    quantd.post("/quantise", [1]).refused(404, "nearest is /quantize")
    quantd.get("/sessions/s/calibrators/conv/out").refused(404, "%2F")
    quantd.get("/sessions/s/").refused(404, "leave out the last /")
    quantd.get("/sessions/s/export").refused(400, "to: is missing", "tensorrt, pytorch_quantization, state")
    reply = quantd.get("/quantize")
    reply.refused(405, "POST")
    assert reply.headers["Allow"] == "POST, PUT"


def test_unread_encodings_are_explained(quantd):
    quantd.post("/quantize", b"--x", headers={"Content-Type": "multipart/form-data; boundary=x"}).refused(415, "-T")
    quantd.post("/quantize", [1], headers={"Content-Encoding": "br"}).refused(415, "gzip")


def test_the_manual_states_every_limit_of_info(quantd):
    limits = quantd.get("/info").json()["limits"]
    section = (ROOT / "docs/api.md").read_text().split("## Limits")[1].split("##")[0]
    table = dict(re.findall(r"^\| `(\w+)` \| (.+?) \|", section, re.MULTILINE))
    flags = re.findall(r"^\| `--([\w-]+)", (ROOT / "docs/operating.md").read_text(), re.MULTILINE)
    assert set(table) <= set(limits) <= set(table) | {flag.replace("-", "_") for flag in flags}
    fixed = {name: value for name, value in table.items() if "--" not in value}
    assert fixed == {name: f"{limits[name]:,}" for name in fixed}


def test_info_shows_the_kernels_and_limits(quantd, start_daemon):
    assert start_daemon(env={"QUANTD_KERNELS": "scalar"}).get("/info").json()["kernels"] == "scalar"
    assert quantd.get("/info").json()["limits"]["max_name_bytes"] == 512
    assert quantd.get("/healthz").json() == quantd.get("/readyz").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("path", "status", "listed"),
    [
        ("/quantize?colour=red", 400, "This route takes input"),
        ("/quantize?foo=1", 400, "This route takes input"),
        ("/quantize?x=1", 400, "This route takes input"),
        ("/quantize?convention=tflite", 400, "The choices are onnx"),
        ("/calibrate?method=kl", 400, "The choices are max"),
        ("/predict", 404, "/openapi.json"),
        ("/sessions/a-long-id-that-earns-no-more-edits/train", 404, "/openapi.json"),
    ],
)
def test_a_name_that_is_near_no_other_gets_no_suggestion(quantd, path, status, listed):
    detail = quantd.post(path, [1]).refused(status, listed)["detail"]
    assert "did you mean" not in detail and "nearest" not in detail


def test_an_id_in_a_misspelt_route_is_no_part_of_the_mistake(quantd):
    quantd.get(f"/sessions/{'s' * 100}/calibrator").refused(404, "nearest is /sessions/{session}/calibrators")
    assert b"/sessions/" not in quantd.get("/session").body
    quantd.get("/session/abc").refused(404, "nearest is /sessions/{session}")
