"""Records what a daemon stores, for later versions to open:  PYTHONPATH=tests python record.py FOLDER

Run it with a new folder whenever a stored format gets a new version. TEST_BINARY chooses the daemon. It records each
database that the folder lacks, and never replaces a file. test_stored.py opens every folder beside this file.
"""

import gzip
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from support.daemon import Daemon
from support.moments import NARROW_INPUTS, WIDE_INPUTS
from support.postgres import Postgres

CALIBRATORS: dict[str, dict[str, Any]] = {
    "max": {},
    "channels": {"axis": "0,-1", "track_amax": True, "dtype": "uint4", "convention": "pytorch"},
    "average": {"method": "moving_average", "averaging_constant": 0.25, "axis": 1},
    "percentile": {"method": "percentile", "percentile": 90, "non_finite": "skip"},
    "entropy": {"method": "entropy", "convention": "pytorch_quantization"},
    "mse": {"method": "mse", "dtype": "float8_e4m3fn"},
    "mean": {"method": "mean", "axis": -1},
}

WEIGHTS: dict[str, dict[str, Any]] = {
    "int8": {},
    "blocks": {"dtype": "uint4", "block_size": 4, "method": "mse"},
    "int3": {"dtype": "int3", "axis": 1},
    "int12": {"dtype": "int12", "symmetric": False},
    "float8": {"dtype": "float8_e5m2"},
    "float4": {"dtype": "float4_e2m1fn", "block_size": 8},
    "narrow_scales": {"scale_dtype": "bfloat16", "symmetric": False, "linear": True},
    "solved": {"dtype": "int4", "block_size": 4, "method": "gptq", "calibrator": "moments"},
    "measured": {"calibrator": "moments"},
    "nvfp4": {"dtype": "nvfp4", "convention": "modelopt", "activations": "static"},
    "mxfp4": {"dtype": "mxfp4", "convention": "torchao", "scaling_mode": "rceil", "axis": 0},
    "mxfp8": {"dtype": "mxfp8", "method": "gptq", "calibrator": "moments"},
    "tiles": {"dtype": "float8_e4m3fn", "block_size": "2,4"},
}


def fill(daemon: Daemon) -> None:
    random = np.random.default_rng(0)
    for name, settings in CALIBRATORS.items():
        for _ in range(3):
            daemon.post("/calibrate", random.standard_normal((2, 5, 3)), session="s", name=name, **settings).ok()
    daemon.post("/calibrate", [float("nan"), 0], session="s", name="percentile").ok()
    daemon.put("/sessions/s/calibrators/empty%2F%C3%A9", {"num_bits": 6, "unsigned": True}).ok()
    daemon.post("/sessions/s/freeze", name="entropy").ok()
    daemon.post("/calibrate", NARROW_INPUTS, session="s", name="moments", method="moments").ok()
    daemon.post("/calibrate", WIDE_INPUTS, session="wide", name="x", method="moments").ok()
    for name, scheme in WEIGHTS.items():
        daemon.put(f"/sessions/s/weights/{name}", random.standard_normal((3, 10)), **scheme).ok()
    # This weight fills several chunks. Its values repeat, so that the recorded files compress well.
    long = np.tile(random.standard_normal((3, 8)), (1, 10_000)).astype(np.float16)
    daemon.post("/sessions/s/weights", safetensors.numpy.save({"long": long, "kept": np.arange(4)})).ok()
    kept = {"excluded": np.ones((2, 2), np.float32), "complex": np.array([1j, 2], np.complex64)}
    daemon.post("/sessions/s/weights", safetensors.numpy.save(kept), exclude="ex*").ok()


def answers(daemon: Daemon) -> bytes:
    paths = ["/sessions/s", "/sessions/s/calibrators", "/sessions/s/calibrators/channels", "/sessions/s/weights"]
    paths += ["/sessions/s/calibrators/percentile?histogram=true", "/sessions/s/weights/kept"]
    paths += [f"/sessions/s/weights/{name}{query}" for name in WEIGHTS for query in ("", "?quantized=true")]
    return "".join(json.dumps({"path": path, "reply": daemon.get(path).json()}) + "\n" for path in paths).encode()


def keyed_call(daemon: Daemon) -> bytes:
    """Leaves a receipt in the store, and returns the request with its reply."""
    path, body, key = "/calibrate?session=keyed", "[1, 2]", "recorded"
    reply = daemon.post(path, body.encode(), headers={"Idempotency-Key": key}).ok()
    return json.dumps({"path": path, "body": body, "key": key, "reply": reply.body.decode()}).encode() + b"\n"


def record_sqlite(scratch: Path) -> dict[str, bytes]:
    with Daemon(scratch) as daemon:
        fill(daemon)
        files = {
            "answers.jsonl": answers(daemon),
            "state.safetensors": daemon.get("/sessions/s/export", to="state").ok().body,
            "long.npy.gz": gzip.compress(daemon.get("/sessions/s/weights/long", format="npy").ok().body),
        }
    return {**files, "quantd.db.gz": gzip.compress((scratch / "quantd.db").read_bytes())}


def record_postgresql(scratch: Path) -> dict[str, bytes]:
    with Postgres() as server:
        url = server.new_database()
        with Daemon(scratch, store=url) as daemon:
            fill(daemon)
            files = {"postgresql_answers.jsonl": answers(daemon), "postgresql_receipt.json": keyed_call(daemon)}
        dump = subprocess.check_output([server.programs / "pg_dump", "--no-owner", "--schema=quantd", url])
    # Older versions of psql and of the server would refuse these lines, which a restore does not need.
    dump = re.sub(rb"(?m)^(\\(un)?restrict |SET transaction_timeout ).*\n", b"", dump)
    return {**files, "postgresql.sql.gz": gzip.compress(dump)}


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for database, record in {"quantd.db.gz": record_sqlite, "postgresql.sql.gz": record_postgresql}.items():
        if (folder / database).exists():
            print(f"{folder / database} exists, and is left as it is")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            for name, contents in record(Path(scratch)).items():
                with (folder / name).open("xb") as file:
                    file.write(contents)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
