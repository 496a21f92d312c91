"""What it costs to choose a weight's codes with care: by clipping, or by solving from its inputs' moments."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from measure import Comparable, Table

from weights import clipping, solving


def run(only: str) -> list[Table]:
    tables = clipping.run(only), solving.run_moments(only), solving.run_solver(only)
    return [table for table in tables if table.rows]


def comparables() -> Iterator[Comparable]:
    return itertools.chain(clipping.comparables(), solving.comparables())
