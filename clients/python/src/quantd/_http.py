"""Sends requests over keep-alive connections, and retries them while the daemon is down or busy."""

from __future__ import annotations

import json
import logging
import os
import random
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import numpy as np
import urllib3

from ._connection import Connection, SecureConnection, Watch, current_watch


@dataclass(frozen=True)
class Stream:
    """A body that is made while it is sent. Each attempt calls `pieces` anew, and must get the same `size` bytes."""

    size: int
    pieces: Callable[[], Iterator[bytes]]


Body = Sequence[bytes | memoryview] | Path | Stream
T = TypeVar("T")

_BUSY_OR_DOWN = {429, 502, 503, 504}  # 502 and 504 come from a proxy in front of a daemon that is restarting.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_PIECE_BYTES = 1 << 20
_KEPT_CONNECTIONS = 16

_log = logging.getLogger("quantd")
# With a seeded generator, forked workers would all retry at the same moment. Drawing from the `random` module's own
# generator would also change the numbers that the user's seed gives.
_jitter = random.SystemRandom()


class Error(Exception):
    """The daemon refused a call. `code` is stable, and `detail` names the field, the cause and the way out."""

    def __init__(self, status: int, code: str, detail: str, request_id: str | None = None):
        super().__init__(status, code, detail, request_id)
        self.status = status
        self.code = code
        self.detail = detail
        self.request_id = request_id

    def __str__(self) -> str:
        return f"{self.detail} ({self.status} {self.code})"


class Unreachable(ConnectionError):
    """No answer came, however often the call was repeated. A write may or may not have been made."""


def segment(text: str) -> str:
    """`text` as one segment of a path."""
    return quote(text, safe="")


def query_text(value: Any) -> str:
    if isinstance(value, type) and issubclass(value, np.generic):
        return np.dtype(value).name
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, list | tuple):
        return ",".join(map(query_text, value)) if value else "[]"
    return str(value)


def _refusal(response: urllib3.BaseHTTPResponse) -> Error:
    try:
        problem = json.loads(response.data)
        code, detail = str(problem["code"]), str(problem["detail"])
    except (ValueError, KeyError, TypeError):  # The reply came from a proxy, and not from the daemon.
        code, detail = "http_error", response.data[:300].decode(errors="replace").strip() or str(response.reason)
    return Error(response.status, code, detail, response.headers.get("X-Request-Id"))


def _unreachable(url: str, cause: Exception) -> Unreachable:
    if isinstance(cause.__cause__, ConnectionRefusedError):
        return Unreachable(f"nothing listens at {url}: start quantd there, or set QUANTD_URL to where it runs")
    return Unreachable(f"no answer from quantd at {url}: {cause}")


def _retry_after(response: urllib3.BaseHTTPResponse) -> float:
    """The seconds that `response` asks us to wait."""
    text = response.headers.get("Retry-After", "0")
    try:
        return int(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
    except ValueError:
        return 0


def _file_pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


def _cut(pieces: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
    """A socket's timeout is for the whole of what it is handed, so it is handed little at a time."""
    for piece in pieces:
        yield from (memoryview(piece)[start : start + _PIECE_BYTES] for start in range(0, len(piece), _PIECE_BYTES))


def _payload(body: Body) -> tuple[int, bytes | Iterable[Any]]:
    """The length of `body`, and its bytes from the start."""
    if isinstance(body, Stream):
        return body.size, _cut(body.pieces())
    if isinstance(body, Path):
        # An unreadable file must fail here. Inside urllib3, its error would look like a broken connection.
        body.open("rb").close()
        return body.stat().st_size, _file_pieces(body)
    size = sum(map(len, body))
    return size, b"".join(body) if size <= _PIECE_BYTES else _cut(body)


def read_all(response: urllib3.BaseHTTPResponse) -> bytes:
    return response.data


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: Mapping[str, Any]
    body: Body = ()
    key: str | None = None  # Its Idempotency-Key.
    accept: str = "*/*"
    is_long: bool = False  # Whether /calls lists it, so that it is waited for while it makes progress.
    stop: threading.Event | None = None  # Setting it gives a long call up, with CancelledError.
    headers: Mapping[str, str] = field(default_factory=dict)


class Retries:
    """The pauses between the attempts at one call, which end `seconds` after its first failure."""

    def __init__(self, url: str, seconds: float, stop: threading.Event | None):
        self._url, self._seconds, self._stop = url, seconds, stop
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE

    @property
    def has_failed(self) -> bool:
        return self._deadline is not None

    def pause(self, failure: Error | Unreachable, asked: float = 0) -> None:
        """Waits for at least the `asked` seconds, or raises `failure` if there is no time for another attempt."""
        if self._stop and self._stop.is_set():
            raise CancelledError
        level = logging.INFO if self.has_failed else logging.WARNING
        self._deadline = self._deadline or time.monotonic() + self._seconds
        left = self._deadline - time.monotonic()
        if left <= max(asked, 0):
            raise failure from None
        _log.log(level, "%s; trying again for %.0f s", failure, left)
        time.sleep(min(max(asked, 0) + _jitter.uniform(self._pause / 2, self._pause), left))
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)

    def pause_after_loss(self, cause: Exception) -> None:
        failure = _unreachable(self._url, cause)
        if "CERTIFICATE_VERIFY_FAILED" in str(cause):
            raise failure from cause
        self.pause(failure)


class Transport:
    """The connections to one daemon. A Transport may be shared by threads, inherited through a fork, and pickled."""

    def __init__(self, url: str, token: str | None, timeout: float, retry_seconds: float, ca_file: str | None):
        parts = urllib3.util.parse_url(url)
        if parts.scheme not in ("http", "https") or not parts.host:
            raise ValueError(f"{url!r} is not a daemon's URL, such as http://127.0.0.1:8080")
        self.url = url.rstrip("/")
        self._prefix = (parts.path or "").rstrip("/")
        self._tls = {"ca_certs": ca_file} if parts.scheme == "https" else {}
        self._token = token
        self._timeout = urllib3.Timeout(connect=timeout, read=timeout)
        self._retry_seconds = retry_seconds
        self._owned: tuple[int, urllib3.HTTPConnectionPool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_owned": None}

    def close(self) -> None:
        owned, self._owned = self._owned, None
        if owned and owned[0] == os.getpid():
            owned[1].close()

    def _pool(self) -> urllib3.HTTPConnectionPool:
        # Each process makes its own pool, since a forked child that used its parent's sockets would read the parent's
        # replies. No lock guards this, because a child could inherit the lock while it is held. Threads that race here
        # each make a pool, and the extra pools are dropped after one request.
        owned = self._owned
        if owned is None or owned[0] != os.getpid():
            owned = self._owned = (os.getpid(), self._new_pool())
        return owned[1]

    def _new_pool(self) -> urllib3.HTTPConnectionPool:
        pool = urllib3.connection_from_url(self.url, maxsize=_KEPT_CONNECTIONS, **self._tls)
        pool.ConnectionCls = SecureConnection if self._tls else Connection
        return pool

    def _progress(self, request_id: str) -> Hashable:
        """How far a call is, or None. A balancer may keep a connection on one replica, so each poll has a new one."""
        try:
            with self._new_pool() as pool, self._open(Request("GET", "/calls", {}), pool) as response:
                calls = json.loads(response.data)["calls"]
            return next(((call["stage"], call["progress"]) for call in calls if call["id"] == request_id), None)
        except (urllib3.exceptions.HTTPError, OSError, ValueError, KeyError, TypeError):
            return None

    def _open(self, request: Request, pool: urllib3.HTTPConnectionPool) -> urllib3.BaseHTTPResponse:
        query = {name: query_text(value) for name, value in request.query.items() if value is not None}
        target = self._prefix + request.path + ("?" + urlencode(query, quote_via=quote) if query else "")
        headers = {"Accept": request.accept, **request.headers}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        if request.key is not None:
            headers["Idempotency-Key"] = quote(request.key)
            headers["Idempotency-Keep"] = "fact"
        payload = None
        if request.method in ("POST", "PUT"):
            size, payload = _payload(request.body)
            headers["Content-Length"] = str(size)
        watch = None
        if request.is_long:
            request_id = headers["X-Request-Id"] = uuid.uuid4().hex
            watch = Watch(lambda: self._progress(request_id), request.stop)
        before = current_watch.set(watch)
        try:
            return pool.urlopen(
                request.method,
                target,
                payload,
                headers,
                retries=False,
                redirect=False,
                timeout=self._timeout,
                preload_content=False,
            )
        finally:
            current_watch.reset(before)

    def open(self, request: Request, retries: Retries) -> urllib3.BaseHTTPResponse:
        """Sends `request` until it succeeds. Returns the reply with its body unread, for the caller to close."""
        while True:
            try:
                response = self._open(request, self._pool())
                # A retried DELETE gets 404 if an earlier attempt succeeded but its reply was lost.
                deleted = request.method == "DELETE" and response.status == 404 and retries.has_failed
                if 200 <= response.status < 300 or deleted:
                    return response
                with response:
                    refusal = _refusal(response)
            except urllib3.exceptions.HTTPError as cause:
                retries.pause_after_loss(cause)
                continue
            if refusal.status not in _BUSY_OR_DOWN:
                raise refusal
            retries.pause(refusal, _retry_after(response))

    def retries(self, request: Request) -> Retries:
        return Retries(self.url, self._retry_seconds, request.stop)

    def send(self, request: Request, read: Callable[[urllib3.BaseHTTPResponse], T]) -> T:
        """Sends `request`, retrying for up to `retry_seconds`. Returns what `read` makes of the successful reply."""
        retries = self.retries(request)
        while True:
            try:
                with self.open(request, retries) as response:
                    return read(response)
            except urllib3.exceptions.HTTPError as cause:
                retries.pause_after_loss(cause)

    def read(self, path: str, **query: Any) -> Any:
        """The JSON of a GET."""
        return json.loads(self.send(Request("GET", path, query, accept="application/json"), read_all))

    def write(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        body: Body = (),
        key: str | None = None,
        stop: threading.Event | None = None,
    ) -> Any:
        """The JSON reply to a call that changes a session. An idempotency key keeps retries from counting twice."""
        is_long = query.get("calibrator") is not None
        request = Request(method, path, query, body, key or uuid.uuid4().hex, "application/json", is_long, stop)
        return json.loads(self.send(request, read_all) or "{}")
