"""A small random Llama goes through examples/llm, and transformers must compute what the stored codes say."""

import pytest
import safetensors.torch
import torch
from llm.compare import load, quantize
from transformers import LlamaConfig, LlamaForCausalLM

TOKENS = torch.arange(1, 41).reshape(2, 20)


def save_llama(folder, tied, dtype):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=101,  # Odd, so that some tensors of the file are not aligned.
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
    )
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
def test_transformers_loads_the_export(quantd, tmp_path, monkeypatch, scheme, activations, tied, dtype):
    monkeypatch.setenv("Q", quantd.url)
    save_llama(tmp_path / "float", tied, dtype)
    quantize(tmp_path / "float", tmp_path / "out", scheme, activations)
    with torch.no_grad():
        logits = load(tmp_path / "out")(TOKENS).logits
        expected = dequantized_twin(quantd, tmp_path / "float", scheme, dtype)(TOKENS).logits
    distance = (logits - expected).norm() / expected.norm()
    if activations == "float":
        assert distance == 0
    else:  # The loader quantizes activations too.
        assert 0 < distance < (0.02 if "int8" in scheme else 0.06)
