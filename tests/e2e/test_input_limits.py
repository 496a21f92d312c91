"""A small request cannot ask for much memory or work, and a huge batch needs little."""

import gzip
import io
import json
import os
import resource
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

MIB = 1 << 20


def npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def safetensors_header(shape):
    header = json.dumps({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    return struct.pack("<Q", len(header)) + header


def bomb(start, filling):
    """A gigabyte, in about a megabyte."""
    return gzip.compress(start) + gzip.compress(filling * (4 * MIB // len(filling))) * 256


def npz_that_claims(size):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_header((size // 4,)))
        archive.filelist[0].file_size = size
    return file.getvalue()


def npz_of_zeros(size):
    """Only its directory is honest, and no more is read."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x.npy", bytes(size // 1000))
        archive.filelist[0].file_size, archive.filelist[0].compress_type = size, zipfile.ZIP_DEFLATED
    return file.getvalue()


def npz_with_a_long_directory():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for index in range(300):
            archive.writestr(f"{index}.npy", b"")
            archive.filelist[-1].comment = b"x" * 60_000
    return file.getvalue()


HOSTILE = {
    "open brackets": (b"[" * 200_000, 413, "nested"),
    "open brackets in a field": (b'{"input":' + b"[" * 200_000, 413, "nested"),
    "open braces": (b'{"input":' * 200_000, 413, "nested"),
    "many members": (b"{" + b'"":0,' * 200_000 + b'"":0}', 413, "65536"),
    "huge shape in json": ({"input": {"data": [], "shape": [2**40, 2**40]}}, 413, "shape"),
    "huge shape in npy": (npy_header((2**40, 2**40)), 413, "shape"),
    "huge shape in safetensors": (safetensors_header([2**40, 2**40]), 413, "shape"),
    "empty channels in json": ({"input": {"data": [], "shape": [4_000_000_000, 0]}}, 413, "empty"),
    "empty channels in npy": (npy_header((4_000_000_000, 0)), 413, "empty"),
    "empty channels in safetensors": (safetensors_header([4_000_000_000, 0]), 413, "empty"),
    "huge safetensors header": (struct.pack("<Q", 2**62) + b"{}", 413, "header"),
    "huge npy header": (b"\x93NUMPY\2\0\xff\xff\xff\xff{", 413, "header"),
    "npy without its data": (npy_header((2**27,)), 400, "truncated"),
    "gzip of zeros": (bomb(b"", b"\0"), 415, "not JSON"),
    "gzip of spaces": (bomb(b"", b" "), 413, "--max-body"),
    "gzip of an array": (bomb(b"[", b"0,"), 413, "--max-body"),
    "gzip of a huge npy": (bomb(npy_header((2**20, 2**20)), b"\0"), 413, "--max-"),
    "gzip after a small npy": (bomb(npy_header((4,)), b"\0"), 400, "goes on after"),
    "npz of a huge member": (npz_that_claims(2**40), 413, "--max-body"),
    "npz of zeros": (npz_of_zeros(2**29), 413, "200 to 1"),
    "npz with a long directory": (npz_with_a_long_directory(), 413, "directory"),
    "npz without its data": (npz_that_claims(2**29), 400, "claims"),
}
ROUTES = ["/quantize?axis=0", "/calibrate?axis=0"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_bodies_are_refused(quantd, route, name):
    body, status, word = HOSTILE[name]
    quantd.post(route, body).refused(status, word)


@pytest.mark.parametrize("route", ROUTES)
def test_a_bomb_with_an_honest_header_is_refused(quantd, route):
    quantd.post(route, bomb(npy_header((1024, 2**18 - 1)), b"\0")).refused(413, "200 to 1", "uncompressed")


def test_a_tensor_of_zeros_may_be_compressed(quantd):
    reply = quantd.post("/calibrate", gzip.compress(npy_header((10 * MIB,)) + bytes(40 * MIB)))
    assert reply.json()["calibrators"]["input"]["count"] == 10 * MIB


def processor_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@pytest.mark.large
def test_refusals_cost_little_memory_and_work(start_daemon):
    """Work is the daemon's own processor time, which a busy machine does not stretch."""
    daemon = start_daemon()
    pid = daemon.process.pid
    at_rest = int(Path(f"/proc/{pid}/status").read_text().split("VmData:")[1].split()[0]) * 1024
    resource.prlimit(pid, resource.RLIMIT_DATA, (at_rest + 256 * MIB,) * 2)
    for route in ROUTES:
        for name, (body, status, word) in HOSTILE.items():
            before = processor_seconds(pid)
            daemon.post(route, body).refused(status, word)
            assert processor_seconds(pid) - before < 1, name
    assert daemon.post("/quantize?scale=1", [3]).json()["values"] == [3]


def test_limits_count_inflated_bytes_and_spare_streamed_batches(start_daemon):
    daemon = start_daemon("--max-body", "100000", "--max-stream", "300000")
    medium, large = (npy_header((count,)) + bytes(4 * count) for count in (50_000, 100_000))
    for send in (bytes, gzip.compress, lambda body: iter([body])):
        daemon.post("/quantize", send(medium)).refused(413, "--max-body")
        assert daemon.post("/calibrate", send(medium)).json()["calibrators"]["input"]["count"] == 50_000
        daemon.post("/calibrate", send(large)).refused(413, "--max-stream")
        daemon.post("/calibrate", send(b"0\n" * 60_000)).refused(413, "--max-body")


@pytest.mark.large
def test_a_header_that_claims_many_channels_takes_no_memory_for_them(start_daemon):
    daemon = start_daemon()
    daemon.post("/quantize?axis=0", iter([npy_header((8_000_000, 32))])).refused(400, "truncated")
    assert daemon.peak_memory() < 32 * MIB


@pytest.mark.large
def test_a_batch_of_2_gib_calibrates_in_under_64_mib(start_daemon):
    daemon = start_daemon()
    block = np.random.default_rng(1).uniform(-1, 1, (1024, 1024)).astype(np.float32)
    last = block * np.arange(1024, dtype=np.float32)
    pieces = [npy_header((512 * 1024, 1024)), *[block.tobytes()] * 511, last.tobytes()]
    length = {"Content-Length": str(sum(map(len, pieces)))}
    state = daemon.post("/calibrate?axis=1", iter(pieces), headers=length).json()["calibrators"]["input"]
    assert state["count"] == 2**29
    assert np.array_equal(np.float32(state["max"]), np.maximum(block, last).max(axis=0))
    assert daemon.peak_memory() < 64 * MIB
