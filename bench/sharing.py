"""A busy session on PostgreSQL, beside the first release, and how long it makes another session wait."""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from library import BUILD, BUILT
from measure import Comparable, Cost, Goal, Table, figure, ms, require
from support.daemon import ROOT, Daemon
from support.postgres import Postgres

import clients

RELEASE = "6b840ff"
WORKERS, TENSORS = 32, 500
ROUNDS, SECONDS = 3, 6
WORK = f"`/calibrate`, {TENSORS} tensors a call, {WORKERS} workers, one session"
BODY = safetensors.numpy.save({f"t{i}": np.full(16, i, np.float32) for i in range(TENSORS)})


def built_release() -> Path:
    """The folder of the release's build, which is made from the repository's history if it is missing."""
    source = BUILT / "release"
    if not (source / "build" / "quantd").exists():
        source.mkdir(exist_ok=True)
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        for arguments in (["-S", ".", "-B", "build"], ["--build", "build", "--target", "quantd"]):
            subprocess.run(["cmake", *arguments], cwd=source, stdout=subprocess.DEVNULL, check=True)
    return source / "build"


@contextlib.contextmanager
def on_postgresql(build: Path) -> Iterator[Daemon]:
    with Postgres(flushes=True) as server, clients.quantd(build, store=server.url()) as daemon:
        yield daemon


def feed(daemon: Daemon) -> tuple[float, int]:
    return clients.calls_a_second(daemon.port, "/calibrate?session=busy", BODY, SECONDS, WORKERS)


def latencies(daemon: Daemon, goes_on: Callable[[], bool]) -> list[float]:
    """The seconds that small writes to another session take, one after another with short pauses."""
    post = clients.Connection(daemon.port).poster("/calibrate?session=other", b"[1, 2, 3]")
    times = []
    while goes_on():
        start = time.perf_counter()
        post()
        times.append(time.perf_counter() - start)
        time.sleep(0.01)
    return times


@dataclass(frozen=True)
class Outcome:
    rate: float
    idle_latency: float  # The other session's median, with nothing else to do.
    busy_latency: float  # Its 99th percentile under the load.


def measure(build: Path) -> Outcome:
    with on_postgresql(build) as daemon, ThreadPoolExecutor(1) as pool:
        end = time.monotonic() + 1
        idle = latencies(daemon, lambda: time.monotonic() < end)
        load = pool.submit(feed, daemon)
        busy = latencies(daemon, lambda: not load.done())
        rate, answered = load.result()
        kept = daemon.get("/sessions/busy/calibrators").json()["calibrators"]
        (batches,) = {each["batches"] for each in kept.values()}
        require(answered <= batches <= answered + WORKERS, f"{answered} batches answered, and {batches} kept")
        require([kept[f"t{i}"]["max"] for i in range(TENSORS)] == list(range(TENSORS)), WORK)
    return Outcome(rate, statistics.median(idle), float(np.percentile(busy, 99)))


def run() -> list[Table]:
    builds = (built_release(), BUILD)
    rounds = [[astuple(measure(build)) for build in builds] for _ in range(ROUNDS)]
    old, new = (Outcome(*each) for each in np.median(rounds, axis=0))
    table = Table(f"{WORK}, on PostgreSQL.", ["Measure", f"Release {RELEASE}", "This build", "Judged"])
    table.add(
        "Calls a second, and ours over the release's",
        figure(old.rate),
        figure(new.rate),
        Goal(new.rate / old.rate, least=5),
    )
    table.add(
        "Another session's write, in ms: its median when idle, and its p99 under that load",
        *(f"{ms(each.idle_latency)}, {ms(each.busy_latency)}" for each in (old, new)),
        Goal(new.busy_latency * 1000, most=round(max(50, 5000 * new.idle_latency))),
    )
    return [table]


def comparables() -> Iterator[Comparable]:
    @contextlib.contextmanager
    def start(build: Path) -> Iterator[Cost]:
        with on_postgresql(build) as daemon:
            yield lambda: 1000 / feed(daemon)[0]

    yield Comparable(WORK, start)
