"""The histogram methods written out plainly in numpy, data to try them on, and state files made by hand."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, int], Doubles]] = {
    "gaussian": lambda rng, size: rng.standard_normal(size),
    "relu": lambda rng, size: np.maximum(rng.standard_normal(size), 0),
    "laplace": lambda rng, size: rng.laplace(size=size),
    "student": lambda rng, size: rng.standard_t(3, size),
}


def sample(distribution: str, seed: int, size: int = 1 << 20) -> Floats:
    return DISTRIBUTIONS[distribution](np.random.default_rng(seed), size).astype(np.float32)


def calibrator_path(session: str, name: str = "input") -> str:
    return f"/sessions/{session}/calibrators/{quote(name, safe='')}"


def buckets(x: Floats) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    """The occupied buckets and their counts. A bucket's key is the top 17 bits of the nonzero floats in it."""
    keys, counts = np.unique(x[x != 0].view(np.uint32) >> 15, return_counts=True)
    return keys, counts


def varints(numbers: Iterable[int]) -> bytes:
    out = bytearray()
    for number in map(int, numbers):
        while number > 127:
            out.append(number & 127 | 128)
            number >>= 7
        out.append(number)
    return bytes(out)


def histogram_bytes(x: Floats) -> bytes:
    keys, counts = buckets(x)
    return varints(np.column_stack([np.diff(keys, prepend=0), counts]).ravel())


def state_file(entries: Any, version: str = "1", **parts: Any) -> bytes:
    """A state file of these tensors. Bytes become a uint8 tensor, a list becomes float32, and None is left out."""
    parts = {"manifest": json.dumps(entries).encode(), **parts}
    tensors = {name: _as_array(part) for name, part in parts.items() if part is not None}
    return safetensors.numpy.save(tensors, metadata={"quantd_state": version})


def _as_array(part: Any) -> NDArray[Any]:
    if isinstance(part, bytes):
        return np.frombuffer(part, np.uint8)
    return part if isinstance(part, np.ndarray) else np.array(part, np.float32)


def reduced(x: Floats, settings: Mapping[str, Any], name: str = "input") -> bytes:
    """One per-tensor batch as a state file with a histogram."""
    entry = {"name": name, "settings": settings, "batches": 1, "rank": x.ndim, "count": x.size}
    entry |= {"zeros": int((x == 0).sum()), "buckets": len(buckets(x)[0])}
    return state_file([entry], min=[x.min(initial=np.inf)], max=[x.max(initial=-np.inf)], histogram=histogram_bytes(x))


def fake_symmetric(x: Floats, threshold: float, bits: int = 8) -> Floats:
    high = 2 ** (bits - 1) - 1
    scale = np.float32(threshold) / np.float32(high)
    rounded: Floats = np.clip(np.rint(x / scale), -high - 1, high) * scale + np.float32(0)  # No integer code is -0.
    return rounded


def squared_error(x: Floats, threshold: float, bits: int = 8) -> float:
    return float(np.sum((fake_symmetric(x, threshold, bits).astype(np.float64) - x) ** 2))


def mse_by_definition(x: Floats, fake: Callable[[Floats, float], Floats]) -> float:
    keys, counts = buckets(x)
    middles = np.clip((keys << 15 | 1 << 14).view(np.float32), x.min(), x.max())
    bits = int(np.abs(x).max().view(np.uint32)) - (np.arange(768) << 17)
    candidates = bits[bits > 0].astype(np.uint32).view(np.float32)
    costs = [np.sum(counts * (fake(middles, t).astype(np.float64) - middles) ** 2) for t in candidates]
    return float(candidates[np.argmin(costs)])


def _least_divergence(bins: Doubles, levels: int, *, most_clipped: float) -> int:
    best, least = len(bins), np.inf
    for kept in range(128, len(bins) + 1):
        tail = bins[kept:].sum()
        if bins[kept - 1] == 0 or tail > most_clipped * bins.sum():
            continue
        (occupied,) = np.nonzero(bins[:kept])
        level = occupied * levels // kept
        p = bins[occupied]
        q = np.bincount(level, p)[level] / np.bincount(level)[level]
        p[-1] += tail
        p, q = p / p.sum(), q / q.sum()
        cost = np.sum(p * np.log(p / q))
        if cost <= least + 1e-13:
            best, least = kept, cost
    return best


def entropy_by_definition(x: Floats, levels: int) -> float:
    keys, counts = buckets(np.abs(x))
    largest = float(np.abs(x).max())
    bins = np.zeros(2048)
    lows = (keys << 15).view(np.float32).astype(np.float64) * 2048 / largest
    highs = np.minimum(((keys + 1) << 15).view(np.float32).astype(np.float64) * 2048 / largest, 2048)
    for low, high, count in zip(lows.tolist(), highs.tolist(), counts.tolist(), strict=True):
        if low == high:
            bins[-1] += count
        for index in range(int(low), int(np.ceil(high))):
            bins[index] += count * (min(high, index + 1) - max(low, index)) / (high - low)
    bins[0] = bins[1]
    return largest * _least_divergence(bins, levels, most_clipped=0.5) / 2048


def _equal_bins(x: Floats) -> tuple[Doubles, Doubles]:
    counts, edges = np.histogram(np.abs(x), 2048, (0, float(np.abs(x).max())))
    return counts.astype(np.float64), edges.astype(np.float64)


def entropy_upstream(x: Floats, levels: int = 128) -> float:
    """pytorch_quantization's method on one batch: exact counts in 2048 equal bins, and any share clipped."""
    bins, edges = _equal_bins(x)
    bins[0] = bins[1]
    return float(edges[_least_divergence(bins, levels, most_clipped=1)])


def mse_upstream(x: Floats, bits: int = 8) -> float:
    """pytorch_quantization's method on one batch: it tries the centres of those bins, from the 128th."""
    counts, edges = _equal_bins(x)
    centres = ((edges[1:] + edges[:-1]) / 2).astype(np.float32)
    costs = [np.sum(counts * (fake_symmetric(centres, t, bits) - centres) ** 2) for t in centres[128:]]
    return float(centres[128 + np.argmin(costs)])
