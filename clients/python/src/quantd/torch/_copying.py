"""Copies a model into one that stands alone, and whose weights can be replaced."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from . import _offload


def _fold_parametrizations(module: nn.Module) -> None:
    """torch's remove_parametrizations edits a class that the copy shares with the original, which breaks that one."""
    was_training = module.parametrizations.training
    module.parametrizations.eval()  # In training, spectral_norm changes the weight each time that it is read.
    values = {name: getattr(module, name).detach().clone() for name in module.parametrizations}
    module.parametrizations.train(was_training)
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    module._load_state_dict_pre_hooks.clear()  # weight_norm leaves one that cannot be pickled.
    for name, value in values.items():
        module.register_parameter(name, nn.Parameter(value))


def _fold_hooks(module: nn.Module) -> None:
    """Pruning and the older weight_norm and spectral_norm would compute the weight anew before each run."""
    for name in [name for name, value in vars(module).items() if isinstance(value, torch.Tensor)]:
        for remove in prune.remove, nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm:
            with contextlib.suppress(ValueError):  # Each raises this if the tensor is not its own.
                remove(module, name)


def standalone_copy(model: nn.Module) -> nn.Module:
    """If accelerate has spread `model` over devices or offloaded it, the copy is whole, and on the CPU."""
    hooks = [hook for module in model.modules() if (hook := _offload.hook_of(module)) is not None]
    # deepcopy takes what it finds here, by the id of an object, in place of a copy of that object.
    ready: dict[int, Any] = {id(hook): None for hook in hooks}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if hooks or tensor.is_meta:
            values = _offload.load(model, name).detach().to("cpu", copy=True)
            is_parameter = isinstance(tensor, nn.Parameter)
            ready[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # torch refuses to copy these.
                ready[id(value)] = value.detach().clone()
    try:
        copied = copy.deepcopy(model, ready)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"the model cannot be copied ({error}); take off it what copy.deepcopy refuses, such as a lock or a file"
        ) from error

    for module in list(copied.modules()):
        if "_hf_hook" in vars(module):
            _offload.remove_hook(module)
        if parametrize.is_parametrized(module):
            _fold_parametrizations(module)
        _fold_hooks(module)
    return copied
