"""Every acknowledged batch counts exactly once, whatever is killed meanwhile."""

import http.client
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

WRITERS = 4


class Writers:
    """Each batch has a value of its own, so the calibrator's `amaxs` shows which were counted, and how often."""

    def __init__(self, daemons):
        self.daemons = daemons
        self.acknowledged = []
        self.retries = 0
        self.ending = threading.Event()
        self.futures = []

    def send_until_acknowledged(self, value, choice):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            try:
                batch = {"session": "s", "track_amax": True, "input": [value, 0]}
                reply = choice(self.daemons).post("/calibrate", batch, headers={"Idempotency-Key": f"batch-{value}"})
                if reply.status != 503:
                    return reply.json()["calibrators"]["input"]["batches"]
            except (OSError, http.client.HTTPException):
                pass
            self.retries += 1
            time.sleep(0.01)
        raise TimeoutError(f"batch {value} was never acknowledged")

    def write(self, number):
        choice = random.Random(number).choice
        for value in itertools.count(number + 1, WRITERS):
            if self.ending.is_set():
                return
            self.acknowledged.append((self.send_until_acknowledged(value, choice), value))

    def wait_for(self, batches):
        target = len(self.acknowledged) + batches
        while len(self.acknowledged) < target:
            for future in self.futures:
                if future.done():
                    future.result()
            time.sleep(0.001)


@contextmanager
def counted_exactly_once(daemons):
    writers = Writers(daemons)
    with ThreadPoolExecutor(WRITERS) as pool:
        writers.futures = [pool.submit(writers.write, number) for number in range(WRITERS)]
        try:
            yield writers
            writers.wait_for(4)
        finally:
            writers.ending.set()
        for future in writers.futures:
            future.result()
    assert writers.retries > 0
    # Each reply, replayed or not, gave its batch's place in the order of commits.
    places, values = zip(*sorted(writers.acknowledged), strict=True)
    assert places == tuple(range(1, len(places) + 1))
    for daemon in daemons:
        calibrator = daemon.get("/sessions/s/calibrators/input").json()
        assert calibrator["amaxs"] == list(values)
        assert (calibrator["batches"], calibrator["count"]) == (len(values), 2 * len(values))


def test_acknowledged_batches_outlive_a_kill(start_daemon):
    daemon = start_daemon()
    batches = np.random.default_rng(1).normal(size=(20, 8, 5)).astype(np.float32)
    for batch in batches:
        daemon.post("/calibrate", batch, session="s", axis=1).ok()
    daemon.kill()
    daemon.start()
    calibrator = daemon.get("/sessions/s/calibrators/input").json()
    assert calibrator["batches"] == len(batches)
    assert np.float32(calibrator["amax"]).tobytes() == np.abs(batches).max(axis=(0, 1)).tobytes()


def test_fifty_kills_on_sqlite(start_daemon):
    daemon = start_daemon()
    chance = random.Random(2)
    with counted_exactly_once([daemon]) as writers:
        for _ in range(50):
            writers.wait_for(chance.randint(1, 12))
            daemon.kill()
            daemon.start()


def test_killed_replicas_and_a_crash_of_postgres(postgres, start_daemon):
    url = postgres.new_database()
    replicas = [start_daemon(store=url) for _ in range(2)]
    chance = random.Random(3)
    with counted_exactly_once(replicas) as writers:
        for step in range(12):
            writers.wait_for(chance.randint(4, 16))
            if step in (3, 8):
                postgres.restart()
            else:
                replicas[step % 2].kill()
                replicas[step % 2].start()


@pytest.mark.concurrent
@pytest.mark.parametrize("settings", [{"axis": 1}, {"method": "percentile"}], ids=["max", "histogram"])
def test_eight_clients_give_the_bits_of_one(store, start_daemon, settings):
    daemon = start_daemon(store=store)
    batches = np.random.default_rng(4).standard_t(3, size=(48, 16, 6)).astype(np.float32)

    def feed(session, share):
        for batch in share:
            daemon.post("/calibrate", batch, session=session, **settings).ok()

    feed("one", batches)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(feed, ["eight"] * 8, np.split(batches, 8)))
    one, eight = (daemon.get(f"/sessions/{name}/export", to="state").ok().body for name in ("one", "eight"))
    assert one == eight
    calibrator = daemon.get("/sessions/eight/calibrators/input").json()
    assert calibrator["batches"] == len(batches)
    assert np.float32(calibrator["observed_amax"]).max() == np.abs(batches).max()
