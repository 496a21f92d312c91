"""The kernels on one thread, beside a plain read or a memcpy of the same floats, and beside their peers."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import chart
import library
import ml_dtypes
import numpy as np
import peers
import torch
from library import BUILD, Array, array_at, checked, mapped
from measure import Call, Comparable, Goal, Table, best_times, figure, ms, require, timed
from peers import Grouping

SMALL, LARGE = 512, 4096
ROUNDS = 15
SECONDS_EACH = 0.2
LEVEL = 0.953  # A peer's time over ours, when quantd is 5% slower than the peer.
GROUPINGS = [
    Grouping("per tensor"),
    Grouping("first axis", 0),
    Grouping("last axis", 1),
    Grouping("blocks of 128", 1, 128),
]
DTYPE_NAMES = {"int8": "int8", "int4": "packed int4", "float8_e4m3fn": "float8"}


Bound = Callable[[], int | None]  # A function of kernels.h with its arguments. It returns its result's address.


@dataclass
class Row:
    name: str
    ours: Callable[[Path], Bound]  # Takes a build's folder.
    expected: Array  # The result that numpy gives.
    ways: Callable[[], peers.Ways]
    limit: str  # The call that bounds this work: "read" or "memcpy".
    most_limits: float  # The target for our time over the limit's.
    least_lead: float = LEVEL  # The target for the fastest peer's time over ours.


def bound(
    function: str, data: Array, grouping: Grouping, dtype: str = "int8", scale: Array | None = None
) -> Callable[[Path], Bound]:
    def bind(build: Path) -> Bound:
        module = library.load(build)
        axis, scales = -1 if grouping.axis is None else grouping.axis, None if scale is None else scale.ctypes.data
        case = module.bench_case_new(data.ctypes.data, len(data), dtype.encode(), axis, grouping.block_size, scales)
        call = partial(getattr(module, f"bench_{function}"), checked(case, build))
        checked(call(), build)
        return call

    return bind


def gaussian(side: int) -> Array:
    return mapped((side, side), np.float32, np.random.default_rng(side).standard_normal((side, side), np.float32))


def quantized(x: Array, grouping: Grouping, dtype: str) -> tuple[Array, Array]:
    """The scales and the codes of `x`, as numpy computes them."""
    view, (low, high) = grouping.view(x), peers.CODE_RANGES[dtype]
    scale = np.abs(view).max(grouping.reduced, keepdims=True) / np.float32(high)
    scaled = np.clip(view / scale, low, high)
    if dtype == "float8_e4m3fn":
        return scale, scaled.astype(ml_dtypes.float8_e4m3fn).view(np.int8)
    codes = np.rint(scaled).astype(np.int8).ravel()
    return scale, codes[::2] & 15 | codes[1::2] << 4 if dtype == "int4" else codes


def rows_of(x: Array) -> Iterator[Row]:
    """Yields the rows one at a time, since each holds large arrays."""
    for grouping in GROUPINGS:
        ends = np.array([reduce(grouping.view(x), grouping.reduced) for reduce in (np.min, np.max)])
        ways = partial(peers.find_range, x, grouping)
        yield Row(f"range, {grouping.name}", bound("range", x, grouping), ends, ways, "read", 1.3)
    for dtype, label in DTYPE_NAMES.items():
        for grouping in GROUPINGS:
            scale, codes = quantized(x, grouping, dtype)
            ours = bound("quantize", x, grouping, dtype, scale)
            ways = partial(peers.quantize, x, grouping, scale, dtype)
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
                ours = bound(work, codes, grouping, scale=scale)
                ways = partial(peers.dequantize, x, codes, grouping, scale)
            else:
                ours = bound("fake_quantize", x, grouping, scale=scale)
                ways = partial(peers.fake_quantize, x, grouping, scale)
            yield Row(
                f"{work}, {grouping.name}", ours, floats, ways, "memcpy", 1.1, LEVEL if work == "dequantize" else 1.5
            )
    for name, data in (("histogram", x), ("histogram, after a ReLU", mapped(x.shape, np.float32, np.maximum(x, 0)))):
        keys = (data.ravel() + np.float32(0)).view(np.uint32) >> peers.BUCKET_SHIFT
        counts = np.bincount(keys, minlength=peers.BUCKETS).astype(np.uint32)
        yield Row(name, bound("histogram", data, GROUPINGS[0]), counts, partial(peers.histogram, data), "read", 3, 2.5)


def as_array(result: Any) -> Array:
    if isinstance(result, tuple):
        return np.concatenate([as_array(part) for part in result])
    if isinstance(result, torch.Tensor):
        result = (result.int_repr() if result.is_quantized else result).numpy()
    return np.ravel(result)


def check(row: Row, ours: Bound, ways: peers.Ways) -> None:
    expected = row.expected.ravel()
    if row.name.startswith("range"):
        ends = array_at(ours(), 2, np.uintp)
        found = np.concatenate([array_at(int(end), expected.size // 2, np.float32) for end in ends])
    else:
        found = array_at(ours(), expected.size, expected.dtype)
    require(np.array_equal(found, expected), f"quantd's {row.name}")
    for name, way in ways.items():
        found = as_array(way())
        if row.name.startswith("histogram"):  # Each peer has bins of its own, so only the totals can be compared.
            require(found.sum(dtype=np.float64) == expected.sum(), f"{row.name} by {name}")
        else:  # A peer that multiplies by the inverse of the scale rounds a few ties the other way.
            require(np.count_nonzero(found != expected) <= expected.size // 10_000, f"{row.name} by {name}")


def measure_size(side: int, only: str) -> tuple[Table, list[chart.Line]]:
    x = gaussian(side)
    twin = mapped(x.shape, np.float32)
    limits: dict[str, Call] = {
        "read": partial(library.load(BUILD).bench_read, x.ctypes.data, x.nbytes),
        "memcpy": partial(ctypes.memmove, twin.ctypes.data, x.ctypes.data, x.nbytes),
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
        if not re.search(only, row.name):
            continue
        call, ways = row.ours(BUILD), row.ways()
        check(row, call, ways)
        calls = {"quantd": call, **limits, **ways}
        times = best_times(calls, ROUNDS, SECONDS_EACH)
        usual, fastest, ours = next(iter(ways)), min(ways, key=times.__getitem__), times["quantd"]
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
        raise SystemExit(f"No kernel row's name matches {only!r}.")
    read, copy = ms(min(line.read for line in results)), ms(min(line.memcpy for line in results))
    table.title = f"{side} x {side} floats, with the scale given in every row that has one.\n"
    table.title += f"A read takes {read} ms and a `memcpy` {copy} ms."
    return table, results


def run(only: str, chart_path: Path) -> list[Table]:
    (large, results), (small, _) = measure_size(LARGE, only), measure_size(SMALL, only)
    chart.draw(
        results, f"{LARGE} x {LARGE} floats, one thread, {library.load(BUILD).bench_table_name().decode()}", chart_path
    )
    return [large, small]


def comparables() -> Iterator[Comparable]:
    def comparable(row: Row, side: int) -> Comparable:
        return Comparable(f"{row.name}, {side} x {side}", lambda build: nullcontext(timed(row.ours(build))))

    return (comparable(row, side) for side in (LARGE, SMALL) for row in rows_of(gaussian(side)))
