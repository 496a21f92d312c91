"""Percentile calibration of ResNet-18, from the float model to the int8 one: quantd beside ONNX Runtime's own.

Each run is a fresh process on one core. A run of quantd also has a fresh daemon on that core, with an SQLite file,
whose time and memory count too. ONNX Runtime holds every activation, so 320 inputs need some 12 GB.

    make bench-models BENCH=calibration
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime
import samples
from measure import Goal, Table, require
from numpy.typing import NDArray
from support.daemon import Daemon, peak_memory

PERCENTILE = 99.999  # ONNX Runtime's default.
IMAGE = (1, 3, 224, 224)
FIRST_UNSEEN = 1_000_000
MOST_DECIBELS_LOST = 0.5
TOOLS = ("onnxruntime", "quantd")


class Images:
    """Reads one input at a time from a file, as an iterator and as ONNX Runtime's CalibrationDataReader."""

    def __init__(self, path: Path, count: int):
        self.batches = self._read(path, count)
        self.seconds = 0.0  # From the first input until one more was asked for than there are.

    def _read(self, path: Path, count: int) -> Iterator[dict[str, NDArray[np.float32]]]:
        size, start = int(np.prod(IMAGE)), time.perf_counter()
        for number in range(count):
            yield {"image": np.fromfile(path, np.float32, size, offset=4 * size * number).reshape(IMAGE)}
        self.seconds = time.perf_counter() - start

    def get_next(self) -> dict[str, NDArray[np.float32]] | None:
        return next(self.batches, None)


def one_thread(make: Any = onnxruntime.SessionOptions) -> Any:
    options = make()
    options.intra_op_num_threads = 1
    return options


def run_tool(tool: str, folder: Path, count: int) -> None:
    """Runs in the process that is measured, and leaves in a file what only it can tell."""
    model, output, images = folder / "float.onnx", folder / f"{tool}.onnx", Images(folder / "images", count)
    if tool == "quantd":
        import quantd.onnx

        quantd.onnx.quantize(
            model, output, images.batches, percentile=PERCENTILE, per_channel=True, check=False, threads=1
        )
    else:
        from onnxruntime.quantization import CalibrationMethod, quantize_static

        method, extra = CalibrationMethod.Percentile, {"CalibPercentile": PERCENTILE}
        with mock.patch.object(onnxruntime, "SessionOptions", one_thread):  # It has no option for that.
            quantize_static(model, output, images, calibrate_method=method, extra_options=extra, per_channel=True)
    (folder / "figures").write_text(f"{peak_memory(os.getpid())} {images.seconds}")


@dataclass
class Cost:
    wall: float
    cpu: float
    memory: float
    reading: float  # The wall time without imports, loading the model and writing it, which would hide any growth.


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cost_of(tool: str, folder: Path, count: int) -> Cost:
    cpu, start = children_cpu(), time.perf_counter()
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon(Path(tempfile.mkdtemp(dir=folder)))) if tool == "quantd" else None
        env = {**os.environ, "QUANTD_URL": daemon.url} if daemon else None
        command = [sys.executable, __file__, "--run", tool, str(folder), str(count)]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        wall = time.perf_counter() - start
        if result.returncode:
            sys.exit(f"{tool} ended with {result.returncode}:\n{result.stderr}")
        memory, reading = map(float, (folder / "figures").read_text().split())
        memory += daemon.peak_memory() if daemon else 0
    return Cost(wall, children_cpu() - cpu, memory, reading)


def logits(model: Path, count: int) -> NDArray[Any]:
    options = one_thread()
    options.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, int8 sums would saturate.
    runner = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
    batches = samples.image_batches(range(FIRST_UNSEEN, FIRST_UNSEEN + count))
    return np.concatenate([runner.run(None, {"image": batch})[0] for batch in batches])


def agreement(found: NDArray[Any], expected: NDArray[Any]) -> tuple[str, float]:
    """How often the class is the same, with its standard error, and the logits' signal-to-noise ratio."""
    same = np.mean(found.argmax(1) == expected.argmax(1))
    error = np.sqrt(same * (1 - same) / len(found))
    sqnr = 10 * np.log10(np.sum(expected**2) / np.sum((found - expected) ** 2))
    return f"{100 * same:.1f} ± {100 * error:.1f}%", float(sqnr)


def judge_models(folder: Path, expected: NDArray[Any]) -> dict[str, tuple[str, float]]:
    found = {tool: agreement(logits(folder / f"{tool}.onnx", len(expected)), expected) for tool in TOOLS}
    require(found["quantd"][1] >= found["onnxruntime"][1] - MOST_DECIBELS_LOST, "quantd's model is the less accurate")
    return found


def from_raw_batches(folder: Path, count: int) -> bytes:
    """The model that quantd writes when the daemon, and not the client, counts every value."""
    import quantd.onnx

    model, output, images = folder / "float.onnx", folder / "raw.onnx", Images(folder / "images", count)
    with Daemon(Path(tempfile.mkdtemp(dir=folder))) as daemon:
        session = quantd.Client(daemon.url).create_session()
        settings: Any = {"method": "percentile", "percentile": PERCENTILE, "symmetric": False}
        quantd.onnx.calibrate(session, model, images.batches, threads=1, reduce=False, progress=False, **settings)
        quantd.onnx.build(session, model, output, per_channel=True)
    return output.read_bytes()


def median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*map(astuple, costs), strict=True)))


def growth(folder: Path, inputs: int) -> float:
    """quantd's time for `inputs`, over its mean time for a tenth of them.

    A shared machine is slow in spells of seconds, which a lone short run mostly misses and a long one never does. So
    ten short runs are made, half before the long one and half after.
    """
    counts = [inputs // 10] * 5
    times = [cost_of("quantd", folder, count).reading for count in (*counts, inputs, *counts)]
    return times.pop(5) / statistics.mean(times)


def compare(folder: Path, inputs: int, repeats: int, unseen: int) -> None:
    few = inputs // 10
    samples.export_resnet18(folder / "float.onnx")
    with (folder / "images").open("wb") as file:
        file.writelines(samples.image(number).tobytes() for number in range(inputs))
    expected = logits(folder / "float.onnx", unseen)

    for tool in TOOLS:
        cost_of(tool, folder, few)
    is_same = (folder / "quantd.onnx").read_bytes() == from_raw_batches(folder, few)
    require(is_same, "quantd's model is not the one that raw batches give")
    accuracy = {few: judge_models(folder, expected)}

    runs = list(itertools.product((few, inputs), TOOLS))
    rounds = [{(count, tool): cost_of(tool, folder, count) for count, tool in runs} for _ in range(repeats)]
    costs = {run: median([each[run] for each in rounds]) for run in runs}
    accuracy[inputs] = judge_models(folder, expected)

    print(f"onnxruntime {onnxruntime.__version__}, one core, median of {repeats}, {unseen} unseen crops\n")
    print("| Inputs | Calibrator | Wall time | CPU time | Peak memory | Same class | Logits' SQNR |")
    print("| --- " * 7 + "|")
    for (count, tool), cost in costs.items():
        same, sqnr = accuracy[count][tool]
        print(
            f"| {count} | {tool} | {cost.wall:.1f} s | {cost.cpu:.1f} s | {cost.memory / 1e6:,.0f} MB "
            f"| {same} | {sqnr:.1f} dB |"
        )
    ours, theirs = costs[inputs, "quantd"], costs[inputs, "onnxruntime"]
    table = Table("\nPercentile calibration of ResNet-18", ["Ratio", "Figure"])
    table.add(f"Times as fast as ONNX Runtime, {inputs} inputs", Goal(theirs.wall / ours.wall, least=2.5))
    times_as_long = statistics.median(growth(folder, inputs) for _ in range(repeats))
    table.add(f"Time for {inputs} inputs over that for {few}, less start and end", Goal(times_as_long, most=12))
    print(f"{table}\nload average at the end: {os.getloadavg()[0]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--inputs", type=int, default=320, help="a multiple of 10; a tenth of them is timed too")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--unseen", type=int, default=400, help="crops on which the models are compared")
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        tool, folder, count = arguments.run
        run_tool(tool, Path(folder), int(count))
        return
    if arguments.inputs < 10 or arguments.inputs % 10:
        parser.error("--inputs must be a multiple of 10")
    if platform.machine() == "x86_64":
        os.environ.setdefault("QUANTD_KERNELS", "avx2")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # The processes that are measured inherit this.
    logging.disable(logging.WARNING)  # quantize_static advises pre-processing each time.
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), arguments.inputs, arguments.repeats, arguments.unseen)


if __name__ == "__main__":
    main()
