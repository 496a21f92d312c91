"""Turning the export of solved Conv1D layers back into their own layout.

A Conv1D is `[in, out]`, and the solver takes `[out, in]`, with groups along the inputs. Transposed, each group is a
piece of a column, which compressed-tensors describes as a block that is one column wide.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from transformers.modeling_utils import str_to_torch_dtype

from ._checkpoint import Entry, computed
from ._planning._weights import Plan

Change = Callable[[bytes], bytes]


def _transposed(suffix: str, shape: tuple[int, ...], bits: int, tensor: torch.Tensor) -> torch.Tensor:
    """`shape` is that of the matrix which the daemon has."""
    # Only these models need the library here, so others do not wait for its import.
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    if suffix == "_shape":
        return tensor.flip(0)
    if suffix == "_packed" and tensor.is_meta:  # The library cannot pack a tensor that has no values.
        return tensor.new_empty(shape[1], -(-shape[0] * bits // 32))
    if suffix == "_packed":
        return pack_to_int32(unpack_from_int32(tensor, bits, shape).T.contiguous(), bits)
    if suffix == "_zero_point":  # Those of blocks are not packed.
        return unpack_from_int32(tensor, bits, (shape[0], tensor.shape[1]), packed_dim=0).T
    return tensor.T


def _changed(transpose: Callable[[torch.Tensor], torch.Tensor], entry: Entry, data: bytes) -> bytes:
    tensor = transpose(torch.frombuffer(bytearray(data), dtype=str_to_torch_dtype[entry.dtype]).view(entry.shape))
    return b"".join(computed(tensor, lambda: tensor).pieces())


def transpose_entries(plan: Plan, entries: dict[str, Entry]) -> dict[str, Change]:
    """Changes the entries of the transposed weights, and returns what makes each one's bytes of the exported ones."""
    changes: dict[str, Change] = {}
    for weight in filter(lambda weight: weight.is_transposed, plan.quantized):
        for suffix in ("", "_packed", "_scale", "_shape", "_zero_point"):
            if entry := entries.get(name := weight.name + suffix):
                transpose = partial(_transposed, suffix, weight.matrix.shape, weight.scheme.preset.bits)
                entries[name] = computed(transpose(entry.on_meta()), entry.on_meta)
                changes[name] = partial(_changed, transpose, entry)
    return changes


def describe_blocks(plan: Plan, quantization: Mapping[str, Any]) -> None:
    """Changes the exported `quantization_config` to match. A block may be taller than a matrix."""
    if heights := [weight.matrix.shape[-1] for weight in plan.quantized if weight.is_transposed]:
        for group in quantization["config_groups"].values():
            blocks = [plan.scheme.group_size or max(heights), 1]
            group["weights"] |= {"strategy": "block", "group_size": None, "block_structure": blocks}
