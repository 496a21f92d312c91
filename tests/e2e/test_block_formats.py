"""NVFP4, MXFP4, MXFP8 and tiles on the quantization routes: odd blocks, other layouts, ranges and refusals.

tests/conformance and tests/peers hold the arithmetic to the real libraries.
"""

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import gaussian
from support.exact import ask, assert_same, send

BLOCK_SIZES = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}
FORMATS = [{"dtype": dtype} for dtype in BLOCK_SIZES] + [{"dtype": "float8_e4m3fn", "block_size": (2, 16)}]
each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format["dtype"])
each_convention = pytest.mark.parametrize("convention", ["compressed_tensors", "modelopt", "torchao"])
X = gaussian((4, 64))


@each_format
@each_convention
@pytest.mark.parametrize("sizes", [[0], [1e-9], [1e38], [0, 1e-9, 1, 1e38], [1e-30], [1e-9, 0]], ids=str)
def test_extreme_blocks_get_usable_scales(quantd, format, convention, sizes):
    x = np.concatenate([np.clip(X[:2], -1, 1) * np.float32(size) for size in sizes])
    reply = ask(quantd, "/quantize", input=x, convention=convention, **format)
    for scale in (reply["scale"], reply.get("global_scale", 1)):
        assert np.all(np.isfinite(scale) & (scale > 0))
    output = ask(quantd, "/fake-quantize", input=x, convention=convention, **format)["output"]
    assert not output[x == 0].any()
    # A block of nvfp4 can be only so much smaller than the largest. Each block of another format has its own range.
    reach = np.abs(x).max() if format["dtype"] == "nvfp4" else np.abs(x).max(1, keepdims=True)
    assert np.all(np.abs(output - x) <= reach * (0.26 if "4" in format["dtype"][-1] else 0.13))


@each_convention
@pytest.mark.parametrize("dtype", BLOCK_SIZES)
@pytest.mark.parametrize("length", [1, 15, 17, 33, 100])
def test_a_short_last_block_is_as_if_filled_with_zeros(quantd, dtype, convention, length):
    x = gaussian((3, length))
    filled = np.pad(x, ((0, 0), (0, -length % BLOCK_SIZES[dtype])))
    short, whole = (ask(quantd, "/quantize", input=each, dtype=dtype, convention=convention) for each in (x, filled))
    assert_same(short["values"], whole["values"][:, :length])
    assert_same(short["scale"], whole["scale"])


@pytest.mark.parametrize("dtype", BLOCK_SIZES)
@pytest.mark.parametrize("element", [np.float32, ml_dtypes.bfloat16])
def test_every_way_through_the_kernels_gives_the_same_codes(quantd, dtype, element):
    """A tensor of several parts, in one pass, with a report, and with its blocks down the columns."""
    x = gaussian((1031, 544), element)
    plain = ask(quantd, "/quantize", input=x, dtype=dtype)
    reported = ask(quantd, "/quantize", input=x, dtype=dtype, report=True)
    turned = ask(quantd, "/quantize", input=x.T, dtype=dtype, axis=0)
    for name in plain:
        assert_same(reported[name], plain[name], name)
        assert_same(turned[name].T, plain[name], name)


@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        ((256, 384), (128, 128)),
        ((130, 200), (128, 128)),
        ((300, 16), (128, 128)),
        ((7, 5), (3, 1)),
        ((3, 9, 64), (4, 32)),
        ((5, 6, 7), (2, 4, 3)),
        ((1100, 512), (64, 16)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "largest"), [("float8_e4m3fn", 448), ("int8", 127)])
def test_tiles_cover_the_last_dimensions(quantd, shape, tile, dtype, largest):
    x = gaussian(shape)
    amax = np.abs(x)
    for axis, size in zip(range(-len(tile), 0), tile, strict=True):
        amax = np.maximum.reduceat(amax, range(0, shape[axis], size), axis)
    spread = scale = amax / np.float32(largest)
    for axis, size in zip(range(-len(tile), 0), tile, strict=True):
        spread = spread.take(np.arange(shape[axis]) // size, axis)
    codes = (
        np.rint(x / spread) + 0 if dtype == "int8" else (x / spread).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    )
    assert_same(ask(quantd, "/quantize", input=x, dtype=dtype, block_size=tile)["scale"], scale)
    assert_same(ask(quantd, "/fake-quantize", input=x, dtype=dtype, block_size=tile)["output"], codes * spread)


@each_format
@each_convention
@pytest.mark.parametrize("reply_format", ["json", "safetensors"])
def test_a_reply_goes_back_as_it_is(quantd, format, convention, reply_format):
    x, options = X[:, :40], {"convention": convention, **format}
    packed = format["dtype"].endswith("4")
    reply = send(quantd, "/quantize", {"input": x, "packed": packed, "format": reply_format, **options}).ok().body
    output = ask(quantd, "/fake-quantize", input=x, **options)["output"]
    assert_same(quantd.post("/dequantize", reply, format="npy").array(), output)


@each_format
def test_an_empty_tensor_has_no_blocks(quantd, format):
    reply = send(quantd, "/quantize", {"input": np.zeros((0, 32), np.float32), "format": "json", **format})
    assert reply.json()["values"] == [] and quantd.post("/dequantize", reply.body).json()["output"] == []


def test_a_session_gives_nvfp4_its_global_scale(quantd, session):
    quantd.post("/calibrate", [1, -21], session=session).ok()
    reply = quantd.post("/quantize", X, dtype="nvfp4", convention="modelopt", session=session).tensors()
    assert reply["global_scale"] == np.float32(21 / 2688)
    by_amax = ask(quantd, "/quantize", input=X, dtype="nvfp4", convention="modelopt", amax=21)
    assert_same(reply["values"], by_amax["values"])

    observed = quantd.post("/fake-quantize", X * 100, dtype="nvfp4", session=session, observe=True).array()
    assert_same(observed, ask(quantd, "/fake-quantize", input=X * 100, dtype="nvfp4")["output"])
    quantd.post("/quantize", X, dtype="mxfp4", session=session).refused(400, "only nvfp4")
    quantd.post("/quantize", X, dtype="nvfp4", session=session, global_scale=1).refused(400, "global_scale", "session")
    quantd.post("/calibrate", X, session=session, name="rows", axis=0).ok()
    quantd.post("/quantize", X, dtype="nvfp4", session=session, name="rows").refused(400, "one number")
    quantd.post("/calibrate", X, session=session, name="new", dtype="nvfp4").refused(400, "leave dtype out")
    quantd.post("/calibrate", X, session=session, name="new", block_size="2,2").refused(400, "block_size")


def test_the_gradient_stops_where_a_value_is_clipped(quantd):
    x = np.float32([7, 6, -7.5, 1] * 8)
    reply = ask(quantd, "/fake-quantize/gradient", input=x, gradients=x * 0 + 1, dtype="mxfp4", convention="torchao")
    assert reply["input_gradient"].tolist() == [0, 1, 0, 1] * 8


ONES = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"dtype": "nvfp4", "symmetric": False}, 400, "no zero point"),
        ({"dtype": "mxfp8", "symmetric": False}, 400, "no zero point"),
        ({"dtype": "float8_e4m3fn", "block_size": (2, 2), "symmetric": False}, 400, "no zero point"),
        ({"dtype": "mxfp4", "scale": ONES[:, :2], "zero_point": ONES[:, :2]}, 400, "zero_point"),
        ({"dtype": "nvfp4", "block_size": 32}, 400, "always has blocks of 16"),
        ({"dtype": "mxfp4", "block_size": 16}, 400, "always has blocks of 32"),
        ({"dtype": "mxfp8", "block_size": (32, 32)}, 400, "has no tiles"),
        ({"dtype": "nvfp4", "axis": (0, 1)}, 400, "one axis"),
        ({"dtype": "nvfp4", "convention": "onnx"}, 400, "choose compressed_tensors"),
        ({"dtype": "mxfp4", "convention": "pytorch"}, 400, "choose compressed_tensors"),
        ({"dtype": "mxfp8", "convention": "pytorch_quantization"}, 400, "has no mxfp8"),
        ({"dtype": "int8", "convention": "torchao"}, 400, "choose onnx"),
        ({"dtype": "nvfp4", "scale": 0 * ONES, "global_scale": 1}, 400, "not above 0"),
        ({"dtype": "nvfp4", "scale": 17 * ONES, "global_scale": 1}, 400, "float8_e4m3fn"),
        ({"dtype": "nvfp4", "scale": 512 * ONES, "global_scale": 1}, 400, "float8_e4m3fn"),
        ({"dtype": "nvfp4", "scale": ONES}, 400, "global_scale: is missing"),
        ({"dtype": "mxfp4", "scale": -ONES[:, :2]}, 400, "not above 0"),
        ({"dtype": "mxfp4", "scale": 3 * ONES[:, :2]}, 400, "power of two"),
        ({"dtype": "mxfp8", "scale": 2**-128 * ONES[:, :2]}, 400, "power of two"),
        ({"dtype": "float8_e4m3fn", "block_size": (2, 32), "scale": 0 * ONES[:2, :2]}, 400, "not above 0"),
        ({"dtype": "nvfp4", "global_scale": 0}, 400, "positive"),
        ({"dtype": "nvfp4", "global_scale": -1}, 400, "positive"),
        ({"dtype": "nvfp4", "global_scale": (1, 2)}, 400, "one number"),
        ({"dtype": "nvfp4", "global_scale": 1, "amax": 1}, 400, "cannot go with amax"),
        ({"dtype": "nvfp4", "amax": ONES}, 400, "one number"),
        ({"dtype": "nvfp4", "amax": -1}, 400, "negative"),
        ({"dtype": "nvfp4", "max": 1}, 400, "min: is missing"),
        ({"dtype": "mxfp4", "global_scale": 1}, 400, "mxfp4 has none"),
        ({"global_scale": 1}, 400, "int8 has none"),
        ({"dtype": "mxfp4", "scaling_mode": "floor"}, 400, "convention=torchao"),
        ({"dtype": "nvfp4", "convention": "torchao", "scaling_mode": "rceil"}, 400, "for mxfp4 and mxfp8"),
        ({"dtype": "float8_e4m3fn", "block_size": (2, 2), "axis": 0}, 400, "cannot go with a tile"),
        ({"dtype": "float8_e4m3fn", "block_size": (2, 2, 2)}, 400, "list fewer sizes"),
        ({"dtype": "float8_e4m3fn", "block_size": (2, 0)}, 400, "at least 1"),
        ({"dtype": "mxfp8", "packed": True}, 400, "packed"),
        ({"dtype": "mxfp4", "input": np.full(32, 1.75 * 2.0**127, np.float32)}, 422, "another convention"),
        ({"dtype": "mxfp8", "input": np.full(32, 1.75 * 2.0**127, np.float32)}, 422, "another convention"),
        ({"dtype": "nvfp4", "input": np.float32([[1] * 32, [1] * 31 + [np.nan]])}, 422, "[1, 31] is NaN"),
        ({"dtype": "mxfp4", "input": np.float32([[1] * 32] * 20 + [[np.inf] * 32])}, 422, "[20, 0] is Infinity"),
    ],
)
def test_refusals(quantd, options, status, words):
    send(quantd, "/quantize", {"input": X, **options}).refused(status, words)


def test_dequantizing_nvfp4_needs_both_scales(quantd):
    codes = {"dtype": "nvfp4", "values": [1] * 16}
    quantd.post("/dequantize", {**codes, "scale": [1]}).refused(400, "global_scale: is missing")
    quantd.post("/dequantize", {**codes, "amax": 1}).refused(400, "scale: is missing")
    quantd.post("/dequantize", {**codes, "values": [5] * 16, "scale": [1], "global_scale": 1}).refused(
        422, "not a value"
    )
