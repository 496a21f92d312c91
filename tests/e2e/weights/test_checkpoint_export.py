"""export?to=compressed-tensors, byte by byte. tests/peers loads such files in transformers."""

import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import gaussian, read_checkpoint, read_header


def upload(quantd, session, model, **scheme):
    quantd.post(f"/sessions/{session}/weights", safetensors.numpy.save(model), **scheme).ok()


def export(quantd, session, **query):
    return quantd.get(f"/sessions/{session}/export", to="compressed-tensors", **query)


def stored(quantd, session, name):
    return read_checkpoint(
        quantd.get(f"/sessions/{session}/weights/{name}", quantized=True, format="safetensors").ok().body
    )


def pack(codes, bits):
    raised = np.pad(codes.astype(np.int64) + 2 ** (bits - 1), ((0, 0), (0, -codes.shape[1] % (32 // bits))))
    words = (raised.reshape(len(codes), -1, 32 // bits) << np.arange(0, 32, bits)).sum(-1)
    return words.astype(np.uint32).view(np.int32)


@pytest.mark.parametrize(
    ("shape", "scheme"),
    [
        ((5, 7), {"dtype": "int8"}),
        ((701, 203), {"dtype": "int4"}),
        ((701, 203), {"dtype": "int8", "block_size": 7, "symmetric": False}),
        ((701, 203), {"dtype": "int4", "block_size": 29, "symmetric": False}),
        ((3, 140001), {"dtype": "int4", "block_size": 3, "symmetric": False}),
        ((3, 140001), {"dtype": "int4", "symmetric": False}),
    ],
)
def test_packed_files(quantd, session, shape, scheme):
    norm = gaussian((9,), ml_dtypes.bfloat16)
    upload(quantd, session, {"p.weight": gaussian(shape), "p.weight0": norm}, **scheme)
    codes, bits = stored(quantd, session, "p.weight"), int(scheme["dtype"][3:])
    expected = {
        "p.weight0": norm,
        "p.weight_packed": pack(codes["values"], bits),
        "p.weight_scale": codes["scale"].reshape(shape[0], -1),
        "p.weight_shape": np.array(shape),
    }
    if "symmetric" in scheme:
        expected["p.weight_zero_point"] = pack(codes["zero_point"].reshape(shape[0], -1).T, bits).T

    file = export(quantd, session).ok().body
    header = read_header(file)
    assert header.pop("__metadata__") == {"format": "pt"}
    assert list(header) == list(expected)
    for name, tensor in read_checkpoint(file).items():
        np.testing.assert_array_equal(tensor, expected[name], name, strict=True)


def test_a_word_fills_from_its_lowest_bits(quantd, session):
    upload(quantd, session, {"p.weight": np.array([[-8, -1, 0, 1, 2, 3, 4, 7]], "f")}, dtype="int4", symmetric=False)
    assert export(quantd, session).tensors()["p.weight_packed"].view(np.uint32) == [[0xFCBA9870]]


@pytest.mark.parametrize(("dtype", "lowest"), [(np.float16, -24), (ml_dtypes.bfloat16, -133)])
def test_scales_are_rounded_to_the_source_but_never_to_zero(quantd, session, dtype, lowest):
    x = np.exp2(np.linspace(lowest, 15.9, 40000)).astype(dtype).reshape(-1, 1)
    upload(quantd, session, {"p.weight": x})
    rounded = stored(quantd, session, "p.weight")["scale"].astype(dtype).reshape(-1, 1)
    assert (rounded == 0).any()
    scales = read_checkpoint(export(quantd, session).ok().body)["p.weight_scale"]
    assert scales.dtype == dtype
    np.testing.assert_array_equal(scales.view(np.uint16), np.maximum(rounded.view(np.uint16), 1))


@pytest.mark.parametrize(
    ("dtype", "activations", "form"),
    [("int8", "per_token", "int"), ("float8_e4m3fn", "float", "float"), ("float8_e4m3fn", "per_token", "float")],
)
def test_files_of_plain_codes(quantd, session, dtype, activations, form):
    upload(quantd, session, {"p.weight": gaussian((5, 7))}, dtype=dtype)
    tensors = read_checkpoint(export(quantd, session, activations=activations).ok().body)
    assert tensors.keys() == {"p.weight", "p.weight_scale"}
    np.testing.assert_array_equal(tensors["p.weight"], stored(quantd, session, "p.weight")["values"], strict=True)
    config = export(quantd, session, activations=activations, file="config").json()["quantization_config"]
    assert config["format"] == f"{form}-quantized"
    dynamic = {"num_bits": 8, "type": form, "symmetric": True, "dynamic": True, "strategy": "token"}
    assert config["config_groups"]["group_0"]["input_activations"] == (dynamic if activations == "per_token" else None)


def test_the_config(quantd, session):
    model = {"embed.weight": gaussian((4, 8)), "norm.weight": gaussian((8,)), "p.weight": gaussian((4, 8))}
    upload(quantd, session, model, dtype="int4", block_size=4)
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "dynamic": False, "strategy": "group", "group_size": 4}
    group = {"targets": ["Linear"], "format": "pack-quantized", "input_activations": None, "weights": weights}
    assert export(quantd, session, file="config").json() == {
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": "pack-quantized",
            "ignore": ["lm_head", "embed"],
            "config_groups": {"group_0": group},
        }
    }
    export(quantd, session, activations="per_token").refused(409, "per_token", "p.weight")
    for exclude, ignored in (("*", ["lm_head", "embed"]), ("", ["embed"])):
        upload(quantd, session, {"lm_head.weight": gaussian((4, 8))}, dtype="int4", block_size=4, exclude=exclude)
        assert export(quantd, session, file="config").json()["quantization_config"]["ignore"] == ignored


@pytest.mark.parametrize(
    ("shapes", "query", "word"),
    [
        ({"conv.weight": (2, 3, 4)}, {}, "rank-2"),
        ({"in_proj_weight": (2, 4)}, {}, "rank-2"),
        ({"wte.weight": (2, 4)}, {"exclude": ""}, "embedding"),
        (
            {"h.0.c_fc.weight": (2, 8), "h.0.c_fc.bias": (8,), "h.1.c_fc.weight": (2, 8), "h.1.c_fc.bias": (8,)},
            {},
            "h.*.c_fc",
        ),
        ({"p.weight": (2, 6)}, {"block_size": 4}, "multiple"),
        ({"p.weight": (2, 4), "p.weight_scale": (2,)}, {}, "free"),
    ],
)
def test_a_refusal_names_the_exclude_that_cures_it(quantd, session, shapes, query, word):
    model = {name: gaussian(shape) for name, shape in {**shapes, "fine.weight": (4, 4)}.items()}
    upload(quantd, session, model, **query)
    export(quantd, session, file="config").refused(409, word)
    detail = export(quantd, session).refused(409, word, next(iter(shapes)))["detail"]
    upload(quantd, session, model, **{**query, "exclude": re.search(r"exclude=(\S+)", detail)[1]})
    assert "fine.weight_packed" in export(quantd, session).tensors()


@pytest.mark.parametrize(
    "scheme",
    [
        {"dtype": "uint8"},
        {"dtype": "int3"},
        {"dtype": "float8_e5m2"},
        {"axis": 1},
        {"axis": "[]"},
        {"axis": "0,1"},
        {"axis": 0, "block_size": 2},
        {"dtype": "float8_e4m3fn", "block_size": 2},
    ],
)
def test_schemes_that_the_format_lacks(quantd, session, scheme):
    upload(quantd, session, {"p.weight": gaussian((4, 4))}, **scheme)
    export(quantd, session).refused(409, "p.weight", "int8 or int4")


def test_missing_empty_and_mixed_sessions(quantd, session):
    export(quantd, session).refused(404, session)
    upload(quantd, session, {"norm.weight": gaussian((4,))})
    export(quantd, session).refused(409, "no quantized weights")
    upload(quantd, session, {"a.weight": gaussian((4, 4))})
    upload(quantd, session, {"b.weight": gaussian((4, 4))}, dtype="int4")
    export(quantd, session).refused(409, "mixed", "b.weight")
