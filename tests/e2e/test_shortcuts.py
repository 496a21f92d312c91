"""What is done for speed alone changes no answer."""

import itertools
import json

import numpy as np
import pytest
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
    nudged = np.append(np.delete(x, x.argmax()), np.nextafter(x.max(), np.float32(0)))  # In the same buckets.
    data = {"plain": x, "nudged": nudged, "zeros": np.append(x, np.zeros_like(x)), "other": np.minimum(2 * x, x.max())}
    questions = list(itertools.product(data, METHODS, SCHEMES))

    def ask(order):
        daemon = start_daemon(store="memory")
        for name, values in data.items():
            daemon.post("/calibrate", values, session="s", name=name, method="percentile").ok()
        return [daemon.get(calibrator_path("s", n), **method, **scheme).json()["amax"] for n, method, scheme in order]

    forwards = ask(questions * 2)
    assert forwards == ask(questions[::-1])[::-1] * 2
    assert len(set(forwards)) > len(data) * len(METHODS)  # So the scheme matters too.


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


def test_a_large_body_draws_no_warning_from_the_library(start_daemon):
    daemon = start_daemon("--log-level", "debug", store="memory")
    for name in ("a", "ab"):  # The pieces of one of them, at least, are out of line.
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
