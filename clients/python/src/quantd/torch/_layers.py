"""The kinds of layer that are known, and the quantizer that each of their inputs and weights belongs to."""

from __future__ import annotations

from collections.abc import Callable
from inspect import getattr_static
from typing import Any, NamedTuple

import torch
from torch import nn

INPUT = "_input_quantizer"
WEIGHT = "_weight_quantizer"
_ATTENTION_INPUTS = {"query": INPUT, "key": "_k_input_quantizer", "value": "_v_input_quantizer"}

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_POOLS = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Weight(NamedTuple):
    attribute: str
    axis: int  # That of the output channels.


def join(layer: str, part: str) -> str:
    """The model itself may be a layer, and its name is empty."""
    return f"{layer}.{part}" if layer else part


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer with a transposed weight. Its name is enough, and saves an import."""
    return any(kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.") for kind in type(module).mro())


def runs_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `module` has the `forward` of `kind`. On a class of TorchScript, a plain look at `forward` fails."""
    return getattr_static(type(module), "forward") is kind.forward


def is_attention(module: nn.Module) -> bool:
    """A subclass with a `forward` of its own does not count, since it may do anything with the projections."""
    return runs_as(module, nn.MultiheadAttention)


def is_linear(module: nn.Module) -> bool:
    """Whether the layer multiplies the last axis of its input by a matrix."""
    return isinstance(module, nn.Linear) or _is_conv1d(module) or is_attention(module)


def is_spatial(module: nn.Module) -> bool:
    """Whether the last axis of the layer's input is a position."""
    return isinstance(module, _CONVOLUTIONS + _TRANSPOSED + _POOLS)


def weights_of(module: nn.Module) -> dict[str, Weight]:
    """The weights of a known layer, by quantizer."""
    if is_attention(module):
        if module.kdim == module.vdim == module.embed_dim:
            return {WEIGHT: Weight("in_proj_weight", 0)}
        return {f"_{part}{WEIGHT}": Weight(f"{part}_proj_weight", 0) for part in "qkv"}
    if isinstance(module, _TRANSPOSED) or _is_conv1d(module):
        return {WEIGHT: Weight("weight", 1)}
    return {WEIGHT: Weight("weight", 0)} if isinstance(module, (nn.Linear, *_CONVOLUTIONS)) else {}


def inputs_of(module: nn.Module) -> list[str]:
    """The quantizers that a layer's inputs may have."""
    return list(_ATTENTION_INPUTS.values()) if is_attention(module) else [INPUT]


def map_inputs(
    module: nn.Module, arguments: Arguments, change: Callable[[str, torch.Tensor], torch.Tensor]
) -> Arguments:
    """The arguments of a layer's call, with `change(quantizer, tensor)` in place of each input.

    The input is the first tensor. Attention has up to three, and a tensor that it is given twice is changed once.
    """
    args, kwargs = arguments
    given: dict[int | str, Any] = dict((*enumerate(args), *kwargs.items()))
    places: dict[int | str, str]
    if is_attention(module):
        places = {n if n < len(args) else name: each for n, (name, each) in enumerate(_ATTENTION_INPUTS.items())}
    else:
        places = dict.fromkeys([place for place in given if isinstance(given[place], torch.Tensor)][:1], INPUT)

    changed: dict[int, torch.Tensor] = {}
    for place, quantizer in places.items():
        if isinstance(tensor := given.get(place), torch.Tensor):
            if id(tensor) not in changed:
                changed[id(tensor)] = change(quantizer, tensor)
            given[place] = changed[id(tensor)]
    return tuple(given[n] for n in range(len(args))), {name: given[name] for name in kwargs}


def read_inputs(module: nn.Module, arguments: Arguments) -> dict[str, torch.Tensor]:
    """The inputs of a layer's call, by quantizer."""
    found: dict[str, torch.Tensor] = {}
    map_inputs(module, arguments, found.setdefault)
    return found
