"""Feeds a session from the forward passes of a model."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch._subclasses import FakeTensor

from .. import _histogram
from .._session import Session
from .._types import Settings
from . import _attention, _layers, _offload
from ._compiled import uncompiled
from ._outbox import Outbox
from ._padding import Mask, Padding, unnest
from ._products import Watcher

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass
class Observer:
    """The hook that sends one layer's inputs."""

    layer: str
    outbox: Outbox
    padding: Padding
    settings: Settings
    late_weights: list[tuple[str, str, Settings]] = field(default_factory=list)  # Quantizer, attribute and settings.

    def send_weights(self, model: nn.Module, settings: Settings) -> None:
        module = model.get_submodule(self.layer)
        for quantizer, weight in _layers.weights_of(module).items():
            # A histogram is of the whole tensor.
            is_whole = settings.get("method") in _histogram.METHODS or settings.get("percentile")
            chosen: Settings = {"axis": None if is_whole else weight.axis, **settings}
            # A lazy layer makes its weight when it first runs, and pruning and weight_norm compute theirs before a run.
            if weight.attribute in vars(module) or nn.parameter.is_lazy(getattr(module, weight.attribute)):
                self.late_weights.append((quantizer, weight.attribute, chosen))
            else:
                values = _offload.load(model, _layers.join(self.layer, weight.attribute))
                self.outbox.add(_layers.join(self.layer, quantizer), values, chosen)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = _layers.read_inputs(module, (args, kwargs))
        if not inputs:
            name = _layers.join(self.layer, _layers.INPUT)
            raise TypeError(f"{name} has nothing to calibrate: its layer was given no tensor; leave it out of `select`")
        if any(isinstance(tensor, FakeTensor) for tensor in inputs.values()):
            return  # torch.export runs the model on tensors that have no values.
        while self.late_weights:
            quantizer, attribute, settings = self.late_weights.pop()
            self.outbox.add(_layers.join(self.layer, quantizer), getattr(module, attribute), settings)
        for quantizer, tensor in inputs.items():
            values = unnest(tensor) if _layers.is_spatial(module) else self.padding.strip(tensor)
            self.outbox.add(_layers.join(self.layer, quantizer), values, self.settings)


@contextlib.contextmanager
def calibrate(
    session: Session,
    model: nn.Module,
    *,
    select: Callable[[str, nn.Module], bool] | None = None,
    weights: bool | Settings = True,
    mask: Mask | None = None,
    reduce: bool = True,
    key: str | None = None,
    **settings: Unpack[Settings],
) -> Iterator[None]:
    """Feeds `session` from every forward pass of `model` that is made inside the `with` block.

    Calibrators are named as the `pytorch_quantization` export needs. `layer._input_quantizer` gets a layer's input,
    under `settings`. `layer._weight_quantizer` gets its weight once, as int8 by output channel, unless `weights` is
    False or holds other settings. The layers are those for which `select(name, module)` is true: by default
    convolutions, linear layers, attention's projections and average pools. With `method="moments"`, convolutions and
    pools are not among them. A run that repeats the passes of an earlier one with the same `key` counts them once.

    `mask` leaves padding out. It names the model's argument that is nonzero at real tokens, or is a function from the
    model's arguments to such a mask. When the block ends, a warning names each weight whose product no hook could see.
    """

    def is_default(_: str, module: nn.Module) -> bool:
        # Moments are summed over the last axis, which for a convolution or a pool is a position and not an input.
        return _layers.is_linear(module) or (_layers.is_spatial(module) and settings.get("method") != "moments")

    if isinstance(model, torch.jit.RecursiveScriptModule):
        raise TypeError("a TorchScript model takes no hooks; calibrate the nn.Module that it was made from")
    layers = {name: module for name, module in model.named_modules() if (select or is_default)(name, module)}
    outbox = Outbox(session, reduce, key)
    padding = Padding(mask)
    watcher = Watcher(model, layers)

    def end_pass(*_: object) -> None:
        padding.end()
        outbox.flush()

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(padding.begin, with_kwargs=True))
        for name, module in layers.items():
            observer = Observer(name, outbox, padding, settings)
            hooks.enter_context(module.register_forward_pre_hook(observer, with_kwargs=True))
            if isinstance(weights, Mapping) or weights:
                observer.send_weights(model, weights if isinstance(weights, Mapping) else {})
        outbox.flush()
        hooks.enter_context(model.register_forward_hook(end_pass))
        for attention in _attention.around(model, layers):
            hooks.enter_context(_attention.calling_out_proj(attention))
        with uncompiled(model), watcher.watching():
            yield
        outbox.flush()  # The model's own hook does not run when `generate` or the user calls its parts directly.
    for warning in watcher.warnings() + padding.warnings():
        warnings.warn(warning, stacklevel=3)
