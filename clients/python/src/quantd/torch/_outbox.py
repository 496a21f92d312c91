"""Gathers the summaries of a forward pass into one call."""

from __future__ import annotations

import threading

import torch

from .. import _state
from .._session import Session
from .._types import Settings


class Outbox:
    def __init__(self, session: Session, reduce: bool, key: str | None):
        self._session = session
        self._reduce = reduce
        self._key = key
        self._calls = 0
        self._waiting: dict[str, _state.Summary] = {}
        self._lock = threading.RLock()  # DataParallel runs hooks in threads.

    def __deepcopy__(self, _: object) -> Outbox:
        """A model that is copied with its hooks on goes on feeding the same session."""
        return self

    def _next_key(self) -> str | None:
        self._calls += 1
        return self._key and f"{self._key}/{self._calls}"

    def add(self, name: str, tensor: torch.Tensor, settings: Settings) -> None:
        """Summarizes or sends `tensor` before returning, since a later layer may overwrite it in place."""
        summary = _state.summarize(name, tensor, settings) if self._reduce else None
        with self._lock:
            if name in self._waiting:  # A layer that runs twice in a pass has seen two batches.
                self.flush()
            if summary:
                self._waiting[name] = summary
            else:
                self._session.calibrate(tensor, name=name, reduce=False, key=self._next_key(), **settings)

    def flush(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
            if waiting:
                self._session.merge(_state.encode(waiting.values()), key=self._next_key())
