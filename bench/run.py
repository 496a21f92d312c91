"""Times quantd beside its limits and its peers, and prints Markdown tables. docs/speed.md has the method."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path

import against
import blocks
import calls
import growth
import kernel_rows
import library
import linear
import sharing
import summary
import thresholds
import weights
from measure import Table, median_table
from support.daemon import ROOT

PAGE = ROOT / "docs" / "speed.md"
PEERS = ("torch", "onnxruntime", "numpy", "fastapi")
COMPARABLES = {
    "kernels": kernel_rows.comparables,
    "blocks": blocks.comparables,
    "linear": linear.comparables,
    "requests": calls.comparables,
    "commits": calls.commit_comparables,
    "sharing": sharing.comparables,
    "weights": weights.comparables,
    "growth": growth.comparables,
    "thresholds": thresholds.comparables,
}


def machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    module = library.load(library.BUILD)
    table, blas = module.bench_table_name().decode(), module.bench_blas_name().decode()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PEERS)
    return (
        f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f} "
        f"at the start.\nKernels: `{table}`. OpenBLAS: `{blas}`. Peers: {versions}.\n"
    )


def report(tables: list[Table]) -> str:
    verdicts = [met for table in tables for met in table.verdicts()]
    losses = "".join(f"- {loss}\n" for table in tables for loss in table.losses.values())
    count = f"Rows that meet their targets: {sum(verdicts)} of {len(verdicts)}."
    return "\n".join([*map(str, tables), f"{count} quantd loses at:\n\n{losses}" if losses else f"{count}\n"])


def write_to_page(part: str, text: str) -> None:
    start, end = f"<!-- bench: {part} -->\n", "<!-- end -->"
    before, found, rest = PAGE.read_text().partition(start)
    if not found or end not in rest:
        sys.exit(f"{PAGE} has no {start.strip()} with {end} after it; put them back.")
    PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index(end) :]}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(COMPARABLES)} (default: all)")
    parser.add_argument("--write", action="store_true", help="put the tables and the chart in docs/")
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="compare with the build there, not with peers")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows of kernels or weights; with --against, any")
    parser.add_argument("--runs", type=int, default=1, choices=(1, 3, 5), help="give each row from its median run")
    parser.add_argument("--trials", type=int, default=9, help="for each row, with --against (default: 9)")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.sections) - set(COMPARABLES):
        parser.error(f"there is no section {min(unknown)}; name any of {', '.join(COMPARABLES)}")
    if arguments.write and (arguments.only or arguments.against):
        parser.error("--write replaces whole tables of peers; leave out --only and --against")
    if arguments.trials < against.LEAST_TRIALS:
        parser.error(f"--trials must be at least {against.LEAST_TRIALS} to give a 95% interval")
    for needed in ("quantd", "bench/libbench_kernels.so"):
        if arguments.against and not (arguments.against / needed).exists():
            parser.error(f"{arguments.against} has no {needed}; build it with -DQUANTD_BENCH=ON")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.against:
        print(machine())
        rows = (row for name in arguments.sections or COMPARABLES for row in COMPARABLES[name]())
        sys.exit(against.run(rows, arguments.against.resolve(), arguments.only, arguments.trials))

    sections: dict[str, Callable[[], list[Table]]] = {
        "kernels": lambda: kernel_rows.run(arguments.only, chart),
        "blocks": blocks.run,
        "linear": linear.run,
        "requests": calls.run,
        "commits": calls.run_commits,
        "sharing": sharing.run,
        "weights": lambda: weights.run(arguments.only),
        "growth": growth.run,
        "thresholds": thresholds.run,
    }
    chart = (PAGE.parent if arguments.write else library.BUILT) / "speed.png"

    def publish(part: str, text: str) -> None:
        print(f"## {part}\n\n{text}", flush=True)
        if arguments.write:
            write_to_page(part, text)

    publish("machine", machine())
    for name in arguments.sections or sections:
        runs = [sections[name]() for _ in range(arguments.runs)]
        publish(name, report([median_table(tables) for tables in zip(*runs, strict=True)]))
        if name == "kernels":
            print(f"The chart is {os.path.relpath(chart)}.\n")
    if arguments.write:
        publish("summary", summary.of_page(PAGE.read_text()))


if __name__ == "__main__":
    main()
