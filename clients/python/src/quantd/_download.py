"""Downloads a file, and resumes it with Range where the connection is cut."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import urllib3

from ._http import Request, Retries, T, Transport, Unreachable

# urllib3 drops what it has of a piece when the connection is cut, so a link must carry this much to make progress.
_PIECE_BYTES = 256 << 10


class _CannotResumeError(Exception):
    """The download must start again."""


def _sent_range(response: urllib3.BaseHTTPResponse) -> tuple[int, int]:
    """Where in the file the reply begins, and the file's size. Both are 0 unless the reply is a part."""
    sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    return (int(sent[1]), int(sent[2])) if sent and response.status == 206 else (0, 0)


class Download:
    """One version of a file, which is read from its start to its end over as many connections as that takes."""

    def __init__(self, transport: Transport, request: Request, response: urllib3.BaseHTTPResponse):
        self._transport, self._request, self._response = transport, request, response
        self._tag = response.headers.get("ETag", "")
        self._position = 0
        _, self._size = _sent_range(response)  # 0 if the daemon is too old for Range, or a proxy dropped it.

    def close(self) -> None:
        self._response.close()

    def _resume(self, retries: Retries) -> None:
        self.close()
        headers = {"Range": f"bytes={self._position}-", "If-Range": self._tag}
        self._response = self._transport.open(dataclasses.replace(self._request, headers=headers), retries)
        # The status alone is not trusted, since a proxy may have dropped If-Range.
        if self._response.headers.get("ETag") != self._tag:
            raise _CannotResumeError("the file has changed since")
        start, self._size = _sent_range(self._response)
        if start != self._position:
            raise _CannotResumeError("a proxy does not pass Range on")

    def _read_piece(self, size: int) -> bytes:
        retries = self._transport.retries(self._request)
        while True:
            try:
                piece = self._response.read(min(size, _PIECE_BYTES))
                if not piece and self._position < self._size:
                    raise urllib3.exceptions.IncompleteRead(self._position, self._size - self._position)
            except urllib3.exceptions.HTTPError as cause:
                if not self._tag.startswith('"'):  # An older daemon sends none, and a proxy may have made it weak.
                    raise
                retries.pause_after_loss(cause)
                self._resume(retries)
            else:
                self._position += len(piece)
                return piece

    def pieces(self, size: int = -1) -> Iterator[bytes]:
        """The next `size` bytes, or fewer at the file's end. -1 gives all that is left."""
        while size != 0 and (piece := self._read_piece(size if size > 0 else _PIECE_BYTES)):
            size -= len(piece) if size > 0 else 0
            yield piece

    def read(self, size: int = -1, /) -> bytes:
        return b"".join(self.pieces(size))


def download(transport: Transport, request: Request, read: Callable[[Download], T]) -> T:
    """Returns what `read` makes of the file. If a cut file cannot be resumed, `read` is called anew with all of it."""

    def read_file(response: urllib3.BaseHTTPResponse) -> T:
        with contextlib.closing(Download(transport, request, response)) as file:
            return read(file)

    # Content-Range then gives the file's size. If a proxy drops Content-Length, nothing else tells a cut from the end.
    request = dataclasses.replace(request, headers={"Range": "bytes=0-"})
    # A busy daemon at the start must not use up the time for a restart, which may be needed minutes later.
    restarts = transport.retries(request)
    while True:
        try:
            return transport.send(request, read_file)
        except _CannotResumeError as cause:
            restarts.pause(Unreachable(f"a download from quantd at {transport.url} was cut, and {cause}"))


def save_as(path: Path) -> Callable[[Download], None]:
    """A function that streams a file into `path`. An existing one is replaced only once the whole file has come."""

    def save(file: Download) -> None:
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            with partial.open("wb") as out:
                out.writelines(file.pieces())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    return save
