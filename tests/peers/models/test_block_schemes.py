"""The NVFP4, MX and FP8 schemes, with static inputs, the KV cache and overrides, as transformers loads them."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.quantization.utils import generate_gparam
from quantd.transformers import compare, quantize
from quantd.transformers._solving import _pass
from support.architectures import distance, inputs_for, run, small_model
from support.block_libraries import Job, compressed_tensors

DATA = list(torch.randint(5, 90, (6, 1, 50), generator=torch.Generator().manual_seed(0)))
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
PARTNERS = [("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("mlp.gate_proj", "mlp.up_proj")]
ALONE = [("self_attn.o_proj",), ("mlp.down_proj",)]


@pytest.fixture
def wide_llama(saved):
    return saved(small_model("CausalLM", "llama", **WIDE).to(torch.bfloat16))


@pytest.fixture
def write(client, output):
    def call(subject, scheme, **options):
        report = quantize(subject.folder, output, scheme, client=client, progress=False, **options)
        config = json.loads((output / "config.json").read_text())
        return report, safetensors.torch.load_file(output / "model.safetensors"), config

    return call


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def logits_with_stored_weights(subject, session):
    twin = type(subject.model).from_pretrained(subject.folder)
    stored = {name: torch.from_numpy(session.get_weights(name)) for name in session.weights()}
    assert not twin.load_state_dict(stored, strict=False).unexpected_keys
    return run(twin, inputs_for(twin))


def logits_with_float_inputs(subject, output):
    loaded = type(subject.model).from_pretrained(output)
    for module in loaded.modules():
        module.quantization_enabled = False
    return run(loaded, inputs_for(loaded))


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        ("NVFP4A16", "nvfp4"),
        ("MXFP4A16", "mxfp4"),
        ("MXFP4", "mxfp4"),
        ("MXFP8", "mxfp8"),
        ("FP8_BLOCK", "float8_e4m3fn"),
    ],
)
def test_the_tensors_are_the_librarys_and_load_as_stored(wide_llama, write, client, session, output, scheme, dtype):
    report, tensors, _ = write(wide_llama, scheme, session=session)
    assert report["check"]["forward"] and len(report["layers"]) == 14
    floats = wide_llama.model.state_dict()
    for block in range(2):
        for layers in PARTNERS + ALONE:
            names = [f"model.layers.{block}.{layer}.weight" for layer in layers]
            joint = torch.cat([floats[name] for name in names])
            job = Job(dtype, global_scale=generate_gparam(joint.min(), joint.max()) if dtype == "nvfp4" else None)
            for name in names:
                theirs = compressed_tensors(floats[name], job)
                expected = {name + "_packed" * dtype.endswith("4"): theirs.codes, f"{name}_scale": theirs.scale}
                expected |= {f"{name}_global_scale": theirs.global_scale} if dtype == "nvfp4" else {}
                assert {key for key in tensors if key.startswith(name)} == expected.keys()
                for key, tensor in expected.items():
                    assert (tensors[key].dtype, tensors[key].shape) == (tensor.dtype, tensor.shape)
                    assert as_bytes(tensors[key]) == as_bytes(tensor), key
    want = logits_with_stored_weights(wide_llama, client.session(session))
    assert torch.equal(logits_with_float_inputs(wide_llama, output), want)
    as_loaded = run(type(wide_llama.model).from_pretrained(output), inputs_for(wide_llama.model))
    assert torch.equal(as_loaded, want) == scheme.endswith("A16")
    assert distance(as_loaded, want) < 0.5


def observed_ranges(subject):
    """The largest magnitudes of each layer's input, and of the keys and values in each block's cache, in float32."""
    model, ranges = type(subject.model).from_pretrained(subject.folder, dtype=torch.float32), {}

    def note(name, tensor):
        ranges[name] = max(ranges.get(name, 0), np.abs(tensor.detach().numpy()).max())

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, args, name=name: note(f"{name}.input", args[0]))
    for tokens in DATA:
        for block, layer in enumerate(model(tokens, use_cache=True).past_key_values.layers):
            note(f"model.layers.{block}.self_attn.k", layer.keys)
            note(f"model.layers.{block}.self_attn.v", layer.values)
    return ranges


def in_bfloat16(value):
    return np.float32(np.float32(value).astype(ml_dtypes.bfloat16))


def test_static_fp8_with_a_kv_cache(wide_llama, write, client, session, output):
    report, tensors, config = write(wide_llama, "FP8", data=DATA, kv_cache="fp8", session=session)
    assert report["kv_cache"] == "FP8" and {layer["method"] for layer in report["layers"]} == {"gptq"}
    ranges = observed_ranges(wide_llama)
    scales = {name: tensor for name, tensor in tensors.items() if name.endswith("_scale") and "weight" not in name}
    assert {name: tensor.tolist() for name, tensor in scales.items()} == {
        f"{name}_scale": [in_bfloat16(amax / np.float32(448))] for name, amax in ranges.items()
    }
    assert len(scales) == 14 + 4
    static = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
    assert config["quantization_config"]["kv_cache_scheme"] == static
    assert config["quantization_config"]["config_groups"]["group_0"]["input_activations"] == static
    want = logits_with_stored_weights(wide_llama, client.session(session))
    assert torch.equal(logits_with_float_inputs(wide_llama, output), want)

    loaded = type(wide_llama.model).from_pretrained(output)
    keys = loaded(DATA[0], use_cache=True).past_key_values.layers[0].keys
    assert len(keys.unique()) <= 255 < keys.numel()


def test_nvfp4_inputs_get_global_scales(wide_llama, write):
    report, tensors, _ = write(wide_llama, "NVFP4", data=DATA)
    for name, amax in observed_ranges(wide_llama).items():
        if name.endswith("input"):
            assert tensors[f"{name}_global_scale"].tolist() == [in_bfloat16(in_bfloat16(1 / amax) * 2688)]
    assert report["comparison"]["dtype"] == "float32" and 0 < report["comparison"]["kl_divergence"]["value"] < 0.01


@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16", "MXFP8A16", "FP8_BLOCK"])
def test_data_brings_the_model_nearer(wide_llama, client, tmp_path, scheme):
    distances = []
    for data in (None, DATA):
        output = tmp_path / f"output-{len(distances)}"
        quantize(wide_llama.folder, output, scheme, data=data, client=client, progress=False, check=False)
        distances.append(compare(wide_llama.folder, output, DATA, progress=False)["kl_divergence"]["value"])
    assert distances[1] < 0.9 * distances[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", ["NVFP4A16", "NVFP4", "MXFP8", "FP8", "FP8_BLOCK"])
def test_models_of_other_types_load_and_run(saved, write, output, scheme, dtype):
    subject = saved(small_model("CausalLM", "llama").to(dtype))
    report, _, config = write(subject, scheme, data=DATA if scheme in ("NVFP4", "FP8") else None)
    assert report["check"]["forward"]
    is_recast = scheme in ("NVFP4", "MXFP8")
    assert config["dtype"] == ("bfloat16" if is_recast else str(dtype).removeprefix("torch."))
    assert any("bfloat16" in note for note in report["notes"]) == is_recast
    assert min(layer["sqnr_db"] for layer in report["layers"]) > (15 if "4" in scheme else 25)
    inputs = inputs_for(subject.model)
    assert distance(run(type(subject.model).from_pretrained(output), inputs), run(subject.model, inputs)) < 0.3


@pytest.mark.parametrize(("model", "task"), [("gpt2", "CausalLM"), ("t5", "Seq2SeqLM"), ("bert", "MaskedLM")])
@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16", "FP8_BLOCK"])
def test_other_architectures(saved, quantized, model, task, scheme):
    quantized(saved(model, task), scheme)


def test_overrides(wide_llama, write, client, session, output):
    override = ["*down_proj=W8A16", "*layers.0.self_attn.k_proj=FP8_DYNAMIC", "*layers.1.mlp.down_proj = w4a16"]
    report, _, config = write(wide_llama, "NVFP4A16", override=override, session=session)
    expected = {f"model.layers.0.self_attn.{layer}_proj": "FP8_DYNAMIC" for layer in "qkv"}
    expected |= {"model.layers.0.mlp.down_proj": "W8A16", "model.layers.1.mlp.down_proj": "W4A16"}
    assert {each["name"]: each["scheme"] for each in report["layers"] if each["scheme"] != "NVFP4A16"} == expected
    assert any("q_proj" in note and "override" in note for note in report["notes"])
    assert config["quantization_config"]["format"] == "mixed-precision"
    assert len(config["quantization_config"]["config_groups"]) == 4
    want = logits_with_stored_weights(wide_llama, client.session(session))
    assert torch.equal(logits_with_float_inputs(wide_llama, output), want)


def test_an_override_holds_where_the_loader_renames_layers(saved, write):
    report, _, _ = write(saved("llava", "ImageTextToText"), "W4A16", override={"*language_model*layers.1.*": "W8A16"})
    assert report["check"]["status"] == "passed"
    assert sum(layer["scheme"] == "W8A16" for layer in report["layers"]) == 7


@pytest.mark.parametrize(
    ("cause", "scheme", "options"),
    [
        ("FP8 needs data.*or choose FP8_DYNAMIC", "FP8", {}),
        ("NVFP4 needs data", "W8A16", {"override": "*down_proj=NVFP4"}),
        ("KV cache needs data", "W8A16", {"kv_cache": "FP8"}),
        ("cannot be INT8; choose FP8", "W8A16", {"kv_cache": "INT8", "data": DATA}),
        ("blocks of 16, and no others", "NVFP4A16", {"group_size": 32}),
        ("not one GLOB=SCHEME", "W8A16", {"override": "W4A16"}),
        ("the scheme W3 is unknown", "W8A16", {"override": "*=W3"}),
        ("override has 'lm_head', which matches no layer that is quantized", "W8A16", {"override": "lm_head=W4A16"}),
    ],
)
def test_refusals(llama, refused, cause, scheme, options):
    refused(cause, llama.folder, scheme, **options)


def test_what_a_dequantizing_loader_cannot_take_is_refused(saved, refused):
    folder = saved("gpt2").folder
    refused("must dequantize .* several schemes, and vLLM does not load", folder, override="*c_fc=W4A16")
    refused("must dequantize .* static scales", folder, "FP8", data=DATA, vllm_only=True)
    refused("must dequantize .* several schemes.*--vllm-only", saved("t5", "Seq2SeqLM").folder, override="*.wo=W4A16")


def test_a_sentence_transformer_is_not_left_without_float_weights(saved, refused):
    folder = saved("bert", "").folder
    (folder / "modules.json").write_text("[]")
    refused("sentence-transformers .* several schemes", folder, override="*.intermediate=W4A16")
    refused("sentence-transformers .* static scales", folder, "FP8", data=DATA)


@pytest.mark.parametrize(("model", "glob"), [("bert", "*.intermediate"), ("bert", "*layer.1"), ("vit", "*layers.1")])
@pytest.mark.parametrize("is_saved_with_head", [False, True])
def test_an_override_holds_under_another_head(saved, write, output, model, glob, is_saved_with_head):
    head = "SequenceClassification" if model == "bert" else "ImageClassification"
    subject = saved(model, head if is_saved_with_head else "")
    write(subject, "W8A16", override={glob: "W4A16"})
    other = transformers.AutoModel if is_saved_with_head else getattr(transformers, f"AutoModelFor{head}")
    loaded, inputs = other.from_pretrained(output), inputs_for(subject.model)
    run(loaded, inputs)
    for name, weight in subject.model.base_model.named_parameters():
        if weight.dim() == 2 and "pooler" not in name:
            assert distance(loaded.base_model.get_parameter(name), weight) < 0.2, name


@pytest.mark.parametrize("model", ["opt", "llama4_text"])
def test_a_cache_that_the_loader_cannot_quantize_is_named(saved, refused, model):
    refused("KV cache .*; leave --kv-cache out", saved(model).folder, data=DATA, kv_cache="FP8")


@pytest.mark.parametrize("model", ["deepseek_v3", "glm4_moe"])
def test_shared_experts_are_dense_layers(saved, write, model):
    report, _, _ = write(saved(model), "NVFP4A16", override="*.experts=MXFP4A16")
    assert report["check"]["status"] == "passed"
    assert {layer["scheme"] for layer in report["layers"] if "shared_experts" in layer["name"]} == {"NVFP4A16"}


def test_a_model_without_a_cache_is_refused(saved, refused):
    refused("has no KV cache", saved("bert", "MaskedLM").folder, data=DATA, kv_cache="FP8")


def test_a_static_layer_that_the_data_never_reaches_is_refused(saved, refused):
    refused("gave none for .*; exclude those layers", saved("llava", "ImageTextToText").folder, "FP8", data=DATA)


@pytest.fixture
def moe(saved):
    return saved(small_model("CausalLM", "qwen3_moe").to(torch.bfloat16))


@pytest.mark.parametrize(("scheme", "override"), [("MXFP4A16", ()), ("MXFP4", ()), ("NVFP4", "*.experts=MXFP4A16")])
def test_experts_that_transformers_loads(moe, write, scheme, override):
    report, _, _ = write(moe, scheme, override=override, data=DATA)
    assert report["check"]["forward"] and sum("experts" in layer["name"] for layer in report["layers"]) == 24


@pytest.mark.parametrize("scheme", ["NVFP4A16", "NVFP4", "MXFP8", "FP8_BLOCK", "FP8"])
def test_other_experts_are_written_only_when_asked(moe, write, refused, output, scheme):
    data = [torch.tensor([[5, 5]])] if scheme in ("NVFP4", "FP8") else None  # Some experts get no token of these.
    refused(f"with experts in {scheme}, .*--override .*--vllm-only", moe.folder, scheme, data=data)
    report, tensors, _ = write(moe, scheme, data=data, vllm_only=True)
    assert report["check"]["status"] == "not done" and any("only in vLLM" in each for each in report["warnings"])
    assert sum("proj.input_" in name for name in tensors) == (len(report["layers"]) if data else 0)
    if scheme.startswith("NVFP4"):
        gates = [name for name in tensors if name.endswith("gate_proj.weight_global_scale")]
        assert all(tensors[name] == tensors[name.replace("gate_proj", "up_proj")] for name in gates)
        assert len({tensors[name].item() for name in gates}) > 1

    # If this ever loads rightly, the refusal can go.
    try:
        loaded, info = type(moe.model).from_pretrained(output, output_loading_info=True)
        experts = [model.model.layers[0].mlp.experts.down_proj for model in (loaded, moe.model)]
        is_right = not any(info.values()) and distance(*experts) < 0.25
    except RuntimeError:
        is_right = False
    assert not is_right


def test_a_session_serves_static_schemes_and_needs_one_more_pass_for_a_cache(
    wide_llama, client, session, tmp_path, monkeypatch
):
    def written(name, scheme, **options):
        quantize(wide_llama.folder, tmp_path / name, scheme, data=DATA, client=client, check=False, **options)
        return (tmp_path / name / "model.safetensors").read_bytes()

    static, cached = written("static", "NVFP4"), written("cached", "FP8", kv_cache="FP8")
    written("first", "NVFP4A16", session=session)
    with monkeypatch.context() as patch:
        patch.setattr(_pass.Pass, "run", lambda *_: (pytest.fail("a pass was made") for _ in [0]))
        assert written("second", "NVFP4", session=session) == static
    assert written("third", "FP8", kv_cache="FP8", session=session) == cached
