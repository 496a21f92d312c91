"""Makes nn.MultiheadAttention call its `out_proj`, whose input is otherwise out of any hook's reach."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from . import _forwards, _layers


def _forward(attention: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Runs PyTorch's own code with an identity matrix for the output projection, and then calls the real one."""
    weight = attention.q_proj_weight if attention.in_proj_weight is None else attention.in_proj_weight
    identity = torch.eye(attention.embed_dim, dtype=weight.dtype, device=weight.device)
    projection = SimpleNamespace(weight=identity, bias=identity.new_zeros(attention.embed_dim))
    # Other threads may be running the module, so a shallow copy gets the identity.
    stand_in: Any = object.__new__(type(attention))
    vars(stand_in).update(vars(attention), out_proj=projection)
    heads, probabilities = nn.MultiheadAttention.forward(stand_in, *args, **kwargs)
    return attention.out_proj(heads), probabilities


def through_out_proj(attention: nn.Module) -> Callable[..., Any]:
    """A `forward` for `attention`, which can be pickled with it."""
    return functools.partial(_forward, attention)


def _ignoring_forward(_: object, attention: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _forward(attention, *args, **kwargs)


def calling_out_proj(attention: nn.Module) -> contextlib.AbstractContextManager[None]:
    return _forwards.wrapped(attention, _ignoring_forward)


def around(model: nn.Module, layers: Collection[str]) -> list[nn.Module]:
    """The attention modules whose `out_proj` is one of `layers`."""
    attentions = ((name, module) for name, module in model.named_modules() if _layers.is_attention(module))
    return [module for name, module in attentions if _layers.join(name, "out_proj") in layers]
