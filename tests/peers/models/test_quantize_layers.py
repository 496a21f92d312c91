"""Which matrices are quantized, under which names, and that the loader then finds each."""

import json
import re

import pytest
import torch
import transformers as T
from quantd.transformers import quantize
from safetensors.torch import load_file, save_file
from support.architectures import distance, inputs_for, run, small_model

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}


def reasons(report):
    return {kept["name"]: kept["reason"] for kept in report["kept"]}


def names(report):
    return {layer["name"] for layer in report["layers"]}


def settings(output):
    return json.loads((output / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("scheme", "bits", "kind", "symmetric", "activations"),
    [
        ("W8A16", 8, "int", True, False),
        ("W4A16", 4, "int", True, False),
        ("W4A16_ASYM", 4, "int", False, False),
        ("W8A8", 8, "int", True, True),
        ("FP8_DYNAMIC", 8, "float", True, True),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_scheme(saved, quantized, output, dtype, scheme, bits, kind, symmetric, activations):
    model = small_model("CausalLM", "llama").to(dtype)
    subject = saved(model)
    # Casting a model also rounds the buffers that a loaded one computes in float32.
    report = quantized(type(subject)(subject.folder, type(model).from_pretrained(subject.folder), False), scheme)
    group = settings(output)["config_groups"]["group_0"]
    assert [group["weights"][key] for key in ("num_bits", "type", "symmetric")] == [bits, kind, symmetric]
    assert bool(group["input_activations"]) == activations
    assert "dequantize" not in settings(output)
    assert len(report["layers"]) == 14 and report["check"]["forward"]


@pytest.mark.parametrize(
    ("model_type", "router"),
    [("mixtral", "block_sparse_moe.gate"), ("llama4_text", "feed_forward.router"), ("jamba", "feed_forward.router")],
)
def test_experts_are_quantized_and_routers_are_kept(saved, quantized, output, model_type, router):
    more = {"attn_layer_period": 2, "attn_layer_offset": 1} if model_type == "jamba" else {}
    report = quantized(saved(model_type, **more))
    assert reasons(report)[f"model.layers.1.{router}.weight"] == "a router"
    assert f"model.layers.1.{router}" in settings(output)["ignore"]
    assert sum(bool(re.search(r"layers\.1\..*experts\.\d", name)) for name in names(report)) == 4 * 3


def test_experts_that_were_saved_fused_are_split(saved, quantized):
    subject = saved("qwen3_moe")
    subject.model.save_pretrained(subject.folder, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(subject.folder / "model.safetensors")
    assert "model.layers.0.mlp.experts.3.up_proj" in names(quantized(subject))


def test_experts_that_load_only_in_float_are_a_warning_with_the_share(saved, quantized, output):
    subject = saved("gpt_oss")
    report = quantized(subject)
    matrices = {name: each.numel() for name, each in subject.model.named_parameters() if each.ndim > 1}
    share = sum(count for name, count in matrices.items() if "self_attn" in name) / sum(matrices.values())
    assert report["quantized_share"] == pytest.approx(share)
    assert re.match(rf"{1 - share:.0%} .* stay in float.*experts", report["warnings"][0])
    assert r"re:^model\.layers\.0\.mlp\.experts(\..*)?$" in settings(output)["ignore"]


@pytest.mark.parametrize("scheme", ["W8A8", "W4A16_ASYM"])
def test_experts_are_refused_under_a_scheme_that_the_loader_mishandles(saved, refused, quantized, scheme):
    subject = saved("qwen3_moe")
    refused(f"experts .* {scheme}.*W8A16, W4A16, FP8_DYNAMIC", subject.folder, scheme)
    assert not any("experts" in name for name in names(quantized(subject, scheme, exclude=["*.experts"])))


def test_excluding_one_expert_keeps_those_of_its_layer(saved, quantized):
    report = quantized(saved("mixtral"), exclude=["*layers.0.block_sparse_moe.experts.2.w1"])
    assert {name.split(".")[2] for name in names(report) if "experts" in name} == {"1"}


def test_an_embedding_is_known_by_its_type_and_not_its_name(saved, quantized):
    report = quantized(saved("mpnet", "MaskedLM"))
    assert reasons(report)["mpnet.encoder.relative_attention_bias.weight"] == "an embedding"


def test_a_linear_layer_may_be_named_like_an_embedding(saved, quantized):
    assert "albert.encoder.embedding_hidden_mapping_in" in names(quantized(saved("albert", "MaskedLM")))


def test_a_tied_head_is_ignored_though_it_is_not_in_the_file(saved, quantized, output):
    quantized(saved("bert", "MaskedLM"))
    assert "cls.predictions.decoder" in settings(output)["ignore"]
    assert "cls.predictions.decoder.weight" not in load_file(output / "model.safetensors")


def test_another_class_loads_the_layers_that_were_kept(saved, client, output):
    """BERT's checkpoint has a pooler that its masked model does not load, and AutoModel does."""
    subject = saved(T.BertForPreTraining(T.BertConfig(**SIZES, vocab_size=100)))
    subject.model.config.architectures = ["BertForMaskedLM"]
    subject.model.config.save_pretrained(subject.folder)
    report = quantize(subject.folder, output, "W8A16", exclude="*.intermediate", client=client)
    assert reasons(report)["bert.pooler.dense.weight"] == "not loaded by the model's class"
    base, info = T.AutoModel.from_pretrained(output, output_loading_info=True)
    assert not info["missing_keys"]
    inputs = inputs_for(base)
    assert distance(base(**inputs).pooler_output, subject.model.bert(**inputs).pooler_output) < 0.02


@pytest.mark.parametrize("glob", ["vision_tower", "model.vision_tower", "*vision_tower*"])
def test_a_tower_is_excluded_by_either_of_its_names(saved, quantized, glob):
    vision = T.CLIPVisionConfig(**SIZES, image_size=16, patch_size=8)
    config = T.LlavaConfig(vision_config=vision, text_config=T.LlamaConfig(**SIZES, vocab_size=100))
    report = quantized(saved(T.LlavaForConditionalGeneration(config)), exclude=["*wte.weight", glob])
    assert not any("vision" in name for name in names(report))
    assert list(reasons(report).values()).count("excluded") == 6


def test_layers_that_vllm_fuses_are_kept_together(llama, quantized):
    report = quantized(llama, exclude="*.0.self_attn.k_proj,*.1.mlp.up_proj.weight")
    fused = {name for name, reason in reasons(report).items() if reason.startswith("fused")}
    expected = ["0.self_attn.q_proj", "0.self_attn.v_proj", "1.mlp.gate_proj"]
    assert fused == {f"model.layers.{name}.weight" for name in expected}
    assert any("vLLM fuses" in note for note in report["notes"])


@pytest.mark.parametrize(("task", "model_type"), [("CausalLM", "gpt2"), ("CausalLM", "falcon"), ("Seq2SeqLM", "bart")])
def test_a_model_that_cannot_wait_for_its_first_forward_is_dequantized_at_once(
    saved, quantized, output, task, model_type
):
    report = quantized(saved(model_type, task))
    assert settings(output)["dequantize"] is True
    assert any("dequantize" in note for note in report["notes"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_tiny_weights_survive(saved, client, output, dtype):
    model = small_model("CausalLM", "llama")
    model.model.layers[0].mlp.up_proj.weight.data *= 1e-6
    report = quantize(saved(model.to(dtype)).folder, output, client=client)
    loaded = T.LlamaForCausalLM.from_pretrained(output)
    run(loaded, inputs_for(loaded))
    error = distance(*(each.model.layers[0].mlp.up_proj.weight for each in (loaded, model)))
    assert error < 0.2 and [warning[:12] for warning in report["warnings"]] == ["with no data"]


def test_a_float16_model_with_layers_that_load_in_float32(saved, client, output, monkeypatch):
    monkeypatch.setattr(T.LlamaForCausalLM, "_keep_in_fp32_modules", ["down_proj"])
    subject = saved(small_model("CausalLM", "llama").half())
    assert quantize(subject.folder, output, client=client)["check"]["status"] == "passed"
    assert T.LlamaForCausalLM.from_pretrained(output).model.layers[0].mlp.down_proj.weight_scale.dtype == torch.float32


def test_a_model_whose_parts_are_called_alone(saved, client, output):
    vision = {**SIZES, "image_size": 16, "patch_size": 8}
    subject = saved(T.CLIPModel(T.CLIPConfig(text_config={**SIZES, "vocab_size": 100}, vision_config=vision)))
    quantize(subject.folder, output, "W8A16", client=client)
    pixels = torch.randn(1, 3, 16, 16)
    got, want = (each.get_image_features(pixels)[0] for each in (T.CLIPModel.from_pretrained(output), subject.model))
    assert 0 < distance(got, want) < 0.02


@pytest.mark.parametrize(
    ("model_type", "task", "scheme", "lists_modules"),
    [("bert", "MaskedLM", "W4A16", False), ("bert", "MaskedLM", "W8A8", True), ("qwen3", "CausalLM", "W8A16", True)],
)
def test_forward_can_be_called_directly_as_sentence_transformers_does(
    saved, client, output, model_type, task, scheme, lists_modules
):
    subject = saved(model_type, task)
    if lists_modules:
        (subject.folder / "modules.json").write_text("[]")
    quantize(subject.folder, output, scheme, client=client)
    base, tokens = T.AutoModel.from_pretrained(output), inputs_for(subject.model)["input_ids"]
    assert 0 < distance(base.forward(tokens)[0], subject.model.base_model(tokens)[0]) < 0.05


def test_a_model_that_loads_only_as_codes_is_not_dequantized_at_once(saved, quantized, output):
    subject = saved("hrm_text")
    (subject.folder / "modules.json").write_text("[]")
    quantized(subject)
    assert "dequantize" not in settings(output)


@pytest.mark.parametrize(("model_type", "task"), [("roberta", "MaskedLM"), ("llama", "CausalLM")])
def test_a_new_head_is_initialized_as_on_the_float_model(saved, client, output, model_type, task):
    folder = saved(model_type, task).folder
    quantize(folder, output, client=client)
    load = T.AutoModelForSequenceClassification.from_pretrained
    got, want = (load(each, output_loading_info=True)[1]["missing_keys"] for each in (output, folder))
    assert got == want


def test_a_matrix_that_the_loader_splits_is_split_first(saved, quantized):
    subject = saved("nomic_bert", "MaskedLM")
    assert any("Wqkv" in name for name in load_file(subject.folder / "model.safetensors"))
    assert sum(name.endswith("k_proj") for name in names(quantized(subject))) == 2


@pytest.mark.parametrize(("model_type", "task"), [("dinov2", "ImageClassification"), ("inkling2_text", "CausalLM")])
def test_a_model_that_the_loader_fails_on_is_refused_without_the_check(saved, refused, model_type, task):
    refused("cannot load this .* rule for converting", saved(model_type, task).folder, check=False)


def test_a_checkpoint_without_the_base_models_prefix(saved, quantized):
    subject = saved("gpt2")
    file = subject.folder / "model.safetensors"
    save_file({name.removeprefix("transformer."): tensor for name, tensor in load_file(file).items()}, file)
    assert "h.0.attn.c_proj" in names(quantized(subject))


@pytest.mark.parametrize(
    ("scheme", "hidden_size", "expected"),
    [("W4A16", 128, 128), ("W4A16", 192, 64), ("W8A16", 96, 32), ("W8A16", 72, None), ("W8A8", 128, None)],
)
def test_the_largest_group_size_that_fits_is_chosen(saved, quantized, output, scheme, hidden_size, expected):
    report = quantized(saved("llama", hidden_size=hidden_size, head_dim=32), scheme)
    assert report["group_size"] == settings(output)["config_groups"]["group_0"]["weights"]["group_size"] == expected
    assert any("group size" in note for note in report["notes"]) == (hidden_size != 128)


def test_at_4_bits_a_matrix_that_no_group_size_fits_is_kept(saved, quantized):
    report = quantized(saved("llama", intermediate_size=100), "W4A16")
    assert report["group_size"] == 64
    assert [name for name, why in reasons(report).items() if "group size" in why] == [
        f"model.layers.{layer}.mlp.down_proj.weight" for layer in range(2)
    ]
    assert "group size" in report["warnings"][0]


def test_a_group_size_that_is_given(llama, refused, quantized):
    refused(r"128 does not divide the inner size \(64\).*use 64", llama.folder, group_size=128)
    report = quantized(llama, group_size=16)
    assert report["group_size"] == 16 and "vLLM" in report["warnings"][0]


def test_the_report_agrees_with_the_files(llama, quantized, output):
    report = quantized(llama, "W4A16")
    assert json.loads((output / "quantd_report.json").read_text()) == report
    assert report["original_bytes"] == (llama.folder / "model.safetensors").stat().st_size
    assert report["quantized_bytes"] == (output / "model.safetensors").stat().st_size
    assert reasons(report) == {"lm_head.weight": "the head", "model.embed_tokens.weight": "an embedding"}
    loaded, tensors = T.LlamaForCausalLM.from_pretrained(output), load_file(output / "model.safetensors")
    run(loaded, inputs_for(loaded))
    for layer in report["layers"]:
        error = distance(*(model.get_submodule(layer["name"]).weight.detach() for model in (loaded, llama.model)))
        assert layer["sqnr_db"] == pytest.approx(-20 * torch.tensor(error).log10().item(), abs=0.01)
        assert layer["quantized_bytes"] == sum(each.nbytes for name, each in tensors.items() if layer["name"] in name)
