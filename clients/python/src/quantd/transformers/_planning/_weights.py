"""The tensors of the output, and the plan that says what becomes of each."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from .._checkpoint import LazyTensor, computed
from ._schemes import Recipe, Scheme

EXCLUDED = "excluded"
UNUSED = "not loaded by the model's class"
MISFIT = "an inner size that the group size does not divide"
FUSED_WITH_KEPT = "fused with a matrix that is kept"
NAME_IS_LOST = "a name under which transformers finds no codes"


@dataclass
class Weight:
    """A tensor of the output."""

    name: str
    tensor: LazyTensor
    target: str | None  # The parameter that it fills.
    aliases: tuple[str, ...]  # The names in the float checkpoint of what it was made from.
    is_expert: bool = False  # Whether the loader stacks it with others.
    why_kept: str | None = None
    is_transposed: bool = False  # Whether it is `[in, out]`, and the daemon gets it as `[out, in]`.
    follows_override: bool = False  # Whether it has another's override, because vLLM fuses the two.
    scheme: Scheme = field(init=False)  # Only a weight that is quantized has one.

    @property
    def matrix(self) -> LazyTensor:
        """The tensor as the daemon gets it."""
        return computed(self.tensor.on_meta().T, lambda: self.tensor.read().T) if self.is_transposed else self.tensor

    @property
    def all_names(self) -> set[str]:
        return {self.name, self.target or self.name, *self.aliases}


@dataclass(frozen=True)
class Loading:
    """How transformers will load the output."""

    dtype: torch.dtype  # The one in the config.
    dequantize: bool  # Whether the config tells the loader to turn the codes into floats at once.
    fault: str | None  # What it would get wrong. Such a folder is written only for vLLM.


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    scheme: Scheme  # That of the layers with no override.
    quantized: list[Weight]
    kept: list[Weight]
    ignore: list[str]
    caches: dict[str, str]  # For each attention module whose KV cache is quantized, its name in the output.
    loading: Loading

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(weight.scheme for weight in self.quantized))

    @property
    def scale_dtype(self) -> torch.dtype:
        """The loader casts scales to the model's dtype, so the codes are chosen for scales of that type."""
        return self.loading.dtype if self.loading.dtype.itemsize == 2 else torch.float32
