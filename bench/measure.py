"""Timing things side by side, and saying what came of it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

Call = Callable[[], object]
TURN_SECONDS = 0.002  # A quick call is repeated for this long, so that each is timed with its own data in cache.
LEAST_TURNS = 3


def best_times(calls: Mapping[str, Call], rounds: int, seconds_each: float = math.inf) -> dict[str, float]:
    """Runs the calls in turn, and keeps each one's best time. A slow one drops out when it has used `seconds_each`."""
    best, spent = dict.fromkeys(calls, math.inf), dict.fromkeys(calls, 0.0)
    for turn in range(rounds):
        for name, call in calls.items():
            enough = spent[name] + TURN_SECONDS
            while spent[name] < enough and (turn < LEAST_TURNS or spent[name] < seconds_each):
                start = time.perf_counter()
                call()
                seconds = time.perf_counter() - start
                best[name] = min(best[name], seconds)
                spent[name] += seconds
    return best


def require(holds: object, what: str) -> None:
    if not holds:
        raise SystemExit(f"Nothing is timed that gives a wrong answer: {what}.")


def figure(value: float) -> str:
    """With three significant digits, or all that stand before the point."""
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
    losses: list[str] = field(default_factory=list)

    def add(self, *cells: str | Goal) -> None:
        self.rows.append(cells)

    def compare(self, work: str, ours: float, peer: str, theirs: float) -> None:
        """Notes a loss if the peer took less time, whatever the target."""
        if theirs < ours:
            self.losses.append(f"{work}: {ours / theirs:.2f} times as long as {peer}")

    def verdicts(self) -> list[bool]:
        return [all(cell.met for cell in row if isinstance(cell, Goal)) for row in self.rows]

    def __str__(self) -> str:
        rows = [[*row, "yes" if met else "**no**"] for row, met in zip(self.rows, self.verdicts(), strict=True)]
        lines: list[Sequence[object]] = [[*self.columns, "Met"], ["---"] * (len(self.columns) + 1), *rows]
        return f"{self.title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
