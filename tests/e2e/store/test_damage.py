"""Damaged bytes in the store are not served, not backed up, and named by --verify."""

import contextlib
import http.client
import sqlite3

import numpy as np
import pytest
from support.wire import run_quantd, wait_for

WEIGHT = np.random.default_rng(3).standard_normal((512, 1024)).astype(np.float32)
KEY = {"Idempotency-Key": "first"}
BLOB_OF = "blob = (SELECT blob FROM records WHERE kind = {0})"
CHUNK_OF = f"{BLOB_OF} AND number = (SELECT min(number) FROM chunks WHERE {BLOB_OF})"


def fill(daemon):
    daemon.put("/sessions/s/weights/w", WEIGHT).ok()
    daemon.post("/calibrate", [1, 2], session="s", name="c", track_amax=True, headers=KEY).ok()
    daemon.post("/calibrate", [3], session="s", name="c").ok()


def verify(daemon):
    return run_quantd(*daemon.flags, "--verify", cwd=daemon.directory)


def flipped(column):
    """The SQL, for SQLite and for PostgreSQL, that gives `column` with another last byte."""
    last = f"length({column}) - 1"
    return f"flip({column})", f"set_byte({column}, {last}, get_byte({column}, {last}) # 1)"


@pytest.fixture
def execute(store, request):
    def execute(daemon, statement, column="bytes"):
        in_sqlite, in_postgres = flipped(column)
        if store != "quantd.db":
            request.getfixturevalue("postgres").sql("SET search_path = quantd;" + statement.format(in_postgres), store)
            return
        with contextlib.closing(sqlite3.connect(daemon.directory / store, timeout=60)) as database:
            database.create_function("flip", 1, lambda data: data[:-1] + bytes([data[-1] ^ 1]))
            database.executescript(statement.format(in_sqlite))

    return execute


def check_not_served(daemon, path, *words):
    with contextlib.suppress(http.client.IncompleteRead, ConnectionError):  # A reply that has begun is cut off.
        daemon.get(path).refused(500, *words)


@pytest.mark.parametrize(
    ("statement", "column", "path"),
    [
        ("UPDATE chunks SET bytes = {} WHERE " + CHUNK_OF.format(1), "bytes", "weights/w"),
        ("UPDATE records SET header = {} WHERE kind = 1", "header", "weights/w"),
        ("UPDATE records SET header = {} WHERE kind = 0", "header", "calibrators/c"),
        ("UPDATE records SET state = {} WHERE kind = 0", "state", "calibrators/c"),
        ("UPDATE chunks SET bytes = {} WHERE " + CHUNK_OF.format(2), "bytes", "calibrators/c"),
        ("DELETE FROM chunks WHERE " + CHUNK_OF.format(2), "bytes", "calibrators/c"),
    ],
    ids=["codes", "description", "settings", "summary", "history", "lost_history"],
)
def test_damage_is_refused_and_named_until_the_item_is_deleted(store, start_daemon, execute, statement, column, path):
    daemon = start_daemon(store=store)
    fill(daemon)
    assert verify(daemon).stdout.startswith("no damage in 3 records, ")
    execute(daemon, statement, column)

    check_not_served(daemon, f"/sessions/s/{path}", "damaged", "--verify")
    wait_for(lambda: "is damaged in the store" in daemon.log())
    checked = verify(daemon)
    item = "weight 'w'" if path == "weights/w" else "calibrator 'c'"
    assert (checked.returncode, checked.stdout) == (1, f"damaged: {item} of session 's'\n")
    daemon.get("/sessions/s/calibrators/c" if path == "weights/w" else "/sessions/s/weights/w?format=npy").ok()

    daemon.delete(f"/sessions/s/{path}").ok()
    assert verify(daemon).returncode == 0


def test_a_history_that_is_left_out_is_not_read(store, start_daemon, execute):
    daemon = start_daemon(store=store)
    fill(daemon)
    execute(daemon, "UPDATE chunks SET bytes = {} WHERE " + CHUNK_OF.format(2))
    daemon.get("/sessions/s/calibrators/c").refused(500, "damaged")
    assert daemon.get("/sessions/s/calibrators/c", amaxs=False).json()["max"] == 3


def test_a_lost_chunk_is_named(store, start_daemon, execute):
    daemon = start_daemon(store=store)
    fill(daemon)
    execute(daemon, "DELETE FROM chunks WHERE " + CHUNK_OF.format(1))
    check_not_served(daemon, "/sessions/s/weights/w?format=npy", "missing")
    assert verify(daemon).stdout == "damaged: weight 'w' of session 's'\n"


def test_a_damaged_receipt_is_neither_replayed_nor_counted_again(store, start_daemon, execute):
    daemon = start_daemon(store=store)
    fill(daemon)
    execute(daemon, "UPDATE receipts SET body = {} WHERE status = 200", "body")
    daemon.post("/calibrate", [1, 2], session="s", name="c", track_amax=True, headers=KEY).refused(500, "damaged")
    assert daemon.get("/sessions/s/calibrators/c").json()["batches"] == 2
    assert "damaged: a receipt of session 's'" in verify(daemon).stdout


@pytest.mark.parametrize("offset", [0, 4096], ids=["link_between_pages", "contents"])
def test_a_damaged_file_is_neither_exported_nor_backed_up(start_daemon, offset):
    daemon = start_daemon()
    daemon.put("/sessions/s/weights/layer.weight", WEIGHT).ok()
    codes = daemon.get("/sessions/s/weights/layer.weight", quantized=True, format="npy").array().tobytes()
    daemon.stop()
    path = daemon.directory / "quantd.db"
    contents = path.read_bytes()
    with path.open("r+b") as file:
        file.seek(max(contents.find(codes[at : at + 64]) for at in (60_000, 61_000)) // 16384 * 16384 + offset)
        file.write(bytes(4096))

    assert "damaged: weight 'layer.weight' of session 's'\n" in verify(daemon).stdout
    backup = run_quantd("--backup", "copy.db", cwd=daemon.directory)
    assert backup.returncode == 1 and "damaged" in backup.stderr and not list(daemon.directory.glob("copy*"))
    daemon.start()
    with contextlib.suppress(http.client.IncompleteRead, ConnectionError):
        assert daemon.get("/sessions/s/export", to="compressed-tensors").status in (500, 503)


def test_verify_makes_no_store(tmp_path, postgres):
    url = postgres.new_database()
    for store, words in [("none.db", "cannot be read"), ("memory", "in memory"), (url, "does not exist")]:
        checked = run_quantd("--store", store, "--verify", cwd=tmp_path)
        assert checked.returncode == 1 and words in checked.stderr, checked.stderr
    assert list(tmp_path.iterdir()) == []
    assert postgres.sql("SELECT count(*) FROM pg_namespace WHERE nspname = 'quantd'", url) == "0"
