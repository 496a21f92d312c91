"""Sends operations to the replicas, and records when each began and ended and what it got."""

from __future__ import annotations

import bisect
import http.client
import json
import math
import socket
import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from robustness.model import DONE, EMPTY, FROZEN, MISSING, READS, UNKNOWN, Call, Replayed
from robustness.operations import Operation
from support.daemon import Client, Reply
from support.wire import read_reply, send_head

CLOCK_ERROR = 0.05  # The store counts whole milliseconds, on a clock that NTP may adjust.


def _meaning(operation: Operation, reply: Reply) -> Hashable:
    """The reply in the model's terms, or None if it says that nothing happened."""
    if reply.status == 200:
        meaning = operation.read(reply)
        return Replayed(meaning) if reply.headers["Idempotent-Replayed"] else meaning
    code = json.loads(reply.body)["code"]
    meanings = {"not_found": MISSING, "frozen": FROZEN, "outcome_unknown": UNKNOWN, "unavailable": None, "busy": None}
    if operation.kind.startswith("export"):
        meanings["conflict"] = EMPTY
    assert code in meanings, f"{operation.method} {operation.target}: {reply.body!r}"
    return meanings[code]


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _is_told_to_continue(connection: socket.socket) -> bool:
    with connection.makefile("rb", buffering=0) as lines:
        return b" 100 " in lines.readline() and lines.readline() == b"\r\n"


class Recorder:
    """Any number of threads may share one."""

    def __init__(self) -> None:
        self._origin = time.monotonic()
        self._calls: list[tuple[str, Call]] = []
        self._writes: list[tuple[float, float]] = []  # When each began and ended, whatever it got.
        self._files: dict[str, int] = {}  # The hash of the export with each ETag.
        self.kills: list[tuple[float, float]] = []

    def now(self) -> float:
        return time.monotonic() - self._origin

    def send(self, port: int, session: str, operation: Operation, pause: float | None = None) -> Hashable:
        """With `pause`, the body stops halfway for so long. Returns the reply, or None if nothing happened."""
        body, start, visit, is_sent = operation.body, self.now(), None, False
        headers = [f"{name}: {value}" for name, value in operation.headers.items()]
        headers += (
            [f"Content-Length: {len(body)}"]
            if pause is None
            else ["Transfer-Encoding: chunked", "Expect: 100-continue"]
        )
        reply: Hashable
        try:
            is_sent = pause is None
            with send_head(Client(port), f"{operation.method} {operation.target}", *headers) as connection:
                if pause is not None:
                    if not _is_told_to_continue(connection):
                        return None
                    visit = Call("visit", None, DONE, start, self.now())
                    connection.sendall(_chunk(body[: len(body) // 2]))
                    time.sleep(pause)
                    body, start, is_sent = _chunk(body[len(body) // 2 :]) + _chunk(b""), self.now(), True
                connection.sendall(body)
                answer = read_reply(connection)
            end = self.now()
            reply = _meaning(operation, answer)
            if answer.status == 200 and operation.kind.startswith("export"):
                assert self._files.setdefault(answer.headers["ETag"], hash(answer.body)) == hash(answer.body)
        except ConnectionRefusedError:
            return None
        except (OSError, http.client.HTTPException):
            end, reply = self.now(), UNKNOWN if is_sent else None

        if operation.kind not in READS:
            self._writes.append((start, end))
        if reply is None or (reply == UNKNOWN and operation.kind in READS):
            return None
        if isinstance(reply, Replayed) and operation.headers.get("Idempotency-Keep") == "fact":
            self._calls.append((session, Call("recall", operation.args, reply.reply, start, end)))
            reply = Replayed(None)
        key = operation.headers.get("Idempotency-Key")
        call = Call(operation.kind, operation.args, reply, start, math.inf if reply == UNKNOWN else end, key, visit)
        self._calls.append((session, call))
        return reply

    def _clock(self, call: Call) -> float:
        """A write that shares a commit may go by a clock that was read when the first of them began."""
        earlier = self._writes[: bisect.bisect(self._writes, (call.start, math.inf))]
        return next((start for start, end in earlier if end >= call.start), call.start) - CLOCK_ERROR

    def histories(self, is_one_daemon: bool) -> dict[str, list[Call]]:
        """The calls to each session. No call may be under way."""
        self._writes.sort()
        histories: dict[str, list[Call]] = defaultdict(list)
        for session, call in self._calls:
            visit = call.visit
            if visit and is_one_daemon:
                kills = [start for start, end in self.kills if end >= visit.start]
                visit = replace(visit, kept_until=min([call.start, *kills]))
            histories[session] += [visit] if visit else []
            histories[session].append(replace(call, visit=visit, clock=self._clock(call)))
        return histories
