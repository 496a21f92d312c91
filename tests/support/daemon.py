"""Starts the real daemon, and makes HTTP calls to it."""

from __future__ import annotations

import http.client
import io
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("TEST_BINARY", ROOT / "build" / "quantd")).resolve()
SANITIZER_REPORT = re.compile(r"Sanitizer|runtime error:")


def npy(array: NDArray[Any]) -> bytes:
    """`array` as the bytes of an .npy file."""
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def peak_memory(pid: int) -> int:
    """The most bytes that the process has had resident. getrusage would also count its parent's, from before exec."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def ok(self) -> Reply:
        assert 200 <= self.status < 300, f"{self.status}: {self.body[:600]!r}"
        return self

    def json(self) -> Any:
        """The body of a successful reply, which must be strict JSON."""
        return json.loads(self.ok().body, parse_constant=_refuse_constant)

    def array(self) -> NDArray[Any]:
        result: NDArray[Any] = np.load(io.BytesIO(self.ok().body))
        return result

    def tensors(self) -> dict[str, NDArray[Any]]:
        return safetensors.numpy.load(self.ok().body)

    def refused(self, status: int, *words: str) -> dict[str, Any]:
        """Checks that this is a problem with `status` whose detail holds each of `words`, in any letter case."""
        assert self.status == status, f"{self.status}: {self.body[:600]!r}"
        assert self.headers["Content-Type"] == "application/problem+json"
        problem: dict[str, Any] = json.loads(self.body)
        for word in words:
            assert word.lower() in problem["detail"].lower(), problem["detail"]
        return problem


@dataclass
class Client:
    """Opens a new connection for each call, so several threads may share one Client."""

    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def call(
        self,
        method: str,
        /,
        path: str,
        body: Mapping[str, Any] | list[Any] | NDArray[Any] | bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        **query: Any,
    ) -> Reply:
        """Sends a dict or a list as JSON, an array as .npy, bytes as they are, and an iterator of bytes chunked."""
        payload: Any = body
        if isinstance(body, np.ndarray):
            payload = npy(body)
        elif isinstance(body, dict | list):
            payload = json.dumps(body, default=lambda array: array.tolist()).encode()
        if query:
            path += ("&" if "?" in path else "?") + urlencode(query)
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        try:
            connection.request(method, path, payload, dict(headers or {}))
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, path: str, **options: Any) -> Reply:
        return self.call("GET", path, **options)

    def post(self, path: str, body: Any = None, **options: Any) -> Reply:
        return self.call("POST", path, body, **options)

    def put(self, path: str, body: Any = None, **options: Any) -> Reply:
        return self.call("PUT", path, body, **options)

    def delete(self, path: str, **options: Any) -> Reply:
        return self.call("DELETE", path, **options)


class Daemon(Client):
    """A quantd on a free loopback port, which it keeps when restarted. Its log and default store go in `directory`."""

    def __init__(
        self,
        directory: Path,
        *flags: str,
        store: str = "quantd.db",
        env: Mapping[str, str] | None = None,
        binary: Path = BINARY,
    ):
        super().__init__(port=0)
        self.binary = binary
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.flags = ["--store", store, *flags]
        self.env = {**os.environ, **(env or {})}
        self.log_path = directory / "quantd.log"
        self.start()

    def start(self) -> None:
        with self.log_path.open("ab") as log:
            earlier = log.tell()
            command = [str(self.binary), "--listen", f"127.0.0.1:{self.port}", *self.flags]
            self.process = subprocess.Popen(command, cwd=self.directory, env=self.env, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            if found := re.search(rb"listening on https?://127\.0\.0\.1:(\d+)\D", self.log_path.read_bytes()[earlier:]):
                self.port = int(found[1])
                return
            time.sleep(0.005)
        self.kill()
        raise RuntimeError(f"quantd did not start:\n{self.log()[-2000:]}")

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def peak_memory(self) -> int:
        return peak_memory(self.process.pid)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> None:
        """Sends SIGTERM, and checks for a clean exit with no sanitizer's report. An earlier `kill` counts as clean."""
        if self.process.poll() is None:
            self.process.terminate()
        code = self.process.wait(60)
        log = self.log()
        assert code in (0, -signal.SIGKILL) and not SANITIZER_REPORT.search(log), f"exit {code}:\n{log[-6000:]}"

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
