"""Timing calls side by side, and the tables that report the times."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

Call = Callable[[], object]
Cost = Callable[[], float]  # Measures something once. Less is better.
BURST_SECONDS = 0.002
LEAST_ROUNDS = 3


@dataclass(frozen=True)
class Comparable:
    """A row that against.py can measure on any build. `start` takes the build's folder, and starts what it needs."""

    name: str
    start: Callable[[Path], AbstractContextManager[Cost]]
    unit: str = "ms"


def burst(call: Call) -> list[float]:
    """The seconds that each run took. A quick call is repeated, so that it is timed with its own data in the cache."""
    times: list[float] = []
    end = time.perf_counter() + BURST_SECONDS
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def best_times(calls: Mapping[str, Call], rounds: int, seconds_each: float = math.inf) -> dict[str, float]:
    """The best time of each call, over rounds that run every call. A call drops out once it has used `seconds_each`."""
    best, spent = dict.fromkeys(calls, math.inf), dict.fromkeys(calls, 0.0)
    for number in range(rounds):
        for name, call in calls.items():
            if number < LEAST_ROUNDS or spent[name] < seconds_each:
                times = burst(call)
                best[name] = min(best[name], *times)
                spent[name] += sum(times)
    return best


def timed(call: Call) -> Cost:
    """The milliseconds that `call` takes. It is run once here, since a first run also pays for touching new memory."""
    call()
    return lambda: min(burst(call)) * 1000


def require(holds: object, what: str) -> None:
    if not holds:
        raise SystemExit(f"Nothing is timed that gives a wrong answer: {what}.")


def figure(value: float) -> str:
    """`value` with three significant digits, or as a whole number if it is 100 or more."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0}f}"


def ms(seconds: float) -> str:
    return figure(seconds * 1000)


@dataclass(frozen=True)
class Goal:
    """A cell that holds a figure, and its target if it has one."""

    value: float
    least: float = 0
    most: float = math.inf

    @property
    def met(self) -> bool:
        return self.least <= self.value <= self.most

    @property
    def strain(self) -> float:
        """How near the figure is to missing its target, which it does above 1. It is 0 without a target."""
        return max(self.least / self.value if self.least else 0, self.value / self.most)

    def __str__(self) -> str:
        if not self.least and self.most == math.inf:
            return figure(self.value)
        target = f"≥ {self.least:,g}" if self.least else f"≤ {self.most:,g}"
        return f"{figure(self.value)} ({target})" if self.met else f"**{figure(self.value)}** ({target})"


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: list[Sequence[str | Goal]] = field(default_factory=list)
    losses: dict[int, str] = field(default_factory=dict)  # By the number of the row.

    def add(self, *cells: str | Goal) -> None:
        self.rows.append(cells)

    def compare(self, work: str, ours: float, peer: str, theirs: float) -> None:
        """Notes a loss in the last row if the peer took less time than quantd, even if that row meets its target."""
        if theirs < ours:
            self.losses[len(self.rows) - 1] = f"{work}: {ours / theirs:.2f} times as long as {peer}"

    def verdicts(self) -> list[bool]:
        return [all(cell.met for cell in row if isinstance(cell, Goal)) for row in self.rows]

    def __str__(self) -> str:
        rows = [[*row, "yes" if met else "**no**"] for row, met in zip(self.rows, self.verdicts(), strict=True)]
        lines: list[Sequence[object]] = [[*self.columns, "Met"], ["---"] * (len(self.columns) + 1), *rows]
        return f"{self.title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def median_table(runs: Sequence[Table]) -> Table:
    """Takes each row from the middle one of `runs`, in the order of how near that row is to missing a target."""

    def strain(row: Sequence[str | Goal]) -> tuple[float, float]:
        goals = [cell for cell in row if isinstance(cell, Goal)]
        return max(goal.strain for goal in goals), goals[0].value

    median = Table(runs[0].title, runs[0].columns)
    for number in range(len(runs[0].rows)):
        middle = sorted(runs, key=lambda run: strain(run.rows[number]))[len(runs) // 2]
        median.rows.append(middle.rows[number])
        if number in middle.losses:
            median.losses[number] = middle.losses[number]
    return median
