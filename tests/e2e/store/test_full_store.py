"""When a disk or a quota is full, only writes are refused, and they work again without a restart once there is room."""

import contextlib
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from support.wire import wait_for

MIB = 1 << 20
CODES = np.random.default_rng(6).integers(-127, 128, size=(2048, 1024)).astype(np.float32)
CODES[:, 0] = 127  # Each row's scale is 1, so these 2 MiB of codes come back exactly.
NAME = "layer.weight"


@contextlib.contextmanager
def small_disk(path):
    path.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", path], capture_output=True, text=True)
    if mount.returncode != 0:
        pytest.skip(f"a disk that can fill up needs the right to mount a tmpfs: {mount.stderr.strip()}")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as path:
        yield path


def take_all_space(disk):
    with (disk / "filler").open("ab", buffering=0) as filler, pytest.raises(OSError, match="No space"):
        while True:
            filler.write(bytes(65536))


def put(daemon, session):
    return daemon.put(f"/sessions/{session}/weights/{NAME}", CODES)


def fill(daemon, *words):
    """Stores weights until one is refused, and returns the sessions of the others."""
    for count in range(20):
        reply = put(daemon, f"s{count}")
        if reply.status != 200:
            reply.refused(507, *words)
            daemon.get(f"/sessions/s{count}").refused(404)
            assert count >= 3
            return [f"s{number}" for number in range(count)]
    raise AssertionError("the store never filled up")


def check_reads(daemon, session):
    assert np.array_equal(daemon.get(f"/sessions/{session}/weights/{NAME}", format="npy").array(), CODES)
    export = daemon.get(f"/sessions/{session}/export", to="compressed-tensors").ok()
    assert len(export.body) > CODES.size
    assert daemon.post("/quantize", [1, -127]).json()["values"] == [1, -127]
    daemon.get("/readyz").ok()


def test_the_quota_of_bytes(store, start_daemon):
    daemon = start_daemon("--max-stored", "7MiB", store=store)
    sessions = fill(daemon, "quota", "--max-stored")
    assert len(sessions) == 3
    check_reads(daemon, sessions[0])
    daemon.delete(f"/sessions/{sessions[0]}/weights/{NAME}").ok()
    put(daemon, "again").ok()


def test_the_quotas_of_sessions_and_calibrators(store, start_daemon):
    daemon = start_daemon("--max-sessions", "1", "--max-calibrators", "2", store=store)
    daemon.post("/calibrate", {"session": "s", "tensors": {"a": [1]}}).ok()
    daemon.post("/calibrate", {"session": "s", "tensors": {"a": [5], "b": [1], "c": [1]}}).refused(507, "calibrators")
    calibrators = daemon.get("/sessions/s/calibrators").json()["calibrators"]
    assert {name: calibrator["amax"] for name, calibrator in calibrators.items()} == {"a": 1}
    daemon.post("/calibrate", [1]).refused(507, "--max-sessions")
    daemon.delete("/sessions/s").ok()
    daemon.post("/calibrate", [1]).ok()


def test_sqlite_fills_its_disk(disk, start_daemon):
    daemon = start_daemon(store=str(disk / "quantd.db"))
    sessions = fill(daemon, "disk is full")
    assert len(sessions) >= 7
    take_all_space(disk)
    put(daemon, "more").refused(507)
    check_reads(daemon, sessions[0])
    daemon.delete(f"/sessions/{sessions[0]}/weights/{NAME}").ok()
    daemon.delete(f"/sessions/{sessions[1]}").ok()
    put(daemon, "again").ok()

    take_all_space(disk)
    daemon.kill()
    daemon.start()
    check_reads(daemon, "again")
    for session in sessions[2:]:
        daemon.delete(f"/sessions/{session}").ok()
    wait_for(lambda: (disk / "quantd.db").stat().st_size < 3 * MIB)
    check_reads(daemon, "again")


def test_another_program_fills_the_disk_of_sqlite(disk, start_daemon):
    daemon = start_daemon(store=str(disk / "quantd.db"))
    put(daemon, "weights").ok()
    take_all_space(disk)
    statuses = []
    while statuses.count(507) < 3:
        statuses.append(daemon.post("/calibrate", CODES[:2], session="s", name=f"c{len(statuses)}", axis=1).status)
        assert statuses[-1] in (200, 507) and len(statuses) < 2000
    check_reads(daemon, "weights")

    (disk / "filler").unlink()
    daemon.post("/calibrate", [1], session="s").ok()
    assert daemon.get("/sessions/s").json()["calibrator_count"] == statuses.count(200) + 1


def test_a_checkpoint_larger_than_the_disk_leaves_nothing(disk, start_daemon):
    daemon = start_daemon(store=str(disk / "quantd.db"))
    checkpoint = safetensors.numpy.save({f"layer{number}.weight": CODES.astype(np.float16) for number in range(14)})
    daemon.post("/sessions/s/weights", checkpoint).refused(507)
    daemon.get("/sessions/s").refused(404)
    wait_for(lambda: shutil.disk_usage(disk).used < 3 * MIB)
    put(daemon, "s").ok()


def test_postgres_fills_its_disk(postgres, start_daemon):
    with small_disk(postgres.directory / "small") as disk:
        postgres.grant(disk)
        postgres.sql(f"CREATE TABLESPACE small LOCATION '{disk}'")
        url = postgres.new_database("TABLESPACE small")
        try:
            daemon = start_daemon(store=url)
            sessions = fill(daemon, "disk is full")
            check_reads(daemon, sessions[0])
            for session in sessions[1:]:
                daemon.delete(f"/sessions/{session}").ok()
            wait_for(lambda: put(daemon, "again").status == 200)
            check_reads(daemon, "again")
            daemon.stop()
        finally:
            postgres.sql(f"DROP DATABASE {url.rpartition('/')[2]} (FORCE)")
            postgres.sql("DROP TABLESPACE small")


def test_a_delete_that_needs_the_reserve_of_postgres_succeeds_at_once(postgres, start_daemon):
    url = postgres.new_database()
    daemon = start_daemon(store=url)
    daemon.post("/calibrate", [1], session="s").ok()
    # This trigger makes the delete's last statement fail with a full disk until the daemon has freed its reserve. Its
    # pause gives the vacuum that follows a full disk the time to fill the reserve again, which it must not do yet.
    postgres.sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_sleep(0.5); IF EXISTS (SELECT FROM quantd.reserve) THEN RAISE disk_full; END IF; "
        "RETURN NEW; END';"
        "CREATE TRIGGER no_room BEFORE INSERT ON quantd.totals FOR EACH ROW EXECUTE FUNCTION refuse()",
        url,
    )
    reply = daemon.delete("/sessions/s").ok()
    assert reply.body.count(b'"deleted"') == 1
    daemon.get("/sessions/s").refused(404)
    postgres.sql("DROP TRIGGER no_room ON quantd.totals", url)
    wait_for(lambda: postgres.sql("SELECT count(*) FROM quantd.reserve", url) == "3000")
