"""What the benchmarks of solved models share: a text, the command, and what a process costs.

Nothing here imports torch, because a child's peak memory starts at that of its parent.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from support.daemon import Daemon

QUANTD_MODEL = [sys.executable, "-c", "import sys; from quantd._command import main; sys.exit(main())"]
DICTIONARY = Path("/usr/share/dictd/devil.dict.dz")


def devils_dictionary() -> str:
    """Ambrose Bierce's, from Debian's dict-devil. It is in the public domain."""
    text = gzip.decompress(DICTIONARY.read_bytes()).decode()
    return " ".join(text[text.index("PREFACE") :].split())


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    peak_bytes: int


def run(command: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> Cost:
    """Runs `command` to its end. What it prints goes to stderr."""
    with subprocess.Popen(command, env={**os.environ, **(environment or {})}, stdout=sys.stderr) as process:
        _, status, used = os.wait4(process.pid, 0)
    if code := os.waitstatus_to_exitcode(status):
        raise subprocess.CalledProcessError(code, command)
    return Cost(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)


def cost_so_far(daemon: Daemon) -> Cost:
    return Cost(sum(psutil.Process(daemon.process.pid).cpu_times()[:2]), daemon.peak_memory())


@dataclass(frozen=True)
class Trial:
    """A model, the samples from which it is quantized, and those on which it is scored."""

    model: str
    calibration: Path
    test: Path
    group_size: int
    samples: int
    length: int
    test_samples: int
    scheme: str = "W4A16"  # The group size is that of this one alone.

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
        add("--calibration", type=Path, metavar="FILE", help="default: the first half of The Devil's Dictionary")
        add("--test", type=Path, metavar="FILE", help="default: its second half")
        for name, default in {"group-size": 64, "samples": 32, "length": 512, "test-samples": 16}.items():
            add(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")

    @classmethod
    def from_options(cls, args: argparse.Namespace, folder: Path) -> Trial:
        """The default texts are written into `folder`."""

        def half(number: int) -> Path:
            text, path = devils_dictionary(), folder / f"devil-{number}.txt"
            path.write_text(text[number * len(text) // 2 : (number + 1) * len(text) // 2], "utf-8")
            return path

        sizes = args.group_size, args.samples, args.length, args.test_samples
        return cls(args.model, args.calibration or half(0), args.test or half(1), *sizes)

    @property
    def data_options(self) -> list[str]:
        return [f"--data={self.calibration}", f"--samples={self.samples}", f"--length={self.length}"]

    def quantize_command(self, output: Path, url: str) -> list[str]:
        options = [f"--scheme={self.scheme}", f"--url={url}", "--no-check", "--no-progress"]
        options += [f"--group-size={self.group_size}"] if self.scheme == "W4A16" else []
        return [*QUANTD_MODEL, "quantize", self.model, str(output), *options]

    def score(self, output: Path) -> Any:
        options = [f"--data={self.test}", f"--samples={self.test_samples}", f"--length={self.length}", "--json"]
        command = [*QUANTD_MODEL, "compare", self.model, str(output), "--no-progress", *options]
        return json.loads(subprocess.check_output(command))


def cell(comparison: Mapping[str, Any], name: str, form: str) -> str:
    figure = comparison[name]
    return f"{figure['value']:{form}} ± {figure['standard_error']:{form.lstrip('+')}}"
