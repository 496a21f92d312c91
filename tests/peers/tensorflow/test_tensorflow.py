"""The nine /tf routes against TensorFlow itself, on 2,700 seeded calls, and the places where they part."""

import os

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # oneDNN has other arithmetic.

import numpy as np
import pytest
import tensorflow as tf
from support.exact import Draw, along, ask, assert_same, send

ELEMENTS = {"quint8": np.uint8, "qint8": np.int8, "quint16": np.uint16, "qint16": np.int16, "qint32": np.int32}
MODES = ["MIN_COMBINED", "MIN_FIRST", "SCALED"]
FAKE_KINDS = ["args", "vars", "vars_per_channel"]
INT32 = np.iinfo(np.int32)
LEAST_NORMAL = np.finfo(np.float32).smallest_normal


def floats(values):
    return np.asarray(values, np.float32)


def plain(tensor):
    if tensor.dtype.is_quantized:
        return np.asarray(tensor.numpy()).view(ELEMENTS[tensor.dtype.name])
    return floats(tensor.numpy())


def quantized(codes, type_name):
    return tf.bitcast(codes, tf.as_dtype(type_name))


def tf_quantize(input, T, **arguments):
    return [plain(tensor) for tensor in tf.quantization.quantize(tf.constant(input), T=tf.as_dtype(T), **arguments)]


def tf_concat(concat_dim, pieces, mins, maxes, type_name):
    values = [quantized(piece, type_name) for piece in pieces]
    return [plain(tensor) for tensor in tf.quantization.quantized_concat(concat_dim, values, list(mins), list(maxes))]


def our_concat(quantd, concat_dim, pieces, mins, maxes):
    values = {f"values.{i}": piece for i, piece in enumerate(pieces)}
    return ask(quantd, "/tf/quantized_concat", concat_dim=concat_dim, input_mins=mins, input_maxes=maxes, **values)


@pytest.fixture(scope="module", autouse=True)
def unfused_build():
    zero = plain(tf.quantization.dequantize(quantized(np.uint8([85]), "quint8"), -1.0, 2.0))
    assert zero == 0, "this build of TensorFlow fuses multiply-adds, and quantd follows those that do not"


def draw_range(draw, shape, type_name, mode):
    limits = np.iinfo(ELEMENTS[type_name])
    axis = draw.axis(shape) if shape and draw.flag() else None
    if axis is not None and mode == "MIN_FIRST" and shape[axis] != 1:
        axis = None
    low, high = draw.ranges(limits.max - limits.min, () if axis is None else (shape[axis],))
    if draw.integer(0, 19) == 0:
        high = low
    return {"min_range": low, "max_range": high, "mode": mode, "axis": axis, "narrow_range": draw.flag()}


def draw_codes(draw, shape, type_name):
    limits = np.iinfo(ELEMENTS[type_name])
    codes = draw.rng.integers(limits.min, limits.max, shape, endpoint=True)
    special = draw.rng.choice([limits.min, limits.min + 1, 0, 1, limits.max - 1, limits.max], shape)
    return np.where(draw.rng.random(shape) < 0.2, special, codes).astype(ELEMENTS[type_name])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("type_name", ELEMENTS)
def test_quantize(quantd, type_name, mode):
    limits = np.iinfo(ELEMENTS[type_name])
    for seed in range(50):
        draw = Draw(seed + limits.max)
        shape = draw.shape(least_rank=0)
        arguments = draw_range(draw, shape, type_name, mode) | {"T": type_name}
        arguments["ensure_minimum_range"] = draw.one_of(0.01, 0.01, 0.001, 0.75)
        if mode == "SCALED":
            arguments["round_mode"] = draw.one_of("HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN")

        # The ties lie on the grid of the range that TensorFlow reports.
        _, *reported = tf_quantize(input=np.zeros(shape, np.float32), **arguments)
        low, high = (along(bound, arguments["axis"], shape).astype(np.float64) for bound in reported)
        step = (high - low) / (limits.max - limits.min - (mode == "SCALED" and arguments["narrow_range"]))
        origin = low if mode == "MIN_COMBINED" else 0
        x = draw.near_ties(shape, step, (low - origin) / step, (high - origin) / step, origin)
        x[np.abs(x) < LEAST_NORMAL] = 0  # A range that ends at 0 can have a subnormal step, and so such ties.

        codes, output_min, output_max = tf_quantize(input=x, **arguments)
        if type_name == "qint32" and mode != "MIN_FIRST":
            codes = np.where((codes == INT32.min) & (x > (low + high) / 2), INT32.max, codes)  # It wraps; we do not.
        got = ask(quantd, "/tf/quantize", input=x, **arguments)
        assert got["output"].dtype == ELEMENTS[type_name]
        for name, want in {"output": codes, "output_min": output_min, "output_max": output_max}.items():
            assert_same(got[name], want, (seed, name))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("type_name", ELEMENTS)
def test_dequantize(quantd, type_name, mode):
    for seed in range(40):
        draw = Draw(seed + np.iinfo(ELEMENTS[type_name]).max)
        shape = draw.shape(least_rank=0)
        arguments = draw_range(draw, shape, type_name, mode)
        if draw.integer(0, 9) == 0:
            arguments["min_range"], arguments["max_range"] = arguments["max_range"], arguments["min_range"]
        dtype = draw.one_of("float32", "float32", "bfloat16") if mode == "MIN_COMBINED" else "float32"
        codes = draw_codes(draw, shape, type_name)

        want = plain(tf.quantization.dequantize(quantized(codes, type_name), dtype=tf.as_dtype(dtype), **arguments))
        if mode == "SCALED" and arguments["min_range"].size == 1:
            want = np.where(codes.astype(np.int64) >= 2147483584, -want, want)  # It flips their sign; we do not.
        got = ask(quantd, "/tf/dequantize", input=codes, dtype=dtype, **arguments)
        assert_same(got["output"], want, seed)


@pytest.mark.parametrize("type_name", ["quint8", "qint32"])
def test_quantized_concat(quantd, type_name):
    for seed in range(135):
        draw = Draw(seed)
        shape, count = draw.shape(), draw.integer(2, 4)
        dim = draw.axis(shape) % len(shape)
        pieces = [
            draw_codes(draw, (*shape[:dim], draw.integer(1, 9), *shape[dim + 1 :]), type_name) for _ in range(count)
        ]
        mins, maxes = draw.ranges(255, (count,))
        if draw.flag():
            # Ranges that are equal, or half of each other, which puts every other code on a tie.
            shares = floats(draw.rng.choice([1, 1, 0.5, 0.25], count))
            mins, maxes = mins[0] * shares, maxes[0] * shares
        got = our_concat(quantd, dim, pieces, mins, maxes)
        wanted = tf_concat(dim, pieces, mins, maxes, type_name)
        for name, want in zip(["output", "output_min", "output_max"], wanted, strict=True):
            assert_same(got[name], want, (seed, name))


def draw_fake_quant(draw, kind):
    shape = draw.shape(least_rank=int(kind == "vars_per_channel"))
    bits, narrow = draw.one_of(8, 4, draw.integer(2, 16), draw.integer(2, 16)), draw.flag()
    steps = 2**bits - 1 - narrow
    low, high = draw.ranges(steps, shape[-1:] if kind == "vars_per_channel" else ())
    step = (high.astype(np.float64) - low) / steps
    first = np.clip(np.round(low / step), -steps, 0)
    x = draw.near_ties(shape, step, first, first + steps)
    x.flat[draw.integer(0, x.size - 1)] = draw.one_of(1e-45, -1e-45, 1e-38, -1e-38, 2e-38, -2e-38, -0.0, 3e38, -3e38)
    if kind == "args":
        return {"inputs": x, "min": float(low), "max": float(high), "num_bits": bits, "narrow_range": narrow}
    oddity = draw.rng.integers(0, 20, low.shape)  # 0 is a range not yet set, and 1 a reversed one.
    low, high = (np.select([oddity == 0, oddity == 1], [0, b], a) for a, b in [(low, high), (high, low)])
    return {"inputs": x, "min": floats(low), "max": floats(high), "num_bits": bits, "narrow_range": narrow}


@pytest.mark.parametrize("kind", FAKE_KINDS)
def test_fake_quant(quantd, kind):
    function = f"fake_quant_with_min_max_{kind}"
    for seed in range(220):
        arguments = draw_fake_quant(Draw(seed), kind)
        want = plain(getattr(tf.quantization, function)(**arguments))
        assert_same(ask(quantd, f"/tf/{function}", **arguments)["output"], want, seed)


@pytest.mark.parametrize("kind", FAKE_KINDS)
def test_fake_quant_gradient(quantd, kind):
    function = f"fake_quant_with_min_max_{kind}_gradient"
    for seed in range(140):
        draw = Draw(seed)
        arguments = draw_fake_quant(draw, kind)
        # Eighths add up exactly in any order, so the sums need no tolerance.
        arguments["gradients"] = floats(draw.rng.integers(-40, 41, arguments["inputs"].shape) / 8)
        result = getattr(tf.quantization, function)(**arguments)
        wanted = {"backprops": result} if kind == "args" else result._asdict()
        got = ask(quantd, f"/tf/{function}", **arguments)
        assert got.keys() == wanted.keys()
        for name, want in wanted.items():
            assert_same(got[name], plain(want), (seed, name))


# The differences that docs/frameworks.md lists. Each test shows both sides.


@pytest.mark.parametrize("mode", ["MIN_COMBINED", "SCALED"])
def test_the_top_of_qint32_saturates_where_tensorflow_wraps(quantd, mode):
    arguments = {"input": floats([1]), "min_range": -1.0, "max_range": 1.0, "T": "qint32", "mode": mode}
    assert tf_quantize(**arguments)[0] == INT32.min
    assert ask(quantd, "/tf/quantize", **arguments)["output"] == INT32.max


def test_the_highest_qint32_codes_keep_their_sign(quantd):
    codes, arguments = np.int32([2147483583, 2147483584]), {"min_range": -1.0, "max_range": 1.0, "mode": "SCALED"}
    assert plain(tf.quantization.dequantize(quantized(codes, "qint32"), **arguments))[1] == -1
    assert ask(quantd, "/tf/dequantize", input=codes, **arguments)["output"][1] == 1


def test_a_piece_after_an_empty_one_keeps_its_own_range(quantd):
    pieces, mins, maxes = [np.uint8([]), np.uint8([200])], floats([0, 0]), floats([1, 2])
    assert tf_concat(0, pieces, mins, maxes, "quint8")[0] == 100
    assert our_concat(quantd, 0, pieces, mins, maxes)["output"] == 200


def test_what_tensorflow_turns_into_nan_or_clamps_is_refused(quantd):
    no_width = {"inputs": floats([1]), "min": 2.0, "max": 2.0}
    assert np.isnan(plain(tf.quantization.fake_quant_with_min_max_vars(**no_width)))
    send(quantd, "/tf/fake_quant_with_min_max_vars", no_width).refused(422, "max")

    infinite = {"input": floats([np.inf]), "min_range": 0.0, "max_range": 1.0, "T": "quint8"}
    assert tf_quantize(**infinite)[0] == 255
    send(quantd, "/tf/quantize", infinite).refused(422, "input")


def test_a_subnormal_step_is_kept_where_tensorflow_flushes_it(quantd):
    codes, high = np.uint8([255]), 255 * 2.0**-130
    assert plain(tf.quantization.dequantize(quantized(codes, "quint8"), 0.0, high)) == 0
    assert ask(quantd, "/tf/dequantize", input=codes, min_range=0, max_range=high)["output"] == np.float32(high)
