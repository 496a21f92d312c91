"""Block-scaled weights: stored, solved, multiplied with and exported. tests/peers loads such exports."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import gaussian, read_checkpoint
from support.exact import assert_same
from support.moments import correlated_inputs, gram, output_sqnr_db

BF16 = ml_dtypes.bfloat16
TILES = {"dtype": "float8_e4m3fn", "block_size": "128,128"}
PER_TENSOR = {"dtype": "float8_e4m3fn", "axis": "[]", "convention": "compressed_tensors"}
FORMATS = [{"dtype": "nvfp4"}, {"dtype": "mxfp4"}, {"dtype": "mxfp8"}, TILES]
each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format["dtype"])
Q, K, V, OUT = (f"layers.0.attn.{letter}_proj.weight" for letter in "qkvo")


def upload(quantd, session, model, **scheme):
    return quantd.post(f"/sessions/{session}/weights", safetensors.numpy.save(model), **scheme)


def export(quantd, session, **query):
    return quantd.get(f"/sessions/{session}/export", to="compressed-tensors", **query)


def config(quantd, session, **query):
    return export(quantd, session, file="config", **query).json()["quantization_config"]


def stored(quantd, session, name):
    reply = quantd.get(f"/sessions/{session}/weights/{name}", quantized=True, format="safetensors")
    return read_checkpoint(reply.ok().body)


def restored(quantd, session, name):
    return quantd.get(f"/sessions/{session}/weights/{name}", format="npy").array()


def assert_is_as_quantized(quantd, session, name, x, **format):
    body = safetensors.numpy.save({"input": x})
    expected = read_checkpoint(quantd.post("/quantize", body, **format).ok().body)
    assert {key: each.tobytes() for key, each in stored(quantd, session, name).items()} == {
        key: each.tobytes() for key, each in expected.items()
    }
    assert_same(restored(quantd, session, name), quantd.post("/fake-quantize", body, **format).array())


@each_format
@pytest.mark.parametrize("convention", ["compressed_tensors", "modelopt", "torchao"])
@pytest.mark.parametrize("shape", [(5, 50), (300, 2000), (2, 130, 600), (2, 140_000)], ids=str)
def test_a_stored_weight_is_what_quantize_gives(quantd, session, format, convention, shape):
    x = gaussian(shape, BF16)
    upload(quantd, session, {"w": x}, convention=convention, **format).ok()
    assert_is_as_quantized(quantd, session, "w", x, convention=convention, **format)


@pytest.mark.parametrize(("dtype", "size"), [("nvfp4", 128 + 16), ("mxfp4", 128 + 8), ("mxfp8", 256 + 8)])
def test_a_block_scale_takes_one_byte(quantd, session, dtype, size):
    assert quantd.put(f"/sessions/{session}/weights/w", gaussian((4, 64)), dtype=dtype).json()["stored_bytes"] == size


@each_format
def test_linear_multiplies_by_the_dequantized_weight(quantd, session, format):
    x = gaussian((3, 256), seed=1)
    upload(quantd, session, {"w": gaussian((200, 256))}, **format).ok()
    reply = quantd.post("/linear", {"input": x}, session=session, weights="w").json()
    assert reply["activations"] == "float"
    np.testing.assert_allclose(reply["output"], x.astype(np.float64) @ restored(quantd, session, "w").T, atol=1e-4)


def test_int8_tiles_take_the_float_product(quantd, session):
    upload(quantd, session, {"w": np.float32([[127, 0], [0, 254], [1, 1], [1, 1]])}, block_size="1,2").ok()
    reply = quantd.post("/linear", [[1, 1]], session=session, weights="w").json()
    assert reply["activations"] == "float" and reply["output"][0][:2] == [127, 254]


@each_format
def test_clipping_never_loses(quantd, session, format):
    noise = {
        method: upload(quantd, session, {"w": gaussian((130, 256))}, method=method, **format).json()["report"]["mse"]
        for method in ("max", "mse")
    }
    assert noise["mse"] <= noise["max"] and (noise["mse"] < noise["max"] or format["dtype"] != "nvfp4")


@pytest.mark.parametrize("format", [*FORMATS, PER_TENSOR, {"dtype": "nvfp4", "convention": "torchao"}], ids=str)
def test_the_solver_beats_rounding(quantd, session, format):
    x, weights = correlated_inputs(3000, 512), gaussian((300, 512), BF16)
    weights[:2, :64] = 0
    quantd.post("/calibrate", x, session=session, name="x", method="moments").ok()
    figures = {}
    for method in ("max", "gptq"):
        report = upload(quantd, session, {"w": weights}, method=method, calibrator="x", **format).json()["report"]
        figures[method] = output_sqnr_db(weights.astype(np.float32), restored(quantd, session, "w"), gram(x))
        assert report["output_sqnr_db"] == pytest.approx(figures[method], abs=0.01)
    assert figures["gptq"] > figures["max"] + 3
    # /dequantize refuses a scale that the dtype cannot hold.
    codes = quantd.get(f"/sessions/{session}/weights/w", quantized=True, format="safetensors").ok().body
    assert_same(quantd.post("/dequantize", codes, format="npy").array(), restored(quantd, session, "w"))


def attention(shape=(8, 32)):
    return {
        name: gaussian(shape, BF16, seed) * BF16(size)
        for seed, (name, size) in enumerate({Q: 1, K: 4, V: 2, OUT: 8}.items())
    }


def assert_share_a_global_scale(quantd, session, model):
    joint = max(float(np.abs(model[name]).max()) for name in (Q, K, V))
    for name, x in model.items():
        assert_is_as_quantized(quantd, session, name, x, dtype="nvfp4", amax=None if name == OUT else joint)


@pytest.mark.parametrize("shape", [(8, 32), pytest.param((2100, 4096), marks=pytest.mark.large)], ids=str)
def test_partners_in_one_call_share_a_global_scale(quantd, session, shape):
    model = attention(shape)  # The larger ones wait in the store.
    upload(quantd, session, model, dtype="nvfp4").ok()
    assert_share_a_global_scale(quantd, session, model)


def test_solved_partners_share_one_too(quantd, session):
    model = attention()
    upload(quantd, session, model, dtype="nvfp4").ok()
    rounded = {name: stored(quantd, session, name)["global_scale"] for name in model}
    quantd.post("/calibrate", correlated_inputs(100, 32), session=session, name="x", method="moments").ok()
    upload(quantd, session, model, dtype="nvfp4", method="gptq", calibrator="x").ok()
    assert {name: stored(quantd, session, name)["global_scale"] for name in model} == rounded


def test_partners_in_several_shards_come_to_share_one(start_daemon, store):
    daemon, model = start_daemon(store=store), attention()
    shards = [{name: model[name] for name in names} for names in ((Q, OUT), (K,), (V,))]
    for shard in shards:
        upload(daemon, "s", shard, dtype="nvfp4").ok()
    export(daemon, "s").refused(409, "different global scales", Q, K)
    upload(daemon, "s", shards[0], dtype="nvfp4").ok()
    assert_share_a_global_scale(daemon, "s", model)
    export(daemon, "s").ok()


@pytest.mark.parametrize(
    "history",
    [
        [(Q, 1, {"amax": 10}), (K, 2, {})],
        [(Q, 10, {}), (K, 2, {}), (Q, 1, {})],
        [(Q, 1.3, {"scale_dtype": "bfloat16"}), (K, 1.3, {})],
    ],
    ids=["a given range", "a replaced partner", "two types of scale"],
)
def test_sending_partners_again_cures_any_difference(quantd, session, history):
    latest = {}
    for name, largest, options in history:
        latest[name] = np.full((1, 16), largest, np.float32)
        upload(quantd, session, {name: latest[name]}, dtype="nvfp4", **options).ok()
    export(quantd, session).refused(409, "send both again", Q, K)
    for name, weight in latest.items():
        upload(quantd, session, {name: weight}, dtype="nvfp4").ok()
    export(quantd, session).ok()


def test_a_fault_in_a_waiting_partner_stores_nothing(quantd, session):
    model = attention()
    model[V][7, 3] = np.nan
    upload(quantd, session, model, dtype="nvfp4").refused(422, V, "[7, 3]")
    quantd.get(f"/sessions/{session}").refused(404)


@pytest.mark.parametrize("given", [{"amax": 3}, {"global_scale": 100}], ids=str)
def test_a_given_range_is_used_as_it_is(quantd, session, given):
    upload(quantd, session, attention(), dtype="nvfp4", **given).ok()
    assert_is_as_quantized(quantd, session, K, attention()[K], dtype="nvfp4", **given)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "nvfp4", "amax": 1, "global_scale": 1}, "leave it out with global_scale"),
        ({"dtype": "mxfp4", "amax": 1}, "another dtype"),
        ({"dtype": "nvfp4", "amax": -1}, "negative"),
        ({"dtype": "nvfp4", "global_scale": 0}, "positive"),
        ({"dtype": "nvfp4", "activations": "dynamic"}, "say static"),
        ({"dtype": "mxfp4", "activations": "static"}, "say dynamic"),
        ({"dtype": "int4", "activations": "static"}, "symmetric int8"),
        ({"dtype": "int8", "block_size": "2,2", "method": "gptq", "calibrator": "x"}, "only float8_e4m3fn"),
    ],
)
def test_refused_uploads(quantd, session, options, words):
    upload(quantd, session, attention(), **options).refused(400, words)


@pytest.mark.parametrize("dtype", ["nvfp4", "mxfp4", "mxfp8"])
def test_the_file_holds_the_stored_codes(quantd, session, dtype):
    upload(quantd, session, {"p.weight": gaussian((300, 512), BF16)}, dtype=dtype).ok()
    codes, file = stored(quantd, session, "p.weight"), read_checkpoint(export(quantd, session).ok().body)
    values, scale = codes["values"], codes["scale"]
    expected = {"p.weight": values} if dtype == "mxfp8" else {"p.weight_packed": values[:, ::2] | values[:, 1::2] << 4}
    expected["p.weight_scale"] = (np.log2(scale) + 127).astype(np.uint8)
    if dtype == "nvfp4":
        expected["p.weight_scale"] = scale.astype(ml_dtypes.float8_e4m3fn)
        expected["p.weight_global_scale"] = codes["global_scale"].reshape(1)
    assert {name: (x.dtype, x.shape, x.tobytes()) for name, x in file.items()} == {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in expected.items()
    }
    assert "dequantize" not in config(quantd, session)


def test_another_conventions_global_scale_is_inverted(quantd, session):
    upload(
        quantd, session, {"p.weight": gaussian((4, 32))}, dtype="nvfp4", convention="modelopt", global_scale=0.25
    ).ok()
    assert read_checkpoint(export(quantd, session).ok().body)["p.weight_global_scale"].tolist() == [4]
    assert config(quantd, session)["dequantize"] is True  # The weight is not bfloat16.


def calibrate(quantd, session, ranges, **settings):
    quantd.post(
        "/calibrate", {"tensors": {name: [-amax, 0] for name, amax in ranges.items()}}, session=session, **settings
    ).ok()


@pytest.mark.parametrize(
    ("format", "suffix", "scale_of"),
    [
        (PER_TENSOR, "input_scale", lambda amax: BF16(amax / 448)),
        ({"dtype": "int8"}, "input_scale", lambda amax: BF16(amax / 127.5)),
        ({"dtype": "nvfp4"}, "input_global_scale", lambda amax: np.float32(BF16(np.float32(BF16(1 / amax)) * 2688))),
    ],
)
def test_static_inputs_take_their_scales_from_calibrators(quantd, session, format, suffix, scale_of):
    upload(quantd, session, attention(), **format).ok()
    calibrate(quantd, session, {"layers.0.attn.q_proj._input_quantizer": 3, "layers.0.attn.k_proj._input_quantizer": 5})
    export(quantd, session, activations="static").refused(409, "'layers.0.attn.o_proj._input_quantizer'")
    calibrate(quantd, session, {"layers.0.attn.o_proj._input_quantizer": 7}, axis=0)
    file = read_checkpoint(export(quantd, session, activations="static").ok().body)
    for name, amax in {Q: 5, K: 5, V: 5, OUT: 7}.items():
        scale, expected = file[name.replace("weight", suffix)], np.array([scale_of(amax)])
        assert scale.dtype == expected.dtype and scale.tolist() == expected.tolist()
    inputs = config(quantd, session, activations="static")["config_groups"]["group_0"]["input_activations"]
    assert inputs["dynamic"] == ("local" if format["dtype"] == "nvfp4" else False)


def test_the_kv_cache_needs_every_block(quantd, session):
    upload(quantd, session, {f"layers.{block}.attn.k_proj.weight": gaussian((4, 4)) for block in range(2)}).ok()
    export(quantd, session, kv_cache="fp8").refused(409, "'*._k_quantizer'")
    for name, lacking in (("0.attn._v", "0.attn._k"), ("0.attn._k", "1.attn._k"), ("1.attn._k", "1.attn._v")):
        calibrate(quantd, session, {f"layers.{name}_quantizer": 112})
        export(quantd, session, kv_cache="fp8").refused(409, f"'layers.{lacking}_quantizer'")
    calibrate(quantd, session, {"layers.1.attn._v_quantizer": 0})
    file = read_checkpoint(export(quantd, session, kv_cache="fp8").ok().body)
    scales = [file[f"layers.{block}.attn.{part}_scale"].item() for block in range(2) for part in "kv"]
    assert scales == [0.25, 0.25, 0.25, 2**-23]
    assert config(quantd, session, kv_cache="fp8")["kv_cache_scheme"]["strategy"] == "tensor"


def test_mixed_schemes_become_config_groups(quantd, session):
    shares = {
        "mxfp4-pack-quantized": (
            ["layers.0.mlp.experts.0.down_proj", "layers.1.mlp.experts.0.down_proj"],
            {"dtype": "mxfp4"},
        ),
        "int-quantized": (
            ["layers.0.attn.o_proj", "layers.0.mlp.shared_experts.down_proj"],
            {"activations": "dynamic"},
        ),
        "pack-quantized": (["layers.1.attn.o_proj", "layers.0.attn.q_proj", "layers.1.attn.q_proj"], {"dtype": "int4"}),
    }
    for names, scheme in shares.values():
        upload(quantd, session, {f"{name}.weight": gaussian((4, 32)) for name in names}, **scheme).ok()
    written = config(quantd, session)
    assert written["format"] == "mixed-precision" and "dequantize" not in written
    groups = list(written["config_groups"].values())
    assert groups[0]["format"] == "mxfp4-pack-quantized"
    # transformers tells the experts' group from the others by this word.
    assert ["experts" in str(group["targets"]) for group in groups] == [True, False, False]
    for format, (names, _) in shares.items():
        for name in (*names, *(f"{prefix}.{name}" for name in names for prefix in ("model", "bert"))):
            matching = [each for each in groups if any(re.match(target[3:], name) for target in each["targets"])]
            assert [group["format"] for group in matching] == [format], name
            assert (matching[0]["input_activations"] is None) == (format != "int-quantized")
    export(quantd, session, activations="dynamic").refused(409, "activations", "where each weight is stored")
    body = {"is_encoder_decoder": True}
    quantd.post(f"/sessions/{session}/export", body, to="compressed-tensors", file="config").refused(409, "mixed")


@pytest.mark.parametrize("seed", range(8))
def test_each_layer_matches_its_own_group_alone(quantd, session, seed):
    rng = np.random.default_rng(seed)
    parts = ["fc", "xfc", "1", "11", "a", "a+"]
    dtypes = {".".join(rng.choice(parts, rng.integers(1, 4))): rng.choice(["mxfp4", "mxfp8"]) for _ in range(60)}
    for dtype in ("mxfp4", "mxfp8"):
        share = {f"{name}.weight": gaussian((2, 32)) for name in dtypes if dtypes[name] == dtype}
        upload(quantd, session, share, dtype=dtype, linear=True).ok()
    groups = config(quantd, session)["config_groups"].values()
    for name, dtype in dtypes.items():
        matching = [each for each in groups if any(re.match(target[3:], name) for target in each["targets"])]
        assert [group["format"][:5] for group in matching] == [dtype], name


def test_an_encoder_decoder_takes_no_calibrated_scales(quantd, session):
    upload(quantd, session, {K: gaussian((4, 4))}, dtype="float8_e4m3fn").ok()
    attention = K.removesuffix(".k_proj.weight")
    calibrate(quantd, session, {f"{attention}.{part}_quantizer": 1 for part in ("k_proj._input", "_k", "_v")})
    for options, words in (({"activations": "static"}, "static scales"), ({"kv_cache": "fp8"}, "KV cache")):
        query = {"to": "compressed-tensors", "file": "config", **options}
        quantd.post(f"/sessions/{session}/export", {"is_encoder_decoder": True}, **query).refused(409, words)
        quantd.post(f"/sessions/{session}/export", {"is_encoder_decoder": True}, vllm_only=True, **query).ok()


def test_the_advice_for_a_short_tile_keeps_all_the_partners(quantd, session):
    model = {Q: gaussian((128, 128)), K: gaussian((64, 128)), V: gaussian((64, 128)), OUT: gaussian((64, 128))}
    upload(quantd, session, model, **TILES).ok()
    globs = json.loads(export(quantd, session).body)["detail"].rpartition("exclude=")[2]
    upload(quantd, session, model, exclude=globs, **TILES).ok()
    file = read_checkpoint(export(quantd, session).ok().body)
    assert [name for name in model if f"{name}_scale" in file] == [OUT]


def test_partners_must_have_one_scheme(quantd, session):
    upload(quantd, session, {Q: gaussian((4, 32))}, dtype="mxfp4").ok()
    upload(quantd, session, {V: gaussian((4, 32))}, dtype="mxfp8").ok()
    export(quantd, session).refused(409, "mixed", Q, V)


@pytest.mark.parametrize("format", [{"dtype": "nvfp4"}, {"dtype": "mxfp8"}, TILES], ids=str)
def test_experts_that_transformers_gets_wrong_are_written_only_when_asked(quantd, session, format):
    upload(quantd, session, {"layers.0.experts.0.w2.weight": gaussian((128, 128))}, linear=True, **format).ok()
    export(quantd, session).refused(409, "transformers", "vllm_only=true")
    export(quantd, session, vllm_only=True).ok()


@pytest.mark.parametrize(
    ("shape", "format", "words"),
    [
        ((4, 40), {"dtype": "nvfp4"}, "multiple of block_size"),
        ((32, 32), {"dtype": "mxfp4", "axis": 0}, "along the rows"),
        ((128, 200), TILES, "multiple of block_size"),
        ((200, 128), TILES, "fill whole tiles"),
        ((128, 128), {"block_size": "128,128"}, "the scheme must be"),
    ],
)
def test_shapes_that_no_loader_takes(quantd, session, shape, format, words):
    upload(quantd, session, {Q: gaussian(shape), K: gaussian(shape)}, **format).ok()
    export(quantd, session).refused(409, words)
