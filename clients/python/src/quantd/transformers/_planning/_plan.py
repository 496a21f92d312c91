"""Deciding, before any work, which tensors are quantized, under which names they are saved, and why others are kept."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from .._errors import some
from ._layers import EMBEDDING, FUSED_EXPERTS, NOT_LINEAR, fused_set, lineage, owner
from ._loader import USE_ONNX, is_conv1d, is_wrapped, plan_loading, refuse_experts
from ._names import Conversion
from ._schemes import Preset, Recipe, Scheme, fit_scheme
from ._source import Source
from ._weights import EXCLUDED, FUSED_WITH_KEPT, MISFIT, NAME_IS_LOST, UNUSED, Plan, Weight

_USUAL_HEADS = ("lm_head", "score", "classifier", "qa_outputs")


def _converted(source: Source, conversion: Conversion) -> list[Weight]:
    made = source.names.converted(conversion, source.tensors)
    return [Weight(target, tensor, target, tuple(conversion.sources)) for target, tensor in made.items()]


def _weights(source: Source, conversion: Conversion) -> list[Weight]:
    """The loader cannot split, join or transpose codes, so its conversions of Linear layers are made beforehand."""
    target = conversion.target
    is_converted = conversion.converter is not None and not conversion.stacks_experts
    if target and is_converted and (is_wrapped(conversion.converter) or source.layers.is_linear(target)):
        made = _converted(source, conversion)
        # If the results have the names of the sources, the loader would convert them a second time.
        if not any(source.names.is_converted(weight.name) for weight in made):
            return made
    return [Weight(name, source.tensors[name], target, (), conversion.stacks_experts) for name in conversion.sources]


def _why_kept(source: Source, weight: Weight) -> str | None:
    if weight.target is None or weight.target not in source.names.parameters:
        return UNUSED
    if reason := source.layers.why_kept(weight.target, is_expert=weight.is_expert):
        return reason
    if not weight.tensor.is_matrix:
        return NOT_LINEAR
    if weight.is_expert or source.names.carries_codes(weight.name, weight.target):
        return None
    if source.names.is_converted(weight.name) or not source.names.carries_codes(weight.target, weight.target):
        return NAME_IS_LOST
    weight.name, weight.aliases = weight.target, (weight.name, *weight.aliases)
    return None


def _matching(weights: Sequence[Weight], glob: str) -> list[Weight]:
    """A glob may name a tensor or any module above it, as the checkpoint calls it or as the model does."""
    return [
        each for each in weights if any(fnmatchcase(part, glob) for name in each.all_names for part in lineage(name))
    ]


def _refuse_glob(option: str, glob: str, what: str, weights: Sequence[Weight]) -> ValueError:
    example = owner(next((weight for weight in weights if not weight.why_kept), weights[0]).name)
    return ValueError(
        f"{option} has {glob!r}, which matches {what} in this model; write a glob for a whole name, such as "
        f"'*{example.rpartition('.')[2]}' for {example}"
    )


def _exclude(weights: Sequence[Weight], globs: Sequence[str], may_match_nothing: Callable[[str], bool]) -> None:
    for glob in globs:
        if not (matched := _matching(weights, glob)) and not may_match_nothing(glob):
            raise _refuse_glob("exclude", glob, "nothing", weights)
        for weight in matched:
            weight.why_kept = weight.why_kept or EXCLUDED


def _choose_presets(recipe: Recipe, weights: Sequence[Weight]) -> dict[Preset, list[Weight]]:
    """The weights of each preset. Layers that vLLM fuses need one scheme, so an override of one applies to all."""
    chosen = [weight for weight in weights if not weight.why_kept]
    overridden: dict[str, Preset] = {}
    own: dict[str, Preset] = {}
    for glob, preset in recipe.overrides:
        if not (matched := _matching(chosen, glob)):
            raise _refuse_glob("override", glob, "no layer that is quantized", weights)
        overridden |= {fused_set(weight.target or ""): preset for weight in matched}
        own |= {weight.name: preset for weight in matched}
    shares: dict[Preset, list[Weight]] = {preset: [] for preset in recipe.presets}
    for weight in chosen:
        preset = overridden.get(fused_set(weight.target or ""), recipe.preset)
        weight.follows_override = preset != own.get(weight.name, recipe.preset)
        shares[preset].append(weight)
    return shares


def _fit(preset: Preset, group_size: int | None, share: Sequence[Weight]) -> Scheme:
    """Gives the weights their scheme, or the reason why they cannot have it."""
    refuse_experts(preset, share)
    for weight in share:
        # The loader takes a stack of experts only with a scale for each row or each group.
        if len(weight.tensor.shape) > 2 and preset.unit not in ("group", "channel"):
            weight.why_kept = FUSED_EXPERTS
    scheme = fit_scheme(preset, group_size, {each.name: each.matrix for each in share if not each.why_kept})
    for weight in share:
        weight.scheme = scheme
        if not weight.why_kept and scheme.group_size and weight.matrix.shape[-1] % scheme.group_size:
            weight.why_kept = MISFIT
    return scheme


def _keep_fused_sets_whole(weights: Sequence[Weight]) -> None:
    kept = {fused_set(each.target) for each in weights if each.target and each.why_kept in (EXCLUDED, MISFIT)}
    for weight in weights:
        if not weight.why_kept and weight.target and fused_set(weight.target) in kept:
            weight.why_kept = FUSED_WITH_KEPT


def _transpose_conv1d(source: Source, weights: Sequence[Weight]) -> None:
    """The loader dequantizes all of a model's layers by one scheme, so either all are transposed or none is."""
    chosen = [weight for weight in weights if not weight.why_kept]
    if all(is_conv1d(source, weight) for weight in chosen):
        for weight in chosen:
            weight.is_transposed = True


def _stack_kept_experts(source: Source, weights: list[Weight]) -> list[Weight]:
    """The loader of a quantized model takes single experts only as codes, so those in float are saved stacked."""
    kept = {weight.name: weight for weight in weights if weight.is_expert and weight.why_kept}
    result = [weight for weight in weights if weight.name not in kept]
    for conversion in source.names.conversions(kept):
        for stack in _converted(source, conversion):
            stack.why_kept = kept[stack.aliases[0]].why_kept
            result.append(stack)
    return result


def _ignore(source: Source, quantized: Sequence[Weight], kept: Sequence[Weight]) -> list[str]:
    """The layers that a loader must leave in float, under every name that it may have for them.

    transformers goes by the names of its modules, and vLLM mostly by those in the checkpoint. Another class may add a
    head of its own.
    """
    taken = {part for weight in quantized for name in weight.all_names for part in lineage(name)}
    linear = {name for name, module in source.layers.modules.items() if isinstance(module, nn.Linear)}
    layers, experts = {*_USUAL_HEADS, *linear}, set()
    for weight in kept:
        if len(weight.tensor.shape) == 2 and weight.why_kept != EMBEDDING:
            layers |= {owner(name) for name in weight.all_names if name.endswith(".weight")}
        if weight.why_kept in (FUSED_EXPERTS, EXCLUDED, MISFIT, FUSED_WITH_KEPT):
            experts |= {found[0] for name in weight.all_names if (found := re.match(r".*\bexperts\b", name))}
    names = {spelling for name in layers - taken for spelling in source.spellings(name)} - taken
    # vLLM asks about each of a layer's experts by a name of its own.
    return sorted(names) + sorted(rf"re:^{re.escape(name)}(\..*)?$" for name in experts - taken)


def _find_caches(source: Source, weights: Sequence[Weight]) -> dict[str, str]:
    """The attention modules to which the loader gives scales for a KV cache, each with its name in the checkpoint."""
    # Only a KV cache needs the library here, so other runs do not wait for its import.
    from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module

    caches = {name: name for name, module in source.model.named_modules() if is_cached_attention_module(module)}
    if not caches or not source.model.can_generate():
        raise ValueError(
            f"{type(source.model).__name__} has no KV cache that a loader can quantize; leave --kv-cache out"
        )
    for weight in weights:
        module = owner(owner(weight.target or ""))
        if module in caches and weight.name.endswith(inside := (weight.target or "").removeprefix(module)):
            caches[module] = weight.name.removesuffix(inside)
    return caches


def make_plan(source: Source, recipe: Recipe, may_match_nothing: Callable[[str], bool], solves: bool = False) -> Plan:
    weights = [each for conversion in source.names.conversions(source.tensors) for each in _weights(source, conversion)]
    for weight in weights:
        weight.why_kept = _why_kept(source, weight)
    _exclude(weights, recipe.exclude, may_match_nothing)
    _keep_fused_sets_whole(weights)
    if solves and not recipe.overrides and recipe.preset.unit in ("group", "channel"):
        _transpose_conv1d(source, weights)
    schemes = {
        preset: _fit(preset, recipe.group_size, share) for preset, share in _choose_presets(recipe, weights).items()
    }
    _keep_fused_sets_whole(weights)

    weights = _stack_kept_experts(source, weights)
    quantized = [weight for weight in weights if not weight.why_kept]
    kept = [weight for weight in weights if weight.why_kept]
    if not quantized:
        reasons = {weight.why_kept for weight in kept if weight.tensor.is_matrix and weight.why_kept}
        way_out = "choose W8A16" if MISFIT in reasons else "exclude less" if EXCLUDED in reasons else USE_ONNX
        raise ValueError(f"the model has nothing to quantize, as every matrix is kept ({some(reasons)}); {way_out}")
    caches = _find_caches(source, weights) if recipe.kv_cache else {}
    loading = plan_loading(source, recipe, quantized, kept)
    return Plan(recipe, schemes[recipe.preset], quantized, kept, _ignore(source, quantized, kept), caches, loading)
