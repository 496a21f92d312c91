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

import calls
import growth
import kernels
import library
import linear
import thresholds
from measure import Table
from support.daemon import ROOT

PAGE = ROOT / "docs" / "speed.md"
PEERS = ("torch", "onnxruntime", "numpy", "fastapi")


def machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    table, blas = library.load().bench_table_name().decode(), library.load().bench_blas_name().decode()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PEERS)
    return (
        f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f} "
        f"at the start.\nKernels: `{table}`. OpenBLAS: `{blas}`. Peers: {versions}.\n"
    )


def report(tables: list[Table]) -> str:
    verdicts = [met for table in tables for met in table.verdicts()]
    losses = "".join(f"- {loss}\n" for table in tables for loss in table.losses)
    summary = f"Rows that meet their targets: {sum(verdicts)} of {len(verdicts)}."
    return "\n".join([*map(str, tables), f"{summary} quantd loses at:\n\n{losses}" if losses else f"{summary}\n"])


def write_to_page(part: str, text: str) -> None:
    start, end = f"<!-- bench: {part} -->\n", "<!-- end -->"
    before, found, rest = PAGE.read_text().partition(start)
    if not found or end not in rest:
        sys.exit(f"{PAGE} has no {start.strip()} with {end} after it; put them back.")
    PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index(end) :]}")


def main() -> None:
    sections: dict[str, Callable[[], list[Table]]] = {
        "kernels": lambda: kernels.run(arguments.only, chart),
        "linear": linear.run,
        "requests": calls.run,
        "commits": calls.run_commits,
        "growth": growth.run,
        "thresholds": thresholds.run,
    }
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(sections)} (default: all)")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--write", action="store_true", help="put the tables and the chart in docs/")
    choice.add_argument("--only", default="", metavar="TEXT", help="only the kernel rows whose names hold this")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"there is no section {min(unknown)}; name any of {', '.join(sections)}")
    chart = (PAGE.parent if arguments.write else library.BUILT) / "speed.png"

    def publish(part: str, text: str) -> None:
        print(f"## {part}\n\n{text}", flush=True)
        if arguments.write:
            write_to_page(part, text)

    publish("machine", machine())
    for name in arguments.sections or sections:
        publish(name, report(sections[name]()))
        if name == "kernels":
            print(f"The chart is {os.path.relpath(chart)}.\n")


if __name__ == "__main__":
    main()
