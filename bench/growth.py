"""What ten times the elements, calibrators or sessions cost. Each size has a daemon of its own, on an SQLite file."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable

import safetensors.numpy
from calls import CALIBRATE, as_json, gaussian
from measure import Call, Goal, Table, best_times, figure, ms, require
from support.daemon import npy

import clients
from clients import Connection

ROUNDS = 7
SECONDS_EACH = 1.5
MOST_TIME = 12
MOST_MEMORY = 1.1  # The same, but for the noise of a small process.
WIDTH = 1000

# Prepares a daemon for a size, checks an answer, and returns the call to time.
Case = Callable[[Connection, int], Call]


def posting(target: str, encode: Callable[[int], bytes]) -> Case:
    return lambda connection, size: connection.poster(target, encode(size))


def matrix(size: int) -> bytes:
    return npy(gaussian(size // WIDTH, WIDTH))


def checkpoint(size: int) -> bytes:
    return safetensors.numpy.save({"layer.weight": gaussian(size // WIDTH, WIDTH)})


def batches(size: int) -> bytes:
    return safetensors.numpy.save({f"layer.{number}": row for number, row in enumerate(gaussian(size, 512))})


def reading(target: str, method: str) -> Case:
    def prepare(connection: Connection, size: int) -> Call:
        reply = connection.call("POST", f"{CALIBRATE}&method={method}", batches(size))
        require(len(json.loads(bytes(reply))["calibrators"]) == size, "the number of calibrators")
        return functools.partial(connection.call, "GET", target)

    return prepare


def searching(connection: Connection, size: int) -> Call:
    """Each listing follows a batch, or its thresholds would be remembered."""
    feed = connection.poster(f"{CALIBRATE}&method=entropy", batches(size))
    return lambda: (feed(), connection.call("GET", "/sessions/bench/calibrators"))


def making_sessions(connection: Connection, size: int) -> Call:
    numbers = itertools.count()
    return lambda: [connection.call("POST", f"/sessions?session=s{next(numbers)}") for _ in range(size)]


def listing_sessions(connection: Connection, size: int) -> Call:
    def count_all() -> int:
        count, after = 0, ""
        while page := json.loads(bytes(connection.call("GET", f"/sessions?limit=100{after}")))["sessions"]:
            count, after = count + len(page), f"&after={page[-1]['session']}"
        return count

    making_sessions(connection, size)()
    require(count_all() == size, "the number of sessions")
    return count_all


CASES: list[tuple[str, int, Case, bool]] = [  # With the smaller size, and whether the body is streamed.
    ("elements: `/quantize`, `.npy`", 4_000_000, posting("/quantize?axis=-1", matrix), False),
    ("elements: `/quantize`, JSON", 100_000, posting("/quantize", lambda size: as_json(gaussian(size))), False),
    ("elements: `/calibrate`, a histogram", 4_000_000, posting(f"{CALIBRATE}&method=entropy", matrix), True),
    ("elements: a checkpoint", 4_000_000, posting("/sessions/bench/weights", checkpoint), True),
    ("calibrators: one `/calibrate`", 500, posting(CALIBRATE, batches), False),
    ("calibrators: listed", 500, reading("/sessions/bench/calibrators", "max"), False),
    ("calibrators: fed and listed, with `entropy`", 100, searching, False),
    ("calibrators: exported as state", 500, reading("/sessions/bench/export?to=state", "percentile"), False),
    ("sessions: made", 100, making_sessions, False),
    ("sessions: listed", 300, listing_sessions, False),
]


def ten_times(call: Call) -> None:
    for _ in range(10):
        call()


def run() -> list[Table]:
    columns = [
        "What grows",
        "From",
        "ms",
        "Ten times as many, ms",
        "Ratio",
        "Ratio to the mean of ten",
        "Ratio of peak memory",
    ]
    table = Table("With an SQLite file.", columns)
    for name, size, case, is_streamed in CASES:
        with clients.quantd() as few, clients.quantd() as many:
            calls = {"few": case(Connection(few.port), size), "many": case(Connection(many.port), 10 * size)}
            times = best_times(calls, ROUNDS, SECONDS_EACH)
            memory = Goal(many.peak_memory() / few.peak_memory(), most=MOST_MEMORY) if is_streamed else ""
            # Only now, so that these calls count in neither of the figures above.
            even = best_times(calls | {"few": functools.partial(ten_times, calls["few"])}, ROUNDS, SECONDS_EACH)
        ratio = Goal(times["many"] / times["few"], most=MOST_TIME)
        to_mean = figure(even["many"] / (even["few"] / 10))
        table.add(name, f"{size:,}", ms(times["few"]), ms(times["many"]), ratio, to_mean, memory)
    return [table]
