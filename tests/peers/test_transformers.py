"""Small random models go through examples/llm/quantize.sh, and transformers must load what the stored codes say."""

import json
import subprocess

import pytest
import safetensors.torch
import torch
import transformers
from support.daemon import ROOT
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

TOKENS = torch.arange(1, 41).reshape(2, 20)
SMALL = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture(autouse=True)
def address(quantd, monkeypatch):
    monkeypatch.setenv("Q", quantd.url)


def run_script(folder, *arguments):
    """Quantizes folder/float into folder/out."""
    command = [ROOT / "examples/llm/quantize.sh", folder / "float", folder / "out", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def quantize(folder, *arguments):
    result = run_script(folder, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stderr


def load(folder, kind=AutoModelForCausalLM):
    model, problems = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(problems.values()), problems
    return model


def save_llama(folder, tied, dtype):
    torch.manual_seed(0)
    config = LlamaConfig(**SMALL, tie_word_embeddings=tied)
    LlamaForCausalLM(config).to(dtype).save_pretrained(folder, max_shard_size="100KB")


def dequantized_twin(quantd, source, scheme, scale_dtype):
    """The model with each Linear weight as (code - zero_point) * scale, from /quantize and not from the export."""
    model = load(source)
    query = scheme if "block_size" in scheme else f"{scheme}&axis=0"
    for name, weight in model.state_dict().items():
        if name.endswith("proj.weight"):
            reply = safetensors.torch.load(quantd.post(f"/quantize?{query}", weight.numpy()).ok().body)
            scale = reply["scale"].to(scale_dtype).float().reshape(len(weight), -1, 1)
            codes = reply["values"].float().reshape(len(weight), scale.shape[1], -1)
            weight.copy_(((codes - reply["zero_point"].reshape(scale.shape)) * scale).reshape(weight.shape))
    return model


@pytest.mark.parametrize(
    ("scheme", "activations", "tied", "dtype"),
    [
        ("dtype=int8", "float", True, torch.float32),
        ("dtype=int8&block_size=32", "float", False, torch.float16),
        ("dtype=int8&symmetric=false", "float", False, torch.float32),
        ("dtype=int4", "float", False, torch.float32),
        ("dtype=int4&symmetric=false", "float", True, torch.float32),
        ("dtype=int4&block_size=32&convention=pytorch", "float", True, torch.bfloat16),
        ("dtype=int4&block_size=16&symmetric=false", "float", False, torch.bfloat16),
        ("dtype=float8_e4m3fn", "float", True, torch.bfloat16),
        ("dtype=int8", "per_token", False, torch.float32),
        ("dtype=float8_e4m3fn", "per_token", True, torch.float32),
    ],
)
def test_transformers_loads_the_export(quantd, tmp_path, scheme, activations, tied, dtype):
    save_llama(tmp_path / "float", tied, dtype)
    quantize(tmp_path, scheme, activations)
    with torch.no_grad():
        logits = load(tmp_path / "out")(TOKENS).logits
        expected = dequantized_twin(quantd, tmp_path / "float", scheme, dtype)(TOKENS).logits
    distance = (logits - expected).norm() / expected.norm()
    if activations == "float":
        assert distance == 0
    else:  # The loader quantizes activations too.
        assert 0 < distance < (0.02 if "int8" in scheme else 0.06)


def test_nvfp4_partners_in_different_shards_get_one_global_scale(tmp_path):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SMALL))
    model.save_pretrained(tmp_path / "float", max_shard_size="10KB")
    quantize(tmp_path, "dtype=nvfp4")
    tensors = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    for block, layer in enumerate(model.model.layers):
        amax = max(getattr(layer.self_attn, f"{part}_proj").weight.abs().max() for part in "qkv")
        scales = [tensors[f"model.layers.{block}.self_attn.{part}_proj.weight_global_scale"] for part in "qkv"]
        assert [scale.item() for scale in scales] == [(2688 / amax).item()] * 3
    with torch.no_grad():
        logits, expected = load(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits
    assert (logits - expected).norm() < 0.2 * expected.norm()


def llava():
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**vision, image_size=16, patch_size=8)
    config = transformers.LlavaConfig(vision_config=vision, text_config=LlamaConfig(**SMALL), image_token_index=100)
    inputs = {"input_ids": torch.tensor([[3, 100, 100, 100, 100, 4]]), "pixel_values": torch.randn(1, 3, 16, 16)}
    return transformers.LlavaForConditionalGeneration(config), inputs


def t5():
    config = transformers.T5Config(vocab_size=101, d_model=64, d_kv=16, d_ff=96, num_layers=1, num_heads=4)
    return transformers.T5ForConditionalGeneration(config), {"input_ids": TOKENS, "decoder_input_ids": TOKENS}


def text_model(kind, task="CausalLM", **more):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **more)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config), {"input_ids": TOKENS}


def mixtral():
    return text_model("mixtral", num_local_experts=4)


@pytest.mark.parametrize(
    ("build", "arguments", "is_advised"),
    [
        pytest.param(mixtral, ["dtype=int8&exclude=*embed*,lm_head*,*.0.self_attn.*"], True, id="router"),
        pytest.param(mixtral, ["dtype=float8_e4m3fn"], True, id="float8 experts"),
        pytest.param(lambda: text_model("phimoe", num_local_experts=4), [], True, id="renamed router"),
        pytest.param(lambda: text_model("bert", "MaskedLM"), [], False, id="tied head"),
        pytest.param(t5, [], True, id="encoder-decoder with relative_attention_bias"),
        pytest.param(llava, ["exclude=*embed*,*lm_head*,vision_tower*"], False, id="renamed tower"),
        pytest.param(llava, ["exclude=*embed*,*lm_head*,*layers.0.*q_proj*"], False, id="renamed layers"),
    ],
)
def test_other_architectures_agree_with_their_float_selves(tmp_path, build, arguments, is_advised):
    torch.manual_seed(0)
    model, inputs = build()
    model.eval().save_pretrained(tmp_path / "float")
    assert ("Following this advice" in quantize(tmp_path, *arguments)) == is_advised
    with torch.no_grad():
        got, expected = load(tmp_path / "out", type(model))(**inputs).logits, model(**inputs).logits
    assert 0 < (got - expected).norm() / expected.norm() < 0.06


def test_tiny_float16_weights_are_sent_again_with_a_scale_dtype(tmp_path):
    model = LlamaForCausalLM(LlamaConfig(**SMALL)).half()
    weight = model.model.layers[0].mlp.up_proj.weight.data.mul_(1e-4)
    model.save_pretrained(tmp_path / "float")
    assert "scale_dtype=original" in quantize(tmp_path)
    loaded = load(tmp_path / "out")
    loaded(TOKENS)  # The first pass unpacks the weights.
    assert (loaded.model.layers[0].mlp.up_proj.weight - weight).norm() < 0.02 * weight.float().norm()


def test_the_folder_has_the_indexed_shards_and_the_other_files(tmp_path):
    source = tmp_path / "float"
    save_llama(source, True, torch.float32)
    safetensors.torch.save_file({"stale.weight": torch.ones(4, 4)}, source / "model-00009-of-00009.safetensors")
    (source / "1_Pooling").mkdir()
    (tmp_path / "blob").write_text("linked")
    (source / "modeling_own.py").symlink_to("../blob")
    for name in ("1_Pooling/config.json", "pytorch_model.bin"):
        (source / name).write_text("{}")
    quantize(tmp_path)
    load(tmp_path / "out")
    files = {str(file.relative_to(tmp_path / "out")) for file in (tmp_path / "out").rglob("*.*")}
    others = {"generation_config.json", "modeling_own.py", "1_Pooling/config.json"}
    assert files == {"config.json", "model.safetensors", *others}
    assert (tmp_path / "out/modeling_own.py").read_text() == "linked"


def lose_a_shard(source):
    save_llama(source, True, torch.float32)
    next(source.glob("model-00002-*")).unlink()


def save_gpt2(source):
    text_model("gpt2")[0].save_pretrained(source)


def mark_as_quantized(source):
    save_llama(source, True, torch.float32)
    (source / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))


@pytest.mark.parametrize(
    ("prepare", "cause"), [(lose_a_shard, "lacks model-00002"), (save_gpt2, "Conv1D"), (mark_as_quantized, "already")]
)
def test_a_failure_names_its_cause_and_leaves_nothing(quantd, tmp_path, prepare, cause):
    prepare(tmp_path / "float")
    sessions = quantd.get("/sessions").json()
    result = run_script(tmp_path)
    assert result.returncode == 1
    assert cause in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["float"]
    assert quantd.get("/sessions").json() == sessions
