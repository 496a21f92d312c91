"""Turns a batch, as a loader yields it, into the arguments of a model's call."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ._layers import Arguments


def _fresh(value: Any, device: torch.device | None) -> Any:
    """A model may overwrite its input, so each gets a copy."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return torch.as_tensor(value).to(device=device, copy=True)
    if type(value) in (list, tuple):
        return type(value)(_fresh(item, device) for item in value)
    return value


def arguments_for(model: nn.Module, batch: Any) -> Arguments:
    """What the model does not take, such as labels, is left out. A tuple or list fills the required arguments."""
    parameters = inspect.signature(model.forward).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    first = next(model.parameters(), None)
    device = None if first is None or first.is_meta else first.device

    items = list(batch) if isinstance(batch, list | tuple) else [batch]
    if items and isinstance(items[0], Mapping):
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        return (), {name: _fresh(x, device) for name, x in items[0].items() if takes_any or name in parameters}
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        required = sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters.values())
        items = items[: max(required, 1)]
    return tuple(_fresh(item, device) for item in items), {}
