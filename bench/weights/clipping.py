"""Storing a weight with `method=mse`, beside storing it with `method=max`."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from calls import gaussian, on_the_last_core
from library import Array
from measure import Comparable, Cost, Goal, Table, best_times, ms, require, timed
from support.daemon import npy

import clients
from clients import Connection

SIDE = 4096
ROUNDS = 12
MOST_RATIO = 2.5
WEIGHT = "/sessions/bench/weights/w"
# The name, the parameters, and the length of a group.
FORMATS = [
    ("int8, a scale for each row", "dtype=int8&axis=0", SIDE),
    ("int4, groups of 128", "dtype=int4&block_size=128", 128),
    ("uint4, groups of 128, asymmetric", "dtype=uint4&block_size=128&symmetric=false", 128),
]


def read_back(connection: Connection) -> Array:
    restored: Array = np.load(io.BytesIO(connection.call("GET", f"{WEIGHT}?format=npy")))
    return restored


def group_errors(weights: Array, restored: Array, length: int) -> Array:
    errors: Array = np.square(weights - restored).reshape(-1, length).sum(1, np.float64)
    return errors


def run(only: str) -> Table:
    title = f"Storing {SIDE} x {SIDE} Gaussian floats, with `--store memory`."
    table = Table(title, ["Format", "`max`, ms", "`mse`, ms", "Ratio"])
    weights = gaussian(SIDE, SIDE)
    for name, parameters, length in FORMATS:
        if not re.search(only, f"mse: {name}"):
            continue
        with on_the_last_core(clients.quantd(store="memory")) as daemon, clients.on_one_core(0):
            connection, puts, errors = Connection(daemon.port), {}, {}
            for method in ("max", "mse"):
                puts[method] = connection.poster(f"{WEIGHT}?{parameters}&method={method}", npy(weights), "PUT")
                puts[method]()
                errors[method] = group_errors(weights, read_back(connection), length)
            is_never_worse = np.all(errors["mse"] <= errors["max"])
            require(is_never_worse and errors["mse"].sum() < errors["max"].sum(), f"mse's errors for {name}")
            times = best_times(puts, ROUNDS)
        table.add(name, ms(times["max"]), ms(times["mse"]), Goal(times["mse"] / times["max"], most=MOST_RATIO))
    return table


def comparables() -> Iterator[Comparable]:
    @contextlib.contextmanager
    def start(parameters: str, build: Path) -> Iterator[Cost]:
        with clients.quantd(build, store="memory") as daemon:
            target = f"{WEIGHT}?{parameters}&method=mse"
            yield timed(Connection(daemon.port).poster(target, npy(gaussian(SIDE, SIDE)), "PUT"))

    for name, parameters, _ in FORMATS:
        yield Comparable(f"mse: {name}", partial(start, parameters))
