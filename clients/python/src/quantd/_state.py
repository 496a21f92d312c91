"""Reduces batches to summaries in this process, and encodes them as a state file for /merge (docs/state-file.md)."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _tensors
from ._http import query_text
from ._types import Floats, Settings, Tensor

_HISTOGRAM_METHODS = ("percentile", "entropy", "mse")
_KEY_SHIFT = 15
_KEYS = 1 << (32 - _KEY_SHIFT)
_SIGN = 1 << 31
_CHUNK = 1 << 15  # Elements are counted this many at a time, so that their keys stay in the CPU's cache.


@dataclass(frozen=True)
class Summary:
    """One batch of one calibrator: its entry in the manifest, and its part of each tensor."""

    entry: dict[str, Any]
    parts: dict[str, NDArray[Any]]


def kept_axes(axis: int | Sequence[int] | None, rank: int) -> list[int] | None:
    """The dimensions that `axis` keeps, in the tensor's order, or None if it does not fit `rank`."""
    axes = [] if axis is None else np.atleast_1d(axis).tolist()
    kept = {a % rank for a in axes if isinstance(a, int) and -rank <= a < rank}
    return sorted(kept) if len(kept) == len(axes) else None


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


def _histogram(values: Floats) -> tuple[int, int, NDArray[np.uint8]]:
    """For a vector of finite values, returns the number of zeros, the number of occupied buckets, and their bytes."""
    bits = values.view(np.uint32)
    # 32-bit counters fit the CPU's cache better. np.add.at is quick only if the increment has the counters' type.
    counter = np.uint32 if bits.size < 1 << 32 else np.uint64
    counts = np.zeros(_KEYS, counter)
    room = np.empty(min(bits.size, _CHUNK), np.intp)
    for start in range(0, bits.size, _CHUNK):
        chunk = bits[start : start + _CHUNK]
        keys = room[: chunk.size]
        keys[:] = chunk
        keys >>= _KEY_SHIFT
        np.add.at(counts, keys, counter(1))

    zeros = 0
    for zero in (0, _SIGN):  # Zeros are reported apart, but the loop above counted them with the least subnormals.
        if counts[zero >> _KEY_SHIFT]:
            found = int(np.count_nonzero(bits == zero))
            counts[zero >> _KEY_SHIFT] -= found
            zeros += found
    occupied = np.flatnonzero(counts != 0)
    pairs = np.empty((occupied.size, 2), np.int64)
    pairs[:, 0], pairs[:, 1] = occupied, counts[occupied]
    pairs[1:, 0] -= occupied[:-1]
    return zeros, occupied.size, _varints(pairs.ravel())


def summarize(name: str, batch: Tensor, settings: Settings) -> Summary | None:
    """Reduces `batch` as the daemon would. Returns None if the daemon must get the raw batch, or must refuse it."""
    array = _tensors.to_numpy(batch)
    kept = kept_axes(settings.get("axis"), array.ndim)
    if kept is None or array.size == 0 or settings.get("method") in ("moving_average", "moments", "mean"):
        return None
    with np.errstate(over="ignore"):
        x = array.astype(np.float32, copy=False)

    reduced = tuple(a for a in range(x.ndim) if a not in kept)
    low, high = x.min(reduced), x.max(reduced)
    finite = None
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        # NaN and infinities are reported as skipped. The daemon refuses that unless the calibrator has non_finite=skip.
        finite = np.isfinite(x)
        low, high = x.min(reduced, initial=np.inf, where=finite), x.max(reduced, initial=-np.inf, where=finite)
    count = x.size if finite is None else int(np.count_nonzero(finite))

    entry: dict[str, Any] = {
        "name": name,
        "settings": {
            setting: query_text(value) if setting == "dtype" else value  # A dtype may be a numpy or torch object.
            for setting, value in sorted(settings.items())
            if value is not None
        },
        "batches": 1,
        "rank": x.ndim,
        "channels": [x.shape[a] for a in kept],
        "count": count,
        "skipped": x.size - count,
    }
    # Adding zero turns -0 into +0. numpy may return either zero as the extreme of the same values, and a batch that is
    # sent again under its idempotency key must have the same bytes.
    parts: dict[str, NDArray[Any]] = {"min": np.ravel(low) + np.float32(0), "max": np.ravel(high) + np.float32(0)}
    if settings.get("track_amax"):
        entry["amaxs"] = True
        parts["amaxs"] = np.abs(np.maximum(np.maximum(-parts["min"], parts["max"]), np.float32(0)))
    if settings.get("method") in _HISTOGRAM_METHODS:
        values = x.ravel("K") if finite is None else x[finite]
        entry["zeros"], entry["buckets"], parts["histogram"] = _histogram(values)
    return Summary(entry, parts)


def summarize_all(batches: Mapping[str, Tensor], settings: Settings) -> list[Summary] | None:
    """Returns None if any batch must be sent raw. All of them then are, since only a single call is atomic."""
    summaries = []
    for name, batch in batches.items():
        if (summary := summarize(name, batch, settings)) is None:
            return None
        summaries.append(summary)
    return summaries


def encode(summaries: Iterable[Summary]) -> bytes:
    entries = []
    parts: dict[str, list[NDArray[Any]]] = {}
    for summary in summaries:
        entries.append(summary.entry)
        for name, part in summary.parts.items():
            parts.setdefault(name, []).append(part)
    manifest = json.dumps(entries, separators=(",", ":"), default=lambda value: np.asarray(value).tolist())
    tensors = {name: np.concatenate(pieces) for name, pieces in parts.items()}
    tensors["manifest"] = np.frombuffer(manifest.encode(), np.uint8)
    return b"".join(_tensors.encode(tensors, {"quantd_state": "1"}))
