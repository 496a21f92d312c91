"""Catching what each layer is multiplied with, while a model runs.

A module's hook would miss fused experts, and every model that uses a layer's weight without calling the layer. So the
products themselves are watched.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from .._planning._layers import owner
from ._layers import Layer, calibrator_names
from ._sums import Sums

# Every token attends to a sequence's first, so an error in that token's keys and values reaches them all.
FIRST_TOKEN_WEIGHT = 100

_MATRIX_PRODUCTS = {torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.__matmul__}

Caller = Callable[[Callable[..., Any], tuple[Any, ...], Mapping[str, Any]], Any]


@dataclass
class _Caught:
    original: torch.Tensor  # While this is held, no other tensor can have its address.
    rows: torch.Tensor  # A copy, since the model may overwrite the original.
    layers: list[Layer] = field(default_factory=list)


def _identity(x: torch.Tensor) -> Hashable:
    """What two tensors share if they are the same rows, however their leading dimensions are arranged."""
    version = 0 if x.is_inference() else x._version  # Only the caller's data can be from inference mode.
    return x.data_ptr(), version, x.numel(), x.shape[-1], x.is_contiguous() or x.stride()


def _operands(function: Callable[..., Any], args: tuple[Any, ...]) -> Iterable[tuple[Any, Any, int, int]]:
    """For a product, each operand that may be a weight, the other one, and the axis of each that is summed over."""
    if function is torch.nn.functional.linear and len(args) > 1:
        return [(args[1], args[0], -1, -1)]
    if function is torch.addmm and len(args) == 3:
        return [(args[2], args[1], -2, -1)]
    if function in _MATRIX_PRODUCTS and len(args) == 2 and min(args[0].ndim, args[1].ndim) > 1:
        return [(args[1], args[0], -2, -1), (args[0], args[1], -1, -2)]
    return []


class Taps(TorchFunctionMode):  # type: ignore[misc]
    """Run one sample inside `with taps`, as far as it should go, and then call `add_caught`."""

    def __init__(self, model: Any, layers: Iterable[Layer], is_causal: bool, call: Caller | None = None):
        super().__init__()
        self.sums: dict[str, dict[str, Sums]] = defaultdict(dict)  # By block, and by the name of the calibrator.
        self._call = call
        self._caught: dict[tuple[Hashable, str], _Caught] = {}
        self._attended: dict[Hashable, torch.Tensor] = {}
        self._layers: dict[int, dict[int | None, list[Layer]]] = defaultdict(lambda: defaultdict(list))
        self._transposed = {id(each.weight) for each in model.modules() if isinstance(each, Conv1D)}
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for layer in layers:
            if layer.parameter in parameters:
                self._layers[id(parameters[layer.parameter])][layer.expert].append(layer)
        # q, k and v, fused or not and under any names, are the layers that read what an attention module is given.
        for module in model.modules():
            if is_causal and re.search("Attention|Attn", type(module).__name__):
                module.register_forward_pre_hook(self._note_attended, with_kwargs=True)

    def _note_attended(self, _module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        given = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each) and each.ndim > 1]
        self._attended |= {_identity(each): each for each in given}

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        for weight, x, weight_axis, x_axis in _operands(function, args):
            if layers := self._layers_of(weight, weight_axis):
                self._catch(x.transpose(x_axis, -1), layers)
        return self._call(function, args, kwargs or {}) if self._call else function(*args, **(kwargs or {}))

    def _layers_of(self, weight: torch.Tensor, axis: int) -> list[Layer]:
        parameter = weight if id(weight) in self._layers or weight._base is None else weight._base
        if (by_expert := self._layers.get(id(parameter))) is None or weight.ndim != 2:
            return []
        if None not in by_expert:
            layers = by_expert.get((weight.storage_offset() - parameter.storage_offset()) // parameter.stride(0), [])
        elif weight.stride(axis) == parameter.stride(-2 if id(parameter) in self._transposed else -1):
            layers = by_expert[None]
        else:
            return []
        return [layer for layer in layers if layer.inputs == weight.shape[axis]]

    def _catch(self, x: torch.Tensor, layers: list[Layer]) -> None:
        key = _identity(x), layers[0].block
        if key not in self._caught:
            self._caught[key] = _Caught(x, x.reshape(-1, x.shape[-1]).to(torch.float32, copy=True))
        self._caught[key].layers += [layer for layer in layers if layer not in self._caught[key].layers]

    def add_caught(self, sequences: int) -> None:
        """Adds what was caught since the last call to the sums. `sequences` is the size of the sample's batch."""
        caught, attended, self._caught, self._attended = self._caught, self._attended, {}, {}
        for (identity, block), each in caught.items():
            rows = each.rows
            if "expert" in owner(each.layers[0].parameter):
                rows = rows[rows.any(1)]  # Some models give every expert every token, as zeros where it is not chosen.
            if not len(rows):
                continue
            extremes = torch.stack(rows.aminmax())
            if identity in attended and len(rows) % sequences == 0:
                rows[:: len(rows) // sequences] *= FIRST_TOKEN_WEIGHT**0.5
            for name in calibrator_names(layer.name for layer in each.layers):
                self.sums[block].setdefault(name, Sums(name, rows.shape[1])).add(rows, extremes)

    def drop_caught(self) -> bool:
        """Forgets what was caught, and returns whether it was all finite."""
        caught, self._caught, self._attended = self._caught, {}, {}
        return all(each.rows.isfinite().all() for each in caught.values())
