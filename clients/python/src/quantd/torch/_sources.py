"""Remembers which weights a tensor is made from, and leaves the tensor as it is."""

from __future__ import annotations

import torch
from torch.multiprocessing.reductions import StorageWeakRef


def _memory_of(tensor: torch.Tensor) -> object:
    try:
        return StorageWeakRef(tensor.untyped_storage())
    except (RuntimeError, ValueError):  # A sparse tensor, a lazy one and one inside vmap have no storage.
        return tensor._cdata


class Sources:
    """Maps a tensor to the names of weights.

    torch.utils.swap_tensors refuses a tensor that has a weak reference, and a strong one would keep its memory. So a
    tensor is known by its id. A later tensor may get the same id, and is told apart by its storage.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, frozenset[str]]] = {}

    def get(self, tensor: torch.Tensor) -> frozenset[str] | None:
        if (entry := self._entries.get(id(tensor))) is None:
            return None
        (noted, names), memory = entry, _memory_of(tensor)
        return names if type(noted) is type(memory) and noted == memory else None

    def set(self, tensor: torch.Tensor, names: frozenset[str]) -> None:
        self._entries[id(tensor)] = _memory_of(tensor), names

    def forget(self, tensor: torch.Tensor) -> None:
        self._entries.pop(id(tensor), None)
