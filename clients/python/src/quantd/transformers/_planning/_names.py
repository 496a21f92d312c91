"""How transformers' loader gets from a checkpoint's tensors to a model's parameters, and what it cannot do to codes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from .._checkpoint import LazyTensor, computed


@dataclass
class Conversion:
    """Tensors of a checkpoint that the loader takes together. Without a converter it is one tensor, taken as it is."""

    target: str | None  # The first parameter that they fill, or None if the model has no use for them.
    converter: Any
    sources: dict[str, str | None] = field(default_factory=dict)  # For each name, the pattern that it matched.

    @property
    def stacks_experts(self) -> bool:
        return _stacks_experts(self.converter)


def _stacks_experts(converter: Any) -> bool:
    return converter is not None and isinstance(converter.operations[0], MergeModulelist)


class Names:
    """The loader's rules for one model, which is on the meta device."""

    def __init__(self, model: Any):
        self.model = model
        self.parameters = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def _rename(self, name: str, parameters: Mapping[str, Any]) -> tuple[str, str | None]:
        prefix = self.model.base_model_prefix
        renamed: tuple[str, str | None] = rename_source_key(name, self._renamings, self.converters, prefix, parameters)
        return renamed

    def renamed(self, names: Iterable[str]) -> set[str]:
        return {self._rename(name, self.parameters)[0] for name in names}

    def conversions(self, names: Mapping[str, object]) -> list[Conversion]:
        by_pattern = {pattern: each for each in self.converters for pattern in each.source_patterns}
        found: dict[str, Conversion] = {}
        for name in sorted(names, key=dot_natural_key):
            target, pattern = self._rename(name, self.parameters)
            if target not in self.parameters and name in self.parameters:
                target, pattern = name, None
            if target not in self.parameters:
                found[name] = Conversion(None, None, {name: None})
            elif pattern is None:
                found[name] = Conversion(target, None, {name: None})
            else:
                found.setdefault(f"to {target}", Conversion(target, by_pattern[pattern])).sources[name] = pattern
        return list(found.values())

    def convert(self, conversion: Conversion, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        """The parameters that the loader makes of the tensors that `read` gives."""
        assert conversion.target is not None
        if conversion.converter is None:
            return {conversion.target: read(*conversion.sources)}
        converter = copy.deepcopy(conversion.converter)
        for name, pattern in conversion.sources.items():
            converter.add_tensor(conversion.target, name, pattern, read(name))
        made = converter.convert(conversion.target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def converted(self, conversion: Conversion, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """As `convert`, but each result is made only when it is read."""

        def read(target: str) -> torch.Tensor:
            return self.convert(conversion, lambda name: tensors[name].read())[target]

        made = self.convert(conversion, lambda name: tensors[name].on_meta())
        return {target: computed(like, partial(read, target)) for target, like in made.items()}

    def is_converted(self, name: str) -> bool:
        """Whether the loader would put a tensor of this name through a converter."""
        return self.conversions({name: None})[0].converter is not None

    def carries_codes(self, name: str, target: str) -> bool:
        """Whether the codes and scales that stand for the tensor `name` would reach the layer of `target`."""
        return self._rename(f"{name}_scale", {f"{target}_scale": True}) == (f"{target}_scale", None)


def _part(stack: LazyTensor, expert: int, part: int, parts: int, is_transposed: bool) -> LazyTensor:
    def cut(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor[expert].T if is_transposed else tensor[expert]).chunk(parts)[part]

    return computed(cut(stack.on_meta()), lambda: cut(stack.read()))


def _single_experts(stack: LazyTensor, patterns: list[str], is_transposed: bool) -> Iterator[tuple[str, LazyTensor]]:
    for expert in range(stack.shape[0]):
        for part, pattern in enumerate(patterns):
            yield pattern.replace("*", str(expert)), _part(stack, expert, part, len(patterns), is_transposed)


def patch_experts(model: Any) -> set[str]:
    """Replaces the fused experts that the loader replaces in a quantized model, and returns their names."""
    patched = set()
    for name, module in list(model.named_modules()):
        patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
        if patch and "compressed-tensors" in patch["quantization_methods"]:
            with torch.device("meta"):
                model.set_submodule(name, patch["module_name"](model.config.get_text_config()))
            patched.add(name)
    return patched


def split_experts(names: Names, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """`tensors` with a matrix for each expert in place of a fused stack, wherever the loader takes them so.

    It also patches `names.model`, as the loader would.
    """
    conversions = names.conversions(tensors)
    patched = patch_experts(names.model)
    names.parameters = names.model.state_dict()
    result = dict(tensors)
    for conversion in conversions:
        name = next(iter(conversion.sources))
        if conversion.target is None or conversion.converter or len(tensors[name].shape) != 3:
            continue
        module, _, stack = conversion.target.rpartition(".")
        if module in patched:
            # Such a stack is [experts, in, out], and its name lists the Linear layers that it joins: gate_up_proj.
            layers = [f"{part}_proj" for part in stack.removesuffix("_proj").split("_")]
            patterns = [f"{name.rpartition('.')[0]}.*.{layer}.weight" for layer in layers]
            result.update(_single_experts(result.pop(name), patterns, is_transposed=True))
            continue
        for converter in filter(_stacks_experts, names.converters):
            start = name.removesuffix(converter.target_patterns[0])
            patterns = [start + pattern.replace("\\", "") for pattern in converter.source_patterns]
            single = dict(_single_experts(tensors[name], patterns, is_transposed=False)) if start != name else {}
            if [each.target for each in names.conversions(single)] == [conversion.target]:
                del result[name]
                result.update(single)
                break
    return result
