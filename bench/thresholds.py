"""The histogram methods' answers over HTTP, beside the 50 ms that each is allowed."""

import time

import numpy as np
from measure import Goal, Table
from support.calibration import Floats, calibrator_path, sample
from support.daemon import Daemon

import clients

LIMIT_MS = 50
ROUNDS = 9
QUESTIONS = [
    ("max", "int8"),  # The cost of the call itself.
    ("percentile", "int8"),
    ("entropy", "int8"),
    ("entropy", "int11"),  # The most levels that still share bins.
    ("mse", "int8"),
    ("mse", "int2"),
    ("mse", "float8_e5m2"),
]


def data_sets() -> dict[str, Floats]:
    middles = (np.arange(1 << 17, dtype=np.uint32) << 15 | 1 << 14).view(np.float32)
    every_bucket = middles[np.isfinite(middles)]
    # Nothing is clipped but the one outlier, so no candidate is dropped early by the values near it.
    beneath = np.tile(every_bucket[np.abs(every_bucket) < 1], 8)
    return {
        "Gaussian": sample("gaussian", 0),
        "Student-t(3)": sample("student", 0),
        "every bucket": every_bucket,
        "dense, with an outlier": np.append(beneath, np.float32(8)),
    }


def best_ms(daemon: Daemon, name: str, values: Floats, method: str, dtype: str) -> float:
    """Each time after a new batch, so that no earlier answer can be reused."""
    times = []
    for _ in range(ROUNDS):
        daemon.post("/calibrate", values, session="bench", name=name, method="percentile").ok()
        start = time.perf_counter()
        daemon.get(calibrator_path("bench", name), method=method, dtype=dtype).ok()
        times.append(time.perf_counter() - start)
    return min(times) * 1000


def run() -> list[Table]:
    table = Table("In ms.", ["Data", *(f"{method}, {dtype}" for method, dtype in QUESTIONS), "The slowest"])
    with clients.quantd(store="memory") as daemon:
        for name, values in data_sets().items():
            times = [best_ms(daemon, name, values, method, dtype) for method, dtype in QUESTIONS]
            table.add(name, *map(Goal, times), Goal(max(times), most=LIMIT_MS))
    return [table]
