"""Reduces batches next to the model, to the state file that /merge takes (docs/state-file.md)."""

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
_CHUNK = 1 << 15  # Elements whose keys stay in the cache between being made and being counted.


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
    """Unsigned LEB128: a table with a row for each number, less the cells beyond each number's end."""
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
    """For a vector of finite values: how many are zero, how many buckets the others fill, and those buckets."""
    bits = values.view(np.uint32)
    # Narrow counters stay in the cache, and np.add.at is quick only when it adds their own type.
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
    for zero in (0, _SIGN):  # Each zero was counted with the smallest subnormals of its sign.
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
    """Reduces `batch` as the daemon would. None if only the daemon can: to take the batch, or to say what is wrong."""
    array = _tensors.to_numpy(batch)
    kept = kept_axes(settings.get("axis"), array.ndim)
    if kept is None or array.size == 0 or settings.get("method") == "moving_average":
        return None
    with np.errstate(over="ignore"):
        x = array.astype(np.float32, copy=False)

    reduced = tuple(a for a in range(x.ndim) if a not in kept)
    low, high = x.min(reduced), x.max(reduced)
    finite = None
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        # They are reported as skipped. Whether that is allowed is the stored calibrator's to say.
        finite = np.isfinite(x)
        low, high = x.min(reduced, initial=np.inf, where=finite), x.max(reduced, initial=-np.inf, where=finite)
    count = x.size if finite is None else int(np.count_nonzero(finite))

    entry: dict[str, Any] = {
        "name": name,
        "settings": {
            setting: query_text(value) if setting == "dtype" else value  # It may be numpy's or torch's own.
            for setting, value in sorted(settings.items())
            if value is not None
        },
        "batches": 1,
        "rank": x.ndim,
        "channels": [x.shape[a] for a in kept],
        "count": count,
        "skipped": x.size - count,
    }
    # Adding zero turns -0 into +0: which of the two numpy finds least varies, and a replay must send the same bytes.
    parts: dict[str, NDArray[Any]] = {"min": np.ravel(low) + np.float32(0), "max": np.ravel(high) + np.float32(0)}
    if settings.get("track_amax"):
        entry["amaxs"] = True
        parts["amaxs"] = np.abs(np.maximum(np.maximum(-parts["min"], parts["max"]), np.float32(0)))
    if settings.get("method") in _HISTOGRAM_METHODS:
        values = x.ravel("K") if finite is None else x[finite]
        entry["zeros"], entry["buckets"], parts["histogram"] = _histogram(values)
    return Summary(entry, parts)


def summarize_all(batches: Mapping[str, Tensor], settings: Settings) -> list[Summary] | None:
    """None if any must go raw, since a call is all or nothing."""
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
