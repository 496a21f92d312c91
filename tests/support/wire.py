"""HTTP on bare sockets, for requests that an ordinary client will not send, and ways to watch a daemon."""

from __future__ import annotations

import http.client
import os
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from support.daemon import BINARY, Client, Daemon, Reply

T = TypeVar("T")


def run_quantd(*flags: str, cwd: Path, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a command that is expected to end by itself."""
    environment = {**os.environ, **(env or {})}
    return subprocess.run([str(BINARY), *flags], cwd=cwd, env=environment, capture_output=True, text=True, timeout=60)


def make_certificate(folder: Path, name: str) -> tuple[str, str]:
    """The paths of a new self-signed certificate for 127.0.0.1, and of its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=quantd"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return str(certificate), str(key)


def wait_for(condition: Callable[[], T | None], seconds: float = 60) -> T:
    """Calls `condition` until its result is true, and returns that result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def connect(client: Client) -> socket.socket:
    return socket.create_connection(("127.0.0.1", client.port), timeout=120)


def send_head(client: Client, first_line: str, *headers: str) -> socket.socket:
    """Opens a connection and sends a request up to its body."""
    connection = connect(client)
    connection.sendall("\r\n".join([f"{first_line} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode("latin-1"))
    return connection


def read_reply(connection: socket.socket) -> Reply:
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def read_to_end(connection: socket.socket) -> bytes:
    """All that comes until the other side closes or resets the connection."""
    pieces = []
    try:
        while piece := connection.recv(1 << 20):
            pieces.append(piece)
    except ConnectionResetError:
        pass
    return b"".join(pieces)


def metrics(client: Client, headers: Mapping[str, str] | None = None) -> dict[str, float]:
    """Each sample of /metrics, under its name and labels."""
    lines = client.get("/metrics", headers=headers).ok().body.decode().splitlines()
    return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if not line.startswith("#")}


def log_line(daemon: Daemon, text: str) -> str:
    """The one line of the log that holds `text`. This waits, since a request is logged only after its reply."""
    (line,) = wait_for(lambda: [line for line in daemon.log().split("\n") if text in line])
    return line


def reset_once_at_work(daemon: Daemon, connection: socket.socket) -> str:
    """Resets the connection of the only running call, whose id is "mine". Returns that call's line of the log."""
    wait_for(lambda: metrics(daemon)["quantd_work_running"] == 1, 300)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
    wait_for(lambda: "id=mine" in daemon.log(), 300)
    return log_line(daemon, "id=mine")
