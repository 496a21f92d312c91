"""The /tf and /oneflow routes with binary bodies, and their refusals. Their arithmetic is in tests/conformance."""

import io

import numpy as np
import pytest
import safetensors.numpy
from support.exact import ask, assert_same, send

TYPES = {"quint8": np.uint8, "qint8": np.int8, "quint16": np.uint16, "qint16": np.int16, "qint32": np.int32}
UNIT = {"min_range": -1, "max_range": 1}
WHOLE_CODES = [2147483647, -2147483648, 16777217, -16777219]  # Only the second of these is exact in float32.


@pytest.mark.parametrize(("name", "element"), TYPES.items())
def test_a_reply_of_quantize_holds_codes_whose_type_dequantize_reads(quantd, name, element):
    x = np.linspace(-1, 1, 77, dtype=np.float32).reshape(7, 11)
    reply = quantd.put("/tf/quantize", x, T=name, **UNIT).tensors()
    assert reply["output"].dtype == element
    assert (reply["output_min"].shape, reply["output_min"], reply["output_max"]) == ((), -1, 1)

    y = quantd.put("/tf/dequantize", reply["output"], **UNIT).array()
    assert np.abs(y - x).max() <= 1 / (2 ** np.iinfo(element).bits - 1) + 3e-7
    as_json = quantd.post("/tf/dequantize", {"input": reply["output"], "T": name, **UNIT}).json()
    assert_same(np.float32(as_json["output"]), y)


@pytest.mark.parametrize("element", [np.int8, np.int32, np.int64, np.uint64, np.float16, np.float64])
def test_T_names_the_type_of_codes_in_any_element(quantd, element):
    codes = np.arange(1500) % 128
    y = quantd.post("/tf/dequantize", codes.astype(element), T="quint8", min_range=0, max_range=510).array()
    assert_same(y, 2 * codes)


@pytest.mark.parametrize("codes", [[1, 2], np.int64([1, 2]), np.float32([1, 2])])
def test_codes_whose_type_nothing_tells_are_refused(quantd, codes):
    quantd.post("/tf/dequantize", codes, **UNIT).refused(400, "T:", "quint8")


@pytest.mark.parametrize(
    ("name", "code"), [("quint8", 256), ("quint8", -1), ("qint8", 0.5), ("qint32", 2**31), ("qint32", float("nan"))]
)
def test_a_value_that_is_no_code_is_refused_with_its_index(quantd, name, code):
    codes = [[0] * 600, [0] * 599 + [code]]
    quantd.post("/tf/dequantize", codes, T=name, **UNIT).refused(422, "input", "[1, 599]")


def test_qint32_codes_stay_whole_in_every_format(quantd):
    ranges = {"concat_dim": 0, "input_mins": [-1, -1], "input_maxes": [1, 1]}
    as_json = {"values": [WHOLE_CODES[:1], WHOLE_CODES[1:]], "T": "qint32", **ranges}
    assert quantd.post("/tf/quantized_concat", as_json).json()["output"] == WHOLE_CODES
    assert quantd.post("/tf/quantized_concat", as_json, format="npy").array().tolist() == WHOLE_CODES
    for element, name in [(np.int32, None), (np.int64, "qint32")]:
        pieces = {"values.0": element(WHOLE_CODES[:1]), "values.1": element(WHOLE_CODES[1:])}
        assert ask(quantd, "/tf/quantized_concat", T=name, **pieces, **ranges)["output"].tolist() == WHOLE_CODES


def test_a_list_in_a_binary_body_goes_by_number_and_not_by_spelling(quantd):
    pieces = {f"values.{i}": np.full((2, i % 3, 2), i, np.uint8) for i in range(12)}
    bounds = {"input_mins": np.zeros(12, np.float32), "input_maxes": np.ones(12, np.float32)}
    archive = io.BytesIO()
    np.savez(archive, **pieces, **bounds)
    for body in (archive.getvalue(), safetensors.numpy.save(pieces | bounds)):
        joined = quantd.post("/tf/quantized_concat", body, concat_dim=1).tensors()["output"]
        assert_same(joined, np.concatenate(list(pieces.values()), 1))


def test_pieces_of_two_types_are_refused(quantd):
    arguments = {"values.0": np.uint8([1]), "values.1": np.int32([1]), "input_mins": [0, 0], "input_maxes": [1, 1]}
    send(quantd, "/tf/quantized_concat", arguments | {"concat_dim": 0}).refused(400, "values", "uint8", "int32")


def test_empty_pieces_keep_their_shape(quantd):
    piece = {"data": [], "shape": [2**23, 0]}
    arguments = {"values": [piece, piece], "input_mins": [0, -3], "input_maxes": [1, 1], "T": "quint8", "concat_dim": 1}
    assert quantd.post("/tf/quantized_concat", arguments, format="npy").array().shape == (2**23, 0)


def test_gradients_come_from_a_body_of_two_half_precision_tensors(quantd):
    tensors = {"inputs": np.float16([[-3, 0.5], [0.25, 9]]), "gradients": np.float16([[1, 2], [4, 8]])}
    got = ask(quantd, "/tf/fake_quant_with_min_max_vars_per_channel_gradient", min=[0, 0], max=[1, 1], **tensors)
    assert {name: value.tolist() for name, value in got.items()} == {
        "backprops_wrt_input": [[0, 2], [4, 0]],
        "backprop_wrt_min": [1, 0],
        "backprop_wrt_max": [0, 8],
    }


def test_name_is_ignored(quantd):
    reply = quantd.post("/tf/fake_quant_with_min_max_args", [7.4], min=0, max=255, name="conv/act_quant")
    assert reply.json() == {"output": [7]}


def test_bfloat16_output_has_eight_significant_bits(quantd):
    arguments = {"input": [257, 259, 1001], "T": "quint16", "min_range": 0, "max_range": 65535, "dtype": "bfloat16"}
    assert quantd.post("/tf/dequantize", arguments).json()["output"] == [256, 260, 1000]
    quantd.post("/tf/dequantize", arguments | {"mode": "SCALED"}).refused(400, "dtype", "MIN_COMBINED")


def test_an_observers_reply_feeds_oneflows_quantization(quantd):
    x = np.float32([[-254, 3, 5], [127, -0.5, 1.5]])
    scales = quantd.put("/oneflow/min_max_observer", x, per_layer_quantization="false").tensors()
    assert scales["scale"].tolist() == [2, 1]
    codes = quantd.post("/oneflow/quantization", safetensors.numpy.save({"input": x, **scales})).array()
    assert codes.dtype == np.float32 and codes.tolist() == [[-127, 2, 2], [127, 0, 2]]


def test_a_late_train_step_is_not_rounded_to_float32(quantd):
    def moving_max(step):
        arguments = {"current_train_step": step, "stop_update_after_iters": 2**24, "moving_max": 1, "momentum": 0.5}
        return quantd.post("/oneflow/moving_average_min_max_observer", np.float32([3]), **arguments).tensors()[
            "moving_max"
        ]

    assert (moving_max(2**24), moving_max(2**24 + 1)) == (2, 1)


NAN, HUGE = float("nan"), 3e38
QUANTIZE = {"input": [1], "T": "quint8", **UNIT}
FAKE = {"inputs": [1], "min": 0, "max": 1}
ROUND = {"input": [1], "scale": 1, "zero_point": 0}
AVERAGE = {"input": [1], "current_train_step": 0}


@pytest.mark.parametrize(
    ("route", "arguments", "status", "field"),
    [
        ("/tf/quantize", QUANTIZE | {"input": [NAN]}, 422, "input"),
        ("/tf/quantize", QUANTIZE | {"min_range": NAN}, 422, "min_range"),
        ("/tf/quantize", QUANTIZE | {"min_range": 0, "max_range": 0, "ensure_minimum_range": 0}, 422, "max_range"),
        ("/tf/quantize", QUANTIZE | {"max_range": HUGE, "ensure_minimum_range": 2}, 422, "max_range"),
        ("/tf/quantize", QUANTIZE | {"input": 1, "axis": -1}, 400, "axis"),
        ("/tf/quantize", QUANTIZE | {"axis": 0}, 400, "min_range"),
        ("/tf/quantize", QUANTIZE | {"mode": "scaled"}, 400, "mode"),
        ("/tf/dequantize", QUANTIZE | {"min_range": -HUGE, "max_range": HUGE}, 422, "max_range"),
        ("/tf/fake_quant_with_min_max_args", FAKE | {"min": -HUGE, "max": HUGE}, 422, "max"),
        ("/tf/fake_quant_with_min_max_vars", FAKE | {"min": 1}, 422, "max"),
        ("/tf/fake_quant_with_min_max_vars_per_channel", FAKE | {"inputs": 1}, 400, "inputs"),
        ("/tf/fake_quant_with_min_max_vars_gradient", FAKE | {"gradients": [NAN]}, 422, "gradients"),
        ("/oneflow/quantization", ROUND | {"scale": []}, 400, "scale"),
        ("/oneflow/quantization", ROUND | {"zero_point": NAN}, 422, "zero_point"),
        ("/oneflow/quantization", ROUND | {"input": 1, "scale": [1, 1]}, 400, "scale"),
        ("/oneflow/quantization", ROUND | {"scale": 128, "quantization_formula": "cambricon"}, 400, "scale"),
        ("/oneflow/min_max_observer", {"input": []}, 400, "input"),
        ("/oneflow/min_max_observer", {"input": 1, "per_layer_quantization": False}, 400, "per_layer_quantization"),
        ("/oneflow/moving_average_min_max_observer", AVERAGE | {"current_train_step": 0.5}, 400, "current_train_step"),
        ("/oneflow/moving_average_min_max_observer", AVERAGE | {"moving_min": [0, 0]}, 400, "moving_min"),
    ],
)
def test_a_refusal_names_its_field(quantd, route, arguments, status, field):
    quantd.post(route, arguments).refused(status, f"{field}:")
