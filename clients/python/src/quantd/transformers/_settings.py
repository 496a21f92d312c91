"""The daemon's settings for each weight, and the calls into which the weights fall."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from ._planning._layers import partners
from ._planning._weights import Plan, Weight


class Settings:
    def __init__(self, plan: Plan):
        self._plan = plan
        self._partners: dict[str, list[Weight]] = defaultdict(list)
        for weight in plan.quantized:
            self._partners[partners(weight.name)].append(weight)

    def split(self, weights: Iterable[Weight]) -> Iterable[list[Weight]]:
        """Each list has the weights for which `query` gives the same."""
        alike: dict[Hashable, list[Weight]] = defaultdict(list)
        for weight in weights:
            alike[weight.scheme, weight.scheme.preset.dtype == "nvfp4" and partners(weight.name)].append(weight)
        return alike.values()

    def is_stored_so(self, weight: Weight, stored: Mapping[str, Any]) -> bool:
        """Whether `stored`, an item of the session's list of weights, has the weight's scheme."""
        wanted = self._scheme(weight)
        axis = wanted.pop("axis")
        return (stored.get("axis") == 0) == (axis == 0) and all(stored.get(key) == wanted[key] for key in wanted)

    def _scheme(self, weight: Weight) -> dict[str, Any]:
        scheme, preset, scale_dtype = weight.scheme, weight.scheme.preset, self._plan.scale_dtype
        # The convention "pytorch" is no more accurate on real models, and its least scale turns tiny weights into 0.
        convention = "onnx" if preset.unit in ("group", "channel") else "compressed_tensors"
        # In float16 that library's global scale overflows for ordinary weights, and its other scales may round to 0.
        if scale_dtype == torch.float16 and preset.unit == "block":
            scale_dtype = torch.float32
        elif scale_dtype == torch.float16:
            convention = "onnx"
        return {
            "dtype": preset.dtype,
            "symmetric": preset.symmetric,
            "axis": "[]" if preset.unit == "tensor" else None if scheme.group_size else 0,
            "block_size": scheme.block_size,
            "convention": convention,
            "scale_dtype": str(scale_dtype).removeprefix("torch."),
            "activations": preset.activations,
        }

    def query(self, weight: Weight) -> dict[str, Any]:
        query = self._scheme(weight) | {"linear": True}
        if weight.scheme.preset.dtype != "nvfp4":
            return query
        # Told the range, the daemon need not hold a weight until its partners have come, in this call or in another.
        ends = [
            abs(float(end)) for each in self._partners[partners(weight.name)] for end in each.tensor.read().aminmax()
        ]
        # Without a range, the daemon names the element that is not finite.
        return query | {"amax": max(ends) if all(map(math.isfinite, ends)) else None}
