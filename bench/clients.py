"""Clients that cost as little as they can, and the servers that quantd is compared with."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from library import BUILD, BUILT
from measure import require
from support.daemon import Daemon

CLIENTS = 16


def request(method: str, target: str, body: bytes = b"") -> bytes:
    head = f"{method} {target} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


class Connection:
    """A keep-alive connection that reads every reply into the same buffer."""

    def __init__(self, port: int):
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.room = bytearray(1 << 16)

    def call(self, method: str, target: str, body: bytes = b"") -> memoryview:
        """Returns the body of the reply, which the next call will overwrite."""
        return self._exchange(target, request(method, target, body))

    def poster(self, target: str, body: bytes, method: str = "POST") -> Callable[[], memoryview]:
        """Returns a function that sends this request.

        The request is put at the start of a memory page, like the socket's buffers. On Zen 3, Linux takes up to three
        times as long to copy a request whose offset in its page is a few bytes less than the buffer's.
        """
        text = request(method, target, body)
        placed = mmap.mmap(-1, len(text), mmap.MAP_PRIVATE)
        placed.write(text)
        return functools.partial(self._exchange, target, placed)

    def _exchange(self, target: str, sent: bytes | mmap.mmap) -> memoryview:
        self.socket.sendall(sent)
        have = 0
        while (end := self.room.find(b"\r\n\r\n", 0, have)) < 0:
            have += self._receive(have)
        require(self.room.startswith(b"HTTP/1.1 2"), f"{target} answered {bytes(self.room[: min(have, 800)])!r}")
        length = re.search(rb"(?i)content-length: (\d+)", self.room[:end])
        size = end + 4 + (int(length[1]) if length else 0)
        if size > len(self.room):
            self.room = self.room + bytes(size)
        while have < size:
            have += self._receive(have)
        return memoryview(self.room)[end + 4 : size]

    def _receive(self, start: int) -> int:
        count = self.socket.recv_into(memoryview(self.room)[start:])
        require(count, "a server closed its connection")
        return count


def calls_a_second(port: int, target: str, body: bytes, seconds: int = 1, count: int = CLIENTS) -> tuple[float, int]:
    """Posts `body` from `count` connections with wrk. Returns the replies a second, and the number of replies."""
    with tempfile.NamedTemporaryFile(suffix=".lua") as script:
        script.write(b'wrk.method = "POST"\nwrk.body = "%s"\n' % b"".join(b"\\%03d" % byte for byte in body))
        script.flush()
        command = ["wrk", "-t1", f"-c{count}", f"-d{seconds}s", "--timeout=60s", "-s", script.name]
        command.append(f"http://127.0.0.1:{port}{target}")
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    require("Non-2xx" not in report and "Socket errors" not in report, report)
    return float(report.split("Requests/sec:")[1].split()[0]), int(report.split(" requests in")[0].split()[-1])


@contextlib.contextmanager
def on_one_core(index: int) -> Iterator[None]:
    """Pins this thread to one core inside the `with` block. A process that is started there stays pinned for good."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(allowed)[index]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@contextlib.contextmanager
def serving(*command: str | Path, **environment: str) -> Iterator[int]:
    """Runs a server whose standard input is a listening loopback socket, and yields the port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        process = subprocess.Popen(command, stdin=listener.fileno(), env=os.environ | environment)
    try:
        yield port
    finally:
        process.kill()
        process.wait()


def sink() -> contextlib.AbstractContextManager[int]:
    return serving(BUILT / "bench_sink")


def script() -> contextlib.AbstractContextManager[int]:
    """Runs script.py. glibc is told to keep freed memory, or a large call would take up to three times as long."""
    keep = str(1 << 30)
    path = Path(__file__).with_name("script.py")
    return serving(sys.executable, path, MALLOC_TRIM_THRESHOLD_=keep, MALLOC_MMAP_THRESHOLD_=keep)


@contextlib.contextmanager
def quantd(build: Path = BUILD, *flags: str, **options: Any) -> Iterator[Daemon]:
    """A daemon that gives each call one thread, as its peers do. Its log and any store go on the disk of this build."""
    with (
        tempfile.TemporaryDirectory(dir=BUILT) as folder,
        Daemon(Path(folder), "--threads", "1", *flags, binary=build / "quantd", **options) as daemon,
    ):
        yield daemon
