"""/linear's kernels on one thread, from floats to floats, beside ONNX Runtime's and numpy's float32 product."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import library
import numpy as np
import peers
from library import BUILD, Array, array_at, checked, mapped
from measure import Call, Comparable, Goal, Table, best_times, ms, require, timed
from onnx.helper import make_node

SIDE = 4096
ROUNDS = 15
CASES = [(1, "Gaussian"), (16, "Gaussian"), (256, "Gaussian"), (256, "after a ReLU"), (256, "uniform")]
LEVEL = 0.953  # A peer's time over ours, when quantd is 5% slower than the peer.
GROUP = 128
GROUPED_ROWS = (1, 16, 256)
ACCURACY_LEVELS = {"per_block": 4, "float": 0}  # MatMulNBits' counterpart of each mode.
TENFOLD_FROM = (1, 16, 100)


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


@functools.cache
def grouped_weights() -> tuple[Array, Array]:
    """The int4 codes of the same floats, as [out, groups, GROUP], and each group's scale."""
    groups = weights()[0].reshape(SIDE, -1, GROUP)
    scales = np.abs(groups).max(2) / np.float32(7)
    return np.rint(groups / scales[..., None]).astype(np.int8), scales


@functools.cache
def packed_groups(build: Path) -> int:
    codes, scales = grouped_weights()
    return checked(library.load(build).bench_groups_new(codes.ctypes.data, SIDE, GROUP, scales.ctypes.data), build)


def grouped_product(x: Array, mode: str, build: Path) -> Callable[[], int]:
    function = library.load(build).bench_grouped_linear
    call = functools.partial(function, packed_groups(build), x.ctypes.data, len(x), mode == "per_block")
    return lambda: checked(call(), build)


def per_block_product(x: Array) -> Array:
    """The sums of a group are below 2 ** 24, so they are exact in float32."""
    codes, scales = grouped_weights()
    total = np.zeros(x.shape, np.float32)
    for group, part in enumerate(np.split(x, SIDE // GROUP, axis=1)):
        scale = np.abs(part).max(1, keepdims=True) / np.float32(127)
        total += (np.rint(part / scale) @ codes[:, group].T.astype(np.float32)) * (scale * scales[:, group])
    return total


@functools.cache
def dequantized() -> Array:
    codes, scales = grouped_weights()
    return np.reshape(codes * scales[..., None], (SIDE, SIDE))


def distance(found: Array, expected: Array) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def checked_grouped_product(x: Array, mode: str) -> Callable[[], int]:
    ours = grouped_product(x, mode, BUILD)
    found = array_at(ours(), x.size, np.float32).reshape(x.shape)
    if mode == "per_block":
        require(np.array_equal(found, per_block_product(x)), f"quantd's {len(x)} rows, per_block")
    else:
        require(distance(found, x @ dequantized().T) < 1e-5, f"quantd's {len(x)} rows, float")
    return ours


def matmul_nbits(x: Array, level: int) -> Callable[[], Array]:
    codes, scales = grouped_weights()
    raised = (codes + 8).view(np.uint8)
    settings: dict[str, Any] = {"K": SIDE, "N": SIDE, "bits": 4, "block_size": GROUP, "accuracy_level": level}
    node = make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **settings)
    constants = {"w": raised[..., ::2] | raised[..., 1::2] << 4, "s": scales.ravel()}
    return peers.onnx_call([node], x, constants, mapped(x.shape, np.float32))


def comparables() -> Iterator[Comparable]:
    def comparable(x: Array, spread: str) -> Comparable:
        name = f"`/linear`, {len(x)} x {SIDE} inputs, {spread}"
        return Comparable(name, lambda build: nullcontext(timed(product(x, build))))

    def in_groups(x: Array, mode: str) -> Comparable:
        name = f"`/linear`, {len(x)} x {SIDE} inputs, int4, `{mode}`"
        return Comparable(name, lambda build: nullcontext(timed(grouped_product(x, mode, build))))

    yield from (comparable(some_inputs(rows, spread), spread) for rows, spread in CASES)
    yield from (in_groups(some_inputs(rows, "Gaussian"), mode) for mode in ACCURACY_LEVELS for rows in GROUPED_ROWS)


def int8_table() -> Table:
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
        error = distance(theirs(), expected)
        require(error < 0.2, f"ONNX Runtime's {rows} rows")  # On a CPU without VNNI, its sums saturate.
        calls: dict[str, Call] = {"quantd": ours, "ort": theirs}
        times = best_times(calls, ROUNDS)
        plain = best_times({"numpy": functools.partial(np.matmul, x, floats.T, out=output)}, 3)["numpy"]
        without_vnni = LEVEL if rows == 256 and spread != "uniform" else 0.7
        lead = Goal(times["ort"] / times["quantd"], least=1 if has_vnni else without_vnni)
        table.add(str(rows), spread, ms(times["quantd"]), ms(times["ort"]), lead, f"{error:.2%}", ms(plain))
        table.compare(f"{rows} x {SIDE} inputs, {spread}", times["quantd"], "ORT", times["ort"])
    return table


def grouped_table() -> Table:
    table = Table(
        f"{SIDE} x {SIDE} int4 weights in groups of {GROUP}, and Gaussian inputs.",
        ["`activations`", "Rows", "ms", "ORT's `accuracy_level`", "ORT, ms", "Its time over ours"],
    )
    for mode, level in ACCURACY_LEVELS.items():
        for rows in GROUPED_ROWS:
            x = some_inputs(rows, "Gaussian")
            theirs = matmul_nbits(x, level)
            expected = per_block_product(x) if mode == "per_block" else x @ dequantized().T
            # Where it quantizes the input, it may round a few ties the other way.
            require(distance(theirs(), expected) < 1e-3, f"ONNX Runtime's {rows} rows at accuracy_level={level}")
            calls: dict[str, Call] = {"quantd": checked_grouped_product(x, mode), "ort": theirs}
            times = best_times(calls, ROUNDS)
            lead = Goal(times["ort"] / times["quantd"], least=1)
            table.add(f"`{mode}`", str(rows), ms(times["quantd"]), str(level), ms(times["ort"]), lead)
            table.compare(f"{rows} x {SIDE} inputs, int4, `{mode}`", times["quantd"], "ORT", times["ort"])
    return table


def growth_table() -> Table:
    table = Table(
        "The same weights, with ten times the rows.",
        ["`activations`", "Rows", "ms", "With ten times the rows, ms", "Ratio"],
    )
    for mode in ACCURACY_LEVELS:
        for rows in TENFOLD_FROM:
            inputs = {"few": some_inputs(rows, "Gaussian"), "many": some_inputs(10 * rows, "Gaussian")}
            times = best_times({name: checked_grouped_product(x, mode) for name, x in inputs.items()}, ROUNDS, 1)
            ratio = Goal(times["many"] / times["few"], most=12)
            table.add(f"`{mode}`", str(rows), ms(times["few"]), ms(times["many"]), ratio)
    return table


def run() -> list[Table]:
    return [int8_table(), grouped_table(), growth_table()]
