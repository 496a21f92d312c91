"""Picks out the values of a tensor that are not padding."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

Mask = str | Callable[..., Any]


def unnest(tensor: torch.Tensor) -> torch.Tensor:
    """A nested tensor's sequences end to end, as a batch of one. Any other tensor is returned as it is."""
    if not tensor.is_nested:
        return tensor
    parts = tensor.detach().unbind()
    ragged = {axis for part in parts for axis, size in enumerate(part.shape) if size != parts[0].shape[axis]}
    if len(ragged) > 1:
        return torch.cat([part.flatten() for part in parts])[None]
    return torch.cat(parts, min(ragged, default=0))[None]


def _fitted(mask: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor | None:
    """`mask` laid out as the leading axes of `tensor`, or None if those are not its tokens."""
    layouts = [mask, mask.T, mask.flatten()] if mask.ndim == 2 else [mask]
    return next((each for each in layouts if each.ndim < tensor.ndim and each.shape == tensor.shape[: each.ndim]), None)


class Padding:
    """Holds the masks of the forward pass that each thread is in."""

    def __init__(self, mask: Mask | None):
        if not (mask is None or isinstance(mask, str) or callable(mask)):
            raise TypeError(
                f"mask is a {type(mask).__name__}; give the name of the model's argument, as in mask='attention_mask', "
                "or a function from the model's arguments to the mask"
            )
        if isinstance(mask, str) and mask.endswith("key_padding_mask"):
            raise ValueError(
                f"{mask} is true at padding, and mask must be true at tokens; give a function that inverts it, as in "
                f"mask=lambda *_, {mask}, **__: ~{mask}"
            )
        self._mask = mask
        self._pass = threading.local()
        self._was_applied = False

    def __deepcopy__(self, _: object) -> Padding:
        """A model that is copied with its hooks on shares this with the original."""
        return self

    def begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(self._mask, str):
            by_name = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
            found = by_name.get(self._mask)
        else:
            found = None if self._mask is None else self._mask(*args, **kwargs)
        masks = found if isinstance(found, Sequence) else [found]
        self._pass.masks = [torch.as_tensor(mask) != 0 for mask in masks if mask is not None]

    def end(self) -> None:
        self._pass.masks = []

    def strip(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tokens of `tensor`, as a batch of one. The rank is kept, so that an `axis` keeps its meaning."""
        if tensor.is_nested:
            self._was_applied = True
            return unnest(tensor)
        fits = [fit for mask in getattr(self._pass, "masks", ()) if (fit := _fitted(mask, tensor)) is not None]
        if not fits:
            return tensor
        self._was_applied = True
        # If several masks fit, there is no telling whose tokens these are, so all that any of them keeps is kept.
        kept = torch.stack([fit for fit in fits if fit.shape == fits[0].shape]).any(0)
        return tensor[kept.to(tensor.device)][(None,) * (kept.ndim - 1)]

    def warnings(self) -> list[str]:
        if self._mask is None or self._was_applied:
            return []
        return [
            f"no padding was left out: mask={self._mask!r} never gave a tensor of the shape [batch, tokens] of a "
            "layer's input; check that the model itself is called with that mask, or leave `mask` out"
        ]
