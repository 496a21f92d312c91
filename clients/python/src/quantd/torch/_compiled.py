"""Keeps torch.compile from running code that it made without the hooks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import nn


def _is_compiled(module: nn.Module) -> bool:
    """Whether the module came from `torch.compile`, or had its own `compile` called."""
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


@contextlib.contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """Setting the stance imports the compiler, which is slow, so it is done only for a model that needs it."""
    needs_stance = any(map(_is_compiled, model.modules())) and hasattr(torch.compiler, "set_stance")
    with torch.compiler.set_stance("force_eager") if needs_stance else contextlib.nullcontext():
        yield


def mark_as_changed(module: nn.Module) -> None:
    """torch.compile overlooks new hooks, and would reuse the float model's code. It does notice a new `forward`."""
    vars(module).setdefault("forward", functools.partial(type(module).forward, module))
