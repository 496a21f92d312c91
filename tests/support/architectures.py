"""Small random models of transformers' architectures, and a judgement of what quantizing makes of each."""

from __future__ import annotations

import copy
import inspect
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import quantd
import quantd.transformers
import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = {
    "": modeling_auto.MODEL_MAPPING_NAMES,  # The base model, with no head.
    "ObjectDetection": modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
    "ImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "SpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "CTC": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
}
MOST_PARAMETERS = 12_000_000
VOCABULARY = 200

# A setting that is a whole number takes the size of the first pattern that matches its whole name.
SMALL_SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"num_kv_shared_layers": 0,
    r"(mamba_)?n_groups?|topk_group|first_k_dense_replace": 1,
    r".*(per_tok(en)?|top_?k(_experts)?)|moe_k": 2,
    r"(num|n)_(hidden_|decoder_)?layers?|(en|de)coder_layers|depth": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"mamba_(d_head|head_dim)": 32,
    r"(.*_)?heads?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim|patch_size": 8,
    r".*head_dim|d_kv|kv_channels|.*(state_size|d_state|chunk_size)|.*per_layer_input": 16,
    r".*lora_rank|image_size|(moe|shared|expert)_.*(intermediate|hidden)_size": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_?ff|[dn]_inner|hidden_dim|mamba_d_ssm": 128,
    r".*hidden_size|d_model|n_embd|dim|.*emb(ed|edding)?_(proj_)?(dim|size)|lru_width": 64,
    r"max_position_embeddings|n_positions": 128,
    r"max_source_positions": 20,
}

# How far rounding may move a matrix, relative to its norm. A random matrix is at 1.4.
MOST_WEIGHT_ERROR = {"W8A16": 0.03, "W8A8": 0.03, "FP8_DYNAMIC": 0.05, "W4A16": 0.25, "W4A16_ASYM": 0.25}
MOST_WEIGHT_ERROR |= dict.fromkeys(["FP8", "FP8_BLOCK", "MXFP8", "MXFP8A16"], 0.05)
MOST_WEIGHT_ERROR |= dict.fromkeys(["NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16"], 0.25)
# How far the output may be from that of the float model with the same weights. Only quantized activations move it.
MOST_OUTPUT_ERROR = {
    "W8A8": 0.1,
    "FP8_DYNAMIC": 0.25,
    "FP8": 0.25,
    "FP8_BLOCK": 0.25,
    "MXFP8": 0.25,
    "NVFP4": 0.5,
    "MXFP4": 0.5,
}


def small_settings(config: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in config.to_dict().items():
        size = next((size for pattern, size in SMALL_SIZES.items() if re.fullmatch(pattern, name)), None)
        if name in config.sub_configs and value:
            settings[name] = small_settings(getattr(config, name)) | {"model_type": value.get("model_type")}
        elif re.search(r"token_(id|index)$", name) and isinstance(value, int):
            settings[name] = value if value < VOCABULARY else 1
        elif size is not None and (type(value) is int or (value is None and re.search("experts|heads|head_dim", name))):
            settings[name] = size
        elif isinstance(value, list) and len(value) > 1 and len(value) == getattr(config, "num_hidden_layers", 0):
            # Two layers of different kinds are kept, where there are such.
            settings[name] = [*dict.fromkeys(value), value[0]][:2] if size is None else [size, size]
    if "qk_rope_head_dim" in settings:
        settings |= {name: size for name, size in (("head_dim", 8), ("qk_head_dim", 16)) if name in settings}
    return settings | ({"decoder_start_token_id": 0} if config.is_encoder_decoder else {})


def small_model(task: str, model_type: str, **more: Any) -> Any:
    settings = small_settings(transformers.AutoConfig.for_model(model_type)) | more
    auto = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")
    with torch.device("meta"):
        parameters = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings)).num_parameters()
    if parameters > MOST_PARAMETERS:
        raise ValueError(f"{model_type} still has {parameters} parameters")
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(model_type, **settings), dtype=torch.float32).eval()


def inputs_for(model: Any) -> dict[str, Any]:
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(5, 90, (2, 10), generator=random)
    shapes = {"pixel_values": (2, 3, 32, 32), "input_features": (2, 80, 40), "input_values": (2, 3200)}
    shape = shapes.get(model.main_input_name)
    inputs = {model.main_input_name: torch.randn(shape, generator=random) if shape else tokens}
    taken = inspect.signature(model.forward).parameters
    if model.config.is_encoder_decoder and "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = tokens
    if {"input_ids", "pixel_values"} <= taken.keys() and not model.can_generate():
        inputs |= {"input_ids": tokens, "pixel_values": torch.randn(shapes["pixel_values"], generator=random)}
    return inputs | ({"use_cache": False} if model.can_generate() else {})


def run(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    torch.manual_seed(0)
    with torch.no_grad():
        return model(**inputs)[0].float()


def distance(got: torch.Tensor, want: torch.Tensor) -> float:
    got, want = got.detach().double(), want.detach().double()
    return 0 if torch.equal(got, want) else float((got - want).norm() / want.norm())


def _generate(model: Any, inputs: Mapping[str, Any]) -> None:
    model.generate(**{name: value for name, value in inputs.items() if "decoder" not in name}, max_new_tokens=2)


def _weights_in_use(loaded: Any, model: Any) -> dict[str, torch.Tensor]:
    """The weights of a quantized model that has run, under the names of the float `model`."""
    weights = loaded.state_dict()
    # transformers gives a quantized Llama 4 a module for each expert, where the float one has a stack.
    for name in model.state_dict().keys() - weights.keys():
        path, _, stack = name.rpartition(".")
        layers = [f"{part}_proj" for part in stack.split("_")[:-1]]
        experts = loaded.get_submodule(path)
        weights[name] = torch.stack([torch.cat([getattr(e, each).weight for each in layers]).T for e in experts])
    return {name: weights[name] for name in model.state_dict()}


@dataclass(frozen=True)
class Subject:
    """A float model that is saved in `folder`."""

    folder: Path
    model: Any
    generates: bool

    @classmethod
    def save(cls, model: Any, folder: Path) -> Subject:
        """Raises if even the float model does not run, or does not come back from its folder."""
        inputs = inputs_for(model)
        model.save_pretrained(folder)
        want = run(model, inputs)
        if want.abs().max() < torch.finfo(want.dtype).tiny:
            raise ValueError("the float model's output underflows, so it has too few digits to be compared")
        if not distance(run(type(model).from_pretrained(folder), inputs), want) < 1e-5:
            raise ValueError("the float model does not come back from its folder")
        try:
            _generate(model, inputs)
        except Exception:
            return cls(folder, model, generates=False)
        return cls(folder, model, generates=True)

    def fault(self, output: Path, scheme: str) -> str | None:
        """What is wrong with the quantized model in `output`. It may also raise, if that does not load or run."""
        inputs = inputs_for(self.model)
        loaded, info = type(self.model).from_pretrained(output, output_loading_info=True)
        if keys := {*info["missing_keys"], *info["unexpected_keys"]}:
            return f"{min(keys)} is missing or unexpected"
        # This comes first, because generate() does not always pass through the call that dequantizes the weights.
        if self.generates:
            _generate(loaded, inputs)
        got = run(loaded, inputs)
        weights = _weights_in_use(loaded, self.model)
        errors = {name: distance(weights[name], weight) for name, weight in self.model.state_dict().items()}
        if far := [name for name, error in errors.items() if not error < MOST_WEIGHT_ERROR[scheme]]:
            return f"{far[0]} is off by {errors[far[0]]:.2f}"
        if not any(errors.values()):
            return "nothing is quantized"
        twin = copy.deepcopy(self.model)
        twin.load_state_dict(weights)
        error = distance(got, run(twin, inputs))
        return None if error < MOST_OUTPUT_ERROR.get(scheme, 1e-4) else f"the output is off by {error:.4f}"

    def verdict(self, scheme: str, client: quantd.Client, solves: bool = False) -> tuple[str, str]:
        """One of "works", "refused" and "wrong", with the cause. If it works: what was not solved block by block."""
        data = [inputs_for(self.model)] if solves else None
        with tempfile.TemporaryDirectory() as parent:
            output = Path(parent) / "quantized"
            try:
                options: dict[str, Any] = {"data": data, "client": client, "progress": False}
                report = quantd.transformers.quantize(self.folder, output, scheme, **options)
            except ValueError as error:
                return ("wrong", "a refusal left files") if any(Path(parent).iterdir()) else ("refused", str(error))
            try:
                fault = self.fault(output, scheme)
            except Exception as error:
                fault = repr(error)
            remarks = [note for note in report["notes"] if "whole model" in note]
            # With so few tokens, an expert may get none.
            unsolved = [
                each["name"] for each in report["layers"] if each["tokens"] == 0 and "expert" not in each["name"]
            ]
            remarks += [f"{len(unsolved)} layers were rounded, such as {unsolved[0]}"] if unsolved else []
            return ("wrong", fault) if fault else ("works", "; ".join(remarks))
