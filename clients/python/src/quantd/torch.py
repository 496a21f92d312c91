"""Calibrates a torch.nn.Module as it runs. Needs the `torch` extra."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from . import _state
from ._session import Session
from ._types import Settings

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["calibrate"]

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
_POOLS = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)


class _Outbox:
    """Gathers the summaries of a forward pass into one call."""

    def __init__(self, session: Session, reduce: bool, key: str | None):
        self._session = session
        self._reduce = reduce
        self._key = key
        self._calls = 0
        self._waiting: dict[str, _state.Summary] = {}
        self._lock = threading.RLock()  # DataParallel runs hooks in threads.

    def _next_key(self) -> str | None:
        self._calls += 1
        return self._key and f"{self._key}/{self._calls}"

    def add(self, name: str, tensor: torch.Tensor, settings: Settings) -> None:
        """Summarizes or sends `tensor` before returning, since a later layer may overwrite it in place."""
        summary = _state.summarize(name, tensor, settings) if self._reduce else None
        with self._lock:
            if name in self._waiting:  # A layer that runs twice in a pass has seen two batches.
                self.flush()
            if summary:
                self._waiting[name] = summary
            else:
                self._session.calibrate(tensor, name=name, reduce=False, key=self._next_key(), **settings)

    def flush(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
            if waiting:
                self._session.merge(_state.encode(waiting.values()), key=self._next_key())


@contextlib.contextmanager
def calibrate(
    session: Session,
    model: nn.Module,
    *,
    select: Callable[[str, nn.Module], bool] | None = None,
    weights: bool = True,
    reduce: bool = True,
    key: str | None = None,
    **settings: Unpack[Settings],
) -> Iterator[None]:
    """Feeds `session` from every forward pass of `model` that is made inside the `with` block.

    Calibrators are named as the `pytorch_quantization` export needs. `layer._input_quantizer` gets a layer's input,
    under `settings`. With `weights`, `layer._weight_quantizer` gets the weight of a convolution or linear layer, once,
    by output channel. The layers are those for which `select(name, module)` is true: by default convolutions, linear
    layers and average pools. A run that repeats the passes of an earlier one with the same `key` counts them once.
    With `method="moments"`, the default is linear layers alone, and their inputs are sent whole, padding included.
    """
    # Moments are summed over the last axis, which for a convolution or a pool is a position and not an input.
    kinds = (nn.Linear,) if settings.get("method") == "moments" else _WEIGHTED + _POOLS
    outbox = _Outbox(session, reduce, key)

    def observe(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensor = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)
        if tensor is None:
            raise TypeError(f"{name} has nothing to calibrate: its layer was given no tensor")
        outbox.add(name, tensor, settings)

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if not (select(name, module) if select else isinstance(module, kinds)):
                continue
            prefix = f"{name}." if name else ""
            hook = functools.partial(observe, f"{prefix}_input_quantizer")
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            if weights and isinstance(module, _WEIGHTED):
                axis = 1 if isinstance(module, _TRANSPOSED) else 0
                outbox.add(f"{prefix}_weight_quantizer", module.weight, {"axis": axis})
        outbox.flush()
        hooks.enter_context(model.register_forward_hook(lambda *_: outbox.flush()))
        yield
        outbox.flush()  # The model's own hook does not run when `generate` or the user calls its parts directly.
