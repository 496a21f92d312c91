"""Summing moments and solving a weight, beside the bare products of the OpenBLAS that quantd is linked with."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from ctypes import c_float, c_void_p
from functools import partial
from pathlib import Path

import numpy as np
from calls import CALIBRATE, gaussian, on_the_last_core
from library import BUILD, Array, load, mapped
from measure import Call, Comparable, Cost, Goal, Table, best_times, figure, ms, require, timed
from support.daemon import npy
from support.moments import correlated_inputs, stored_moments

import clients
from clients import Connection
from weights.clipping import WEIGHT, read_back

SIDE = 4096
ROUNDS = 5
MOST_OVER_SSYRK = 1.3
MOST_OVER_SGEMM = 1.4
SHAPES = [(SIDE, SIDE, ROUNDS), (SIDE, 14336, 2)]  # The outputs, the inputs and the rounds.
TOKENS = 512  # The rows behind a solve's moments. Its time does not depend on them, and that of checking it does.
GROUP = 128
MOMENTS = f"{CALIBRATE}&method=moments"
SOLVE = f"{WEIGHT}?dtype=int4&block_size={GROUP}&method=gptq&calibrator=input"
SUMMING = f"moments: {SIDE} rows of {SIDE}"
UNCACHED = "--weight-cache=0"  # So that every solve factors the moments again.
ROW_MAJOR, AS_IS, TRANSPOSED, LOWER = 101, 111, 112, 122  # CBLAS's constants.


def address(array: Array) -> c_void_p:
    return c_void_p(array.ctypes.data)


def ssyrk(x: Array, sums: Array) -> None:
    """Sets the lower triangle of `sums` to that of X^T X."""
    rows, inputs = x.shape
    operands = c_float(1), address(x), inputs, c_float(0), address(sums), inputs
    load(BUILD).cblas_ssyrk(ROW_MAJOR, LOWER, TRANSPOSED, inputs, rows, *operands)


def sgemm(x: Array, product: Array) -> None:
    """Sets `product` to the square of `x`."""
    side = len(x)
    operands = c_float(1), address(x), side, address(x), side, c_float(0), address(product), side
    load(BUILD).cblas_sgemm(ROW_MAJOR, AS_IS, AS_IS, side, side, side, *operands)


def beside_the_daemon(call: Call) -> Call:
    """A bare product runs on the daemon's core, since two cores may differ in speed."""
    return clients.on_one_core(-1)(call)


def run_moments(only: str) -> Table:
    columns = ["Batch", "quantd, ms", "Sink, ms", "`ssyrk`, ms", "Our time over both"]
    table = Table("`/calibrate?method=moments`, adding to earlier sums, with `--store memory`.", columns)
    if not re.search(only, SUMMING):
        return table
    x, sums = mapped((SIDE, SIDE), np.float32, gaussian(SIDE, SIDE)), mapped((SIDE, SIDE), np.float32)
    with on_the_last_core(clients.quantd(store="memory")) as daemon, on_the_last_core(clients.sink()) as sink:
        post = Connection(daemon.port).poster(MOMENTS, npy(x))
        post()
        reply = post()
        ssyrk(x, sums)
        require(np.allclose(np.tril(stored_moments(daemon, "bench", "input")), 2 * sums, 1e-5, 0.01), SUMMING)
        calls = {
            "quantd": clients.on_one_core(0)(post),
            "sink": clients.on_one_core(0)(Connection(sink).poster(f"/{len(reply)}", npy(x))),
            "ssyrk": beside_the_daemon(partial(ssyrk, x, sums)),
        }
        times = best_times(calls, ROUNDS)
    ratio = Goal(times["quantd"] / (times["sink"] + times["ssyrk"]), most=MOST_OVER_SSYRK)
    table.add(f"{SIDE} rows of {SIDE}", *map(ms, times.values()), ratio)
    return table


def solver_flops(outputs: int, inputs: int) -> float:
    """The factoring, and a triangular product each for the errors and for the report. Nothing else is counted."""
    return inputs**3 / 3 + 2 * outputs * inputs**2


def check_solution(x: Array, weights: Array, restored: Array, reported_db: float) -> None:
    def power(matrix: Array) -> float:
        return float(np.square(x @ matrix.T).sum(dtype=np.float64))

    groups = weights.reshape(-1, GROUP)
    scales = np.abs(groups).max(1, keepdims=True) / 7
    rounded = (np.rint(groups / scales) * scales).reshape(weights.shape)
    noise = power(weights - restored)
    require(abs(10 * np.log10(power(weights) / noise) - reported_db) < 0.05, "the solver's output_sqnr_db")
    require(noise < power(weights - rounded) / 4, "the solver's lead over rounding")


def run_solver(only: str) -> Table:
    columns = ["Outputs x inputs", "Seconds", "Gflop", "`sgemm`, Gflop a second", "Our time over that of the flops"]
    table = Table(f"`method=gptq`, to int4 in groups of {GROUP}, with `--store memory`.", columns)
    square, product = mapped((SIDE, SIDE), np.float32, gaussian(SIDE, SIDE)), mapped((SIDE, SIDE), np.float32)
    for outputs, inputs, rounds in SHAPES:
        if not re.search(only, f"solver: {outputs} x {inputs}"):
            continue
        x, weights = correlated_inputs(TOKENS, inputs), gaussian(outputs, inputs)
        with on_the_last_core(clients.quantd(BUILD, UNCACHED, store="memory")) as daemon:
            connection = Connection(daemon.port)
            connection.call("POST", MOMENTS, npy(x))
            put = connection.poster(SOLVE, npy(weights), "PUT")
            report = json.loads(bytes(put()))["report"]
            check_solution(x, weights, read_back(connection), report["output_sqnr_db"])
            calls = {"quantd": clients.on_one_core(0)(put), "sgemm": beside_the_daemon(partial(sgemm, square, product))}
            times = best_times(calls, rounds)
        require(np.allclose(product[-8:], square[-8:] @ square, atol=0.01), "sgemm's product")
        flops, rate = solver_flops(outputs, inputs), 2 * SIDE**3 / times["sgemm"]
        ratio = Goal(times["quantd"] / (flops / rate), most=MOST_OVER_SGEMM)
        table.add(f"{outputs} x {inputs}", figure(times["quantd"]), figure(flops / 1e9), figure(rate / 1e9), ratio)
    return table


def comparables() -> Iterator[Comparable]:
    @contextlib.contextmanager
    def start(solves: bool, build: Path) -> Iterator[Cost]:
        with clients.quantd(build, UNCACHED, store="memory") as daemon:
            connection, body = Connection(daemon.port), npy(gaussian(SIDE, SIDE))
            post = connection.poster(MOMENTS, body)
            post()
            yield timed(connection.poster(SOLVE, body, "PUT") if solves else post)

    yield Comparable(SUMMING, partial(start, False))
    yield Comparable(f"solver: {SIDE} x {SIDE}", partial(start, True))
