"""Many writers of one session: they queue without a connection, share commits, and need few statements."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from support.wire import metrics, wait_for

pytestmark = pytest.mark.concurrent


def batch(value, count=20):
    return safetensors.numpy.save({f"t{i}": np.full((300, 2), value + i, np.float32) for i in range(count)})


def calibrators(daemon, session):
    return daemon.get(f"/sessions/{session}/calibrators").json()["calibrators"]


def lock_waiters(postgres, url):
    asked = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
    return int(postgres.sql(asked, url))


def run_in_one_commit(daemon, postgres, url, calls):
    """Makes `calls` on the session s while it is locked, so that they queue in this order. Returns their replies."""
    with ThreadPoolExecutor(len(calls)) as pool:
        with postgres.locked(url, session="s"):
            replies = []
            for call in calls:
                replies.append(pool.submit(call))
                wait_for(lambda: metrics(daemon)["quantd_store_queued_writes"] == len(replies))
        return [reply.result() for reply in replies]


@pytest.fixture
def url(postgres):
    return postgres.new_database()


def test_a_locked_session_takes_one_connection_and_delays_no_other(postgres, url, start_daemon):
    daemon = start_daemon("--store-connections", "2", store=url)
    daemon.post("/sessions", session="s").ok()
    with ThreadPoolExecutor(24) as pool:
        with postgres.locked(url, session="s"):
            replies = [pool.submit(daemon.post, "/calibrate", batch(n), session="s") for n in range(24)]
            wait_for(lambda: metrics(daemon)["quantd_store_queued_writes"] == 24 and lock_waiters(postgres, url) == 1)
            daemon.post("/calibrate", [1], session="other").ok()
            daemon.get("/readyz").ok()
            commits = metrics(daemon)["quantd_store_commits_total"]
        counts = sorted(reply.result().json()["calibrators"]["t3"]["batches"] for reply in replies)
    assert counts == list(range(1, 25)) and metrics(daemon)["quantd_store_commits_total"] == commits + 1
    assert metrics(daemon)["quantd_store_queue_wait_seconds_total"] > 0
    assert [(each["min"], each["max"]) for each in calibrators(daemon, "s").values()] == [
        (i, i + 23) for i in sorted(range(20), key=str)
    ]


def test_waits_for_a_connection_are_counted(postgres, url, start_daemon):
    daemon = start_daemon("--store-connections", "1", store=url)
    daemon.post("/sessions", session="s").ok()
    with ThreadPoolExecutor(2) as pool:
        with postgres.locked(url, session="s"):
            replies = [pool.submit(daemon.post, "/calibrate", [1], session="s")]
            wait_for(lambda: lock_waiters(postgres, url) == 1)
            waits = metrics(daemon)["quantd_store_pool_waits_total"]
            replies.append(pool.submit(daemon.get, "/sessions"))
            wait_for(lambda: metrics(daemon)["quantd_store_pool_waits_total"] > waits)
        assert [reply.result().status for reply in replies] == [200, 200]
    assert metrics(daemon)["quantd_store_pool_wait_seconds_total"] > 0


def test_calls_in_one_commit_do_what_they_would_one_by_one(postgres, url, start_daemon):
    wrong_last = {"tensors": {"t0": [[500, 500]], "new": [[1, 2]], "t1": [[1, 2, 3]]}}
    keyed = {"headers": {"Idempotency-Key": "key", "Idempotency-Keep": "fact"}}
    steps = [
        ("POST", "/calibrate?session=s&axis=1&track_amax=true", batch(1), {}),
        ("POST", "/calibrate?session=s&axis=1", wrong_last, {}),
        ("POST", "/calibrate?session=s&axis=1", batch(2), {}),
        ("POST", "/sessions/s/reset?name=t2", None, {}),
        ("POST", "/sessions/s/freeze", None, {}),
        ("POST", "/sessions/s/reset", None, {}),
        ("POST", "/sessions/s/freeze?frozen=false", None, {}),
        ("PUT", "/sessions/s/weights/w", [[1, 2]], {}),
        ("PUT", "/sessions/s/weights/w", [[3, 4, 5]], {}),
        ("PUT", "/sessions/s/weights/large", np.ones((400, 400), np.float32), {}),
        ("POST", "/calibrate?session=s&axis=1", batch(3), keyed),
        ("POST", "/calibrate?session=s&axis=1", batch(3), keyed),
    ]
    together, alone = (start_daemon("--max-stored", "100000", store=store) for store in (url, "memory"))

    def calls(daemon):
        daemon.post("/sessions", session="s").ok()
        return [lambda s=step: daemon.call(*s[:3], **s[3]) for step in steps]

    def contents(daemon):
        paths = [f"/calibrators/t{i}" for i in range(20)] + ["/calibrators", "/weights", "/weights/w"]
        stored_bytes = daemon.get("/sessions/s").json()["stored_bytes"]
        return [daemon.get("/sessions/s" + path).json() for path in paths], stored_bytes

    expected = [call() for call in calls(alone)]
    assert [reply.status for reply in expected] == [200, 409, 200, 200, 200, 409, 200, 200, 200, 507, 200, 200]
    replies = run_in_one_commit(together, postgres, url, calls(together))
    for reply, wanted in zip(replies, expected, strict=True):
        # A refusal for room tells of the receipts that the store has by the end of the commit.
        assert reply.status == wanted.status and (reply.body == wanted.body or reply.status == 507)
    assert metrics(together)["quantd_store_commits_total"] == 2
    assert contents(together) == contents(alone)


def test_a_commit_that_fails_refuses_all_of_its_calls_but_a_retry(postgres, url, start_daemon):
    daemon = start_daemon(store=url)
    retry = {"session": "s", "ttl_seconds": 0, "headers": {"Idempotency-Key": "key"}}
    first = daemon.post("/sessions", **retry).ok()
    postgres.sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';"
        "CREATE TRIGGER no_room BEFORE INSERT ON quantd.records EXECUTE FUNCTION refuse()",
        url,
    )
    calls = [lambda: daemon.post("/calibrate", batch(1), session="s")] * 2 + [lambda: daemon.post("/sessions", **retry)]
    replies = run_in_one_commit(daemon, postgres, url, calls)
    assert [reply.status for reply in replies] == [507, 507, 200] and replies[2].body == first.body
    assert calibrators(daemon, "s") == {}


@pytest.mark.parametrize("settings", [{}, {"method": "percentile"}, {"axis": 1, "track_amax": True}], ids=str)
def test_the_statements_of_a_call_do_not_grow_with_its_tensors(postgres, url, start_daemon, settings):
    postgres.sql(f"ALTER DATABASE {url.rpartition('/')[2]} SET log_statement = 'all'")
    daemon = start_daemon(store=url)

    def statements(session, count):
        """Counts those that name a record, a blob, a chunk or an id, and are not the sweep's."""
        start = len(postgres.log())
        daemon.post("/calibrate", batch(1, count), session=session, **settings).ok()
        lines = [line for line in postgres.log()[start:].splitlines() if "LOG:  execute" in line]
        words = ("FROM records WHERE session = $1 AND kind", "INTO records", "INTO blobs", "INTO chunks", "nextval")
        return sum(any(word in line for word in words) for line in lines)

    few, many = ([statements(f"s{count}", count) for _ in range(2)] for count in (100, 500))
    assert few == many and 4 <= max(many) <= 10


def test_a_call_too_large_for_one_slice_counts_whole_or_not_at_all(store, start_daemon):
    daemon = start_daemon(store=store)
    tensors = {f"t{i}": np.full((1, 600), i, np.float32) for i in range(1100)}
    for _ in range(2):
        daemon.post("/calibrate", safetensors.numpy.save(tensors), session="s", axis=1).ok()
    daemon.post("/sessions/s/freeze", name="t999").ok()
    daemon.post("/calibrate", safetensors.numpy.save(tensors), session="s").refused(409, "t999")
    found = calibrators(daemon, "s")
    assert {name: (each["batches"], each["max"][-1]) for name, each in found.items()} == {
        f"t{i}": (2, i) for i in range(1100)
    }


def test_a_small_call_needs_little_memory_however_large_its_calibrators(store, start_daemon):
    daemon = start_daemon("--max-memory", "16MiB", store=store)
    # One value in each bucket makes a histogram of 120 kB.
    spread = (np.arange(1000, 61000, dtype=np.uint32) << 15).view(np.float32)
    names = [f"t{i}" for i in range(150)]
    for name in names:
        daemon.post("/calibrate", spread, session="s", name=name, method="percentile").ok()
    assert daemon.get("/sessions/s").json()["stored_bytes"] > 16 << 20
    small = {"tensors": {name: [-i] for i, name in enumerate(["new", *names])}}
    keyed = {"Idempotency-Key": "key", "Idempotency-Keep": "fact"}
    for _ in range(2):
        found = daemon.post("/calibrate", small, session="s", headers=keyed).json()["calibrators"]
        assert {name: (each["count"], each["min"]) for name, each in found.items()} == {
            name: (1 if name == "new" else len(spread) + 1, value) for name, (value,) in small["tensors"].items()
        }


def test_rows_that_need_several_statements_each_reach_their_own_calibrator(postgres, url, start_daemon):
    daemon = start_daemon(store=url)
    # The names alone take over 1 MiB.
    names = [f"{i:0512}" for i in range(2200)]
    daemon.post("/calibrate", {"tensors": {name: [i] for i, name in enumerate(names)}}, session="s").ok()
    daemon.post("/sessions/s/freeze").ok()
    found = calibrators(daemon, "s")
    assert [(found[name]["max"], found[name]["frozen"]) for name in names] == [(i, True) for i in range(2200)]
    counted = "SELECT sum(size) + length('s') FROM quantd.records"
    assert daemon.get("/sessions/s").json()["stored_bytes"] == int(postgres.sql(counted, url))
