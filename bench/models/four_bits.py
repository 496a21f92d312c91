"""Quantizes a real model to 4 bits with quantd and with llm-compressor, and prints the tables of docs/four-bits.md.

    make bench-models BENCH="[WAY...] [--scheme NAME]... [--model ID] [--keep FOLDER]"

Each way is a fresh process on one thread, imports and saving included. quantd's CPU time includes that of a fresh
daemon on SQLite, and leaves out the final check.
"""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from runs import Cost, Trial, cell, cost_so_far, run
from support.daemon import Daemon

WAYS = {
    "quantd": "**quantd, with `--data`**",
    "quantd-rounding": "quantd, with no data",
    "rounding": "llm-compressor, rounding",
    "gptq": "llm-compressor, GPTQ",
    "gptq-imatrix": "llm-compressor, GPTQ with `imatrix_mse`",
    "awq": "llm-compressor, AWQ on a quarter of the samples",
}
BLOCK_WAYS = ("quantd", "quantd-rounding", "gptq")
SCHEMES = {"W4A16": tuple(WAYS), "NVFP4A16": BLOCK_WAYS, "MXFP4A16": BLOCK_WAYS}


def quantize(way: str, trial: Trial, output: Path, peer_python: str) -> list[Cost]:
    """What each process cost."""
    if not way.startswith("quantd"):
        script: list[str | Path] = [peer_python, Path(__file__).with_name("llm_compressor.py"), way]
        options = [f"--scheme={trial.scheme}", f"--group-size={trial.group_size}", *trial.data_options]
        return [run([*script, trial.model, output, *options])]
    with tempfile.TemporaryDirectory() as store, Daemon(Path(store), "--threads=1") as daemon:
        client = run(trial.quantize_command(output, daemon.url) + (trial.data_options if way == "quantd" else []))
        return [client, cost_so_far(daemon)]


def result(way: str, trial: Trial, folder: Path, peer_python: str) -> Any:
    """It is measured only if `folder` does not have it for the same trial."""
    if way == "awq":  # It runs each block on all samples some tens of times, so it would take most of the time.
        trial = dataclasses.replace(trial, samples=max(1, trial.samples // 4))
    settings = [each.read_bytes() if isinstance(each, Path) else each for each in dataclasses.astuple(trial)]
    output = folder / f"{way}-{hashlib.sha256(repr(settings).encode()).hexdigest()[:8]}"
    saved = output.with_suffix(".json")
    if not saved.exists():
        shutil.rmtree(output, ignore_errors=True)
        costs = quantize(way, trial, output, peer_python)
        measured = {
            "bytes": sum(file.stat().st_size for file in output.glob("*.safetensors")),
            "costs": list(map(dataclasses.asdict, costs)),
            "comparison": trial.score(output),
        }
        saved.write_text(json.dumps(measured, indent=2))
    return json.loads(saved.read_text())


def row(way: str, measured: Any) -> str:
    cells = [
        WAYS[way],
        f"{measured['bytes'] / 1e6:.0f}",
        cell(measured["comparison"], "kl_divergence", ".3f"),
        cell(measured["comparison"], "perplexity_change", "+.1%"),
        " + ".join(f"{cost['cpu_seconds']:.0f}" for cost in measured["costs"]),
        " + ".join(f"{cost['peak_bytes'] / 2**20:,.0f}" for cost in measured["costs"]),
    ]
    return f"| {' | '.join(cells)} |"


def print_table(scheme: str, results: dict[str, Any]) -> None:
    print(f"\n| {scheme} | MB | KL divergence | Perplexity | CPU seconds | Peak MiB |\n" + "| --- " * 6 + "|")
    print(*(row(way, measured) for way, measured in results.items()), sep="\n")
    if {"quantd", "gptq"} <= results.keys():
        ours, theirs = (sum(cost["cpu_seconds"] for cost in results[way]["costs"]) for way in ("quantd", "gptq"))
        print(f"\nquantd takes {ours / theirs:.2f} of the CPU time of llm-compressor's GPTQ.")
    if {"quantd", "quantd-rounding"} <= results.keys():
        solved, rounded = (
            results[way]["comparison"]["kl_divergence"]["value"] for way in ("quantd", "quantd-rounding")
        )
        print(f"With data, its KL divergence is {solved / rounded:.2f} of that of rounding.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ways", nargs="*", metavar="WAY", help=f"some of {', '.join(WAYS)} (default: all)")
    parser.add_argument("--scheme", action="append", choices=SCHEMES, help="may be repeated (default: all)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the results there, and reuse those it has")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has llm-compressor")
    Trial.add_options(parser)
    args = parser.parse_args()
    if unknown := set(args.ways) - set(WAYS):
        parser.error(f"there is no way named {', '.join(unknown)}")
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
    if not Path(args.model).exists():
        snapshot_download(args.model, allow_patterns="*.safetensors")  # So that the first way does not pay for it.

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        trial = Trial.from_options(args, folder)
        for scheme in args.scheme or SCHEMES:
            ways = [way for way in args.ways or WAYS if way in SCHEMES[scheme]]
            of_scheme = dataclasses.replace(trial, scheme=scheme)
            print_table(scheme, {way: result(way, of_scheme, folder, args.peer_python) for way in ways})


if __name__ == "__main__":
    main()
