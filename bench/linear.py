"""/linear's kernel on one thread, from floats to floats, beside ONNX Runtime's and numpy's float32 product."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

import library
import numpy as np
import peers
from library import BUILD, Array, array_at, checked, mapped
from measure import Call, Comparable, Goal, Table, best_times, ms, require, timed
from onnx.helper import make_node

SIDE = 4096
ROUNDS = 15
CASES = [(1, "Gaussian"), (16, "Gaussian"), (256, "Gaussian"), (256, "after a ReLU"), (256, "uniform")]


def exact_product(x: Array, codes: Array, scales: Array) -> Array:
    """Quantizes `x` as ONNX's DynamicQuantizeLinear does, and adds the products in double, where the sums are exact."""
    low, high = min(x.min(), np.float32(0)), max(x.max(), np.float32(0))
    scale = (high - low) / np.float32(255)
    zero = np.rint(-low / scale)
    sums = (np.clip(np.rint(x / scale) + zero, 0, 255) - zero).astype(np.float64) @ codes.T.astype(np.float64)
    product: Array = sums.astype(np.float32) * (scale * scales)
    return product


def some_inputs(rows: int, spread: str) -> Array:
    random = np.random.default_rng(rows)
    x = (random.random if spread == "uniform" else random.standard_normal)((rows, SIDE), np.float32)
    return mapped(x.shape, np.float32, np.maximum(x, 0) if spread == "after a ReLU" else x)


@functools.cache
def weights() -> tuple[Array, Array, Array]:
    """The floats, their codes, and each row's scale."""
    floats = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    scales = np.abs(floats).max(1) / np.float32(127)
    return floats, np.rint(floats / scales[:, None]).astype(np.int8), scales


@functools.cache
def packed_weights(build: Path) -> int:
    _, codes, scales = weights()
    return checked(library.load(build).bench_weights_new(codes.ctypes.data, SIDE, scales.ctypes.data), build)


def product(x: Array, build: Path) -> Callable[[], int]:
    call = functools.partial(library.load(build).bench_linear, packed_weights(build), x.ctypes.data, len(x))
    return lambda: checked(call(), build)


def comparables() -> Iterator[Comparable]:
    def comparable(x: Array, spread: str) -> Comparable:
        name = f"`/linear`, {len(x)} x {SIDE} inputs, {spread}"
        return Comparable(name, lambda build: nullcontext(timed(product(x, build))))

    return (comparable(some_inputs(rows, spread), spread) for rows, spread in CASES)


def run() -> list[Table]:
    floats, codes, scales = weights()
    nodes = [make_node("DynamicQuantizeMatMul", ["x", "w", "s"], ["y"], domain="com.microsoft")]
    constants = {"w": codes.T.copy(), "s": scales}
    has_vnni = "vnni" in Path("/proc/cpuinfo").read_text()
    table = Table(
        f"{SIDE} x {SIDE} int8 weights, on a CPU {'with' if has_vnni else 'without'} VNNI. The scale is derived.",
        ["Rows", "Inputs", "ms", "ORT, ms", "Its time over ours", "Its error", "numpy's float32 product, ms"],
    )
    for rows, spread in CASES:
        x = some_inputs(rows, spread)
        output, expected = mapped(x.shape, np.float32), exact_product(x, codes, scales)
        ours = product(x, BUILD)
        theirs = peers.onnx_call(nodes, x, constants, output)
        require(np.array_equal(array_at(ours(), x.size, np.float32), expected.ravel()), f"quantd's {rows} rows")
        error = np.linalg.norm(theirs() - expected) / np.linalg.norm(expected)
        require(error < 0.2, f"ONNX Runtime's {rows} rows")  # On a CPU without VNNI, its sums saturate.
        calls: dict[str, Call] = {"quantd": ours, "ort": theirs}
        times = best_times(calls, ROUNDS)
        plain = best_times({"numpy": functools.partial(np.matmul, x, floats.T, out=output)}, 3)["numpy"]
        lead = Goal(times["ort"] / times["quantd"], least=1 if has_vnni else 0.7)
        table.add(str(rows), spread, ms(times["quantd"]), ms(times["ort"]), lead, f"{error:.2%}", ms(plain))
        table.compare(f"{rows} x {SIDE} inputs, {spread}", times["quantd"], "ORT", times["ort"])
    return [table]
