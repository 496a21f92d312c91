"""A model's blocks, and a model that has the weights of only one of them in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import accelerate
import torch
from torch import nn

from .._checkpoint import LazyTensor
from .._loading import read_config
from .._planning._layers import lineage
from .._planning._names import patch_experts
from .._planning._source import Source

OUTSIDE = ""  # This stands for a block, and has the layers that lie in none.
_LARGE_EMBEDDING = 1 << 24  # Such a table is never loaded: the rows that a sample needs are read from the checkpoint.


def find_blocks(module: Any, name: str = "", is_listed: bool = False) -> Iterator[str]:
    """The items of the outermost lists of modules."""
    is_list = isinstance(module, nn.ModuleList)
    if is_listed and not is_list:
        yield name
        return
    for child_name, child in module.named_children():
        yield from find_blocks(child, f"{name}.{child_name}".removeprefix("."), is_list)


def block_of(name: str, blocks: set[str]) -> str:
    return next((part for part in lineage(name) if part in blocks), OUTSIDE)


def head_of(model: Any) -> Any:
    head = model.get_output_embeddings()
    return head if isinstance(head, nn.Linear) else None


def _stored(source: Source) -> dict[str, LazyTensor]:
    """The checkpoint's tensors, as the loader would make them, by the names of the parameters that they fill."""
    found: dict[str, LazyTensor] = {}
    for conversion in source.names.conversions(source.tensors):
        if conversion.converter is not None:
            found |= source.names.converted(conversion, source.tensors)
        elif conversion.target is not None:
            found[conversion.target] = source.tensors[next(iter(conversion.sources))]
    ties = source.model.all_tied_weights_keys
    found |= {original: found[tied] for tied, original in ties.items() if tied in found and original not in found}
    return {tied: found[original] for tied, original in ties.items() if original in found} | found


class AbsentWeight(Exception):
    def __str__(self) -> str:
        return "a block's weights are used outside that block"


class BlockModel:
    """It holds the block that was last loaded, and what lies in none, but for the head and large embeddings."""

    def __init__(self, source: Source, device: torch.device, dtype: torch.dtype, trust_remote_code: bool):
        config = read_config(source.folder, trust_remote_code)
        # Buffers are computed while a model is built, and many are not in its checkpoint. So only parameters are empty.
        with accelerate.init_empty_weights(include_buffers=False):
            self.model = type(source.model)._from_config(config, dtype=dtype, experts_implementation="eager")
        patch_experts(self.model)
        self.model.eval()
        self.blocks = set(find_blocks(self.model))
        self._absent: set[int] = set()  # The ids of the parameters that have no values now.
        self._tables: dict[int, LazyTensor] = {}  # The large embeddings, by the ids of their absent parameters.
        self._stored = _stored(source)
        self._device = device
        self._loaded: str | None = None
        self._parameters: dict[str, dict[str, Any]] = {block: {} for block in (OUTSIDE, *self.blocks)}

        head = head_of(self.model)
        for prefix, module in self.model.named_modules():
            for name, empty in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
                own = empty.dtype if not empty.is_floating_point() or empty.dtype == torch.float32 else dtype
                parameter = nn.Parameter(self._stand_in(empty.shape, own), requires_grad=False)
                module._parameters[name.rpartition(".")[2]] = parameter
                self._absent.add(id(parameter))
                if isinstance(module, nn.Embedding) and empty.numel() > _LARGE_EMBEDDING and name in self._stored:
                    self._tables[id(parameter)] = self._stored[name]
                elif module is not head:
                    self._parameters[block_of(name, self.blocks)][name] = parameter
            for name, buffer in module.named_buffers(prefix, recurse=False):
                value = self._stored[name].read() if name in self._stored else buffer
                module._buffers[name.rpartition(".")[2]] = value.to(device, buffer.dtype)
        self._fill(OUTSIDE)

    def _stand_in(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """It takes no memory, and unlike a tensor on the meta device, it tells the model where to put its own."""
        value = torch.nan if dtype.is_floating_point else 0
        return torch.full((), value, dtype=dtype, device=self._device).expand(shape)

    def _fill(self, block: str) -> None:
        for name, parameter in self._parameters[block].items():
            # What a good checkpoint may lack, such as a pooler, feeds no layer that is quantized.
            value = self._stored[name].read() if name in self._stored else torch.zeros(parameter.shape)
            parameter.data = value.to(self._device, parameter.dtype).contiguous()
            self._absent.discard(id(parameter))

    def load(self, block: str | None) -> None:
        """Gives `block` its weights, and takes them from the block that had them."""
        if self._loaded is not None:
            for parameter in self._parameters[self._loaded].values():
                parameter.data = self._stand_in(parameter.shape, parameter.dtype)
                self._absent.add(id(parameter))
        self._loaded = block
        if block is not None:
            self._fill(block)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Makes one of the model's calls to torch, which must not compute with a weight that is absent."""
        if function is nn.functional.embedding and (table := self._tables.get(id(args[1]))):
            return function(args[0].cpu(), table.read(), *args[2:], **kwargs).to(args[1])
        result = function(*args, **kwargs)
        # Asking for a weight's type, shape or device gives no tensor, and does no harm.
        if isinstance(result, torch.Tensor) and any(id(each) in self._absent for each in args):
            raise AbsentWeight
        return result
