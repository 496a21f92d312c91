"""What each earlier format stored still opens, whole."""

import gzip
import json

import numpy as np
from support.moments import NARROW_INPUTS, gram, stored_moments
from support.stored import (
    BEFORE_MOMENTS,
    FOLDERS,
    check_opens_and_takes_more,
    cut_to,
    each_version,
    recorded,
    restore_postgresql,
)
from support.wire import metrics


def test_the_first_format_is_kept():
    assert FOLDERS[0].name == "v1"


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
    daemon = start_daemon(store=url)
    size = len(call["key"]) + 16 + len(call["reply"])
    assert daemon.get("/sessions/keyed").json()["receipt_bytes"] == size
    assert metrics(daemon)["quantd_store_receipt_size_bytes"] == size
    retry = daemon.post(call["path"], call["body"].encode(), headers={"Idempotency-Key": call["key"]})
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
