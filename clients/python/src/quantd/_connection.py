"""urllib3's connections, with timeouts that suit large bodies and long solves."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.response import HTTPResponse

_SECONDS_TO_CONNECT = 10
_LONGEST_POLL_PAUSE = 1.0
_POLLS_PER_TIMEOUT = 20  # Behind a load balancer, only some polls reach the replica that has the call.


@dataclass(frozen=True)
class Watch:
    """Waits for a reply for as long as its call makes progress."""

    poll: Callable[[], Hashable]  # Gives how far the call is, or None if that is not known.
    stop: threading.Event | None = None  # Setting it ends the wait.

    @contextlib.contextmanager
    def guarding(self, connection: socket.socket, timeout: float) -> Iterator[None]:
        """Breaks `connection`, and raises TimeoutError, once `timeout` seconds have passed with no progress."""
        ended, is_broken = threading.Event(), False

        def guard() -> None:
            nonlocal is_broken
            last, deadline = None, time.monotonic() + timeout
            while not ended.wait(min(_LONGEST_POLL_PAUSE, timeout / _POLLS_PER_TIMEOUT)):
                if (seen := self.poll()) not in (None, last):
                    last, deadline = seen, time.monotonic() + timeout
                with lock:
                    if not ended.is_set() and (time.monotonic() > deadline or (self.stop and self.stop.is_set())):
                        is_broken = True
                        with contextlib.suppress(OSError):
                            connection.shutdown(socket.SHUT_RDWR)
                        return

        # A poll may outlast the call. The lock keeps the guard from then breaking a connection that has been reused.
        lock = threading.Lock()
        threading.Thread(target=guard, name="quantd-watch", daemon=True).start()
        try:
            yield
        finally:
            with lock:
                ended.set()
            if is_broken:
                raise TimeoutError("the call made no progress")


# urllib3 has no way to hand an argument to the connection that it picks for a request.
current_watch: ContextVar[Watch | None] = ContextVar("current_watch", default=None)


class Connection(HTTPConnection):
    timeout: Any

    def connect(self) -> None:
        """urllib3 has one timeout for connecting and for sending the body, and only the first should be short."""
        timeout, self.timeout = self.timeout, min(self.timeout, _SECONDS_TO_CONNECT)
        try:
            super().connect()
        finally:
            self.timeout = timeout
        self.sock.settimeout(timeout)

    def getresponse(self) -> HTTPResponse:  # type: ignore[override]
        if (watch := current_watch.get()) is None:
            return super().getresponse()
        connection, timeout, self.timeout = self.sock, self.timeout, None
        try:
            with watch.guarding(connection, timeout):
                response = super().getresponse()
        finally:
            self.timeout = timeout
        with contextlib.suppress(OSError):  # A reply with no body may have closed the connection already.
            connection.settimeout(timeout)
        return response


class SecureConnection(Connection, HTTPSConnection):
    pass
