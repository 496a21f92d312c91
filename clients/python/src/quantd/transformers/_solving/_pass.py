"""One pass of the float model over the samples, which gives the moments of one block after another.

Each sample runs the model's own `forward` in a coroutine, which is suspended whenever it is about to enter a block.
The block is then loaded, and all samples go through it. So nothing needs to be known of how the blocks are joined.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import greenlet
import torch

from ..._moments import Moments
from .._compare._predictions import Inputs, moved, with_answer
from .._comparison import Task
from .._errors import summary
from .._loading import load, quietly
from .._planning._source import Source
from ._blocks import OUTSIDE, BlockModel, head_of
from ._layers import Layer
from ._ranges import CacheRanges
from ._samples import sequences_in, shortened
from ._taps import Taps


class _AtHead(Exception):
    """Ends a sample. The head is not quantized, and with a large vocabulary it is much of the work."""


def _stop(*_: Any) -> None:
    raise _AtHead


def _suspend(block: str, *_: Any) -> None:
    greenlet.getcurrent().parent.switch(block)


def _forward(model: Any, inputs: Inputs) -> None:
    with contextlib.suppress(_AtHead):
        model(**inputs | ({"use_cache": False} if model.can_generate() else {}))


@contextlib.contextmanager
def _running() -> Iterator[None]:
    with quietly(), torch.no_grad():
        try:
            yield
        except Exception as error:
            if "QuantizedKVCache" in str(error):
                raise ValueError(
                    f"this model's code fails with a quantized KV cache ({summary(error)}); leave --kv-cache out"
                ) from error
            raise ValueError(
                f"the float model fails on this data ({summary(error)}); give batches of the inputs that its forward "
                "method takes, or fewer or shorter samples"
            ) from error


def _visits(
    model: BlockModel, taps: Taps, samples: Sequence[Inputs], order: Mapping[str, int], after_step: Callable[[int], Any]
) -> Iterator[str]:
    """Runs the samples, and yields each block once they have all left it. `order` ranks the blocks that are known."""
    # For each sample that has not ended: the block that it waits for, and the size of its batch.
    waiting = {
        greenlet.greenlet(partial(_forward, model.model, each)): (OUTSIDE, sequences_in(each)) for each in samples
    }
    try:
        while waiting:
            # A block that the first sample never entered, such as one of a vision tower, comes before those it did.
            block = min((wanted for wanted, _ in waiting.values()), key=lambda wanted: order.get(wanted, -1))
            model.load(None if block == OUTSIDE else block)
            with _running():
                for sample, (wanted, sequences) in list(waiting.items()):
                    while wanted == block:
                        with taps:
                            wanted = sample.switch()
                        after_step(sequences)
                    waiting[sample] = wanted, sequences
            waiting = {sample: state for sample, state in waiting.items() if not sample.dead}
            model.load(None)
            if block != OUTSIDE:
                yield block
    finally:
        for sample in waiting:
            sample.throw()


@dataclass
class Pass:
    source: Source
    layers: Sequence[Layer]
    task: Task
    device: torch.device
    trust_remote_code: bool
    cache: CacheRanges
    why_whole: str | None = None  # Once it has run: why the whole model had to be in memory.
    revisited: set[str] = field(default_factory=set)  # The blocks that got more tokens after their sums were given.

    @property
    def _dtype(self) -> torch.dtype:
        """Most CPUs are several times slower in 16 bits, and float16 may overflow."""
        is_quick = self.device.type != "cpu" and self.source.dtype == torch.bfloat16
        return torch.bfloat16 if is_quick else torch.float32

    def run(
        self, first: Inputs, samples: Sequence[Inputs], blocks: Collection[str]
    ) -> Generator[tuple[str, list[Moments]], None, None]:
        """Yields each of `blocks` with its moments. `first` is a sample that every rank has, so all decide alike."""
        layers = [layer for layer in self.layers if layer.block in blocks]
        taps, finished = self._start(moved(first, self.device, self._dtype), samples, layers) if samples else (None, ())
        left = dict.fromkeys(blocks)

        def take(block: str) -> tuple[str, list[Moments]]:
            del left[block]
            return block, [sums.finish() for sums in taps.sums.pop(block, {}).values()] if taps else []

        for block in finished:
            if block in left:
                yield take(block)
            elif taps and taps.sums.pop(block, None):
                self.revisited.add(block)
            if not left:
                return
        yield from map(take, list(left))

    def _start(self, first: Inputs, samples: Sequence[Inputs], layers: Sequence[Layer]) -> tuple[Taps, Iterator[str]]:
        samples = [moved(each, self.device, self._dtype) for each in samples]
        try:
            model, order = self._try_blocks(first)
        except Exception as error:
            self.why_whole = str(error) if type(error) is _NeedsWhole else summary(error.__cause__ or error)
        else:
            self.cache.watch(model.model)
            taps = Taps(model.model, layers, self.task == "causal_lm", model.call)
            return taps, _visits(model, taps, samples, order, taps.add_caught)
        return self._run_whole(samples, layers), iter(())

    def _try_blocks(self, first: Inputs) -> tuple[BlockModel, dict[str, int]]:
        """Runs a few tokens, before anything is sent, to see whether the model can be run block by block."""
        if self.task == "seq2seq_lm" and not {"labels", "decoder_input_ids"} & first.keys():
            raise _NeedsWhole("the data has no labels, so the model had to write its own answers")
        with quietly():
            model = BlockModel(self.source, self.device, self._dtype, self.trust_remote_code)
        for block in model.blocks:
            model.model.get_submodule(block).register_forward_pre_hook(partial(_suspend, block), prepend=True)
        if head := head_of(model.model):
            head.register_forward_pre_hook(_stop)
        taps = Taps(model.model, self.layers, is_causal=False, call=model.call)
        finite: list[bool] = []
        visited = list(_visits(model, taps, [shortened(first)], {}, lambda _: finite.append(taps.drop_caught())))
        if not all(finite):
            raise _NeedsWhole("it gives NaN with one block in memory")
        if any(visited.count(block) > 1 for block in {layer.block for layer in self.layers}):
            raise _NeedsWhole("it comes back to blocks that it has left")
        return model, {block: visited.index(block) for block in visited}

    def _run_whole(self, samples: Sequence[Inputs], layers: Sequence[Layer]) -> Taps:
        options = {"dtype": self._dtype, "device_map": self.device, "experts_implementation": "eager"}
        try:
            model = load(self.source.folder, trust_remote_code=self.trust_remote_code, **options)
        except Exception as error:
            raise ValueError(
                f"the model must be run whole ({self.why_whole}), and cannot be loaded ({summary(error)}); name a "
                "device with more memory, or quantize without data"
            ) from error
        with _running():
            if self.task == "seq2seq_lm":
                samples = [with_answer(model, each) for each in samples]
            if head := head_of(model):
                head.register_forward_pre_hook(_stop)
            self.cache.watch(model)
            taps = Taps(model, layers, self.task == "causal_lm")
            for sample in samples:
                with taps:
                    _forward(model, sample)
                taps.add_caught(sequences_in(sample))
        return taps


class _NeedsWhole(Exception):
    """Its text says why a model cannot be run block by block."""
