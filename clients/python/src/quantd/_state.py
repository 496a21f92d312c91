"""Reduces batches to summaries in this process, and encodes them as a state file for /merge (docs/state-file.md)."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _histogram, _tensors
from ._http import query_text
from ._types import Settings, Tensor


@dataclass(frozen=True)
class Summary:
    """Batches of one calibrator: its entry in the manifest, and its part of each tensor."""

    entry: dict[str, Any]
    parts: dict[str, NDArray[Any]]


def kept_axes(axis: int | Sequence[int] | None, rank: int) -> list[int] | None:
    """The dimensions that `axis` keeps, in the tensor's order, or None if it does not fit `rank`."""
    axes = [] if axis is None else np.atleast_1d(axis).tolist()
    kept = {a % rank for a in axes if isinstance(a, int) and -rank <= a < rank}
    return sorted(kept) if len(kept) == len(axes) else None


def summary_of(
    name: str,
    settings: Settings,
    sizes: Mapping[str, Any],
    low: ArrayLike,
    high: ArrayLike,
    histogram: _histogram.Histogram | None,
) -> Summary:
    """`sizes` are the entry's `batches`, `rank`, `channels`, `count` and `skipped`. `low` and `high` are float32."""
    entry: dict[str, Any] = {
        "name": name,
        "settings": {
            setting: query_text(value) if setting == "dtype" else value  # A dtype may be a numpy or torch object.
            for setting, value in sorted(settings.items())
            if value is not None
        },
        **sizes,
    }
    # Adding zero turns -0 into +0. numpy may return either zero as the extreme of the same values, and a batch that is
    # sent again under its idempotency key must have the same bytes.
    parts: dict[str, NDArray[Any]] = {"min": np.ravel(low) + np.float32(0), "max": np.ravel(high) + np.float32(0)}
    if settings.get("track_amax"):
        entry["amaxs"] = True
        parts["amaxs"] = np.abs(np.maximum(np.maximum(-parts["min"], parts["max"]), np.float32(0)))
    if histogram:
        entry["zeros"] = histogram.zeros
        entry["buckets"], parts["histogram"] = histogram.encode()
    return Summary(entry, parts)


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

    histogram = None
    if settings.get("method") in _histogram.METHODS:
        histogram = _histogram.Histogram()
        histogram.add(x.ravel("K") if finite is None else x[finite])
    channels = [x.shape[a] for a in kept]
    sizes = {"batches": 1, "rank": x.ndim, "channels": channels, "count": count, "skipped": x.size - count}
    return summary_of(name, settings, sizes, low, high, histogram)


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
