"""The store as an operator meets it: files, backups, and what it refuses to open."""

import contextlib
import fcntl
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from support.daemon import BINARY
from support.wire import log_line, wait_for


def run(*flags):
    return subprocess.run([BINARY, *flags], capture_output=True, text=True, timeout=60)


def check_refused(store, words):
    ended = run("--listen", "127.0.0.1:0", "--store", store)
    assert ended.returncode == 1
    assert words in ended.stderr and len(ended.stderr.splitlines()) == 1, ended.stderr


def check_refused_untouched(path, words):
    def files():
        return {file.name: file.read_bytes() for file in path.parent.iterdir()}

    before = files()
    check_refused(path, words)
    assert files() == before


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def test_a_newer_file_is_refused_untouched(start_daemon):
    daemon = start_daemon()
    daemon.stop()
    execute(daemon.directory / "quantd.db", "PRAGMA user_version = 1000")
    check_refused_untouched(daemon.directory / "quantd.db", "newer quantd")


def test_a_foreign_file_is_refused_untouched(tmp_path):
    execute(tmp_path / "other.db", "PRAGMA journal_mode = WAL; PRAGMA user_version = 1; CREATE TABLE sessions (id)")
    check_refused_untouched(tmp_path / "other.db", "not a quantd store")
    np.save(tmp_path / "batch.npy", np.ones(100))
    check_refused_untouched(tmp_path / "batch.npy", "not a quantd store")


def test_a_second_daemon_is_refused_and_the_first_goes_on(start_daemon):
    daemon = start_daemon()
    check_refused(daemon.directory / "quantd.db", "in use")
    daemon.post("/calibrate", [1]).ok()


def test_a_database_that_cannot_hold_every_name_is_refused(postgres):
    check_refused(postgres.new_database("TEMPLATE template0 ENCODING 'LATIN1'"), "UTF8")


@pytest.mark.concurrent
def test_a_backup_of_a_busy_store_is_one_moment(start_daemon, tmp_path):
    daemon = start_daemon()
    daemon.put("/sessions/s/weights/w", np.random.default_rng(7).normal(size=(2048, 1024)).astype(np.float32)).ok()
    weight = daemon.get("/sessions/s/weights/w", format="npy").ok().body
    ending = threading.Event()

    def feed():
        reply = daemon.post("/calibrate", {"session": "s", "tensors": {"a": [1], "b": [2]}})
        return reply.json()["calibrators"]["a"]["batches"]

    def keep_feeding():
        while not ending.is_set():
            feed()

    with ThreadPoolExecutor(1) as pool:
        feeding = pool.submit(keep_feeding)
        try:
            before = feed()
            backup = run("--store", daemon.directory / "quantd.db", "--backup", tmp_path / "backup.db")
        finally:
            ending.set()
        feeding.result()
    assert backup.returncode == 0, backup.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["backup.db"]
    after = feed()
    last_tag = daemon.get("/sessions/s/calibrators/a").headers["ETag"]

    restored = start_daemon(store=str(tmp_path / "backup.db"))
    calibrators = restored.get("/sessions/s/calibrators").json()["calibrators"]
    assert before <= calibrators["a"]["batches"] == calibrators["b"]["batches"] < after
    assert restored.get("/sessions/s/weights/w", format="npy").ok().body == weight
    tags = set()
    for _ in range(2 * (after - before) + 2):
        restored.post("/calibrate", [1], session="s", name="a").ok()
        tags.add(restored.get("/sessions/s/calibrators/a").headers["ETag"])
    assert last_tag not in tags


def test_only_the_owner_can_read_a_store_or_its_backup(start_daemon):
    usual = os.umask(0)
    try:
        daemon = start_daemon()
        daemon.post("/calibrate", [1]).ok()
        assert run("--store", daemon.directory / "quantd.db", "--backup", daemon.directory / "copy.db").returncode == 0
    finally:
        os.umask(usual)
    modes = {file.name: file.stat().st_mode & 0o777 for file in daemon.directory.glob("*.db*")}
    assert modes == dict.fromkeys(["quantd.db", "quantd.db-wal", "quantd.db-shm", "copy.db"], 0o600)


def test_a_file_system_that_locks_as_nfs_does_is_named(tmp_path):
    with (tmp_path / "quantd.db").open("wb") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)  # On NFS, the daemon's own flock becomes such a lock.
        check_refused(tmp_path / "quantd.db", "NFS")


def test_a_backup_that_fails_leaves_nothing(start_daemon, tmp_path):
    daemon = start_daemon()
    daemon.put("/sessions/s/weights/w", np.ones((2048, 1024), np.float16)).ok()
    ended = subprocess.run(
        [BINARY, "--store", daemon.directory / "quantd.db", "--backup", tmp_path / "copy.db"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)),
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 1 and "copy.db' cannot be written: File too large" in ended.stderr, ended.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_backup_that_is_killed_is_whole_or_absent(start_daemon, tmp_path):
    daemon = start_daemon()
    daemon.put("/sessions/s/weights/w", np.ones((8192, 4096), np.float16)).ok()

    def is_writing(backup):
        with contextlib.suppress(OSError):
            files = Path(f"/proc/{backup.pid}/fd").iterdir()
            return any(file.readlink().parent == tmp_path and file.stat().st_size > 0 for file in files)

    with subprocess.Popen(
        [BINARY, "--store", daemon.directory / "quantd.db", "--backup", tmp_path / "copy.db"]
    ) as backup:
        wait_for(lambda: backup.poll() is not None or is_writing(backup))
        backup.kill()
    assert backup.returncode in (0, -signal.SIGKILL)
    for file in list(tmp_path.iterdir()):
        assert file.name == "copy.db"
        start_daemon(store=str(file)).get("/sessions/s/weights/w", format="npy").ok()


def check_out_of_service(daemon, words):
    daemon.post("/calibrate", [1], session="s", name="lost").refused(503, words, "restart")
    daemon.delete("/sessions/s").refused(503, words)
    daemon.get("/readyz").refused(503)
    daemon.post("/quantize", [1]).ok()
    log_line(daemon, "the sweep failed")


@pytest.mark.parametrize("name", ["quantd.db", "quantd.db-wal", "quantd.db-shm"])
def test_a_store_is_out_of_service_while_a_file_is_away(start_daemon, name):
    daemon = start_daemon()
    daemon.post("/calibrate", [1], session="s", name="kept").ok()
    (daemon.directory / name).rename(daemon.directory / "away")
    check_out_of_service(daemon, "removed or replaced")
    (daemon.directory / "away").rename(daemon.directory / name)
    daemon.post("/calibrate", [1], session="s", name="later").ok()
    daemon.get("/readyz").ok()
    assert list(daemon.get("/sessions/s/calibrators").json()["calibrators"]) == ["kept", "later"]


def test_a_restart_saves_what_a_removed_log_held(start_daemon):
    daemon = start_daemon()
    daemon.post("/calibrate", [1], session="s", name="kept").ok()
    (daemon.directory / "quantd.db-wal").unlink()
    daemon.stop()
    daemon.start()
    daemon.get("/sessions/s/calibrators/kept").ok()


@pytest.mark.parametrize(("restore", "words"), [(os.replace, "replaced"), (shutil.copyfile, "overwritten")])
def test_a_backup_that_is_restored_under_the_daemon_stays_whole(start_daemon, restore, words):
    daemon = start_daemon()
    path, copy = daemon.directory / "quantd.db", daemon.directory / "copy.db"
    daemon.post("/calibrate", [1], session="s", name="kept").ok()
    assert run("--store", path, "--backup", copy).returncode == 0
    daemon.post("/calibrate", [1], session="s", name="later").ok()
    restore(copy, path)
    check_out_of_service(daemon, words)
    # A second daemon would share the first one's log, and lose its writes when that one stops.
    check_refused(path, "in use by another quantd")
    daemon.stop()
    daemon.start()
    assert list(daemon.get("/sessions/s/calibrators").json()["calibrators"]) == ["kept"]


def test_hostile_names_stay_text(store, start_daemon):
    daemon = start_daemon(store=store)
    names = [
        "'; DROP TABLE records; --",
        '"',
        "$1",
        "?1",
        "%",
        "_",
        "\\",
        "a\nb",
        "../x",
        "<b>",
        "010",
        "10",
        "é" * 256,
    ]
    key = {"Idempotency-Key": names[0]}
    daemon.post("/calibrate", {"session": "s", "tensors": {n: [i] for i, n in enumerate(names)}}, headers=key).ok()
    assert list(daemon.get("/sessions/s/calibrators").json()["calibrators"]) == sorted(names, key=str.encode)
    assert [s["session"] for s in daemon.get("/sessions", after=names[0]).json()["sessions"]] == ["s"]
    for number, name in enumerate(names):
        segment = quote(name, safe="")
        assert daemon.get(f"/sessions/s/calibrators/{segment}").json()["max"] == number
        daemon.put(f"/sessions/s/weights/{segment}", [[1, 2]]).ok()
        daemon.delete(f"/sessions/s/calibrators/{segment}").ok()
    assert list(daemon.get("/sessions/s/weights").json()["weights"]) == sorted(names, key=str.encode)
    assert daemon.get("/sessions/s").json()["calibrator_count"] == 0


def test_an_upload_cut_off_by_a_kill_gives_its_space_back(start_daemon):
    daemon = start_daemon()
    path = daemon.directory / "quantd.db"
    header = b'{"w": {"dtype": "F16", "shape": [65536, 1024], "data_offsets": [0, 134217728]}}'

    def pieces():
        yield len(header).to_bytes(8, "little") + header
        for _ in range(100):
            if path.stat().st_size > 12 << 20:
                daemon.kill()
            yield np.ones((512, 1024), np.float16).tobytes()

    with pytest.raises(ConnectionError):
        daemon.post("/sessions/s/weights", pieces())
    daemon.start()
    daemon.get("/sessions/s").refused(404)
    deadline = time.monotonic() + 60
    while sum(file.stat().st_size for file in daemon.directory.glob("quantd.db*")) > 3 << 20:
        assert time.monotonic() < deadline
        time.sleep(0.05)
