"""Reads the weights that accelerate has moved out of a model, and takes its hooks off a copy."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn


def hook_of(module: nn.Module) -> Any:
    """accelerate's hook on `module`, or None."""
    return vars(module).get("_hf_hook")


def _stores(hook: Any) -> list[Any]:
    """A hook may be a sequence of others."""
    own = [hook.weights_map] if getattr(hook, "offload", False) else []
    return own + [store for each in getattr(hook, "hooks", ()) for store in _stores(each)]


def load(model: nn.Module, name: str) -> torch.Tensor:
    """The values of the tensor `name` of `model`, wherever they are kept."""
    path = name.split(".")
    tensor = getattr(model.get_submodule(".".join(path[:-1])), path[-1])
    if not tensor.is_meta:
        return tensor
    for depth in reversed(range(len(path))):  # A module may load the weights of all that it contains.
        for store in _stores(hook_of(model.get_submodule(".".join(path[:depth])))):
            try:
                return store[".".join(path[depth:])].to(tensor.dtype)
            except KeyError:
                continue
    raise ValueError(
        f"{name} has no values: it is on the meta device, and accelerate does not hold it; load the model's weights, "
        "and pass the whole model that accelerate was given"
    )


def remove_hook(module: nn.Module) -> None:
    """accelerate's own function for this would also put the weights back on the devices that they came from."""
    attributes = vars(module)
    if "_old_forward" in attributes:
        del attributes["_old_forward"], attributes["forward"]
    # dispatch_model wraps the methods that move a model, to refuse the move.
    for name in "_hf_hook", "hf_device_map", "to", "cuda", "npu", "xpu", "mlu", "sdaa", "musa", "neuron":
        attributes.pop(name, None)
