"""Matrices on their way to the daemon, and codes and kept tensors on their way into the shards."""

from __future__ import annotations

import contextlib
import dataclasses
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, as_completed
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from .._client import Client, temporary_session
from .._download import Download
from .._http import Error, Stream
from .._session import Session
from .._threads import started_pool
from ._checkpoint import Entry, encode_header, read_header, read_pieces
from ._conv1d import transpose_entries
from ._errors import some
from ._output import Shards
from ._planning._weights import Plan, Weight
from ._settings import Settings

_BATCH_BYTES = 128 << 20
_UPLOADS_AT_ONCE = 4
# For each type of float: its size, and the bits of its positive infinity.
_INFINITIES = {"F16": (2, 0x7C00), "BF16": (2, 0x7F80), "F32": (4, 0xFF << 23), "F64": (8, 0x7FF << 52)}
SESSION_SECONDS = 6 * 60 * 60  # The session of a client that was killed goes this long after its last use.


def progress_bar(what: str, nbytes: int, progress: bool) -> Any:
    return tqdm(desc=what, total=nbytes, unit="B", unit_scale=True, disable=not progress)


@contextlib.contextmanager
def open_session(client: Client, id: str | None, plan: Plan) -> Iterator[Session]:
    """The session `id`, which stays, or else one that is deleted at the end."""
    if id is not None:
        session = client.session(id)
        _refuse_other_weights(session, plan)
        yield session
        return
    with temporary_session(client, SESSION_SECONDS) as session:
        yield session


def _refuse_other_weights(session: Session, plan: Plan) -> None:
    try:
        others = session.weights().keys() - {weight.name for weight in plan.quantized}
    except Error as error:
        if error.status == 404:
            return
        raise
    if others:
        raise ValueError(
            f"the session {session.id} holds other weights ({some(others)}), which would be exported with these; "
            "name a new session"
        )


def batches(weights: Sequence[Weight]) -> Iterator[list[Weight]]:
    batch: list[Weight] = []
    nbytes = 0
    for weight in weights:
        batch.append(weight)
        nbytes += weight.tensor.nbytes
        if nbytes >= _BATCH_BYTES or weight is weights[-1]:
            yield batch
            batch, nbytes = [], 0


def _as_matrix(entry: Entry) -> Entry:
    """The daemon takes a stack of experts as one matrix with all their rows."""
    return Entry(entry.dtype, (entry.count // entry.shape[-1], entry.shape[-1]), entry.nbytes)


def send_weights(session: Session, weights: Sequence[Weight], query: Mapping[str, Any], stop: threading.Event) -> int:
    """Has `weights` quantized in one call, which setting `stop` gives up. Returns their bytes."""
    header = encode_header({weight.name: _as_matrix(weight.matrix) for weight in weights})
    nbytes = sum(weight.tensor.nbytes for weight in weights)

    def pieces() -> Iterator[bytes]:
        yield header
        for weight in weights:
            for piece in weight.matrix.pieces():
                if stop.is_set():
                    raise CancelledError
                yield piece

    try:
        session._transport.write(
            "POST", session._path("weights"), query, Stream(len(header) + nbytes, pieces), stop=stop
        )
    except Error as error:
        if error.code != "not_finite":
            raise
        raise ValueError(f"the checkpoint is damaged ({error.detail}); download or save the model again") from error
    return nbytes


def upload(session: Session, plan: Plan, progress: bool) -> None:
    """Has every weight rounded to its nearest code."""
    settings, stop = Settings(plan), threading.Event()

    def send(batch: Sequence[Weight]) -> int:
        # "mse" takes several times as long, and makes some models better and others worse.
        return send_weights(session, batch, settings.query(batch[0]) | {"method": "max"}, stop)

    total = sum(weight.tensor.nbytes for weight in plan.quantized)
    # Leaving the pool waits for the calls in flight, since one that ended later would make a deleted session anew.
    with progress_bar("quantizing", total, progress) as bar, started_pool(_UPLOADS_AT_ONCE, "quantd-upload") as pool:
        try:
            calls = [pool.submit(send, batch) for alike in settings.split(plan.quantized) for batch in batches(alike)]
            for call in as_completed(calls):
                bar.update(call.result())
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def _restack(plan: Plan, entries: dict[str, Entry]) -> dict[str, bytes]:
    """Gives the codes and scales of each stack of experts its shape back. Returns the contents that change too."""
    contents = {}
    for weight in plan.quantized:
        if len(shape := weight.tensor.shape) == 2:
            continue
        for name in entries.keys() & {weight.name, f"{weight.name}_packed", f"{weight.name}_scale"}:
            entries[name] = dataclasses.replace(entries[name], shape=(*shape[:-1], entries[name].shape[-1]))
        if (name := f"{weight.name}_shape") in entries:
            contents[name] = struct.pack(f"<{len(shape)}q", *shape)
            entries[name] = Entry("I64", (len(shape),), len(contents[name]))
    return contents


def _has_nan(piece: bytes, entry: Entry) -> bool:
    if not entry.is_float:
        return False
    # A NaN's bits are above those of the infinity with its sign. Comparing integers is many times faster than floats.
    size, infinity = _INFINITIES[entry.dtype]
    negative_infinity = infinity | 1 << (8 * size - 1)
    signed, unsigned = np.frombuffer(piece, f"<i{size}"), np.frombuffer(piece, f"<u{size}")
    return int(signed.max()) > infinity or int(unsigned.max()) > negative_infinity


@dataclasses.dataclass(frozen=True)
class Written:
    entries: dict[str, Entry]
    nbytes: int  # Of the files, headers included.
    with_nan: set[str]  # The kept tensors that hold a NaN.


def export_options(plan: Plan) -> dict[str, Any]:
    """`vllm_only` turns off the daemon's guesses at what transformers loads. The plan knows that from the model."""
    return {"kv_cache": plan.recipe.kv_cache, "vllm_only": True}


def write_weights(session: Session, plan: Plan, folder: Path, progress: bool) -> Written:
    """Streams the session's export, and the kept tensors from the float checkpoint, into shards."""
    with_nan = set()

    def watched(weight: Weight) -> Iterator[bytes]:
        for piece in weight.tensor.pieces():
            if _has_nan(piece, weight.tensor):
                with_nan.add(weight.name)
            yield piece

    def write(response: Download) -> Written:
        exported = read_header(response)
        entries = exported | {weight.name: weight.tensor for weight in plan.kept}
        contents = _restack(plan, entries)
        changes = transpose_entries(plan, entries)
        shards = Shards(folder, entries)

        def counted(pieces: Iterable[bytes]) -> Iterator[bytes]:
            for piece in pieces:
                bar.update(len(piece))
                yield piece

        def copy(weight: Weight) -> None:
            shards.write(weight.name, counted(watched(weight)))

        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(progress_bar("writing", sum(each.nbytes for each in entries.values()), progress))
            # The kept tensors are copied while the daemon sends the rest.
            copier = started_pool(1, "quantd-copy")
            stack.callback(copier.shutdown, cancel_futures=True)
            copies = copier.map(copy, plan.kept)
            for name, entry in exported.items():
                pieces: Iterable[bytes] = read_pieces(response, entry.nbytes)
                if name in contents:
                    response.read(entry.nbytes)
                    pieces = [contents[name]]
                elif name in changes:
                    pieces = [changes[name](b"".join(pieces))]
                shards.write(name, counted(pieces))
            list(copies)
        return Written(entries, sum(file.stat().st_size for file in shards.files), with_nan)

    return session._download_export("compressed-tensors", export_options(plan), write)
