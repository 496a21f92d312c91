"""The block-scaled formats on one thread: finding the scales and packing the codes, beside the three libraries."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import library
import numpy as np
import torch
from kernel_rows import LARGE, ROUNDS, SECONDS_EACH, gaussian
from library import BUILD, array_at
from measure import Call, Comparable, Cost, Goal, Table, best_times, ms, require, timed

FORMATS = {"nvfp4": "NVFP4", "mxfp4": "MXFP4", "mxfp8": "MXFP8", "float8_e4m3fn": "FP8 tiles"}
CONVENTIONS = {"compressed_tensors": 3, "modelopt": 4, "torchao": 5}  # Their numbers in qd_convention.
MOST_READS, LEAST_LEAD = 3, 5


def run() -> list[Table]:
    # Importing the libraries takes many seconds, which the other sections should not wait for.
    from support.block_libraries import LIBRARIES, Job

    x, module = gaussian(LARGE), library.load(BUILD)
    table = Table("", ["Format", "Convention", "ms", "Plain reads", "Fastest library", "Its time over ours"])
    reads = []
    for dtype, label in FORMATS.items():
        theirs: dict[str, Call] = {
            name: partial(way, torch.from_numpy(x), Job(dtype)) for name, way in LIBRARIES.items()
        }
        ours: dict[str, Call] = {}
        for name, number in CONVENTIONS.items():
            call = ours[f"quantd {name}"] = partial(
                module.bench_quantize_blocks, x.ctypes.data, LARGE, dtype.encode(), number
            )
            codes = LIBRARIES[name](torch.from_numpy(x), Job(dtype)).codes.view(torch.uint8).numpy().ravel()
            require(np.array_equal(array_at(call(), codes.size, np.uint8), codes), f"quantd's {label} under {name}")
        times = best_times(
            {"read": partial(module.bench_read, x.ctypes.data, x.nbytes), **ours, **theirs}, ROUNDS, SECONDS_EACH
        )
        reads.append(times["read"])
        fastest = min(theirs, key=times.__getitem__)
        for name in CONVENTIONS:
            own = times[f"quantd {name}"]
            ratios = Goal(own / times["read"], most=MOST_READS), Goal(times[fastest] / own, least=LEAST_LEAD)
            table.add(label, name, ms(own), ratios[0], fastest, ratios[1])
    table.title = f"{LARGE} x {LARGE} floats, from the tensor alone to its scales and packed codes.\n"
    table.title += f"The kernels are `{module.bench_table_name().decode()}`, and a read takes {ms(min(reads))} ms."
    return [table]


def comparables() -> Iterator[Comparable]:
    x = gaussian(LARGE)

    def comparable(dtype: str) -> Comparable:
        def start(build: Path) -> AbstractContextManager[Cost]:
            if not (function := getattr(library.load(build), "bench_quantize_blocks", None)):
                raise SystemExit(f"{build} has no block-scaled formats; name the other sections.")
            number = CONVENTIONS["compressed_tensors"]
            return nullcontext(timed(partial(function, x.ctypes.data, LARGE, dtype.encode(), number)))

        return Comparable(f"to {FORMATS[dtype]}, {LARGE} x {LARGE}", start)

    return map(comparable, FORMATS)
