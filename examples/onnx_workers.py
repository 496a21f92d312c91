"""Calibrates ResNet-18 as ONNX with four worker processes, then builds the int8 model.

The workers share nothing but a session. They could as well run on four machines.
"""

from __future__ import annotations

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import quantd
import quantd.onnx
import samples

WORKERS = 4


def work(session: quantd.Session, model: Path, worker: int, images: int) -> None:
    share = samples.image_batches(range(worker, images, WORKERS))
    # With its key, a worker that dies can be started again: the batches that it had sent do not count twice.
    quantd.onnx.calibrate(session, model, share, method="percentile", key=f"worker-{worker}", threads=1, progress=False)


def classify(model: Path, images: range) -> list[int]:
    runner = onnxruntime.InferenceSession(str(model), providers=["CPUExecutionProvider"])
    return [int(np.argmax(runner.run(None, {"image": batch})[0])) for batch in samples.image_batches(images)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets resnet18.onnx, unless it is there, and resnet18.int8.onnx")
    parser.add_argument("--images", type=int, default=64, help="to calibrate on, and as many again to compare on")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    model, quantized = arguments.folder / "resnet18.onnx", arguments.folder / "resnet18.int8.onnx"
    if not model.exists():
        samples.export_resnet18(model)

    session = quantd.Client().create_session()
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(work, session, model, worker, arguments.images) for worker in range(WORKERS)]:
            job.result()
    calibrators = session.calibrators()
    print(f"{WORKERS} workers fed {len(calibrators)} calibrators {calibrators['image'].batches} batches")

    # The session keeps histograms, so the method and the percentile can still be chosen here.
    quantd.onnx.build(session, model, quantized, percentile=99.999, per_channel=True)
    session.delete()
    print(f"{quantized}: {quantized.stat().st_size / 1e6:.1f} MB, from {model.stat().st_size / 1e6:.1f} MB")

    unseen = range(arguments.images, 2 * arguments.images)
    same = sum(a == b for a, b in zip(classify(model, unseen), classify(quantized, unseen), strict=True))
    print(f"same class as the float model on {same} of {len(unseen)} other crops")


if __name__ == "__main__":
    main()
