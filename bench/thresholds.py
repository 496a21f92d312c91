"""How long each histogram method takes to answer over HTTP. The target is 50 ms."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from measure import Comparable, Cost, Goal, Table
from support.calibration import Floats, calibrator_path, sample
from support.daemon import Daemon

import clients

LIMIT_MS = 50
ROUNDS = 9
QUESTIONS = [
    ("max", "int8"),  # This method does no search, so it shows the cost of the call itself.
    ("percentile", "int8"),
    ("entropy", "int8"),
    ("entropy", "int11"),  # The widest dtype with fewer positive codes than the 2,048 bins of the search.
    ("mse", "int8"),
    ("mse", "int2"),
    ("mse", "float8_e5m2"),
]


def data_sets() -> dict[str, Floats]:
    middles = (np.arange(1 << 17, dtype=np.uint32) << 15 | 1 << 14).view(np.float32)
    every_bucket = middles[np.isfinite(middles)]
    # A search drops a candidate threshold early if it clips too much. Here those from 1 to 8 clip only the outlier.
    beneath = np.tile(every_bucket[np.abs(every_bucket) < 1], 8)
    return {
        "Gaussian": sample("gaussian", 0),
        "Student-t(3)": sample("student", 0),
        "every bucket": every_bucket,
        "dense, with an outlier": np.append(beneath, np.float32(8)),
    }


def search_ms(daemon: Daemon, name: str, values: Floats, method: str, dtype: str) -> float:
    """Sends a new batch before the timed call, so that the daemon cannot answer from its cache of thresholds."""
    daemon.post("/calibrate", values, session="bench", name=name, method="percentile").ok()
    start = time.perf_counter()
    daemon.get(calibrator_path("bench", name), method=method, dtype=dtype).ok()
    return (time.perf_counter() - start) * 1000


def comparables() -> Iterator[Comparable]:
    @contextlib.contextmanager
    def start(name: str, values: Floats, method: str, dtype: str, build: Path) -> Iterator[Cost]:
        with clients.quantd(build, store="memory") as daemon:
            yield lambda: search_ms(daemon, name, values, method, dtype)

    for name, values in data_sets().items():
        for method, dtype in QUESTIONS:
            yield Comparable(f"threshold of {name}: {method}, {dtype}", partial(start, name, values, method, dtype))


def run() -> list[Table]:
    table = Table("In ms.", ["Data", *(f"{method}, {dtype}" for method, dtype in QUESTIONS), "The slowest"])
    with clients.quantd(store="memory") as daemon:
        for name, values in data_sets().items():
            times = [min(search_ms(daemon, name, values, *question) for _ in range(ROUNDS)) for question in QUESTIONS]
            table.add(name, *map(Goal, times), Goal(max(times), most=LIMIT_MS))
    return [table]
