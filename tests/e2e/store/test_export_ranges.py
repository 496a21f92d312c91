"""Range and ETag on exports. The expected bytes are slices of the whole file."""

import contextlib
import http.client
import itertools
import sqlite3
import subprocess

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import gaussian, read_header
from support.wire import log_line, read_to_end, send_head

MODEL = "/sessions/s/export?to=compressed-tensors"
STATE = "/sessions/s/export?to=state"


def put_model(daemon, session="s", shape=(700, 512), dtype=np.float16, scheme=None):
    tensors = {
        "fc1.weight": gaussian(shape, dtype),
        "fc2.weight": gaussian((24, shape[1]), dtype, seed=1),
        "empty": np.zeros(0, np.float32),
        "table": gaussian((300_000,), dtype, seed=2),
    }
    daemon.post(f"/sessions/{session}/weights", safetensors.numpy.save(tensors), **(scheme or {})).ok()


def ranged(daemon, path, text, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return daemon.get(path, headers={"Range": f"bytes={text}", **headers})


def check_slices(daemon, path):
    """Ranges begin at and around the start of each tensor, and at random places within it."""
    whole = daemon.get(path).ok()
    size, edges = len(whole.body), [0, 8]
    if whole.headers["Content-Type"] == "application/x-safetensors":
        start = 8 + int.from_bytes(whole.body[:8], "little")
        tensors = [tensor for name, tensor in read_header(whole.body).items() if name != "__metadata__"]
        edges += sorted({start + tensor["data_offsets"][0] for tensor in tensors})
    random = np.random.default_rng(0)
    firsts = {edge + step for edge in edges for step in (-1, 0, 1)} | {size - 1}
    for first, end in itertools.pairwise([*edges, size]):
        firsts |= {*random.integers(first, max(end, first + 1), 3).tolist(), (first + end) // 2, end - 4}
    for first in sorted(first for first in firsts if 0 <= first < size):
        last = min(first + int(random.integers(300_000)), size - 1)
        part = ranged(daemon, path, f"{first}-{last}")
        assert (part.status, part.headers["Content-Range"]) == (206, f"bytes {first}-{last}/{size}")
        assert part.body == whole.body[first : last + 1], first
        assert (part.headers["ETag"], part.headers["Content-Type"]) == (
            whole.headers["ETag"],
            whole.headers["Content-Type"],
        )


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": np.float32},
        {"shape": (3, 150_001)},  # A row is longer than a slab, and does not fill its last word.
        {"query": {"dtype": "int4", "block_size": 32, "symmetric": False}, "shape": (701, 512)},
        {"query": {"dtype": "int8", "block_size": 64, "symmetric": False}, "dtype": ml_dtypes.bfloat16},
        {"query": {"dtype": "float8_e4m3fn"}},
        {"query": {"dtype": "nvfp4"}, "dtype": ml_dtypes.bfloat16},
        {"query": {"dtype": "mxfp4"}, "dtype": ml_dtypes.bfloat16},
    ],
    ids=str,
)
def test_ranges_of_each_kind_of_checkpoint(quantd, session, options):
    put_model(quantd, session, options.get("shape", (700, 512)), options.get("dtype", np.float16), options.get("query"))
    check_slices(quantd, f"/sessions/{session}/export?to=compressed-tensors&vllm_only=true")


def test_ranges_of_each_export(store, start_daemon):
    daemon = start_daemon(store=store)
    put_model(daemon)
    daemon.post("/calibrate", [1, -2], session="s", name="b._input_quantizer").ok()
    for to in ["onnxruntime", "tensorrt", "pytorch_quantization", "state", "compressed-tensors&file=config"]:
        check_slices(daemon, f"/sessions/s/export?to={to}")
    for name, inputs in [("a", 1100), ("c", 30)]:
        daemon.post("/calibrate", gaussian((4, inputs)), session="s", name=name, method="moments").ok()
    check_slices(daemon, STATE)
    check_slices(daemon, MODEL)


@pytest.fixture
def export(quantd, session):
    put_model(quantd, session)
    path = f"/sessions/{session}/export?to=compressed-tensors"
    return path, quantd.get(path).ok()


def test_the_forms_of_a_range(quantd, export):
    path, whole = export
    size, huge = len(whole.body), 10**30
    assert whole.headers["Accept-Ranges"] == "bytes"
    forms = {"5-": slice(5, None), "-7": slice(-7, None), "0-0": slice(1), f"9-{huge}": slice(9, None)}
    for text, expected in (forms | {f"-{huge}": slice(None), "3-4, ": slice(3, 5)}).items():
        part = ranged(quantd, path, text)
        assert (part.status, part.body) == (206, whole.body[expected]), text
    for text in [f"{size}-", f"{size}-{size + 1}", f"{huge}-", "-0"]:
        refusal = ranged(quantd, path, text)
        assert refusal.refused(416, "Range", str(size))["code"] == "range_not_satisfiable"
        assert refusal.headers["Content-Range"] == f"bytes */{size}"
    for text in ["bytes=", "bytes=-", "bytes=5", "bytes=5-4", "bytes=0-1,4-5", "bytes=+1-", "bytes=1-x", "rows=1-", ""]:
        ignored = quantd.get(path, headers={"Range": text})
        assert (ignored.status, ignored.body) == (200, whole.body), text
    head = quantd.call("HEAD", path, headers={"Range": "bytes=5-"})
    assert (head.status, head.headers["Content-Length"], head.headers["ETag"]) == (
        200,
        str(size),
        whole.headers["ETag"],
    )
    ranged(quantd, "/sessions/missing/export?to=state", "5-", If_Match="*").refused(404)


def test_preconditions(quantd, export):
    path, whole = export
    tag = whole.headers["ETag"]
    for header, statuses in {
        "If-Range": {tag: 206, f"{tag} ": 206, f"W/{tag}": 200, '"x"': 200, "Sun, 06 Nov 1994 08:49:37 GMT": 200},
        "If-Match": {tag: 206, f'"a,b", {tag}': 206, "*": 206, f"W/{tag}": 412, '"x"': 412, tag[:-1]: 412},
        "If-None-Match": {tag: 304, f'"x", W/{tag}': 304, "*": 304, '"x"': 206},
    }.items():
        assert {value: ranged(quantd, path, "5-", **{header: value}).status for value in statuses} == statuses
    assert ranged(quantd, path, f"{len(whole.body)}-", If_Range='"x"').body == whole.body
    assert ranged(quantd, path, "5-", If_Match='"x"').refused(412, tag)["code"] == "precondition_failed"
    with send_head(quantd, f"GET {path}", f"If-None-Match: {tag}", "X-Request-Id: same", "Connection: close") as link:
        head, _, body = read_to_end(link).partition(b"\r\n\r\n")
    assert tag.encode() in head and body == b""
    assert "bytes_out=0" in log_line(quantd, "id=same ")


def test_the_tag_follows_the_file_on_every_replica(store, start_daemon):
    daemon = start_daemon("--threads=1", store=store)
    paths = [MODEL, f"{MODEL}&kv_cache=float&activations=per_token", STATE, f"{STATE}&include=x"]

    def tags(daemon):
        return [daemon.get(path).ok().headers["ETag"] for path in paths]

    def changed_by(reply):
        reply.ok()
        before = known[:]
        known[:] = tags(daemon)
        return [old != new for old, new in zip(before, known, strict=True)]

    def feed(name, batch, **settings):
        return daemon.post("/calibrate", np.float32(batch), session="s", name=name, **settings)

    put_model(daemon)
    feed("x", [1]).ok()
    feed("m", [[1, 2]], method="moments").ok()
    known = tags(daemon)
    assert len(set(known)) == len(paths)
    daemon.kill()
    daemon.start()
    assert tags(daemon) == known
    if store != "quantd.db":
        assert tags(start_daemon("--threads=3", store=store)) == known
    assert changed_by(daemon.post("/sessions", session="s", ttl_seconds=3600)) == [False] * 4
    assert changed_by(feed("x", [1])) == [False, False, True, True]
    # The header, the sizes and the summaries stay the same in these two, and only stored chunks differ.
    daemon.post("/sessions/s/reset", name="m").ok()
    assert changed_by(feed("m", [[2, 1]])) == [False, False, True, False]
    same_shape = gaussian((24, 512), np.float16, seed=9)
    assert changed_by(daemon.put("/sessions/s/weights/fc2.weight", same_shape)) == [True, True, False, False]


def test_a_late_range_reads_no_earlier_chunk(store, start_daemon, request):
    daemon = start_daemon(store=store)
    daemon.post("/calibrate", gaussian((4, 1100)), session="s", name="m", method="moments").ok()
    daemon.put("/sessions/s/weights/fc.weight", gaussian((1024, 512))).ok()
    wholes = {path: daemon.get(path).ok().body for path in (MODEL, STATE)}
    # These are the first two of four chunks of codes, and the first two of three chunks of moments.
    damage = "DELETE FROM {0}chunks WHERE (number, blob) IN (SELECT {1}, blob FROM {0}records WHERE kind = {2})"
    for number, kind in [(0, 1), (2, 1), (1, 0), (2, 0)]:
        if store == "quantd.db":
            with contextlib.closing(sqlite3.connect(daemon.directory / store, timeout=60)) as database:
                database.executescript(damage.format("", number, kind))
        else:
            request.getfixturevalue("postgres").sql(damage.format("quantd.", number, kind), store)
    for path, whole in wholes.items():
        assert ranged(daemon, path, "-100000").ok().body == whole[-100_000:]
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            daemon.get(path)


def test_curl_continues_a_file(quantd, export, tmp_path):
    path, whole = export
    (tmp_path / "file").write_bytes(whole.body[:200_001])
    for status in ["206", "416"]:
        command = ["curl", "-s", "-C", "-", "-o", "file", "-w", "%{http_code}", quantd.url + path]
        assert subprocess.check_output(command, cwd=tmp_path, text=True) == status
        assert (tmp_path / "file").read_bytes() == whole.body
