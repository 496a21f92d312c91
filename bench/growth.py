"""What ten times the elements, rows, calibrators or sessions cost. Each size has its own daemon, on an SQLite file."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.numpy
from calls import CALIBRATE, as_json, gaussian
from measure import Call, Comparable, Cost, Goal, Table, best_times, figure, ms, require, timed
from support.daemon import npy
from weights.solving import MOMENTS, SOLVE

import clients
from clients import Connection

ROUNDS = 7
SECONDS_EACH = 1.5
MOST_TIME = 12
MOST_MEMORY = 1.1  # Memory should not grow at all, but the peak of a small process varies by this much.
WIDTH = 1000

# A case fills a daemon with whatever a size needs, and returns the call to time.
Case = Callable[[Connection, int], Call]


@functools.lru_cache(1)
def body(encode: Callable[[int], bytes], size: int) -> bytes:
    """The latest body is kept, since against.py sends it to many daemons and it takes longer to make than to send."""
    return encode(size)


def posting(target: str, encode: Callable[[int], bytes]) -> Case:
    return lambda connection, size: connection.poster(target, body(encode, size))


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
    """Sends a batch before each listing, so that the daemon cannot answer from its cache of thresholds."""
    feed = connection.poster(f"{CALIBRATE}&method=entropy", batches(size))
    return lambda: (feed(), connection.call("GET", "/sessions/bench/calibrators"))


def solving(connection: Connection, size: int) -> Call:
    """The factored moments stay in the daemon's cache, so that only the part which grows is timed."""
    connection.call("POST", MOMENTS, matrix(WIDTH * WIDTH))
    return connection.poster(SOLVE, matrix(size * WIDTH), "PUT")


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


# The name, the smaller size, the case, and whether its body is streamed.
CASES: list[tuple[str, int, Case, bool]] = [
    ("elements: `/quantize`, `.npy`", 4_000_000, posting("/quantize?axis=-1", matrix), False),
    ("elements: `/quantize`, JSON", 100_000, posting("/quantize", lambda size: as_json(gaussian(size))), False),
    ("elements: `/calibrate`, a histogram", 4_000_000, posting(f"{CALIBRATE}&method=entropy", matrix), True),
    ("elements: a checkpoint", 4_000_000, posting("/sessions/bench/weights", checkpoint), True),
    ("rows: `/calibrate`, moments", 2000, posting(MOMENTS, lambda size: matrix(size * WIDTH)), True),
    ("rows: a solved weight", 1024, solving, False),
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


def comparables() -> Iterator[Comparable]:
    @contextlib.contextmanager
    def start(case: Case, size: int, build: Path) -> Iterator[Cost]:
        with clients.quantd(build) as daemon:
            yield timed(case(Connection(daemon.port), size))

    @contextlib.contextmanager
    def start_for_memory(case: Case, size: int, build: Path) -> Iterator[Cost]:
        with clients.quantd(build) as daemon:
            case(Connection(daemon.port), size)()
            yield lambda: daemon.peak_memory() / 1e6

    for name, size, case, is_streamed in CASES:
        for each in (size, 10 * size):
            yield Comparable(f"{name}, {each:,}", functools.partial(start, case, each))
        if is_streamed:
            yield Comparable(f"{name}, peak memory", functools.partial(start_for_memory, case, 10 * size), "MB")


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
            # These calls come last, so that they affect neither the times nor the peak memory above.
            even = best_times(calls | {"few": functools.partial(ten_times, calls["few"])}, ROUNDS, SECONDS_EACH)
        ratio = Goal(times["many"] / times["few"], most=MOST_TIME)
        to_mean = figure(even["many"] / (even["few"] / 10))
        table.add(name, f"{size:,}", ms(times["few"]), ms(times["many"]), ratio, to_mean, memory)
    return [table]
