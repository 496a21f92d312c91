"""Turns batches, as loaders yield them, into the arrays that a model takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _tensors

Feed = dict[str, NDArray[Any]]

_BATCHES_TO_CUT, _MOST_ROWS_TO_CUT = 16, 8


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or _tensors.is_torch(value)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None  # A dimension of any size is given by name. None if the rank is unknown.
    required: bool

    @property
    def rows(self) -> int:
        """The batch size, if the model fixes it, or else 0."""
        return self.shape[0] if self.shape and isinstance(self.shape[0], int) else 0

    def has_rank_of(self, value: object) -> bool:
        return _is_array(value) and (self.shape is None or len(self.shape) == getattr(value, "ndim", None))

    def convert(self, tensor: Any) -> NDArray[Any]:
        """A copy of `tensor` in this input's dtype. Inputs are calibrated too, and a loader may reuse its buffer."""
        if _tensors.is_torch(tensor):
            tensor = _tensors.to_numpy(tensor) if tensor.is_floating_point() else tensor.numpy(force=True)
        array = np.asarray(tensor)
        # uint8 data for a float input is most likely unscaled pixels, which would give useless ranges.
        is_raw = array.dtype == np.uint8 and self.dtype.kind == "f"
        if is_raw or not np.can_cast(array.dtype, self.dtype, "same_kind"):
            raise TypeError(f"input {self.name!r} takes {self.dtype}, not {array.dtype}; prepare it as for inference")
        return array.astype(self.dtype)

    def check(self, array: NDArray[Any]) -> None:
        if self.shape is None:
            return
        if array.ndim != len(self.shape):
            cure = "; give it a batch axis, as x[None] does" if array.ndim + 1 == len(self.shape) else ""
        elif wrong := [i for i, size in enumerate(self.shape) if isinstance(size, int) and size != array.shape[i]]:
            cure = f"; give batches of a multiple of {self.rows}, as drop_last=True does" if wrong == [0] else ""
        else:
            return
        raise ValueError(f"input {self.name!r} takes {list(self.shape)}, not {list(array.shape)}{cure}")


class Inputs:
    """All the inputs of one model."""

    def __init__(self, inputs: Sequence[Input]):
        self._all = inputs
        self._required = [each for each in inputs if each.required]

    def _by_name(self, batch: Any) -> Mapping[str, Any]:
        if isinstance(batch, Mapping):
            return batch
        if not isinstance(batch, list | tuple) or not batch:
            batch = [batch]
        elif isinstance(batch[0], Mapping):
            return batch[0]
        elif len(self._required) == 1 and not self._required[0].has_rank_of(batch[0]):
            batch = [batch]  # The list is the model's only input, and its items are that input's rows.
        return {each.name: tensor for each, tensor in zip(self._required, batch, strict=False)}

    def feed(self, batch: Any) -> Feed:
        """The model's inputs from `batch`, in the model's dtypes. Other items, such as labels, are left out."""
        given = self._by_name(batch)
        if missing := [each.name for each in self._required if each.name not in given]:
            raise ValueError(
                f"a batch lacks {', '.join(missing)}; give each batch as a mapping or a tuple of the model's inputs, "
                f"which are {', '.join(each.name for each in self._required)}"
            )
        return {each.name: each.convert(given[each.name]) for each in self._all if each.name in given}

    def check(self, feed: Feed) -> None:
        for each in self._required:
            each.check(feed[each.name])

    def split(self, feed: Feed) -> Iterator[Feed]:
        """Cuts `feed` to the batch size that the model fixes, if it holds several such batches."""
        sizes = {(each.rows, feed[each.name].shape[:1]) for each in self._required}
        if len(sizes) == 1 and all(each.has_rank_of(feed[each.name]) for each in self._required):
            ((rows, given),) = sizes
            if rows and given[0] > rows and given[0] % rows == 0:
                for start in range(0, given[0], rows):
                    yield feed | {each.name: feed[each.name][start : start + rows] for each in self._required}
                return
        yield feed

    def cut(self, samples: Mapping[str, NDArray[Any]]) -> list[Feed]:
        """Makes small batches of the samples along the arrays' first axis, or else of the batches along it.

        An array that has just the fixed shape of its input, such as a mask for all samples, goes into every batch.
        """
        if len(self._required) == 1 and self._required[0].name not in samples:
            lone = self._required[0].name
            # numpy.savez gives these names to arrays that have none. Of arrays with other names, some may be labels.
            if len(samples) > 1 and not all(name.startswith("arr_") for name in samples):
                raise ValueError(f"none of the arrays {', '.join(samples)} has the input's name; name one {lone!r}")
            return [feed for array in samples.values() for feed in self.cut({lone: array})]
        given = self.feed(samples)
        varying = [each for each in self._required if given[each.name].shape != each.shape]
        if len({given[each.name].shape[:1] for each in varying}) > 1:
            sizes = ", ".join(f"{each.name} has the shape {list(given[each.name].shape)}" for each in varying)
            raise ValueError(f"the inputs have different numbers of samples: {sizes}; give as many of each")
        if not varying or not given[varying[0].name].ndim:
            return [given]
        first, count = varying[0], len(given[varying[0].name])
        if not first.has_rank_of(given[first.name]):
            return [given | {each.name: given[each.name][at] for each in varying} for at in range(count)]
        rows = first.rows or min(max(count // _BATCHES_TO_CUT, 1), _MOST_ROWS_TO_CUT)
        starts = range(0, count, rows)
        return [given | {each.name: given[each.name][at : at + rows] for each in varying} for at in starts]

    def batches(self, data: Any) -> Iterable[Any]:
        """The batches in `data`. One array of samples is cut into batches, and any other iterable is left as it is."""
        if isinstance(data, Mapping):
            raise TypeError("`batches` is one batch; put it in a list")
        if len(self._required) == 1 and (lone := self._required[0]).shape and lone.has_rank_of(data):
            rows = lone.rows or 1
            return [data[start : start + rows] for start in range(0, len(data), rows)]
        batches: Iterable[Any] = data
        return batches
