"""Runs a converted model beside the float one, and measures how far apart their outputs and layers are."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import _quality
from .._types import Floats
from . import _attention, _layers
from ._batches import arguments_for
from ._compiled import uncompiled
from ._padding import Padding, unnest

Place = tuple[str, str]  # "input" or "layer" with a layer's name, or "output" with the name of one of the model's.


def _floats_in(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The float tensors in what a module returned, each with its path."""
    if isinstance(value, torch.Tensor):
        if value.is_floating_point():
            yield name or "output", value
        return
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple):
        parts = enumerate(value)
    elif dataclasses.is_dataclass(value):
        parts = ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value))
    for key, part in parts:
        yield from _floats_in(part, _layers.join(name, str(key)))


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """In training, dropout would add noise of its own, and batch norm would change the model."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _run(
    model: nn.Module, layers: Sequence[str], batch: Any, padding: Padding, take: Callable[[Place, Floats], None]
) -> None:
    """Gives `take` a copy of the input and the output of each layer, and of each output of the model."""
    names = {model.get_submodule(layer): layer for layer in layers}

    def note(place: Place, tensor: torch.Tensor, is_spatial: bool = False) -> None:
        values = unnest(tensor) if is_spatial else padding.strip(tensor)
        take(place, values.to("cpu", torch.float32, copy=True).numpy(force=True))

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for tensor in _layers.read_inputs(module, (args, kwargs)).values():
            note(("input", names[module]), tensor, _layers.is_spatial(module))

    def after(module: nn.Module, _: object, output: Any) -> None:
        for _, tensor in list(_floats_in(output))[:1]:
            note(("layer", names[module]), tensor, _layers.is_spatial(module))

    with _evaluating(model), uncompiled(model), contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            hooks.enter_context(module.register_forward_hook(after))
        for attention in _attention.around(model, layers):
            hooks.enter_context(_attention.calling_out_proj(attention))
        args, kwargs = arguments_for(model, batch)
        padding.begin(model, args, kwargs)
        for name, tensor in _floats_in(model(*args, **kwargs)):
            note(("output", name), tensor)


def _layers_of(
    distances: Mapping[Place, _quality.OutputDistance], operators: Mapping[str, str], is_centered: bool
) -> list[_quality.Layer]:
    errors = {place: (each.centered if is_centered else each).relative_error for place, each in distances.items()}
    return [
        _quality.layer(layer, operator, errors["layer", layer], errors.get(("input", layer), 0))
        for layer, operator in operators.items()
        if ("layer", layer) in errors
    ]


def compare(
    model: nn.Module,
    converted: nn.Module,
    layers: Sequence[str],
    batches: Iterable[Any],
    padding: Padding,
    way_out: str,
) -> _quality.Quality:
    if isinstance(batches, Mapping | torch.Tensor | np.ndarray):
        raise TypeError("`batches` is one batch; put it in a list")
    distances: dict[Place, _quality.OutputDistance] = defaultdict(_quality.OutputDistance)
    wanted: dict[Place, deque[Floats]] = defaultdict(deque)  # A layer may run several times in a pass.

    def measure(place: Place, got: Floats) -> None:
        if not wanted[place]:
            return
        want = wanted[place].popleft()
        # An expert gets other tokens once its router's input is rounded, and then there is nothing to compare.
        if place[0] == "output" or want.shape == got.shape:
            distances[place].add(want, got)

    count = 0
    for batch in batches:
        _run(model, layers, batch, padding, lambda place, want: wanted[place].append(want))
        _run(converted, layers, batch, padding, measure)
        wanted.clear()
        count += 1
    if not count:
        raise ValueError("`batches` is empty, as an iterator is once it has been used; give a list, or a new iterator")

    operators = {layer: type(converted.get_submodule(layer)).__name__ for layer in layers}
    outputs = {name: distance for (kind, name), distance in distances.items() if kind == "output"}
    report = _quality.judge(outputs, count, _layers_of(distances, operators, is_centered=False), way_out)
    if report["warnings"] and (report["relative_error"] or 0) < _quality.POOR_ERROR:
        # The error shows only with each row's mean taken off, so the layers are ranked that way too.
        centered = _layers_of(distances, operators, is_centered=True)
        report["warnings"] = _quality.judge(outputs, count, centered, way_out)["warnings"]
    if not report["outputs"]:
        report["warnings"].append(
            "the model's output was not compared, as it holds no float tensor; have the model return its scores, alone "
            "or in a tuple, list, mapping or dataclass"
        )
    report["warnings"] += padding.warnings()
    return report
