"""Counts float32 values in the buckets that the daemon uses (docs/state-file.md)."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._types import Floats

METHODS = ("percentile", "entropy", "mse")  # These keep a histogram.

_KEY_SHIFT = 15
_KEYS = 1 << (32 - _KEY_SHIFT)
_SIGN = 1 << 31
_CHUNK = 1 << 16  # Elements are counted this many at a time, so that their keys stay in the CPU's cache.


def _varints(numbers: NDArray[np.int64]) -> NDArray[np.uint8]:
    """`numbers` in unsigned LEB128. Each fills a row of a table of bytes, and the unused cells are then dropped."""
    width = max(1, -(-int(numbers.max(initial=0)).bit_length() // 7))
    table = np.empty((numbers.size, width), np.uint8)
    used = np.ones((numbers.size, width), np.bool_)
    for place in range(width - 1):
        used[:, place + 1] = more = numbers > 127
        table[:, place] = numbers.astype(np.uint8) | more * np.uint8(128)
        numbers = numbers >> 7
    table[:, -1] = numbers
    return np.compress(used.ravel(), table)


class Histogram:
    """It takes 512 KiB, and twice that once it has 2^32 values."""

    def __init__(self) -> None:
        self.count = 0
        self.zeros = 0
        self._counts: NDArray[Any] = np.zeros(_KEYS, np.uint32)  # 32-bit counters fit the CPU's cache better.

    def add(self, values: Floats) -> None:
        """`values` is a vector of finite numbers."""
        bits = values.view(np.uint32)
        self.count += bits.size
        if self.count >= 1 << 32:
            self._counts = self._counts.astype(np.uint64, copy=False)
        one = self._counts.dtype.type(1)  # np.add.at is quick only if the increment has the counters' type.
        room = np.empty(min(bits.size, _CHUNK), np.intp)
        for start in range(0, bits.size, _CHUNK):
            chunk = bits[start : start + _CHUNK]
            np.add.at(self._counts, np.right_shift(chunk, _KEY_SHIFT, out=room[: chunk.size]), one)

        for zero in (0, _SIGN):  # Zeros are reported apart, but the loop above counted them with the least subnormals.
            if self._counts[zero >> _KEY_SHIFT]:
                found = int(np.count_nonzero(bits == zero))
                self._counts[zero >> _KEY_SHIFT] -= found
                self.zeros += found

    def rectified(self) -> Histogram:
        """The histogram of the same values, with 0 in place of each negative one."""
        result, negative = Histogram(), slice(_SIGN >> _KEY_SHIFT, None)
        result.count, result.zeros = self.count, self.zeros + int(self._counts[negative].sum(dtype=np.uint64))
        result._counts = self._counts.copy()
        result._counts[negative] = 0
        return result

    def encode(self) -> tuple[int, NDArray[np.uint8]]:
        """The number of occupied buckets, and their bytes."""
        occupied = np.flatnonzero(self._counts != 0)
        pairs = np.empty((occupied.size, 2), np.int64)
        pairs[:, 0], pairs[:, 1] = occupied, self._counts[occupied]
        pairs[1:, 0] -= occupied[:-1]
        return occupied.size, _varints(pairs.ravel())
