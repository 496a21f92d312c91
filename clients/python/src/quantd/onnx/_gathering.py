"""Gathers the activations of many batches into one merge, which costs about as much as a merge of one."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _histogram, _state
from .._session import Session
from .._types import Settings

Activations = Mapping[str, NDArray[Any]]

_SECONDS_TO_A_MERGE = 2.0  # This is also how long a refusal, or the page's picture of the session, may lag behind.
_MOST_TALLIES = 256  # Their histograms take 128 MiB.


@dataclass
class _Tally:
    """What one tensor has held since the last merge."""

    histogram: _histogram.Histogram | None
    batches: int = 0
    rank: int = 0
    count: int = 0
    low: float = np.inf
    high: float = -np.inf

    def add(self, tensor: NDArray[Any]) -> bool:
        """Leaves out a tensor that is empty or not finite, and then returns False."""
        x = tensor.astype(np.float32, copy=False)
        low, high = float(x.min(initial=np.inf)), float(x.max(initial=-np.inf))
        if not np.isfinite([low, high]).all():
            return False
        self.batches, self.rank, self.count = self.batches + 1, x.ndim, self.count + x.size
        self.low, self.high = min(self.low, low), max(self.high, high)
        if self.histogram:
            self.histogram.add(x.ravel("K"))
        return True

    def rectified(self) -> _Tally:
        histogram = self.histogram and self.histogram.rectified()
        return replace(self, histogram=histogram, low=max(self.low, 0), high=max(self.high, 0))

    def summary(self, name: str, settings: Settings) -> _state.Summary:
        sizes = {"batches": self.batches, "rank": self.rank, "channels": [], "count": self.count, "skipped": 0}
        return _state.summary_of(name, settings, sizes, np.float32(self.low), np.float32(self.high), self.histogram)


class Gatherer:
    """Leaves a session as `send_alone` would for each batch. The settings must be of a range for the whole tensor.

    `relus` gives the input of each Relu, by its output. That output's tally follows from the input's, so it is not
    counted. `send_alone` gets those tensors of a batch that cannot be gathered.
    """

    def __init__(
        self, session: Session, settings: Settings, relus: Mapping[str, str], send_alone: Callable[[Activations], None]
    ):
        self._session = session
        self._settings = settings
        self._relus = {result: source for result, source in relus.items() if source not in relus}
        self._send_alone = send_alone
        self._tallies: dict[str, _Tally] = {}
        self._last_merge = time.monotonic()

    def _gather(self, name: str, tensor: NDArray[Any]) -> bool:
        if name not in self._tallies:
            if len(self._tallies) == _MOST_TALLIES:
                return False
            has_histogram = self._settings.get("method") in _histogram.METHODS
            self._tallies[name] = _Tally(_histogram.Histogram() if has_histogram else None)
        return self._tallies[name].add(tensor)

    def add(self, activations: Activations) -> None:
        gathered = {name for name, x in activations.items() if name not in self._relus and self._gather(name, x)}
        if rest := {name: x for name, x in activations.items() if self._relus.get(name, name) not in gathered}:
            self._send_alone(rest)
        if time.monotonic() - self._last_merge >= _SECONDS_TO_A_MERGE:
            self.flush()

    def _summaries(self, tallies: Mapping[str, _Tally]) -> Iterator[_state.Summary]:
        for name, tally in tallies.items():
            yield tally.summary(name, self._settings)
        for name, source in self._relus.items():
            if source in tallies:
                yield tallies[source].rectified().summary(name, self._settings)

    def flush(self) -> None:
        tallies = {name: tally for name, tally in self._tallies.items() if tally.batches}
        self._tallies = {}
        if tallies:
            self._session.merge(_state.encode(self._summaries(tallies)))
        self._last_merge = time.monotonic()
