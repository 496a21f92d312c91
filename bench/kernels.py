"""The kernels on one thread, beside a plain read or a memcpy of the same floats, and beside their peers."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chart
import library
import ml_dtypes
import numpy as np
import peers
import torch
from library import Array, array_at, checked, mapped
from measure import Call, Goal, Table, best_times, figure, ms, require
from peers import Grouping

SMALL, LARGE = 512, 4096
ROUNDS = 15
SECONDS_EACH = 0.2
LEVEL = 0.953  # At most 5% behind.
GROUPINGS = [
    Grouping("per tensor"),
    Grouping("first axis", 0),
    Grouping("last axis", 1),
    Grouping("blocks of 128", 1, 128),
]
DTYPE_NAMES = {"int8": "int8", "int4": "packed int4", "float8_e4m3fn": "float8"}


@dataclass
class Row:
    name: str
    ours: Callable[[], int | None]
    expected: Array  # From numpy.
    ways: peers.Ways
    limit: str
    most_limits: float
    least_lead: float = LEVEL


def bound(function: str, data: Array, grouping: Grouping, dtype: str = "int8", scale: Array | None = None) -> Any:
    axis, scales = -1 if grouping.axis is None else grouping.axis, None if scale is None else scale.ctypes.data
    case = library.load().bench_case_new(data.ctypes.data, len(data), dtype.encode(), axis, grouping.block_size, scales)
    return functools.partial(getattr(library.load(), f"bench_{function}"), checked(case))


def quantized(x: Array, grouping: Grouping, dtype: str) -> tuple[Array, Array]:
    """The scale and the codes."""
    view, (low, high) = grouping.view(x), peers.CODE_RANGES[dtype]
    scale = np.abs(view).max(grouping.reduced, keepdims=True) / np.float32(high)
    scaled = np.clip(view / scale, low, high)
    if dtype == "float8_e4m3fn":
        return scale, scaled.astype(ml_dtypes.float8_e4m3fn).view(np.int8)
    codes = np.rint(scaled).astype(np.int8).ravel()
    return scale, codes[::2] & 15 | codes[1::2] << 4 if dtype == "int4" else codes


def rows_of(x: Array) -> Iterator[Row]:
    """One at a time, since each holds large arrays. Until the next is made, they stay alive here."""
    for grouping in GROUPINGS:
        ends = np.array([reduce(grouping.view(x), grouping.reduced) for reduce in (np.min, np.max)])
        yield Row(
            f"range, {grouping.name}", bound("range", x, grouping), ends, peers.find_range(x, grouping), "read", 1.3
        )
    for dtype, label in DTYPE_NAMES.items():
        for grouping in GROUPINGS:
            scale, codes = quantized(x, grouping, dtype)
            ours, ways = bound("quantize", x, grouping, dtype, scale), peers.quantize(x, grouping, scale, dtype)
            lead = 2.5 if label == "float8" or grouping.name == "last axis" else LEVEL
            yield Row(f"to {label}, {grouping.name}", ours, codes, ways, "read", 1.3 if dtype == "int8" else 2, lead)
    for work in ("dequantize", "fake-quantize"):
        for grouping in GROUPINGS:
            scale, codes = quantized(x, grouping, "int8")
            codes, floats = (
                mapped(x.shape, np.int8, codes.reshape(x.shape)),
                grouping.view(codes.reshape(x.shape)) * scale,
            )
            if work == "dequantize":
                ours, ways = bound(work, codes, grouping, scale=scale), peers.dequantize(x, codes, grouping, scale)
            else:
                ours, ways = bound("fake_quantize", x, grouping, scale=scale), peers.fake_quantize(x, grouping, scale)
            yield Row(
                f"{work}, {grouping.name}", ours, floats, ways, "memcpy", 1.1, LEVEL if work == "dequantize" else 1.5
            )
    for name, data in (("histogram", x), ("histogram, after a ReLU", mapped(x.shape, np.float32, np.maximum(x, 0)))):
        keys = (data.ravel() + np.float32(0)).view(np.uint32) >> peers.BUCKET_SHIFT
        counts = np.bincount(keys, minlength=peers.BUCKETS).astype(np.uint32)
        yield Row(name, bound("histogram", data, GROUPINGS[0]), counts, peers.histogram(data), "read", 3, 2.5)


def as_array(result: Any) -> Array:
    if isinstance(result, tuple):
        return np.concatenate([as_array(part) for part in result])
    if isinstance(result, torch.Tensor):
        result = (result.int_repr() if result.is_quantized else result).numpy()
    return np.ravel(result)


def check(row: Row) -> None:
    expected = row.expected.ravel()
    if row.name.startswith("range"):
        ends = array_at(row.ours(), 2, np.uintp)
        found = np.concatenate([array_at(int(end), expected.size // 2, np.float32) for end in ends])
    else:
        found = array_at(row.ours(), expected.size, expected.dtype)
    require(np.array_equal(found, expected), f"quantd's {row.name}")
    for name, way in row.ways.items():
        found = as_array(way())
        if row.name.startswith("histogram"):  # Each has bins of its own.
            require(found.sum(dtype=np.float64) == expected.sum(), f"{row.name} by {name}")
        else:  # Multiplying by the inverse of the scale moves a few ties.
            require(np.count_nonzero(found != expected) <= expected.size // 10_000, f"{row.name} by {name}")


def measure_size(side: int, only: str) -> tuple[Table, list[chart.Line]]:
    x = mapped((side, side), np.float32, np.random.default_rng(side).standard_normal((side, side), np.float32))
    twin = mapped(x.shape, np.float32)
    limits: dict[str, Call] = {
        "read": functools.partial(library.load().bench_read, x.ctypes.data, x.nbytes),
        "memcpy": functools.partial(ctypes.memmove, twin.ctypes.data, x.ctypes.data, x.nbytes),
    }
    columns = [
        "Work",
        "ms",
        "Times the limit",
        "Fastest peer",
        "Its time over ours",
        "Usual call",
        "Its time over ours",
    ]
    table, results = Table("", columns), []
    for row in rows_of(x):
        if only not in row.name:
            continue
        check(row)
        calls = {"quantd": row.ours, **limits, **row.ways}
        times = best_times(calls, ROUNDS, SECONDS_EACH)
        usual, fastest, ours = next(iter(row.ways)), min(row.ways, key=times.__getitem__), times["quantd"]
        ratio = ours / times[row.limit]
        table.add(
            row.name,
            ms(ours),
            Goal(ratio, most=row.most_limits) if side == LARGE else figure(ratio),
            fastest,
            Goal(times[fastest] / ours, least=row.least_lead),
            usual,
            figure(times[usual] / ours),
        )
        table.compare(f"{row.name}, {side} x {side}", ours, fastest, times[fastest])
        results.append(chart.Line(row.name, ours, times[fastest], times[usual], times["read"], times["memcpy"]))
    if not results:
        raise SystemExit(f"No kernel row's name holds {only!r}.")
    read, copy = ms(min(line.read for line in results)), ms(min(line.memcpy for line in results))
    table.title = f"{side} x {side} floats, with the scale given in every row that has one.\n"
    table.title += f"A read takes {read} ms and a `memcpy` {copy} ms."
    return table, results


def run(only: str, chart_path: Path) -> list[Table]:
    (large, results), (small, _) = measure_size(LARGE, only), measure_size(SMALL, only)
    chart.draw(
        results, f"{LARGE} x {LARGE} floats, one thread, {library.load().bench_table_name().decode()}", chart_path
    )
    return [large, small]
