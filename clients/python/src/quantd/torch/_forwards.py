"""Wraps a module's `forward` for a while, in a way that survives copying, pickling and scripting the module."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn


def _own_attribute(module: nn.Module) -> str:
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


def _ignoring_module(forward: Callable[..., Any], _: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _wrap(module: nn.Module, forward: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """No closure holds the module, so a copy of it gets a `forward` that runs the copy."""
    if not inspect.ismethod(forward) or forward.__self__ is not module:
        unbound = functools.partial(_ignoring_module, forward)
        return functools.update_wrapper(functools.partial(wrapper, unbound, module), forward)
    function = forward.__func__

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    # TorchScript and torch.export take only a real method. TorchScript compiles the source of the function that it
    # wraps, but looks up the names in that source among the method's own globals.
    disguised = FunctionType(call.__code__, getattr(function, "__globals__", {}), closure=call.__closure__)
    return MethodType(functools.update_wrapper(disguised, function), module)


@contextlib.contextmanager
def wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Makes the module run `wrapper(forward, module, ...)`, which must give the results of `forward(module, ...)`."""
    attribute, replicate = _own_attribute(module), functools.partial(_replicate, module)
    forward = _wrap(module, getattr(module, attribute), wrapper)
    with _replaced(module, attribute, forward), _replaced(module, "_replicate_for_data_parallel", replicate):
        yield
