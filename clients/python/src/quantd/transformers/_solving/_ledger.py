"""What a session remembers of a run: whose moments it holds, and which rank has sent which block.

Each fact is an empty calibrator. A block's mark goes in the same call as its moments, so one is never stored without
the other, and a rank that is restarted at any moment, however much later, counts no token twice.
"""

from __future__ import annotations

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ... import _moments
from ..._http import Error, Stream
from ..._moments import Moments
from ..._session import Session
from .._checkpoint import PIECE_BYTES, computed
from .._compare._predictions import Inputs
from .._errors import some
from .._planning._source import Source
from ._ranks import Ranks

T = TypeVar("T")

_RUN = "quantd-model run "
_POLL_SECONDS = 0.5
_QUIET_SECONDS = 60
_MOST_IDLE_SECONDS = 60 * 60

_log = logging.getLogger("quantd")


def digest(pieces: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for piece in pieces:
        hashed.update(piece)
    return hashed.hexdigest()[:16]


def model_digest(source: Source, trust_remote_code: bool) -> str:
    """Every byte counts, because a fine-tuned model may differ from its base in a single tensor."""

    def pieces() -> Iterator[bytes]:
        yield json.dumps(source.config, sort_keys=True).encode()
        for path in [*source.files, *(sorted(source.folder.glob("*.py")) if trust_remote_code else ())]:
            with path.open("rb") as file:
                while piece := file.read(PIECE_BYTES):
                    yield piece

    return digest(pieces())


def data_digest(samples: Sequence[Inputs]) -> str:
    def pieces() -> Iterator[bytes]:
        for name, value in (item for sample in samples for item in sorted(sample.items())):
            if torch.is_tensor(value):
                yield f"{name} {value.dtype} {list(value.shape)}".encode()
                yield from computed(value, value.cpu).pieces()
            else:
                yield f"{name} {value!r}".encode()

    return digest(pieces())


@dataclass
class Ledger:
    session: Session
    ranks: Ranks
    stop: threading.Event
    _senders: int = 1  # How many ranks shared the data. A later run, which only solves, may have another number.

    def _or_nothing(self, read: Callable[[], dict[str, T]]) -> dict[str, T]:
        try:
            return read()
        except Error as error:
            if error.status != 404:
                raise
            return {}

    def rows(self) -> dict[str, int]:
        """Each calibrator's rows, which are 0 for a mark."""
        return {name: each.rows or 0 for name, each in self._or_nothing(self.session.calibrators).items()}

    def weights(self) -> dict[str, dict[str, Any]]:
        return self._or_nothing(self.session.weights)

    def claim(self, model: str, data: str, blocks: Collection[str]) -> list[str]:
        """Marks the session as this model's and this data's. Returns the blocks that this rank has yet to send."""
        has_solved = any(each.get("method") in ("gptq", "mse") for each in self.weights().values())
        names = self.rows()
        if not any(name.startswith(_RUN) for name in names):
            if has_solved or any(names.values()):
                raise self._refusal("weights or moments that are not from this command")
            self.send([], f"{_RUN}model={model} data={data} ranks={self.ranks.count}")
            names = self.rows()  # Another run may have claimed the session at the same moment.
        for name in filter(lambda name: name.startswith(_RUN), names):
            run = dict(part.split("=") for part in name.removeprefix(_RUN).split())
            if run["model"] != model:
                raise self._refusal("the moments of another model")
            if run["data"] != data:
                raise self._refusal("the moments of other data, or of other samples of it")
            self._senders = int(run["ranks"])
            if self._senders != self.ranks.count and any(self._lacking(block, names) for block in blocks):
                raise self._refusal(f"an unfinished run with WORLD_SIZE={self._senders}, which alone can finish it")
        return [block for block in blocks if self.ranks.rank in self._lacking(block, names)]

    def claim_orientation(self, is_transposed: bool) -> None:
        """A square Conv1D's codes do not show which way round they were stored, so a session keeps to one way."""
        if _orientation(not is_transposed) in self.rows():
            raise self._refusal("Conv1D layers that were quantized the other way round, under another exclude")
        self.send([], _orientation(is_transposed))

    def _refusal(self, what: str) -> ValueError:
        return ValueError(f"the session {self.session.id} holds {what}; name a new session")

    def _lacking(self, block: str, names: Collection[str]) -> list[int]:
        return [rank for rank in range(self._senders) if _sent(block, rank) not in names]

    def send_block(self, block: str, moments: Sequence[Moments]) -> None:
        self.send(moments, _sent(block, self.ranks.rank))

    def send(self, moments: Sequence[Moments], mark: str) -> None:
        state = _moments.encode(moments, [mark])

        def pieces() -> Iterator[bytes]:
            for piece in state.pieces():
                if self.stop.is_set():
                    raise CancelledError
                yield piece

        # The key is for a call that a killed rank left under way, whose mark the new process could not yet see.
        path, key, body = self.session._path("merge"), digest([mark.encode()]), Stream(state.size, pieces)
        try:
            self.patiently(lambda: self.session._transport.write("POST", path, {}, body, key, self.stop))
        except Error as error:
            # A GPU may give the same sums other last bits.
            if error.code != "idempotency_key_reused" or mark not in self.rows():
                raise

    def patiently(self, call: Callable[[], object]) -> None:
        """Repeats a call that finds no room, for as long as the daemon is busy with solves, which may take minutes."""
        while True:
            try:
                call()
                return
            except Error as error:
                if error.code not in ("busy", "out_of_memory") or not self.session.client.calls():
                    raise
            if self.stop.wait(_POLL_SECONDS):
                raise CancelledError

    def wait_for_block(self, block: str) -> Mapping[str, int]:
        """Returns the calibrators' rows, once every rank has sent `block`."""
        rows: Mapping[str, int] = {}

        def lacking() -> list[str]:
            nonlocal rows
            rows = self.rows()
            return [f"the sums of rank {rank}" for rank in self._lacking(block, rows)]

        self.wait(lacking)
        return rows

    def leave(self) -> None:
        """Says that this rank will make no more calls, so that the session may be deleted."""
        self.send([], _left(self.ranks.rank))

    def wait_until_alone(self) -> None:
        def lacking() -> list[str]:
            names = self.rows()
            return [f"the end of rank {rank}" for rank in range(1, self.ranks.count) if _left(rank) not in names]

        self.wait(lacking)

    def wait(self, lacking: Callable[[], list[str]]) -> None:
        last, since, has_said = None, 0.0, False
        while now := lacking():
            if now != last:
                last, since = now, time.monotonic()
            idle = time.monotonic() - since
            if idle > _QUIET_SECONDS and not has_said:
                has_said = True
                _log.warning("rank %d of %d is waiting for %s", self.ranks.rank, self.ranks.count, some(now))
            if idle > _MOST_IDLE_SECONDS:
                raise ValueError(
                    f"rank {self.ranks.rank} has waited an hour for {some(now)}; start all {self.ranks.count} ranks "
                    "with the same arguments and the same store, or unset RANK to work alone"
                )
            if self.stop.wait(_POLL_SECONDS):
                raise CancelledError


def _sent(block: str, rank: int) -> str:
    return f"quantd-model sent rank={rank} block={block}"


def _left(rank: int) -> str:
    return f"quantd-model left rank={rank}"


def _orientation(is_transposed: bool) -> str:
    return f"quantd-model conv1d transposed={is_transposed}"
