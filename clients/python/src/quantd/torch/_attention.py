"""Makes nn.MultiheadAttention call its `out_proj`, whose input is otherwise out of any hook's reach."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from . import _layers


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


def around(model: nn.Module, layers: Collection[str]) -> list[nn.Module]:
    """The attention modules whose `out_proj` is one of `layers`."""
    attentions = ((name, module) for name, module in model.named_modules() if _layers.is_attention(module))
    return [module for name, module in attentions if _layers.join(name, "out_proj") in layers]


def own_forward(module: nn.Module) -> str:
    """The attribute that holds the module's own code. accelerate puts a wrapper, which loads weights, in `forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


# For each attribute that is replaced, by the module's id and the name: the module's own value, and then the stand-ins.
_values: dict[tuple[int, str], list[object]] = {}


@contextlib.contextmanager
def _replaced(module: nn.Module, attribute: str, value: object) -> Iterator[None]:
    """Several calibrations of one model may end in any order."""
    values = _values.setdefault((id(module), attribute), [vars(module).get(attribute)])
    values.append(value)
    vars(module)[attribute] = value
    try:
        yield
    finally:
        values.remove(value)
        if values[-1] is None:
            del vars(module)[attribute]
        else:
            vars(module)[attribute] = values[-1]
        if len(values) == 1:
            del _values[id(module), attribute]


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel's replica must not inherit `forward`, which would run the weights on the first device."""
    replica = type(module)._replicate_for_data_parallel(module)
    vars(replica).pop("forward", None)
    return replica


@contextlib.contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    replicate = functools.partial(_replicate, module)
    with _replaced(module, own_forward(module), forward), _replaced(module, "_replicate_for_data_parallel", replicate):
        yield
