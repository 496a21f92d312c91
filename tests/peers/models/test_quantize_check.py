"""The check must catch a folder that was damaged between its writing and its loading."""

import json

import pytest
import torch
import transformers as T
from quantd.transformers import _check, quantize
from safetensors.torch import load_file, save_file

LAYER = "model.layers.1.self_attn.o_proj"


@pytest.fixture
def damage(monkeypatch):
    """Has a function change the folder's tensors and its quantization_config, just before the check."""
    real = _check.Checker.check

    def arrange(change):
        def check(self, folder, *more):
            tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
            config = json.loads((folder / "config.json").read_text())
            change(tensors, config["quantization_config"])
            save_file(tensors, folder / "model.safetensors")
            (folder / "config.json").write_text(json.dumps(config))
            return real(self, folder, *more)

        monkeypatch.setattr(_check.Checker, "check", check)

    return arrange


def flip_a_bit(name):
    return lambda tensors, _: tensors[name].view(torch.uint8).view(-1)[:1].bitwise_xor_(1)


@pytest.mark.parametrize(
    ("model_type", "scheme", "tensor", "parameter"),
    [
        ("llama", "W4A16", f"{LAYER}.weight_packed", f"{LAYER}.weight"),
        ("llama", "W8A16", f"{LAYER}.weight_scale", f"{LAYER}.weight"),
        ("llama", "W4A16_ASYM", f"{LAYER}.weight_zero_point", f"{LAYER}.weight"),
        ("llama", "FP8_DYNAMIC", f"{LAYER}.weight", f"{LAYER}.weight"),
        ("llama", "W8A16", "model.norm.weight", "model.norm.weight"),
        ("gpt2", "W8A16", "transformer.h.0.attn.c_proj.weight_packed", "transformer.h.0.attn.c_proj.weight"),
        ("mixtral", "W8A16", "model.layers.0.block_sparse_moe.experts.3.w3.weight_packed", "experts.gate_up_proj"),
    ],
)
def test_one_wrong_bit_is_caught(saved, damage, refused, model_type, scheme, tensor, parameter):
    damage(flip_a_bit(tensor))
    refused(f"failed its check.*{parameter} differ", saved(model_type).folder, scheme)


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        (f"finds no {LAYER}.weight_scale", lambda tensors, _: tensors.pop(f"{LAYER}.weight_scale")),
        ("no place for stray", lambda tensors, _: tensors.update(stray=torch.ones(1))),
        ("finds no lm_head", lambda _, config: config.update(ignore=[])),
        (f"finds no {LAYER}.weight", lambda _, config: config["ignore"].append(LAYER)),
        ("does not load", lambda _, config: config.update(config_groups={"group_0": {"weights": "none"}})),
    ],
)
def test_a_folder_that_does_not_match_the_model_is_caught(llama, damage, refused, cause, change):
    damage(change)
    refused(f"failed its check.*{cause}", llama.folder)


def test_a_model_that_runs_only_in_float_is_caught(llama, refused, monkeypatch):
    real = T.models.llama.modeling_llama.LlamaMLP.forward

    def forward(self, states):
        return real(self, states) * (torch.nan if hasattr(self.up_proj, "weight_scale") else 1)

    monkeypatch.setattr(T.models.llama.modeling_llama.LlamaMLP, "forward", forward)
    refused(r"the float model runs, and this one does not \(it gives NaN\)", llama.folder)


def test_every_parameter_is_compared(llama, quantized):
    check = quantized(llama)["check"]
    assert (check["status"], check["tensors"], check["forward"]) == ("passed", len(llama.model.state_dict()), True)


def test_with_little_memory_the_check_goes_layer_by_layer(saved, client, tmp_path, refused, damage, monkeypatch):
    subject = saved("llama", num_hidden_layers=6)
    monkeypatch.setattr(_check, "available_memory", lambda: (subject.folder / "model.safetensors").stat().st_size)
    check = quantize(subject.folder, tmp_path / "sound", "W8A16", client=client)["check"]
    assert check["status"] == "passed" and not check["forward"] and "layer by layer" in check["detail"]
    damage(flip_a_bit(f"{LAYER}.weight_packed"))
    refused(f"{LAYER}.weight differ", subject.folder)


def test_with_too_little_memory_the_check_is_reported_as_not_done(llama, quantized, monkeypatch):
    monkeypatch.setattr(_check, "available_memory", lambda: 1000)
    report = quantized(llama)
    assert report["check"]["status"] == "not done"
    assert "not checked" in report["warnings"][0] and "memory" in report["warnings"][0]


def test_the_check_can_be_turned_off(llama, damage, client, output):
    damage(flip_a_bit("model.norm.weight"))
    assert quantize(llama.folder, output, client=client, check=False)["check"]["status"] == "not done"
