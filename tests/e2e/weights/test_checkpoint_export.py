"""export?to=compressed-tensors, byte by byte. tests/peers loads such files in transformers."""

import json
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


def test_missing_and_empty_sessions(quantd, session):
    export(quantd, session).refused(404, session)
    upload(quantd, session, {"norm.weight": gaussian((4,))})
    export(quantd, session).refused(409, "no quantized weights")


def test_every_tensor_is_aligned(quantd, session):
    kept = {"a": np.ones(3, "i1"), "b": np.ones(3, "f2"), "c": np.ones(0, "f4"), "z": np.ones(3, "f8")}
    upload(quantd, session, {**kept, "p.weight": gaussian((3, 5), np.float16)})
    file = export(quantd, session).ok().body
    header, tensors = read_header(file), read_checkpoint(file)
    start = 8 + int.from_bytes(file[:8], "little")
    assert list(header)[1:] == sorted(tensors)
    for name, tensor in tensors.items():
        assert (start + header[name]["data_offsets"][0]) % tensor.itemsize == 0, name
    for name, tensor in kept.items():
        np.testing.assert_array_equal(tensors[name], tensor, strict=True)


@pytest.mark.parametrize(("dtype", "shape"), [("F8_E8M0", [4, 6]), ("F4", [3, 16]), ("F6_E2M3", [2, 16]), ("C64", [3])])
def test_types_that_are_only_kept_leave_as_they_came(quantd, session, dtype, shape):
    header = json.dumps({"table": {"dtype": dtype, "shape": shape, "data_offsets": [0, 24]}}).encode()
    quantd.post(f"/sessions/{session}/weights", len(header).to_bytes(8, "little") + header + bytes(range(24))).ok()
    upload(quantd, session, {"p.weight": gaussian((3, 5))})
    table = dict(safetensors.deserialize(export(quantd, session).ok().body))["table"]
    assert table == {"dtype": dtype, "shape": shape, "data": bytes(range(24))}


def merge(quantd, session, config, **query):
    return quantd.put(f"/sessions/{session}/export", config, **{"to": "compressed-tensors", "file": "config", **query})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_comes_back_merged_with_its_text_untouched(quantd, session, encoding):
    upload(quantd, session, {"p.weight": gaussian((4, 8))})
    members = [
        '"a": 1.0',
        '"b": [0.0, Infinity]',
        '"c": {}',
        '"d": null',
        '"é": {"x": 1e-05}',
        '"n": 36893488147419103233',
    ]
    text = "{\r\n" + ",\r\n".join([*members, '"quantization_config": null']) + "}\r\n"
    merged = merge(quantd, session, text.encode(encoding)).ok().body.decode()
    assert [member for member in members if member not in merged] == []
    assert merged.count("quantization_config") == 1
    assert json.loads(merged) == json.loads(text) | export(quantd, session, file="config").json()


def test_what_cannot_be_merged(quantd, session):
    upload(quantd, session, {"p.weight": gaussian((4, 8))})
    assert merge(quantd, session, {}).json() == export(quantd, session, file="config").json()
    for body in (None, [1], b"1,2\n", gaussian((2,))):
        merge(quantd, session, body).refused(400, "config.json")
    merge(quantd, session, b'{"a": 1').refused(400, "truncated")
    merge(quantd, session, {}, file="model").refused(400, "file", "GET")
    merge(quantd, session, {}, to="state", file="null").refused(400, "compressed-tensors", "GET")
    for config in ({"quantization_config": {}}, {"text_config": {"quantization_config": {"quant_method": "fp8"}}}):
        merge(quantd, session, config).refused(409, "already quantized")


@pytest.mark.parametrize(
    ("config", "is_tied"),
    [
        ({}, True),
        ({"tie_word_embeddings": True}, True),
        ({"tie_word_embeddings": False}, False),
        ({"text_config": {"tie_word_embeddings": False}}, False),
        ({"tie_word_embeddings": True, "text_config": {"tie_word_embeddings": False}}, True),
    ],
)
def test_the_config_tells_whether_the_head_may_be_quantized(quantd, session, config, is_tied):
    upload(quantd, session, {"lm_head.weight": gaussian((4, 8)), "p.weight": gaussian((4, 8))}, exclude="")
    reply = merge(quantd, session, config)
    assert reply.status == (409 if is_tied else 200)
    assert (b"tied" in reply.body) == is_tied


def test_the_config_tells_an_embedding_by_its_size(quantd, session):
    upload(quantd, session, {"w.weight": gaussian((50, 8)), "h.0.fc.weight": gaussian((50, 8))})
    assert merge(quantd, session, {"vocab_size": 50}).refused(409)["detail"].endswith("shared.weight,w.weight")


def layers(*modules):
    return {f"{module}.weight": gaussian((4, 4)) for module in modules}


def quantized_after_advice(quantd, session, model, **query):
    """Follows the advice once, and gives the advice and the modules that are then quantized."""
    upload(quantd, session, model, **query)
    [advice] = re.findall(r"again with exclude=(\S+)$", export(quantd, session).refused(409)["detail"])
    url = f"/sessions/{session}/weights?exclude={advice}"  # The advice needs no escaping.
    query.pop("exclude", None)
    quantd.post(url, safetensors.numpy.save(model), **query).ok()
    names = export(quantd, session).tensors()
    return advice.split(","), {name.removesuffix(".weight_packed") for name in names if name.endswith("_packed")}


def test_one_advice_cures_every_fault_and_keeps_what_was_given(quantd, session):
    sound = {"h.0.q_proj", "h.0.moe.experts.0.w1", "h.0.biased", "h.1.fc", "pooler.dense"}
    faulty = ["h.0.moe.gate", "h.1.mlp.router", "h.0.attn.c_proj", "h.0.odd", "h.0.a b,c&[d", "cls.decoder", "embed"]
    model = layers(*sound, *faulty, "rel.attention_bias", "tower.0.fc", "h.2.fc", "h.2.up")
    model |= {f"h.0.{name}.bias": gaussian((4,)) for name in ("biased", "attn.c_proj")}
    model |= {"h.0.conv.weight": gaussian((4, 4, 4)), "h.0.fc.weight": gaussian((4, 6))}
    advice, quantized = quantized_after_advice(quantd, session, model, block_size=4, exclude="tower*,*.2.*")
    assert quantized == sound
    assert {"tower*", "*.2.*"} < set(advice)


def test_the_advice_spares_a_head_that_the_caller_chose(quantd, session):
    model = layers("embed", "lm_head", "h.0.gate")
    assert quantized_after_advice(quantd, session, model, exclude="embed*")[1] == {"lm_head"}


def test_the_advice_for_many_names_fits_or_says_that_it_does_not(quantd, session):
    model = layers("h.0.fc", *(f"h.0.branch_{i}.gate" for i in range(500)))
    assert quantized_after_advice(quantd, session, model)[1] == {"h.0.fc"}
    upload(quantd, session, layers(*(f"h.0.{'odd' * 100}{i}" for i in range(500))))
    assert "exclude=" not in export(quantd, session).refused(409, "too many", "reads the model itself")["detail"]


def test_no_exclude_is_advised_that_would_leave_nothing(quantd, session):
    upload(quantd, session, layers("h.0.c_proj") | {"h.0.c_proj.bias": gaussian((4,))})
    assert "exclude=" not in export(quantd, session).refused(409, "Conv1D", "every quantized weight")["detail"]


def test_a_square_weight_is_linear_if_its_neighbours_are(quantd, session):
    model = layers("h.0.c_proj") | {"h.0.c_fc.weight": gaussian((8, 4))}
    upload(quantd, session, model | {"h.0.c_proj.bias": gaussian((4,)), "h.0.c_fc.bias": gaussian((8,))})
    assert "h.0.c_proj.weight_packed" in export(quantd, session).tensors()


@pytest.mark.parametrize(
    ("query", "activations"),
    [
        ({"symmetric": False}, "float"),
        ({}, "per_token"),
        ({"block_size": 4}, "float"),
        ({"exclude": "*.1.w1*"}, "float"),
    ],
)
def test_no_exclude_is_advised_for_experts(quantd, session, query, activations):
    model = layers("p", "h.0.experts.0.w1") | {"h.0.experts.1.w1.weight": gaussian((4, 6))}
    upload(quantd, session, model, **query)
    assert "exclude=" not in export(quantd, session, activations=activations).refused(409, "experts do not")["detail"]


def test_joined_experts_that_the_loader_would_pass_over(quantd, session):
    upload(quantd, session, layers("p") | {"h.0.feed_forward.experts.gate_up_proj": gaussian((2, 4, 8))})
    assert "exclude=" not in export(quantd, session).refused(409, "Llama 4")["detail"]


def test_names_that_were_vouched_for_are_not_questioned(quantd, session):
    model = layers("embed_proj", "h.0.gate", "h.0.odd", "cls.decoder")
    upload(quantd, session, model, linear=True)
    assert {f"{name}_packed" for name in model} < export(quantd, session).tensors().keys()


def test_ignore_follows_the_loaders_names(quantd, session):
    quantized = ["language_model.model.layers.0.q_proj", "tower.vision_model.layers.1.q_proj", "projector.linear_1"]
    kept = ["language_model.model.layers.1.q_proj", "tower.vision_model.layers.0.q_proj", "audio.0.query", "a+b.0.fc"]
    upload(quantd, session, layers(*quantized, *kept), exclude=",".join(f"{name}.weight" for name in kept))
    ignore = export(quantd, session, file="config").json()["quantization_config"]["ignore"]
    patterns = [entry.removeprefix("re:") for entry in ignore if entry.startswith("re:")]
    kept += ["model.language_model.layers.1.q_proj", "model.tower.layers.0.q_proj", "model.audio.0.q_proj", "any.head"]
    quantized += ["model.language_model.layers.0.q_proj", "model.tower.layers.1.q_proj", "model.projector.linear_1"]
    assert [name for name in kept + quantized if any(re.match(pattern, name) for pattern in patterns)] == kept


@pytest.mark.parametrize(
    ("quantized", "kept"),
    [
        ("model.layers.0.q_proj", "layers.0.q_proj"),
        ("transformer.encoder.0.fc", "model.encoder.0.fc"),
        ("model.tower.layers.0.fc", "tower.layers.0.fc"),
        ("model.layers.0.q_proj", "model.model.0.fc"),
    ],
)
def test_ignore_spares_a_quantized_layer_that_differs_only_in_wrappers(quantd, session, quantized, kept):
    upload(quantd, session, layers(quantized, kept), exclude=f"{kept}.weight")
    ignore = export(quantd, session, file="config").json()["quantization_config"]["ignore"]
    assert kept in ignore
    assert [entry for entry in ignore if entry.startswith("re:") and re.match(entry[3:], quantized)] == []


@pytest.mark.parametrize(
    ("codes", "dtype", "scales"),
    [
        ("m.weight", ml_dtypes.float8_e4m3fn, "m.weight_scale_inv"),
        ("m.weight", np.int8, "m.SCB"),
        ("m.qweight", np.int32, "m.scales"),
        ("m.up_blocks", np.uint8, "m.up_scales"),
    ],
)
def test_a_checkpoint_that_is_partly_quantized(quantd, session, codes, dtype, scales):
    upload(quantd, session, {**layers("p"), codes: np.ones((4, 4), dtype)})
    export(quantd, session).ok()
    upload(quantd, session, {scales: gaussian((1, 1))})
    assert "exclude=" not in export(quantd, session).refused(409, codes, "already quantized")["detail"]


@pytest.mark.parametrize("scheme", [{}, {"block_size": 16, "symmetric": False}, {"dtype": "float8_e4m3fn"}])
def test_scales_that_float16_would_harm_are_refused(quantd, session, scheme):
    weight = gaussian((16, 64)) * 0.02
    weight[:3] *= 1e-4  # A few dead rows do no harm.
    upload(quantd, session, {"p.weight": weight.astype("f2")}, **scheme)
    export(quantd, session).ok()
    weight[3:] *= 1e-4
    weight[0] = 0  # Its scale is 1, which must not hide the others.
    upload(quantd, session, {"p.weight": weight.astype("f2")}, **scheme)
    export(quantd, session).refused(409, "p.weight", "again with scale_dtype=original")
    upload(quantd, session, {"p.weight": weight.astype("f2")}, scale_dtype="original", **scheme)
    export(quantd, session).ok()

    upload(quantd, session, {"p.weight": weight}, **scheme)
    merge(quantd, session, {"dtype": "float32"}).ok()
    merge(quantd, session, {"dtype": "float16"}).refused(409, "again with scale_dtype=float16")
