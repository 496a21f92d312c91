"""Checkpoints much larger than the daemon's memory, and uploads and downloads that are cut short or overtaken."""

import http.client
import json
import zlib
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from support.checkpoints import gaussian
from support.wire import wait_for

MIB = 2**20
COLUMNS = 16384
BAND = gaussian((48, COLUMNS))  # Every tensor repeats these rows, which do not line up with slabs of 2^n rows.


def bands(rows, band):
    for first in range(0, rows, len(band)):
        yield band[: rows - first].tobytes()


def checkpoint(count, rows):
    """Yields a safetensors file of `count` float32 tensors, piece by piece."""
    size = rows * COLUMNS * 4
    header = {
        f"l{i:02}.weight": {"dtype": "F32", "shape": [rows, COLUMNS], "data_offsets": [i * size, (i + 1) * size]}
        for i in range(count)
    }
    text = json.dumps(header).encode()
    yield len(text).to_bytes(8, "little") + text
    for _ in range(count):
        yield from bands(rows, BAND)


def checksum(pieces):
    total = 0
    for piece in pieces:
        total = zlib.crc32(piece, total)
    return total


def connect(daemon):
    return closing(http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=300))


def download(daemon, path, meanwhile):
    """The checksum of each tensor of a safetensors reply, without reading the reply into memory."""
    with connect(daemon) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        header = json.loads(response.read(int.from_bytes(response.read(8), "little")))
        del header["__metadata__"]
        meanwhile()
        sums = {}
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            sums[name] = checksum(response.read(min(MIB, end - at)) for at in range(start, end, MIB))
        assert response.read() == b""
        return sums


def start_upload(daemon, connection, mebibytes):
    """Sends the beginning of a 1 GiB checkpoint, and returns once much of that is in the store."""
    before = stored_bytes(daemon)
    connection.putrequest("PUT", "/sessions/s/weights")
    connection.putheader("Transfer-Encoding", "chunked")
    connection.endheaders()
    for piece in islice(checkpoint(16, 1024), mebibytes * MIB // BAND.nbytes):
        connection.send(b"%x\r\n%b\r\n" % (len(piece), piece))
    wait_for(lambda: stored_bytes(daemon) > before + mebibytes * MIB // 8)


def stored_bytes(daemon):
    lines = daemon.get("/metrics").ok().body.decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("quantd_store_size_bytes"))


@pytest.mark.large
@pytest.mark.parametrize(("count", "axis"), [(16, 0), (1, 0), (1, 1)])
def test_a_gibibyte_goes_in_and_out_in_little_memory(start_daemon, count, axis):
    daemon, rows = start_daemon(), 16384 // count

    def small_calls():
        assert daemon.post("/quantize", [1, -127]).json()["values"] == [1, -127]
        daemon.put("/sessions/other/weights/w", [[1.0]]).ok()

    def body():
        for i, piece in enumerate(checkpoint(count, rows)):
            yield piece
            if i % 50 == 25:
                small_calls()
                daemon.get("/sessions/s/weights").refused(404)

    assert daemon.put("/sessions/s/weights", body(), axis=axis).json()["original_bytes"] == 1024 * MIB
    scale = np.abs(BAND).max(1 - axis, keepdims=True) / np.float32(127)
    codes = np.rint(BAND / scale).astype(np.int8)
    output = checksum(bands(rows, codes * scale))
    for i in range(count):
        assert download(daemon, f"/sessions/s/weights/l{i:02}.weight?format=safetensors", small_calls) == {
            "output": output
        }
    if axis == 0:
        sums = download(daemon, "/sessions/s/export?to=compressed-tensors", small_calls)
        packed = checksum(bands(rows, codes.view(np.uint8) ^ 0x80))
        assert [sums[f"l{i:02}.weight_packed"] for i in range(count)] == [packed] * count
    assert daemon.peak_memory() < 256 * MIB
    daemon.stop()
    (daemon.directory / "quantd.db").unlink()


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_interrupted_upload_leaves_the_earlier_weights_and_gives_its_space_back(start_daemon, is_killed):
    daemon = start_daemon()
    daemon.put("/sessions/s/weights/l00.weight", BAND).ok()

    def state():
        return daemon.get("/sessions/s/weights").json(), daemon.get(
            "/sessions/s/weights/l00.weight?format=npy"
        ).ok().body

    before = state()
    with connect(daemon) as connection:
        start_upload(daemon, connection, 90)
        assert state() == before
        if is_killed:
            daemon.kill()
            daemon.start()
    assert state() == before
    wait_for(lambda: 0 < stored_bytes(daemon) < 2 * MIB)


def test_a_download_keeps_its_version_although_the_session_is_deleted(start_daemon):
    daemon = start_daemon()
    daemon.put("/sessions/s/weights", checkpoint(1, 1024)).ok()
    path = "/sessions/s/weights/l00.weight?format=safetensors"
    expected = download(daemon, path, lambda: None)

    def delete():
        daemon.put("/sessions/swept/weights", checkpoint(1, 512)).ok()
        wait_for(lambda: stored_bytes(daemon) > 24 * MIB)
        daemon.delete("/sessions/s").ok()
        daemon.delete("/sessions/swept").ok()
        wait_for(lambda: stored_bytes(daemon) < 17 * MIB)

    assert download(daemon, path, delete) == expected
    wait_for(lambda: stored_bytes(daemon) < MIB)
