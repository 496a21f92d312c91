"""Times the histogram methods' answers over HTTP, beside the 50 ms that each is allowed.

Run: PYTHONPATH=tests python3 bench/thresholds.py
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from support.calibration import Floats, calibrator_path, sample
from support.daemon import Daemon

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


def best_ms(daemon: Daemon, name: str, method: str, dtype: str) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        daemon.get(calibrator_path("bench", name), method=method, dtype=dtype).ok()
        times.append(time.perf_counter() - start)
    return min(times) * 1000


def main() -> int:
    worst = 0.0
    with tempfile.TemporaryDirectory() as directory, Daemon(Path(directory)) as daemon:
        print(f"| ms, best of {ROUNDS} | " + " | ".join(f"{method}, {dtype}" for method, dtype in QUESTIONS) + " |")
        print("| --- " * (len(QUESTIONS) + 1) + "|")
        for name, values in data_sets().items():
            daemon.post("/calibrate", values, session="bench", name=name, method="percentile").ok()
            times = [best_ms(daemon, name, method, dtype) for method, dtype in QUESTIONS]
            print(f"| {name} | " + " | ".join(f"{each:.1f}" for each in times) + " |")
            worst = max(worst, *times)
    print(f"\nThe slowest took {worst / LIMIT_MS:.2f} of the {LIMIT_MS} ms allowed.")
    return int(worst > LIMIT_MS)


if __name__ == "__main__":
    sys.exit(main())
