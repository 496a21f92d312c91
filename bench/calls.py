"""Whole requests over loopback, beside the sink, the FastAPI script and bare SQLite."""

from __future__ import annotations

import contextlib
import json
import math
import sqlite3
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors.numpy
from library import Array
from measure import Comparable, Cost, Goal, Table, best_times, figure, ms, require, timed
from support.daemon import npy

import clients
from clients import CLIENTS, Connection, calls_a_second

ROUNDS = 60
LOAD_ROUNDS = 10
COMMIT_ROUNDS = 3
CALIBRATE = "/calibrate?session=bench"
COMMITS = f"`/calibrate`, 64 numbers in JSON, {CLIENTS} clients"

T = TypeVar("T")


def gaussian(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def as_json(x: Array) -> bytes:
    return json.dumps({"input": x.tolist()}).encode()


def scale_of(x: Array, reduced: int | None = None) -> Array:
    scale: Array = np.abs(x).max(reduced) / np.float32(127)
    return scale


def codes_of(x: Array, reduced: int | None = None) -> Array:
    codes: Array = np.rint(x / scale_of(x, reduced)).astype(np.int8)
    return codes


@dataclass(frozen=True)
class Request:
    """A call that quantd and the script both answer. `is_right` takes quantd's reply and the script's."""

    name: str
    target: str
    script_target: str
    body: bytes
    is_right: Callable[[bytes, bytes], bool]
    most_sinks: float = math.inf  # The target for our time over the sink's.
    least_lead: float = 0  # The target for the script's time over ours.


def calibrating(x: Array) -> Request:
    def is_right(ours: bytes, theirs: bytes) -> bool:
        found = json.loads(ours)["calibrators"]["input"]["observed_amax"], json.loads(theirs)["input"]
        return bool(np.all(np.array(found, np.float32) == np.abs(x).max()))

    return Request("`/calibrate`, 16 MiB `.npy`", CALIBRATE, CALIBRATE, npy(x), is_right, most_sinks=1.3)


def quantizing_npy(x: Array) -> Request:
    def is_right(ours: bytes, theirs: bytes) -> bool:
        codes = codes_of(x, 0)
        return np.array_equal(safetensors.numpy.load(ours)["values"], codes) and theirs.endswith(codes.tobytes())

    name = "`/quantize?axis=-1`, 16 MiB `.npy`"
    return Request(name, "/quantize?axis=-1", "/quantize-npy", npy(x), is_right, most_sinks=1.35)


def both_hold(member: str, expected: Array) -> Callable[[bytes, bytes], bool]:
    return lambda *replies: all(np.array_equal(np.float32(json.loads(each)[member]), expected) for each in replies)


def quantizing_json(x: Array, remark: str = "") -> Request:
    name = f"`/quantize`, {x.size:,} numbers in JSON{remark}"
    return Request(name, "/quantize", "/quantize", as_json(x), both_hold("values", codes_of(x)), least_lead=5)


def quantizing_csv(x: Array) -> Request:
    body = "".join(",".join(map(str, row)) + "\n" for row in x).encode()
    name = f"`/quantize`, {x.size:,} numbers in CSV"
    return Request(name, "/quantize", "/quantize-csv", body, both_hold("values", codes_of(x)))


def answering_floats(x: Array) -> Request:
    name, floats = f"`/fake-quantize`, a reply of {x.size:,} floats in JSON", codes_of(x) * scale_of(x)
    return Request(name, "/fake-quantize?format=json", "/fake-quantize", npy(x), both_hold("output", floats))


def single_requests() -> list[Request]:
    large, vector = gaussian(2048, 2048), gaussian(100_000)
    text = [quantizing_json(vector), quantizing_csv(vector.reshape(1000, 100)), answering_floats(vector)]
    return [calibrating(large), quantizing_npy(large), *text]


def crowd_request() -> Request:
    return quantizing_json(gaussian(64), f", {CLIENTS} clients")


class Race:
    """Sends one request to each of the three servers, after checking their replies."""

    def __init__(self, ports: dict[str, int], request: Request):
        self.ports, self.body = ports, request.body
        self.targets = {"quantd": request.target, "script": request.script_target}
        posts = {name: Connection(ports[name]).poster(each, self.body) for name, each in self.targets.items()}
        ours, theirs = (bytes(post()) for post in posts.values())
        require(request.is_right(ours, theirs), request.name)
        self.targets["sink"] = f"/{len(ours)}"
        posts["sink"] = Connection(ports["sink"]).poster(self.targets["sink"], self.body)
        require(len(posts["sink"]()) == len(ours), "the size of the sink's reply")
        self.posts = {name: posts[name] for name in ports}

    def latencies(self) -> dict[str, float]:
        return best_times(self.posts, ROUNDS)

    def rates(self) -> dict[str, float]:
        best = dict.fromkeys(self.ports, 0.0)
        for _ in range(LOAD_ROUNDS):
            for name, port in self.ports.items():
                best[name] = max(best[name], calls_a_second(port, self.targets[name], self.body)[0])
        return best


@contextlib.contextmanager
def on_the_last_core(server: contextlib.AbstractContextManager[T]) -> Iterator[T]:
    """Runs `server` pinned to the last core, which leaves the first core to the client."""
    with contextlib.ExitStack() as running:
        with clients.on_one_core(-1):
            started = running.enter_context(server)
        yield started


def run() -> list[Table]:
    columns = ["Request", "quantd", "Sink", "Script", "Our time over the sink's", "The script's time over ours"]
    table = Table("With `--store memory`. Every scale is derived.", columns)
    with (
        on_the_last_core(clients.quantd(store="memory")) as daemon,
        on_the_last_core(clients.sink()) as sink,
        on_the_last_core(clients.script()) as script,
        clients.on_one_core(0),
    ):
        ports = {"quantd": daemon.port, "sink": sink, "script": script}
        for request in single_requests():
            times = Race(ports, request).latencies()
            table.add(
                request.name,
                *(f"{ms(each)} ms" for each in times.values()),
                Goal(times["quantd"] / times["sink"], most=request.most_sinks),
                Goal(times["script"] / times["quantd"], least=request.least_lead),
            )
            table.compare(request.name, times["quantd"], "the script", times["script"])
        request = crowd_request()
        rates = Race(ports, request).rates()
        table.add(
            request.name,
            *(f"{figure(each)} a second" for each in rates.values()),
            figure(rates["sink"] / rates["quantd"]),
            Goal(rates["quantd"] / rates["script"], least=request.least_lead),
        )
    return [table]


def ms_a_call_in_a_crowd(port: int, target: str, body: bytes) -> Cost:
    return lambda: 1000 / calls_a_second(port, target, body)[0]


def comparables() -> Iterator[Comparable]:
    @contextlib.contextmanager
    def start(request: Request, is_crowd: bool, build: Path) -> Iterator[Cost]:
        with on_the_last_core(clients.quantd(build, store="memory")) as daemon:
            if is_crowd:
                cost = ms_a_call_in_a_crowd(daemon.port, request.target, request.body)
            else:
                cost = timed(Connection(daemon.port).poster(request.target, request.body))
            yield clients.on_one_core(0)(cost)

    for request in single_requests():
        yield Comparable(request.name, partial(start, request, False))
    request = crowd_request()
    yield Comparable(request.name, partial(start, request, True))


def commit_comparables() -> Iterator[Comparable]:
    @contextlib.contextmanager
    def start(build: Path) -> Iterator[Cost]:
        with clients.quantd(build) as daemon:
            yield ms_a_call_in_a_crowd(daemon.port, CALIBRATE, as_json(gaussian(64)))

    yield Comparable(COMMITS, start)


def bare_commits_a_second(path: Path) -> float:
    """The rate of commits that each change one row, with the settings for durability that quantd uses."""
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        "CREATE TABLE IF NOT EXISTS t (id INTEGER PRIMARY KEY, n); INSERT OR REPLACE INTO t VALUES (1, -1)"
    )
    start, commits = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < 1:
        database.execute("UPDATE t SET n = ? WHERE id = 1", (commits,))
        commits += 1
    database.close()
    return commits / seconds


def run_commits() -> list[Table]:
    ours = bare = 0.0
    answered = 0
    with clients.quantd() as daemon:
        for _ in range(COMMIT_ROUNDS):
            rate, count = calls_a_second(daemon.port, CALIBRATE, as_json(gaussian(64)))
            ours, answered = max(ours, rate), answered + count
            bare = max(bare, bare_commits_a_second(daemon.directory / "bare.db"))
        daemon.kill()
        daemon.start()
        kept = daemon.get("/sessions/bench/calibrators/input").json()["batches"]
        require(answered <= kept <= answered + COMMIT_ROUNDS * CLIENTS, f"{answered} batches answered, and {kept} kept")
    table = Table("With an SQLite file.", ["Request", "Bare SQLite's commits a second", "quantd's calls a second"])
    goal = Goal(ours, least=round(min(3 * bare, 10_000)))
    table.add(COMMITS, figure(bare), goal)
    return [table]
