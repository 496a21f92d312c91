"""Caches and fast paths must not change any answer."""

import gzip
import io
import itertools
import json

import numpy as np
import pytest
import safetensors.numpy
from support.calibration import calibrator_path, sample
from support.daemon import npy
from support.wire import read_reply, send_head

SCHEMES = [
    {},
    {"dtype": "int4"},
    {"dtype": "uint4"},
    {"dtype": "int4", "symmetric": "false"},
    {"dtype": "int4", "narrow_range": "true"},
    {"num_bits": 4, "unsigned": "true"},
    {"dtype": "int4", "convention": "pytorch"},
]
METHODS = [{"method": "entropy"}, {"method": "mse"}, {"percentile": 90}, {"percentile": 99}]


def test_a_remembered_threshold_answers_only_its_own_question(start_daemon):
    """Asked in opposite orders, two daemons would disagree if either took one question for another."""
    x = np.abs(sample("gaussian", 0)[:20000])
    nudged = np.append(np.delete(x, x.argmax()), np.nextafter(x.max(), np.float32(0)))  # Same buckets, other max.
    data = {"plain": x, "nudged": nudged, "zeros": np.append(x, np.zeros_like(x)), "other": np.minimum(2 * x, x.max())}
    questions = list(itertools.product(data, METHODS, SCHEMES))

    def ask(order):
        daemon = start_daemon(store="memory")
        for name, values in data.items():
            daemon.post("/calibrate", values, session="s", name=name, method="percentile").ok()
        return [daemon.get(calibrator_path("s", n), **method, **scheme).json()["amax"] for n, method, scheme in order]

    forwards = ask(questions * 2)
    assert forwards == ask(questions[::-1])[::-1] * 2
    assert len(set(forwards)) > len(data) * len(METHODS)  # The scheme changes the threshold too.


@pytest.mark.parametrize("padding", range(1, 9))
def test_a_large_body_is_read_whole_wherever_its_headers_end(quantd, session, padding):
    x = np.random.default_rng(padding).integers(-127, 128, (2100, 1001)).astype(np.float32)
    body = npy(x)

    def post(target):
        with send_head(quantd, f"POST {target}", f"Content-Length: {len(body)}", f"X-Padding: {'x' * padding}") as wire:
            for start in range(0, len(body), 50_003):
                wire.sendall(body[start : start + 50_003])
            return read_reply(wire)

    assert np.array_equal(post("/quantize?scale=1").tensors()["values"], x)
    assert post(f"/calibrate?session={session}&axis=0").json()["calibrators"]["input"]["max"] == x.max(1).tolist()


LARGE = np.random.default_rng(0).standard_normal((5, 700, 160), np.float32) * np.linspace(0, 9, 160, dtype=np.float32)


def npz(x):
    """An .npz file is read only once it is whole, so its range is never found on arrival."""
    file = io.BytesIO()
    np.savez(file, input=x)
    return file.getvalue()


def answer(quantd, route, body, **query):
    reply = quantd.post(route, body, format="safetensors", **query)
    return reply.status, reply.body


@pytest.mark.parametrize("route", ["/quantize", "/quantize-activation", "/fake-quantize"])
@pytest.mark.parametrize(
    ("query", "status"),
    [
        ({}, 200),
        ({"axis": -1, "report": "true"}, 200),
        ({"axis": "0,2", "dtype": "uint8", "convention": "pytorch"}, 200),
        ({"axis": 1, "convention": "pytorch_quantization"}, 200),
        ({"block_size": 64, "dtype": "float8_e4m3fn"}, 200),
        ({"block_size": 33, "axis": 1, "dtype": "int4"}, 200),
        ({"block_size": 2}, 200),
        ({"amax": 1}, 200),
        ({"zero_point": 1}, 400),
        ({"axis": 3}, 400),
        ({"num_bits": 8, "unsigned": "true", "symmetric": "true"}, 422),
    ],
)
def test_a_range_found_on_arrival_changes_no_reply(quantd, route, query, status):
    expected = answer(quantd, route, npz(LARGE), **query)
    assert expected[0] == status
    assert answer(quantd, route, LARGE, **query) == expected


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", "<i4"])
@pytest.mark.parametrize("encode", [npy, lambda x: npy(np.asfortranarray(x)), lambda x: gzip.compress(npy(x), 1)])
def test_a_large_input_of_any_kind_gets_its_own_range(quantd, dtype, encode):
    x = LARGE.astype(dtype)
    amax = np.abs(x.astype(np.float32)).max((0, 2))
    assert np.array_equal(quantd.post("/quantize", encode(x), axis=1).tensors()["scale"], amax / np.float32(127))


@pytest.mark.parametrize(
    ("url", "said"), [({}, {"axis": "1"}), ({"axis": 1}, {"block_size": "100"}), ({}, {"dtype": "binary"})]
)
def test_a_large_file_may_change_the_scheme_after_its_url(quantd, url, said):
    body = safetensors.numpy.save({"input": LARGE}, {"quantd": "1", **said})
    expected = answer(quantd, "/quantize", npz(LARGE), **url, **said)
    assert expected[0] == 200
    assert answer(quantd, "/quantize", body, **url) == expected


def test_a_large_file_may_bring_its_own_range(quantd):
    body = safetensors.numpy.save({"input": LARGE, "amax": np.float32([254])})
    assert np.array_equal(quantd.post("/quantize", body).tensors()["values"], np.rint(LARGE / 2))


def test_a_nan_in_a_large_input_is_named(quantd):
    x = LARGE.copy()
    x[3, 20, 7] = np.nan
    quantd.post("/quantize", x, axis=-1).refused(422, "input", "[3, 20, 7]")


@pytest.mark.parametrize("settings", [{}, {"axis": 1}, {"method": "entropy"}, {"method": "moving_average"}])
@pytest.mark.parametrize("encode", [npy, np.ndarray.tolist])
def test_a_small_batch_counts_the_same_alone_as_beside_another(quantd, session, settings, encode):
    batches = np.random.default_rng(0).standard_normal((3, 64, 4), np.float32)
    for number, batch in enumerate(batches):
        first = settings if number == 0 else {}  # Later batches go by what is stored.
        quantd.post("/calibrate", encode(batch), session=session, name="alone", **first).ok()
        quantd.post("/calibrate", {"tensors": {"a": batch, "b": batch}}, session=session, **first).ok()
    alone, beside = (quantd.get(calibrator_path(session, name)).json() for name in ("alone", "a"))
    assert alone["batches"] == len(batches)
    assert alone | {"name": "a"} == beside


def test_a_large_body_draws_no_warning_from_the_library(start_daemon):
    daemon = start_daemon("--log-level", "debug", store="memory")
    for name in ("a", "ab"):  # The URLs differ by a byte, so at least one body arrives misaligned.
        daemon.post("/calibrate", np.ones(1 << 20, np.float32), session="s", name=name).ok()
    assert "WARNING" not in daemon.log()


@pytest.mark.parametrize(("dtype", "codes"), [("int8", range(-128, 128)), ("uint8", range(256))])
def test_every_byte_is_printed(quantd, dtype, codes):
    reply = quantd.post("/quantize", list(codes), dtype=dtype, scale=1).ok()
    assert json.dumps(list(codes), separators=(",", ":")).encode() in reply.body


@pytest.mark.parametrize("item", ["1.", "1.e5", "01.5", ".5", "+1", "-", "", "null", "[1]", "1 2"])
def test_a_wrong_item_amid_a_long_array_is_named(quantd, item):
    body = f"[{'0.25, ' * 50}{item}, {'0.25, ' * 50}0]"
    quantd.post("/quantize", body.encode()).refused(400, "index [50]")
