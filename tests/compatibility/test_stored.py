"""What each earlier format stored still opens, whole."""

import gzip
import io
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.moments import NARROW_INPUTS, WIDE_INPUTS, gram, stored_moments

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/answers.jsonl"))
BEFORE_MOMENTS = {"v1", "v2"}
each_version = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def recorded(file):
    return {line["path"]: line["reply"] for line in map(json.loads, file.read_text().splitlines())}


def restore_postgresql(folder, postgres):
    url = postgres.new_database()
    dump = gzip.decompress((folder / "postgresql.sql.gz").read_bytes())
    subprocess.run([postgres.programs / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-d", url], input=dump, check=True)
    return url


def cut_to(expected, reply):
    """`reply` without the members that were added since `expected` was recorded."""
    if isinstance(expected, dict) and isinstance(reply, dict):
        return {name: cut_to(item, reply[name]) for name, item in expected.items() if name in reply}
    return reply


def test_the_first_format_is_kept():
    assert FOLDERS[0].name == "v1"


def check_opens_and_takes_more(daemon, folder, answers):
    for path, expected in recorded(folder / answers).items():
        assert cut_to(expected, daemon.get(path).json()) == expected, path
    long = np.load(io.BytesIO(gzip.decompress((folder / "long.npy.gz").read_bytes())))
    assert np.array_equal(daemon.get("/sessions/s/weights/long", format="npy").array(), long)

    progress = daemon.post("/calibrate", [100], session="s", name="max").json()["calibrators"]["max"]
    assert (progress["batches"], progress["max"]) == (4, 100)
    daemon.post("/calibrate", [1], session="s", name="entropy").refused(409, "frozen")

    if folder.name not in BEFORE_MOMENTS:
        daemon.post("/calibrate", WIDE_INPUTS, session="wide", name="x").ok()
        assert np.array_equal(stored_moments(daemon, "wide"), 2 * gram(WIDE_INPUTS))


@each_version
def test_the_sqlite_store_opens_and_takes_more(folder, start_daemon, tmp_path):
    (tmp_path / "quantd.db").write_bytes(gzip.decompress((folder / "quantd.db.gz").read_bytes()))
    check_opens_and_takes_more(start_daemon(store=str(tmp_path / "quantd.db")), folder, "answers.jsonl")


@each_version
def test_the_postgresql_store_opens_and_takes_more(folder, start_daemon, postgres):
    daemon = start_daemon(store=restore_postgresql(folder, postgres))
    check_opens_and_takes_more(daemon, folder, "postgresql_answers.jsonl")


@each_version
def test_a_stored_receipt_replays(folder, start_daemon, postgres):
    url = restore_postgresql(folder, postgres)
    # A receipt lasts a day, so the recorded one must be given more time.
    postgres.sql("UPDATE quantd.receipts SET expires_ms = (extract(epoch FROM now()) + 3600) * 1000", url)
    call = json.loads((folder / "postgresql_receipt.json").read_text())
    retry = start_daemon(store=url).post(call["path"], call["body"].encode(), headers={"Idempotency-Key": call["key"]})
    assert (retry.ok().body.decode(), retry.headers["Idempotent-Replayed"]) == (call["reply"], "true")


@each_version
def test_the_state_file_merges(folder, start_daemon):
    daemon = start_daemon(store="memory")
    daemon.post("/sessions/s/merge", (folder / "state.safetensors").read_bytes()).ok()
    daemon.post("/sessions/s/freeze", name="entropy").ok()
    for path, expected in recorded(folder / "answers.jsonl").items():
        if "/calibrators" in path:
            assert cut_to(expected, daemon.get(path).json()) == expected, path
    if folder.name not in BEFORE_MOMENTS:
        assert np.array_equal(stored_moments(daemon, "s", "moments"), gram(NARROW_INPUTS))
