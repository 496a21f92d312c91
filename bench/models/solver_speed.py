"""Times the solve of one matrix with given moments, beside llm-compressor's, on one thread and on two.

    PYTHONPATH=tests build/peers/llm-compressor/bin/python bench/models/solver_speed.py [--size 4096] [--rounds 3]

`make bench-models` makes that environment. Both sides factor the moments and round to symmetric int4 in groups of 128.
quantd's time is that of the whole call, with the upload, the search for scales, the report and the commit.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight
from support.daemon import Daemon, npy
from support.moments import Array, correlated_inputs, gram, output_sqnr_db, state_file

GROUP = 128
THREADS = (1, 2)
WEIGHT = "/sessions/s/weights/w"


def solve_by_peer(weights: Array, moments: Array, threads: int) -> Array:
    torch.set_num_threads(threads)
    matrix = torch.tensor(weights)[None]
    scale = matrix.unflatten(-1, (-1, GROUP)).abs().amax(-1) / 7.5
    scheme = QuantizationArgs(num_bits=4, strategy="group", group_size=GROUP, actorder="static")
    hessian = torch.tensor(moments, dtype=torch.float32)[None]
    restored, _, has_given_up = quantize_weight(matrix, hessian, scale, torch.zeros_like(scale), None, scheme)
    if has_given_up.any():
        sys.exit("llm-compressor fell back to rounding, so its time means nothing.")
    result: Array = restored[0].numpy()
    return result


def solve_by_quantd(daemon: Daemon, body: bytes) -> None:
    daemon.put(WEIGHT, body, dtype="int4", block_size=GROUP, method="gptq", calibrator="x").ok()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    size = arguments.size
    weights = np.random.default_rng(0).standard_t(6, (size, size)).astype(np.float32)
    moments = gram(correlated_inputs(2 * size, size))

    calls: dict[tuple[str, int], Callable[[], object]] = {}
    with contextlib.ExitStack() as stack:
        for threads in THREADS:
            # With no cache, every call factors the moments again, as the peer does.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            daemon = stack.enter_context(Daemon(folder, f"--threads={threads}", "--weight-cache=0", store="memory"))
            daemon.post("/sessions/s/merge", state_file(moments, 2 * size)).ok()
            calls["quantd", threads] = partial(solve_by_quantd, daemon, npy(weights))
            calls["peer", threads] = partial(solve_by_peer, weights, moments, threads)
        rounds = [{key: timeit.timeit(call, number=1) for key, call in calls.items()} for _ in range(arguments.rounds)]
        ours = output_sqnr_db(weights, daemon.get(WEIGHT, format="npy").array(), moments)
    theirs = output_sqnr_db(weights, solve_by_peer(weights, moments, max(THREADS)), moments)

    best = {key: min(seconds[key] for seconds in rounds) for key in calls}
    print(f"{size} x {size}. The output has {ours:.1f} dB from quantd, and {theirs:.1f} dB from llm-compressor.\n")
    print("| Threads | quantd | llm-compressor | Times as fast | Times one thread |\n| --- | --- | --- | --- | --- |")
    for threads in THREADS:
        own, peer = best["quantd", threads], best["peer", threads]
        print(f"| {threads} | {own:.2f} s | {peer:.2f} s | {peer / own:.2f} | {best['quantd', 1] / own:.2f} |")


if __name__ == "__main__":
    main()
