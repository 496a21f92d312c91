"""Shows whether the memory that solving takes grows with a model's depth.

    PYTHONPATH=clients/python/src:tests python bench/models/depth.py [--blocks 2 6] [--samples 2] [--length 128]

The models are random, with Llama 3 8B's widths and vocabulary, and are quantized to W4A16 with no check. Each run is
a fresh process, with a fresh daemon on SQLite. It fails if a peak differs from another by more than 10%.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

from runs import Cost, cost_so_far, run
from support.daemon import Daemon

MOST_GROWTH = 1.1
QUANTIZE = """
import sys, torch, quantd.transformers
model, output, samples, length = sys.argv[1:]
data = torch.randint(128256, (int(samples), 1, int(length)), generator=torch.Generator().manual_seed(0))
report = quantd.transformers.quantize(model, output, data=list(data), samples=len(data), check=False, progress=False)
assert {layer["method"] for layer in report["layers"]} == {"gptq"}
"""


def save(folder: Path, blocks: int) -> None:
    from streaming import save_model  # Only this function's own process may import torch.

    save_model(folder, blocks=blocks)


def measure(blocks: int, samples: int, length: int) -> tuple[Cost, Cost]:
    with tempfile.TemporaryDirectory() as scratch, Daemon(Path(scratch)) as daemon:
        model, output = Path(scratch, "model"), Path(scratch, "output")
        with multiprocessing.Pool(1) as pool:
            pool.apply(save, (model, blocks))
        command: list[str | Path] = [sys.executable, "-c", QUANTIZE, model, output, str(samples), str(length)]
        return run(command, {"QUANTD_URL": daemon.url}), cost_so_far(daemon)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", type=int, nargs="+", default=[2, 6])
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()

    print("| Blocks | Client's peak | Daemon's peak | Client's CPU | Daemon's CPU |\n" + "| --- " * 5 + "|")
    peaks = []
    for blocks in args.blocks:
        costs = measure(blocks, args.samples, args.length)
        peaks.append([cost.peak_bytes / 2**30 for cost in costs])
        cells = [*(f"{peak:.2f} GiB" for peak in peaks[-1]), *(f"{cost.cpu_seconds:.0f} s" for cost in costs)]
        print(f"| {blocks} | {' | '.join(cells)} |", flush=True)
    return int(any(max(side) > MOST_GROWTH * min(side) for side in zip(*peaks, strict=True)))


if __name__ == "__main__":
    sys.exit(main())
