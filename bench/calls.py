"""Whole requests over loopback, beside the sink, the FastAPI script and bare SQLite."""

from __future__ import annotations

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from library import Array
from measure import Goal, Table, best_times, figure, ms, require
from support.daemon import npy

import clients
from clients import CLIENTS, Connection, calls_a_second

ROUNDS = 60
LOAD_ROUNDS = 10
COMMIT_ROUNDS = 3
CALIBRATE = "/calibrate?session=bench"


def gaussian(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def as_json(x: Array) -> bytes:
    return json.dumps({"input": x.tolist()}).encode()


def codes_of(x: Array, reduced: int | None = None) -> Array:
    codes: Array = np.rint(x / (np.abs(x).max(reduced) / np.float32(127))).astype(np.int8)
    return codes


class Race:
    """One call, to each of the three servers."""

    def __init__(self, ports: dict[str, int], target: str, body: bytes, script_target: str | None = None):
        self.ports, self.body = ports, body
        self.targets = {"quantd": target, "script": script_target or target}
        posts = {name: Connection(ports[name]).poster(each, body) for name, each in self.targets.items()}
        self.ours, self.theirs = (bytes(post()) for post in posts.values())
        self.targets["sink"] = f"/{len(self.ours)}"
        posts["sink"] = Connection(ports["sink"]).poster(self.targets["sink"], body)
        require(len(posts["sink"]()) == len(self.ours), "the size of the sink's reply")
        self.posts = {name: posts[name] for name in ports}

    def latencies(self) -> dict[str, float]:
        return best_times(self.posts, ROUNDS)

    def rates(self) -> dict[str, float]:
        best = dict.fromkeys(self.ports, 0.0)
        for _ in range(LOAD_ROUNDS):
            for name, port in self.ports.items():
                best[name] = max(best[name], calls_a_second(port, self.targets[name], self.body)[0])
        return best


def calibrate_race(ports: dict[str, int], x: Array) -> Race:
    race = Race(ports, CALIBRATE, npy(x))
    found = json.loads(race.ours)["calibrators"]["input"]["observed_amax"], json.loads(race.theirs)["input"]
    require(np.all(np.array(found, np.float32) == np.abs(x).max()), "/calibrate")
    return race


def npy_race(ports: dict[str, int], x: Array) -> Race:
    race, expected = Race(ports, "/quantize?axis=-1", npy(x), "/quantize-npy"), codes_of(x, 0)
    require(np.array_equal(safetensors.numpy.load(race.ours)["values"], expected), "quantd's /quantize of .npy")
    require(race.theirs.endswith(expected.tobytes()), "the script's /quantize of .npy")
    return race


def json_race(ports: dict[str, int], x: Array) -> Race:
    race = Race(ports, "/quantize", as_json(x))
    for reply in (race.ours, race.theirs):
        require(json.loads(reply)["values"] == codes_of(x).tolist(), "/quantize in JSON")
    return race


@contextlib.contextmanager
def servers() -> Iterator[dict[str, int]]:
    """Their ports. They take turns on the last core."""
    with contextlib.ExitStack() as running:
        with clients.on_one_core(-1):
            ports = {
                "quantd": running.enter_context(clients.quantd(store="memory")).port,
                "sink": running.enter_context(clients.sink()),
                "script": running.enter_context(clients.script()),
            }
        yield ports


def run() -> list[Table]:
    columns = ["Request", "quantd", "Sink", "Script", "Our time over the sink's", "The script's time over ours"]
    table, large = Table("With `--store memory`. Every scale is derived.", columns), gaussian(2048, 2048)
    with servers() as ports, clients.on_one_core(0):
        rows: list[tuple[str, Race, dict[str, Any], dict[str, Any]]] = [
            ("`/calibrate`, 16 MiB `.npy`", calibrate_race(ports, large), {"most": 1.3}, {}),
            ("`/quantize?axis=-1`, 16 MiB `.npy`", npy_race(ports, large), {"most": 1.5}, {}),
            ("`/quantize`, 100,000 numbers in JSON", json_race(ports, gaussian(100_000)), {}, {"least": 5}),
        ]
        for name, race, to_sink, to_script in rows:
            times = race.latencies()
            table.add(
                name,
                *(f"{ms(each)} ms" for each in times.values()),
                Goal(times["quantd"] / times["sink"], **to_sink),
                Goal(times["script"] / times["quantd"], **to_script),
            )
            table.compare(name, times["quantd"], "the script", times["script"])
        rates = json_race(ports, gaussian(64)).rates()
        table.add(
            f"`/quantize`, 64 numbers in JSON, {CLIENTS} clients",
            *(f"{figure(each)} a second" for each in rates.values()),
            figure(rates["sink"] / rates["quantd"]),
            Goal(rates["quantd"] / rates["script"], least=5),
        )
    return [table]


def bare_commits_a_second(path: Path) -> float:
    """One row changed by each, and as durable as quantd's."""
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
    table.add(f"`/calibrate`, 64 numbers in JSON, {CLIENTS} clients", figure(bare), goal)
    return [table]
