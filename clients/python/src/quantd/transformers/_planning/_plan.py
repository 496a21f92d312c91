"""Deciding, before any work, which tensors are quantized, under which names they are saved, and why others are kept."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from .._checkpoint import LazyTensor, computed
from .._errors import some
from ._layers import EMBEDDING, FUSED_EXPERTS, NOT_LINEAR, fused_set, lineage, owner
from ._names import Conversion
from ._schemes import PRESETS, Preset, choose_group_size
from ._source import Source

EXCLUDED = "excluded"
UNUSED = "not loaded by the model's class"
MISFIT = "an inner size that the group size does not divide"
FUSED_WITH_KEPT = "fused with a matrix that is kept"
NAME_IS_LOST = "a name under which transformers finds no codes"
_USE_ONNX = "export the model to ONNX, and quantize that file"
_USUAL_HEADS = ("lm_head", "score", "classifier", "qa_outputs")


@dataclass
class Weight:
    """A tensor of the output."""

    name: str
    tensor: LazyTensor
    target: str | None  # The parameter that it fills.
    aliases: tuple[str, ...]  # The names in the float checkpoint of what it was made from.
    is_expert: bool = False  # Whether the loader stacks it with others.
    why_kept: str | None = None
    is_transposed: bool = False  # Whether it is `[in, out]`, and the daemon gets it as `[out, in]`.

    @property
    def matrix(self) -> LazyTensor:
        """The tensor as the daemon gets it."""
        return computed(self.tensor.on_meta().T, lambda: self.tensor.read().T) if self.is_transposed else self.tensor

    @property
    def all_names(self) -> set[str]:
        return {self.name, self.target or self.name, *self.aliases}


@dataclass(frozen=True)
class Plan:
    preset: Preset
    group_size: int | None
    quantized: list[Weight]
    kept: list[Weight]
    ignore: list[str]
    dequantize: bool  # Whether the config tells the loader to turn the codes into floats at once.


def _is_wrapped(converter: Any) -> bool:
    """In a quantized model the loader takes whatever such a converter gets for codes, and drops it if it is floats."""
    return all(pattern.endswith(".weight") for pattern in converter.source_patterns)


def _splits(converter: Any) -> bool:
    """Whether it cuts one weight into several. The loader fails on such a rule when it dequantizes."""
    is_many_to_many = any(operation.supports_many_to_many for operation in converter.operations)
    return _is_wrapped(converter) and len(converter.target_patterns) > 1 and not is_many_to_many


def _converted(source: Source, conversion: Conversion) -> list[Weight]:
    made = source.names.converted(conversion, source.tensors)
    return [Weight(target, tensor, target, tuple(conversion.sources)) for target, tensor in made.items()]


def _weights(source: Source, conversion: Conversion) -> list[Weight]:
    """The loader cannot split, join or transpose codes, so its conversions of Linear layers are made beforehand."""
    target = conversion.target
    is_converted = conversion.converter is not None and not conversion.stacks_experts
    if target and is_converted and (_is_wrapped(conversion.converter) or source.layers.is_linear(target)):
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


def _exclude(weights: Sequence[Weight], globs: Sequence[str], may_match_nothing: Callable[[str], bool]) -> None:
    """A glob may name a tensor or any module above it, as the checkpoint calls it or as the model does."""
    for glob in globs:
        matched = [
            weight
            for weight in weights
            if any(fnmatchcase(part, glob) for name in weight.all_names for part in lineage(name))
        ]
        if not matched and not may_match_nothing(glob):
            example = next((weight for weight in weights if not weight.why_kept), weights[0]).name
            raise ValueError(
                f"exclude has {glob!r}, which matches nothing in this model; write a glob for a whole name, such as "
                f"'*{owner(example).rpartition('.')[2]}' for {owner(example)}"
            )
        for weight in matched:
            weight.why_kept = weight.why_kept or EXCLUDED


def _keep_fused_sets_whole(weights: Sequence[Weight]) -> None:
    kept = {fused_set(each.target) for each in weights if each.target and each.why_kept in (EXCLUDED, MISFIT)}
    for weight in weights:
        if not weight.why_kept and weight.target and fused_set(weight.target) in kept:
            weight.why_kept = FUSED_WITH_KEPT


def _refuse_experts(preset: Preset, weights: Sequence[Weight]) -> None:
    chosen = [weight for weight in weights if not weight.why_kept]
    # Zero points are packed along the first axis, which in a stack of experts is not the rows.
    lost = [each for each in chosen if each.is_expert or (len(each.tensor.shape) > 2 and not preset.symmetric)]
    if lost and not preset.loads_experts:
        others = ", ".join(name for name, other in PRESETS.items() if other.loads_experts)
        raise ValueError(
            f"transformers cannot load experts that are quantized as {preset.name}, such as {lost[0].name}; "
            f"choose one of {others}"
        )


def _refuse_converters(source: Source, plan: Plan) -> None:
    """Refuses a model that has a converter on which the loader fails, once the model is quantized."""
    targets = {weight.target for weight in plan.quantized}
    with_floats = [each.converter for each in source.names.conversions({weight.name: None for weight in plan.kept})]
    for converter in filter(_is_wrapped, source.names.converters):
        first = converter.target_patterns[0]
        results = {name for name in source.names.parameters if re.search(f"{first}$", name)}
        # One that splits a weight fails even if it is never used, unless its first result is a layer of codes.
        splits = _splits(converter)
        if converter in with_floats or (splits and (plan.dequantize or not results & targets)):
            was_excluded = splits and results and not plan.dequantize and converter not in with_floats
            raise ValueError(
                f"transformers cannot load this {type(source.model).__name__} once it is quantized, because of its "
                f"rule for converting {first}; {f'do not exclude {owner(first)}' if was_excluded else _USE_ONNX}"
            )


def is_conv1d(source: Source, weight: Weight) -> bool:
    return isinstance(source.layers.modules[owner(weight.target or "")], Conv1D)


def _transpose_conv1d(source: Source, weights: Sequence[Weight]) -> None:
    """The loader dequantizes all of a model's layers by one scheme, so either all are transposed or none is."""
    chosen = [weight for weight in weights if not weight.why_kept]
    if all(is_conv1d(source, weight) for weight in chosen):
        for weight in chosen:
            weight.is_transposed = True


def _dequantizes(source: Source, preset: Preset, quantized: Sequence[Weight]) -> bool:
    targets = {weight.target for weight in quantized if weight.target}
    if source.layers.needs_floats_at_load(targets, is_packed=preset.is_packed):
        return True
    # Encoders are often given a new head, which the loader would take for codes and leave undefined. Many are also run
    # by sentence-transformers, which calls `forward` directly and so misses the hook that dequantizes.
    # Dequantizing at once cures both, and loses nothing unless the scheme quantizes activations.
    is_better = source.is_sentence_transformer or (preset.is_packed and not source.model.can_generate())
    return is_better and not any(map(_splits, source.names.converters))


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

    transformers goes by the names of its modules, and vLLM mostly by those in the checkpoint. Another class, such as
    AutoModel's, has them with or without the base model's prefix, and may add a head of its own.
    """
    prefix = f"{source.model.base_model_prefix}."

    def spellings(name: str) -> Iterator[str]:
        yield name
        if prefix != ".":
            yield name.removeprefix(prefix) if name.startswith(prefix) else prefix + name

    taken = {part for weight in quantized for name in weight.all_names for part in lineage(name)}
    linear = {name for name, module in source.layers.modules.items() if isinstance(module, nn.Linear)}
    layers, experts = {*_USUAL_HEADS, *linear}, set()
    for weight in kept:
        if len(weight.tensor.shape) == 2 and weight.why_kept != EMBEDDING:
            layers |= {owner(name) for name in weight.all_names if name.endswith(".weight")}
        if weight.why_kept in (FUSED_EXPERTS, EXCLUDED, MISFIT, FUSED_WITH_KEPT):
            experts |= {found[0] for name in weight.all_names if (found := re.match(r".*\bexperts\b", name))}
    names = {spelling for name in layers - taken for spelling in spellings(name)} - taken
    # vLLM asks about each of a layer's experts by a name of its own.
    return sorted(names) + sorted(rf"re:^{re.escape(name)}(\..*)?$" for name in experts - taken)


def make_plan(
    source: Source,
    preset: Preset,
    group_size: int | None,
    exclude: Sequence[str],
    may_match_nothing: Callable[[str], bool],
    solves: bool = False,
) -> Plan:
    weights = [each for conversion in source.names.conversions(source.tensors) for each in _weights(source, conversion)]
    for weight in weights:
        weight.why_kept = _why_kept(source, weight)
    _exclude(weights, exclude, may_match_nothing)
    _keep_fused_sets_whole(weights)
    _refuse_experts(preset, weights)
    if solves:
        _transpose_conv1d(source, weights)

    group_size = choose_group_size(
        preset, group_size, {each.name: each.matrix for each in weights if not each.why_kept}
    )
    for weight in weights:
        if not weight.why_kept and group_size and weight.matrix.shape[-1] % group_size:
            weight.why_kept = MISFIT
    _keep_fused_sets_whole(weights)

    weights = _stack_kept_experts(source, weights)
    quantized = [weight for weight in weights if not weight.why_kept]
    kept = [weight for weight in weights if weight.why_kept]
    if not quantized:
        reasons = {weight.why_kept for weight in kept if weight.tensor.is_matrix and weight.why_kept}
        way_out = (
            "choose an 8-bit scheme" if MISFIT in reasons else "exclude less" if EXCLUDED in reasons else _USE_ONNX
        )
        raise ValueError(f"the model has nothing to quantize, as every matrix is kept ({some(reasons)}); {way_out}")
    dequantize = _dequantizes(source, preset, quantized)
    plan = Plan(preset, group_size, quantized, kept, _ignore(source, quantized, kept), dequantize)
    _refuse_converters(source, plan)
    return plan
