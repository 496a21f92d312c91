"""What transformers' loader can do with a quantized model, and what the config must tell it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from .._errors import summary
from ._layers import owner
from ._schemes import PRESETS, Preset, Recipe
from ._source import Source
from ._weights import Loading, Weight

USE_ONNX = "export the model to ONNX, and quantize that file"
_FOR_EXPERTS = ", ".join(name for name, each in PRESETS.items() if each.loads_experts and not each.fault_with_experts)


def is_conv1d(source: Source, weight: Weight) -> bool:
    return isinstance(source.layers.modules[owner(weight.target or "")], Conv1D)


def is_wrapped(converter: Any) -> bool:
    """In a quantized model the loader takes whatever such a converter gets for codes, and drops it if it is floats."""
    return all(pattern.endswith(".weight") for pattern in converter.source_patterns)


def _splits(converter: Any) -> bool:
    """Whether it cuts one weight into several. The loader fails on such a rule when it dequantizes."""
    is_many_to_many = any(operation.supports_many_to_many for operation in converter.operations)
    return is_wrapped(converter) and len(converter.target_patterns) > 1 and not is_many_to_many


def refuse_experts(preset: Preset, chosen: Sequence[Weight]) -> None:
    # Zero points are packed along the first axis, which in a stack of experts is not the rows.
    lost = [each for each in chosen if each.is_expert or (len(each.tensor.shape) > 2 and not preset.symmetric)]
    if lost and not preset.loads_experts:
        raise ValueError(
            f"transformers cannot load experts that are quantized as {preset.name}, such as {lost[0].name}; "
            f"choose one of {_FOR_EXPERTS}"
        )


def _refuse_converters(source: Source, quantized: Sequence[Weight], kept: Sequence[Weight], dequantize: bool) -> None:
    """Refuses a model that has a converter on which the loader fails, once the model is quantized."""
    targets = {weight.target for weight in quantized}
    with_floats = [each.converter for each in source.names.conversions({weight.name: None for weight in kept})]
    for converter in filter(is_wrapped, source.names.converters):
        first = converter.target_patterns[0]
        results = {name for name in source.names.parameters if re.search(f"{first}$", name)}
        # One that splits a weight fails even if it is never used, unless its first result is a layer of codes.
        splits = _splits(converter)
        if converter in with_floats or (splits and (dequantize or not results & targets)):
            was_excluded = splits and results and not dequantize and converter not in with_floats
            raise ValueError(
                f"transformers cannot load this {type(source.model).__name__} once it is quantized, because of its "
                f"rule for converting {first}; {f'do not exclude {owner(first)}' if was_excluded else USE_ONNX}"
            )


def _fault_with_experts(quantized: Sequence[Weight]) -> tuple[str, str] | None:
    """What goes wrong, and the way out."""
    experts = [weight for weight in quantized if weight.is_expert]
    for weight in experts:
        preset = weight.scheme.preset
        if preset.fault_with_experts:
            fault = f"with experts in {preset.name}, such as {weight.name}, transformers {preset.fault_with_experts}"
            return fault, f"give them one of {_FOR_EXPERTS}, as in --override '*.experts=MXFP4A16'"
    if len({weight.scheme for weight in experts}) > 1:
        return "transformers loads all experts by one scheme, and these have several", "give them all the same"
    return None


def _fault_with_cache(source: Source) -> tuple[str, str] | None:
    """The loader makes room for a cache's scales by the sizes in the config, which it knows under a few names only."""
    # Only a KV cache needs the library here, so other runs do not wait for its import.
    from compressed_tensors.utils import get_head_dim, get_num_attn_heads, get_num_kv_heads

    try:
        for read in (get_num_attn_heads, get_num_kv_heads, get_head_dim):
            read(source.model.config.get_text_config(decoder=True))
    except Exception as error:
        return f"transformers cannot quantize this model's KV cache ({summary(error)})", "leave --kv-cache out"
    return None


def _lost_by_dequantizing(recipe: Recipe, quantized: Sequence[Weight]) -> str | None:
    """What the loader cannot take if it dequantizes at once."""
    if len({weight.scheme for weight in quantized if not weight.is_expert}) > 1:
        return "several schemes"
    if any(weight.scheme.preset.activations == "static" for weight in quantized):
        return "static scales for inputs"
    return "a quantized KV cache" if recipe.kv_cache else None


def plan_loading(source: Source, recipe: Recipe, quantized: Sequence[Weight], kept: Sequence[Weight]) -> Loading:
    """Refuses what transformers would load wrongly, unless the recipe is for vLLM alone."""
    presets = {weight.scheme.preset for weight in quantized}
    has_blocks = any(preset.unit == "block" for preset in presets)
    targets = {weight.target for weight in quantized if weight.target}
    must_dequantize = source.layers.needs_floats_at_load(targets, is_packed=any(each.is_packed for each in presets))
    # Encoders are often given a new head, which the loader would take for codes and leave undefined. Many are also run
    # by sentence-transformers, which calls `forward` directly and so misses the hook that dequantizes. Block-scaled
    # codes would become bfloat16, whatever type the model is loaded in. Dequantizing at once cures all three, and loses
    # nothing unless the scheme quantizes activations.
    is_weight_only = all(preset.activations == "float" for preset in presets)
    is_better = source.is_sentence_transformer or (is_weight_only and (has_blocks or not source.model.can_generate()))
    lost = _lost_by_dequantizing(recipe, quantized)
    dequantize = must_dequantize or (is_better and not lost and not any(map(_splits, source.names.converters)))

    found = _fault_with_experts(quantized) or (_fault_with_cache(source) if recipe.kv_cache else None)
    if lost and not found and (must_dequantize or source.is_sentence_transformer):
        kind = type(source.model).__name__ if must_dequantize else "sentence-transformers model"
        fault = f"transformers must dequantize a {kind} as it loads, and then cannot take {lost}"
        found = fault, "choose one scheme that needs no data, with no --kv-cache"
    if found and any(is_conv1d(source, weight) for weight in quantized if not weight.is_expert):
        raise ValueError(f"{found[0]}, and vLLM does not load its Conv1D layers; {found[1]}")
    if found and not recipe.vllm_only:
        raise ValueError(f"{found[0]}; {found[1]}, or add --vllm-only to write it for vLLM alone")
    if not found:
        _refuse_converters(source, quantized, kept, dequantize)
    dtype = torch.bfloat16 if has_blocks and not dequantize else source.dtype
    return Loading(dtype, dequantize and not found, found[0] if found else None)
