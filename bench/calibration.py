"""Percentile calibration of ResNet-18, from the float model to the int8 one: quantd beside ONNX Runtime's own.

Each run is a fresh process. A run of quantd also has a fresh daemon on an SQLite file, whose time and memory count too.
ONNX Runtime holds every activation, so 320 inputs need some 12 GB.

    PYTHONPATH=clients/python/src:examples:tests python bench/calibration.py
"""

from __future__ import annotations

import argparse
import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import samples
from numpy.typing import NDArray
from support.daemon import Daemon, peak_memory

PERCENTILE = 99.999  # ONNX Runtime's default.
IMAGE = (1, 3, 224, 224)
FIRST_UNSEEN = 1_000_000
TOOLS = ("onnxruntime", "quantd")


class Images:
    """Reads one input at a time from a file, as an iterator and as ONNX Runtime's CalibrationDataReader."""

    def __init__(self, path: Path, count: int):
        size = int(np.prod(IMAGE))
        self.batches = (
            {"image": np.fromfile(path, np.float32, size, offset=4 * size * n).reshape(IMAGE)} for n in range(count)
        )

    def get_next(self) -> dict[str, NDArray[np.float32]] | None:
        return next(self.batches, None)


def run_tool(tool: str, folder: Path, count: int) -> None:
    """Runs in the process that is measured, and leaves its peak memory in a file."""
    model, output, images = folder / "float.onnx", folder / f"{tool}.onnx", Images(folder / "images", count)
    if tool == "quantd":
        import quantd.onnx

        quantd.onnx.quantize(
            model, output, images.batches, method="percentile", percentile=PERCENTILE, per_channel=True, check=False
        )
    else:
        from onnxruntime.quantization import CalibrationMethod, quantize_static

        method, extra = CalibrationMethod.Percentile, {"CalibPercentile": PERCENTILE}
        quantize_static(model, output, images, calibrate_method=method, extra_options=extra, per_channel=True)
    (folder / "peak").write_text(str(peak_memory(os.getpid())))


@dataclass
class Cost:
    wall: float
    cpu: float
    memory: int


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(tool: str, folder: Path, count: int) -> Cost:
    cpu, start = children_cpu(), time.perf_counter()
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon(Path(tempfile.mkdtemp(dir=folder)))) if tool == "quantd" else None
        env = {**os.environ, "QUANTD_URL": daemon.url} if daemon else None
        command = [sys.executable, __file__, "--run", tool, str(folder), str(count)]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        wall = time.perf_counter() - start
        if result.returncode:
            sys.exit(f"{tool} ended with {result.returncode}:\n{result.stderr}")
        memory = int((folder / "peak").read_text()) + (daemon.peak_memory() if daemon else 0)
    return Cost(wall, children_cpu() - cpu, memory)


def logits(model: Path, count: int) -> NDArray[Any]:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, int8 sums would saturate.
    runner = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
    batches = samples.image_batches(range(FIRST_UNSEEN, FIRST_UNSEEN + count))
    return np.concatenate([runner.run(None, {"image": batch})[0] for batch in batches])


def agreement(found: NDArray[Any], expected: NDArray[Any]) -> str:
    """How often the class is the same, with its standard error, and the logits' signal-to-noise ratio."""
    same = np.mean(found.argmax(1) == expected.argmax(1))
    error = np.sqrt(same * (1 - same) / len(found))
    sqnr = 10 * np.log10(np.sum(expected**2) / np.sum((found - expected) ** 2))
    return f"{100 * same:.1f} ± {100 * error:.1f}% | {sqnr:.1f} dB"


def compare(folder: Path, counts: list[int], repeats: int, unseen: int) -> None:
    samples.export_resnet18(folder / "float.onnx")
    with (folder / "images").open("wb") as file:
        file.writelines(samples.image(number).tobytes() for number in range(max(counts)))
    expected = logits(folder / "float.onnx", unseen)

    print(f"onnxruntime {onnxruntime.__version__}, {os.cpu_count()} cores, best of {repeats}, {unseen} unseen crops\n")
    print("| Inputs | Calibrator | Wall time | CPU time | Peak memory | Same class | Logits' SQNR |")
    print("| --- " * 7 + "|")
    for count in counts:
        rounds = [{tool: measure(tool, folder, count) for tool in TOOLS} for _ in range(repeats)]
        for tool in TOOLS:
            costs = [costs[tool] for costs in rounds]
            print(
                f"| {count} | {tool} | {min(cost.wall for cost in costs):.1f} s "
                f"| {min(cost.cpu for cost in costs):.1f} s | {min(cost.memory for cost in costs) / 1e6:,.0f} MB "
                f"| {agreement(logits(folder / f'{tool}.onnx', unseen), expected)} |",
                flush=True,
            )
    print(f"\nload average at the end: {os.getloadavg()[0]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--inputs", type=int, nargs="+", default=[32, 320])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--unseen", type=int, default=400, help="crops on which the models are compared")
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        tool, folder, count = arguments.run
        run_tool(tool, Path(folder), int(count))
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), arguments.inputs, arguments.repeats, arguments.unseen)


if __name__ == "__main__":
    main()
