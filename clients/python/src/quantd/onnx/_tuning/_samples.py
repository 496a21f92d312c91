"""What the float model's products are given: a sample of rows for each group, and each channel's extremes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._types import Floats
from ._layers import Group, Product, attribute

_MOST_VALUES = 2**28  # In the rows of all groups together, which are kept on disk.
_FEWEST_ROWS = 512


def _patches(product: Product, x: Floats) -> Floats:
    """A view of every patch that a convolution could read, as `[batch, *positions, channels, *kernel]`."""
    kernel = list(product.weight.dims[2:])
    dilations = attribute(product.node, "dilations", [1] * len(kernel))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    pads = attribute(product.node, "pads", [0] * 2 * len(kernel))
    if attribute(product.node, "auto_pad", b"").startswith(b"SAME"):
        pads = [span // 2 for span in spans] * 2
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[: len(kernel)], pads[len(kernel) :], strict=True)])
    windows = sliding_window_view(padded, spans, range(2, x.ndim))  # type: ignore[call-overload]
    patches: Floats = np.moveaxis(windows[(..., *(slice(None, None, each) for each in dilations))], 1, x.ndim - 1)
    return patches


class Samples:
    def __init__(self, groups: Sequence[Group], folder: Path, most_rows: int, batches: int):
        folder.mkdir()
        self._files = {group: folder / str(number) for number, group in enumerate(groups)}
        affordable = _MOST_VALUES // max(sum(group.width for group in groups), 1)
        self._rows_per_batch = math.ceil(min(most_rows, max(affordable, _FEWEST_ROWS)) / batches)
        self._random = np.random.default_rng(0)
        self._extremes: dict[Group, list[Floats]] = defaultdict(list)
        self.work: dict[Group, int] = defaultdict(int)  # The multiplications that each group has done.

    def _pick(self, rows: Floats, leading: int, count: int) -> Floats:
        """`count` of the rows, whose places are the first `leading` axes."""
        total = math.prod(rows.shape[:leading])
        picked = np.sort(self._random.choice(total, min(count, total), replace=False))
        return rows[np.unravel_index(picked, rows.shape[:leading])]

    def add(self, tensors: Mapping[str, Floats]) -> None:
        for group, file in self._files.items():
            for product in group.products:
                x = tensors[product.input]
                places = tensors[product.result].size if group.is_conv else x.size // group.width * product.outputs
                self.work[group] += places * group.width
            with file.open("ab") as rows:
                for product in {each.input: each for each in group.products}.values():
                    x, count = tensors[product.input], math.ceil(self._rows_per_batch / len(group.inputs))
                    if not np.isfinite(x).all():
                        raise ValueError(f"the float model has NaN or infinity in {product.input!r}; check the batches")
                    if x.size and not group.is_conv:
                        x = x.reshape(-1, group.width)
                        self._extremes[group].append(np.stack([x.min(0), x.max(0)]))
                        self._pick(x, 1, count).tofile(rows)
                    elif x.size and group.is_solvable:
                        self._pick(_patches(product, x), x.ndim - 1, count).tofile(rows)

    def rows(self, group: Group) -> Floats:
        """`[rows, group.width]`. There are none if the group is not solvable, or never had an input."""
        return np.fromfile(self._files[group], np.float32).reshape(-1, group.width)

    def extremes(self, group: Group) -> Floats:
        """For a group of matrix products, `[batches, 2, group.width]`: each channel's least and greatest value."""
        return np.stack(self._extremes[group] or [np.zeros((2, group.width), np.float32)])
