"""Second moments that were summed in this process, as a state file of version 2 (docs/state-file.md)."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _tensors
from ._http import Stream
from ._types import Floats, Tensor

MOST_INPUTS = 32768

_BAND_ROWS = 128
# Two float32 sums of the same terms differ with their order. This is relative to the largest that either could be.
_MOST_ASYMMETRY = 1e-4


@dataclass(frozen=True)
class Moments:
    """One calibrator's sums."""

    name: str
    inputs: int
    rows: int
    min: float
    max: float
    bands: Callable[[], Iterator[Floats]]  # The matrix's rows from the top, each band at least up to the diagonal.


def _float32(tensor: Tensor) -> Floats:
    with np.errstate(over="ignore"):
        return _tensors.to_numpy(tensor).astype(np.float32, copy=False)


def _refuse_unfit(name: str, matrix: Any) -> float:
    """Returns the largest number on the diagonal. It works in bands, since a matrix may take gigabytes."""
    diagonal = _float32(matrix.diagonal())
    if (diagonal < 0).any():
        raise ValueError(f"the moments of {name!r} are negative on the diagonal; give the sum of X.T @ X")
    roots = np.sqrt(diagonal)
    for start in range(0, len(matrix), _BAND_ROWS):
        end = start + _BAND_ROWS
        lower, upper = _float32(matrix[start:end, :end]), _float32(matrix[:end, start:end]).T
        if not (np.isfinite(lower).all() and np.isfinite(upper).all()):
            raise ValueError(f"the moments of {name!r} are not finite in float32; look for NaN or overflow in the data")
        if (uneven := np.abs(lower - upper) > _MOST_ASYMMETRY * roots[start:end, None] * roots[:end]).any():
            row, column = np.argwhere(uneven)[0] + (start, 0)
            raise ValueError(
                f"the moments of {name!r} are not symmetric, as at [{row}, {column}]; give the whole of X.T @ X, "
                "summed in float32 or wider"
            )
    return float(diagonal.max())


def from_matrix(name: str, tensor: Tensor, rows: int, low: float | None, high: float | None) -> Moments:
    matrix: Any = _tensors.as_tensor(tensor)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not 0 < len(matrix) <= MOST_INPUTS:
        raise ValueError(
            f"the moments of {name!r} have the shape {list(matrix.shape)}; give a square matrix of 1 to "
            f"{MOST_INPUTS} inputs"
        )
    if not isinstance(rows, int | np.integer) or rows < 1:
        raise ValueError(f"rows is {rows!r}; give the number of rows that were summed, which is at least 1")
    bound = _refuse_unfit(name, matrix) ** 0.5

    def bands() -> Iterator[Floats]:
        for start in range(0, len(matrix), _BAND_ROWS):
            yield _float32(matrix[start : start + _BAND_ROWS, : start + _BAND_ROWS])

    low, high = -bound if low is None else float(low), bound if high is None else float(high)
    return Moments(name, len(matrix), int(rows), low, high, bands)


def _triangle(bands: Iterable[Floats]) -> Iterator[bytes]:
    done = 0
    for band in bands:
        rows = [row[: done + number + 1] for number, row in enumerate(band)]
        yield np.concatenate(rows).astype("<f4", copy=False).tobytes()
        done += len(band)


def encode(moments: Sequence[Moments], empty: Sequence[str] = ()) -> Stream:
    """A state file that is made while it is sent. `empty` names calibrators that are made with no data."""
    entries: list[dict[str, Any]] = [
        {
            "name": each.name,
            "settings": {"method": "moments"},
            "batches": 1,
            "rank": 2,
            "count": each.rows * each.inputs,
            "inputs": each.inputs,
        }
        for each in moments
    ]
    manifest = json.dumps(entries + [{"name": name} for name in empty], separators=(",", ":")).encode()
    # JSON may end in spaces, and these keep the floats that follow aligned.
    manifest += b" " * (-len(manifest) % 4)
    ranges = np.array([[each.min for each in moments], [each.max for each in moments]], "<f4")
    vectors = [("manifest", "U8", len(manifest), 1), ("min", "F32", len(moments), 4), ("max", "F32", len(moments), 4)]
    vectors += [(f"moments.{i}", "F32", each.inputs * (each.inputs + 1) // 2, 4) for i, each in enumerate(moments)]
    header: dict[str, Any] = {"__metadata__": {"quantd_state": "2" if moments else "1"}}
    offset = 0
    for name, dtype, count, itemsize in vectors:
        header[name] = {"dtype": dtype, "shape": [count], "data_offsets": (offset, offset + count * itemsize)}
        offset += count * itemsize
    start = _tensors.encode_header(header)

    def pieces() -> Iterator[bytes]:
        yield start + manifest + ranges.tobytes()
        for each in moments:
            yield from _triangle(each.bands())

    return Stream(len(start) + offset, pieces)
