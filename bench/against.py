"""Compares this build of quantd with another, row by row. docs/speed.md has the method."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import statistics
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from library import BUILD
from measure import Comparable, figure

MOST_RATIO = 1.05
LEAST_TRIALS = 6  # With fewer, not even the range of all trials holds the median with 95% confidence.
TRIAL_SECONDS = 0.15


def trial(row: Comparable, builds: Sequence[Path]) -> list[tuple[float, float]]:
    """Starts both builds afresh, and returns their costs in each round. The rounds alternate which build goes first."""
    with contextlib.ExitStack() as running:
        first, second = (running.enter_context(row.start(build)) for build in builds)
        rounds: list[tuple[float, float]] = []
        end = time.monotonic() + TRIAL_SECONDS
        while not rounds or time.monotonic() < end:
            a, b, c, d = first(), second(), second(), first()
            rounds += [(a, b), (d, c)]
        return rounds


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The sign test's 95% confidence interval for the median, which assumes nothing about the shape of the noise."""
    count, ordered = len(values), sorted(values)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    dropped = sum(tail <= 0.025 for tail in tails) - 1
    return ordered[dropped], ordered[-1 - dropped]


def compare(row: Comparable, other: Path, trials: int) -> str:
    """Prints the row's line of the table, and returns its verdict."""
    ratios, costs = [], []
    for number in range(trials):
        if number % 2:
            rounds = trial(row, [other, BUILD])
        else:
            rounds = [(theirs, ours) for ours, theirs in trial(row, [BUILD, other])]
        ratios.append(statistics.median(ours / theirs for theirs, ours in rounds))
        costs += rounds
    low, high = median_interval(ratios)
    verdict = "yes" if high <= MOST_RATIO else "**no**" if low > MOST_RATIO else "unclear"
    typical = " | ".join(f"{figure(statistics.median(each))} {row.unit}" for each in zip(*costs, strict=True))
    ratio = f"{statistics.median(ratios):.3f} | {low:.3f} to {high:.3f}"
    print(f"| {row.name} | {typical} | {ratio} | {verdict} |", flush=True)
    return verdict


def run(rows: Iterable[Comparable], other: Path, only: str, trials: int) -> int:
    """Returns the exit status, which is 1 if a row is clearly worse in this build."""
    print(f"| Row | The other build | This build | Ratio | 95% interval | At most {MOST_RATIO} |\n{'| --- ' * 6}|")
    verdicts = [compare(row, other, trials) for row in rows if re.search(only, row.name)]
    if not verdicts:
        raise SystemExit(f"No row's name matches {only!r}.")
    worse, unclear = verdicts.count("**no**"), verdicts.count("unclear")
    print(f"\nRows: {len(verdicts)}. Worse: {worse}. Unclear: {unclear}.")
    if unclear:
        print("To narrow an interval, choose its row with --only and give it more --trials.")
    return 1 if worse else 0
