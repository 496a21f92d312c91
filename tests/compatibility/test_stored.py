"""What each earlier format stored still opens, whole."""

import gzip
import io
import json
from pathlib import Path

import numpy as np
import pytest

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/answers.jsonl"))
each_version = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def recorded(folder):
    return {
        line["path"]: line["reply"] for line in map(json.loads, (folder / "answers.jsonl").read_text().splitlines())
    }


def cut_to(expected, reply):
    """`reply` without the members that were added since `expected` was recorded."""
    if isinstance(expected, dict) and isinstance(reply, dict):
        return {name: cut_to(item, reply[name]) for name, item in expected.items() if name in reply}
    return reply


def test_the_first_format_is_kept():
    assert FOLDERS[0].name == "v1"


@each_version
def test_the_store_opens_and_takes_more(folder, start_daemon, tmp_path):
    (tmp_path / "quantd.db").write_bytes(gzip.decompress((folder / "quantd.db.gz").read_bytes()))
    daemon = start_daemon(store=str(tmp_path / "quantd.db"))
    for path, expected in recorded(folder).items():
        assert cut_to(expected, daemon.get(path).json()) == expected, path
    long = np.load(io.BytesIO(gzip.decompress((folder / "long.npy.gz").read_bytes())))
    assert np.array_equal(daemon.get("/sessions/s/weights/long", format="npy").array(), long)

    progress = daemon.post("/calibrate", [100], session="s", name="max").json()["calibrators"]["max"]
    assert (progress["batches"], progress["max"]) == (4, 100)
    daemon.post("/calibrate", [1], session="s", name="entropy").refused(409, "frozen")


@each_version
def test_the_state_file_merges(folder, start_daemon):
    daemon = start_daemon(store="memory")
    daemon.post("/sessions/s/merge", (folder / "state.safetensors").read_bytes()).ok()
    daemon.post("/sessions/s/freeze", name="entropy").ok()
    for path, expected in recorded(folder).items():
        if "/calibrators" in path:
            assert cut_to(expected, daemon.get(path).json()) == expected, path
