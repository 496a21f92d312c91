"""A progress bar."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")

_WIDTH = 30


def with_progress(batches: Iterable[T]) -> Iterator[T]:
    """Yields `batches`, and shows on stderr how many are done: in place on a terminal, else a line now and then."""
    try:
        total = len(batches) if isinstance(batches, Sized) else 0
    except (TypeError, NotImplementedError):  # Data loaders have a __len__ even when they have no length.
        total = 0
    terminal = sys.stderr.isatty()
    start = shown = time.monotonic()
    done = 0

    def show(last: bool) -> None:
        bar = f"[{'#' * (_WIDTH * done // total):<{_WIDTH}}] {done}/{total}" if total else str(done)
        line = f"calibrating {bar} batches, {time.monotonic() - start:.0f} s"
        print("\r" * terminal + line, end="" if terminal and not last else "\n", file=sys.stderr, flush=True)

    try:
        for batch in batches:
            yield batch
            done += 1
            if time.monotonic() - shown > (0.1 if terminal else 10):
                show(last=False)
                shown = time.monotonic()
    finally:
        show(last=True)
