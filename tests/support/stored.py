"""The stores that tests/compatibility keeps, and what a daemon must answer from them."""

import gzip
import io
import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.daemon import ROOT, Daemon
from support.moments import WIDE_INPUTS, gram, stored_moments
from support.postgres import Postgres

FOLDERS = sorted(path.parent for path in (ROOT / "tests" / "compatibility").glob("*/answers.jsonl"))
BEFORE_MOMENTS = {"v1", "v2"}
each_version = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def recorded(file: Path) -> dict[str, Any]:
    return {line["path"]: line["reply"] for line in map(json.loads, file.read_text().splitlines())}


def restore_postgresql(folder: Path, postgres: Postgres) -> str:
    url = postgres.new_database()
    dump = gzip.decompress((folder / "postgresql.sql.gz").read_bytes())
    subprocess.run([postgres.programs / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-d", url], input=dump, check=True)
    return url


def cut_to(expected: Any, reply: Any) -> Any:
    """`reply` without the members that were added since `expected` was recorded."""
    if isinstance(expected, dict) and isinstance(reply, dict):
        return {name: cut_to(item, reply[name]) for name, item in expected.items() if name in reply}
    return reply


def check_opens_and_takes_more(daemon: Daemon, folder: Path, answers: str) -> None:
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
