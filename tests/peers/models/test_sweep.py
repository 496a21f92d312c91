"""A part of bench/models/sweep.py: an architecture for each way in which one has been seen to go wrong."""

import pytest
from quantd.transformers import quantize
from safetensors.torch import load_file, save_file
from support.architectures import Subject, small_model

CASES = {
    "CausalLM": {
        "gemma3": "W8A16",  # The loader renames its towers.
        "gpt_neox": "W4A16",  # Its head is not lm_head in the checkpoint.
        "openai-gpt": "W4A16_ASYM",  # It is made of Conv1D.
        "opt": "W8A8",
        "mamba": "W8A16",  # Its _init_weights reads a layer's weight.
        "deepseek_v3": "W4A16",
        "qwen2_moe": "FP8_DYNAMIC",
        "phimoe": "W8A16",  # Its router is a Linear.
        "llama4_text": "W8A8",  # The loader replaces its experts.
        "jetmoe": "W4A16",  # Its experts are one weight of rank 3.
        "granitemoe": "W8A16",  # Its experts load only in float.
        "hrm_text": "W8A16",  # The loader splits its matrices.
        "olmo_hybrid": "W8A16",  # The loader joins tensors that are kept.
    },
    "MaskedLM": {"deberta-v2": "W8A16", "modernbert": "W4A16", "distilbert": "FP8_DYNAMIC"},
    "Seq2SeqLM": {"t5": "W4A16", "marian": "W8A8", "switch_transformers": "W8A16"},
    "ImageClassification": {"vit": "W8A16", "beit": "W4A16"},
    "SpeechSeq2Seq": {"whisper": "W8A16"},
    "CTC": {"wav2vec2": "W8A16"},
}
REMARKS = {
    "gemma3": "15 layers were rounded, such as vision_tower.encoder.layers.0.mlp.fc1",  # The data has no pictures.
    "hrm_text": "the whole model was in memory at once, and not one block at a time: it comes back to blocks that it "
    "has left",
}


@pytest.mark.parametrize("solves", [False, True])
@pytest.mark.parametrize(
    ("task", "model_type", "scheme"), [(task, *case) for task, cases in CASES.items() for case in cases.items()]
)
def test_an_architecture_works(client, tmp_path, task, model_type, scheme, solves):
    verdict = Subject.save(small_model(task, model_type), tmp_path).verdict(scheme, client, solves)
    assert verdict == ("works", REMARKS.get(model_type, "") if solves else "")


def test_the_sweep_sees_a_wrong_model(llama, client, output):
    quantize(llama.folder, output, "W4A16", client=client, check=False)
    tensors = load_file(output / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight_scale"] = 2 * tensors["model.layers.0.mlp.up_proj.weight_scale"]
    save_file(tensors, output / "model.safetensors")
    assert "up_proj.weight is off" in llama.fault(output, "W4A16")
