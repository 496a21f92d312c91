"""Keeps what this version stores, for later versions to open:  PYTHONPATH=tests python record.py NEW_FOLDER

Run it once whenever a stored format gets a new version. test_stored.py opens every folder beside this file.
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from support.daemon import Daemon

CALIBRATORS: dict[str, dict[str, Any]] = {
    "max": {},
    "channels": {"axis": "0,-1", "track_amax": True, "dtype": "uint4", "convention": "pytorch"},
    "average": {"method": "moving_average", "averaging_constant": 0.25, "axis": 1},
    "percentile": {"method": "percentile", "percentile": 90, "non_finite": "skip"},
    "entropy": {"method": "entropy", "convention": "pytorch_quantization"},
    "mse": {"method": "mse", "dtype": "float8_e4m3fn"},
}

WEIGHTS: dict[str, dict[str, Any]] = {
    "int8": {},
    "blocks": {"dtype": "uint4", "block_size": 4, "method": "mse"},
    "int3": {"dtype": "int3", "axis": 1},
    "int12": {"dtype": "int12", "symmetric": False},
    "float8": {"dtype": "float8_e5m2"},
    "float4": {"dtype": "float4_e2m1fn", "block_size": 8},
}


def fill(daemon: Daemon) -> None:
    random = np.random.default_rng(0)
    for name, settings in CALIBRATORS.items():
        for _ in range(3):
            daemon.post("/calibrate", random.standard_normal((2, 5, 3)), session="s", name=name, **settings).ok()
    daemon.post("/calibrate", [float("nan"), 0], session="s", name="percentile").ok()
    daemon.put("/sessions/s/calibrators/empty%2F%C3%A9", {"num_bits": 6, "unsigned": True}).ok()
    daemon.post("/sessions/s/freeze", name="entropy").ok()
    for name, scheme in WEIGHTS.items():
        daemon.put(f"/sessions/s/weights/{name}", random.standard_normal((3, 10)), **scheme).ok()
    # Its rows fill several chunks, and repeat, so that the file stays small.
    long = np.tile(random.standard_normal((3, 8)), (1, 10_000)).astype(np.float16)
    daemon.post("/sessions/s/weights", safetensors.numpy.save({"long": long, "kept": np.arange(4)})).ok()


def answers(daemon: Daemon) -> dict[str, Any]:
    paths = ["/sessions/s", "/sessions/s/calibrators", "/sessions/s/calibrators/channels", "/sessions/s/weights"]
    paths += ["/sessions/s/calibrators/percentile?histogram=true", "/sessions/s/weights/kept"]
    paths += [f"/sessions/s/weights/{name}{query}" for name in WEIGHTS for query in ("", "?quantized=true")]
    return {path: daemon.get(path).json() for path in paths}


def main(folder: Path) -> None:
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        with Daemon(Path(scratch)) as daemon:
            fill(daemon)
            lines = (json.dumps({"path": path, "reply": reply}) + "\n" for path, reply in answers(daemon).items())
            (folder / "answers.jsonl").write_text("".join(lines))
            (folder / "state.safetensors").write_bytes(daemon.get("/sessions/s/export", to="state").ok().body)
            (folder / "long.npy.gz").write_bytes(
                gzip.compress(daemon.get("/sessions/s/weights/long", format="npy").ok().body)
            )
        (folder / "quantd.db.gz").write_bytes(gzip.compress(Path(scratch, "quantd.db").read_bytes()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
