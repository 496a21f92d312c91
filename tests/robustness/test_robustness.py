"""Random calls from several clients, through kills, stalls and database restarts, checked against a model.

A seed fixes each client's choices and the order of the faults, but not how they interleave. To run more of them:
`TEST_SEEDS=2-20 build/venv/bin/pytest tests/robustness`.
"""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from robustness import operations
from robustness.checker import find_violation
from robustness.model import MISSING, UNKNOWN, Replayed
from robustness.recorder import Recorder
from support.wire import metrics, run_quantd, wait_for

FIRST_SEED, _, LAST_SEED = os.environ.get("TEST_SEEDS", "1").partition("-")
ROUNDS, BUSY_CLIENTS, SLOW_CLIENTS, MOST_CALLS = 4, 4, 3, 150
PAST_EXPIRY = 1.3  # Seconds. The shortest time to live is 1.


class Cluster:
    def __init__(self, daemons, postgres):
        self.daemons, self.postgres = daemons, postgres
        self.recorder = Recorder()
        self.keyed = defaultdict(list)  # For each session, the operations that any client may repeat.

    # The clients.

    def attempt(self, chance, session, operation, pause=None):
        port = chance.choice(self.daemons).port
        reply = self.recorder.send(port, session, operation, pause) if port else None
        if reply in (None, UNKNOWN):
            time.sleep(0.03)
        return reply

    def insist(self, chance, session, operation, pause=None):
        """Repeats the operation until it gets an answer. One with no key may then count twice, as the model knows."""
        if operation.headers:
            self.keyed[session].append(operation)
        return wait_for(lambda: {self.attempt(chance, session, operation, pause)} - {None, UNKNOWN}, 300).pop()

    def be_busy(self, chance, sessions, is_over):
        for _ in range(MOST_CALLS):
            session = chance.choices(sessions, [3, 1])[0]
            operation = operations.any_operation(chance, session)
            if self.keyed[session] and chance.random() < 0.15:
                operation = chance.choice(self.keyed[session][-4:])
            pause = chance.uniform(0, 0.1) if operation.body and chance.random() < 0.2 else None
            self.insist(chance, session, operation, pause)
            if is_over.wait(chance.choice([0, 0, 0.03])):
                return

    def be_slow(self, chance, session):
        """Nobody else uses this session, so its time to live runs out: under a slow call, or between two calls."""
        while True:
            self.insist(chance, session, operations.create(chance, session, ttl=1))
            for write in (operations.upload, operations.feed):
                self.insist(chance, session, write(chance, session))
            operation = chance.choice([operations.upload, operations.feed])(chance, session)
            if session.endswith("0"):
                time.sleep(chance.uniform(0.8, PAST_EXPIRY))
            pause = chance.uniform(0, 0.2) if session.endswith("0") else PAST_EXPIRY
            reply = self.attempt(chance, session, operation, pause)
            self.read_all(chance, session)
            if reply not in (None, UNKNOWN):
                return

    def read_all(self, chance, session):
        return [self.insist(chance, session, read) for read in operations.whole_reads(session)]

    # The faults.

    def kill(self, daemon):
        start = self.recorder.now()
        daemon.port = 0  # Another process may take the old port, so the clients leave it, and the daemon picks anew.
        daemon.kill()
        self.recorder.kills.append((start, self.recorder.now()))
        daemon.start()

    def stall(self, daemon, seconds=PAST_EXPIRY):
        daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        daemon.process.send_signal(signal.SIGCONT)

    def restart_database(self, _):
        self.postgres.restart()

    def plan_faults(self, chance):
        """Two for each round. Every run has every kind."""
        faults = [self.stall] + [self.restart_database] * (3 if self.postgres else 0)
        faults += [self.kill] * (2 * ROUNDS - len(faults))
        chance.shuffle(faults)
        return list(zip(faults[::2], faults[1::2], strict=True))

    def run_round(self, chance, name, faults):
        """Each round has sessions of its own, which keeps the unanswered calls few in any one history."""
        shared, is_over = [f"{name}-shared-{number}" for number in range(2)], threading.Event()
        quiet = [f"{name}-quiet-{number}" for number in range(SLOW_CLIENTS)]
        with ThreadPoolExecutor(BUSY_CLIENTS + SLOW_CLIENTS) as pool, contextlib.ExitStack() as stack:
            stack.callback(is_over.set)
            busy = [
                pool.submit(self.be_busy, random.Random(chance.random()), shared, is_over) for _ in range(BUSY_CLIENTS)
            ]
            slow = [pool.submit(self.be_slow, random.Random(chance.random()), session) for session in quiet]
            for fault in faults:
                time.sleep(chance.uniform(0.1, 0.4))
                fault(chance.choice(self.daemons))
            # Calls pile up during a short stall, and then share commits.
            in_turn = itertools.cycle(self.daemons)
            while wait(slow, timeout=0.02).not_done:
                self.stall(next(in_turn), 0.02)
            for client in slow:
                client.result()
        for client in busy:
            client.result()
        return shared + quiet


@pytest.mark.parametrize("seed", range(int(FIRST_SEED), int(LAST_SEED or FIRST_SEED) + 1))
def test_every_reply_fits_the_model(store, start_daemon, request, seed):
    postgres = None if store == "quantd.db" else request.getfixturevalue("postgres")
    daemons = [start_daemon("--client-timeout=10m", store=store) for _ in range(2 if postgres else 1)]
    cluster, chance, sessions = Cluster(daemons, postgres), random.Random(seed), []
    for number, faults in enumerate(cluster.plan_faults(chance)):
        sessions += cluster.run_round(chance, f"round{number}", faults)

    for daemon in daemons:
        cluster.kill(daemon)
    descriptions = {session: cluster.read_all(chance, session)[0] for session in sessions}
    histories = cluster.recorder.histories(is_one_daemon=not postgres)
    replies = [call.reply for history in histories.values() for call in history]
    replays = sum(isinstance(reply, Replayed) for reply in replies)
    print(f"{len(replies)} calls: {replies.count(UNKNOWN)} unanswered, {replays} replayed")
    violations = {session: found for session, history in histories.items() if (found := find_violation(history))}
    if violations:
        pytest.fail("\n\n".join([f"Seed {seed} broke {', '.join(violations)}.", *violations.values()]), pytrace=False)
    assert run_quantd("--store", store, "--verify", cwd=daemons[0].directory).returncode == 0

    # The model lets a session expire and never makes it. So those with a short time to live must now go by themselves.
    for session, description in descriptions.items():
        if description != MISSING and description[0] != 1:
            cluster.insist(chance, session, operations.delete(chance, session))
    if postgres:
        postgres.sql("DELETE FROM quantd.holds", store)  # A killed replica's leases would last another minute.
    wait_for(
        lambda: metrics(daemons[0])["quantd_store_sessions"] == metrics(daemons[0])["quantd_store_size_bytes"] == 0
    )
    assert daemons[0].get("/sessions").json()["sessions"] == []
