"""The routes of a session and of its calibrators."""

import time
from datetime import datetime

import numpy as np
import pytest
from support.calibration import calibrator_path, reduced


def test_an_empty_calibrator(quantd, session):
    made = quantd.put(calibrator_path(session), {"axis": 0, "num_bits": 4, "track_amax": True}).json()
    assert made == quantd.get(calibrator_path(session)).json()
    assert [made[name] for name in ("amax", "scale", "zero_point", "min", "max", "observed_amax")] == [None] * 6
    assert (made["batches"], made["amaxs"], made["dtype"], made["axis"]) == (0, [], "int4", 0)
    quantd.post("/quantize", [1], session=session).refused(409, "input", "empty")


def test_making_it_again_keeps_its_data(quantd, session):
    quantd.post("/calibrate", [[1, 2]], session=session, axis=-1).ok()
    assert quantd.put(calibrator_path(session), {"axis": 1}).json()["amax"] == [1, 2]
    quantd.put(calibrator_path(session), {"axis": 0}).refused(409, "axis")
    quantd.put(calibrator_path(session + "x"), {"method": "mse", "axis": 0}).refused(400, "axis")
    quantd.get(f"/sessions/{session}x").refused(404)


def test_asking_again_changes_nothing(quantd, session):
    quantd.post("/calibrate", [-7, 14], session=session).ok()
    path = calibrator_path(session)
    first = quantd.get(path).json()
    assert quantd.get(path, dtype="int4").json()["scale"] == 2
    got = quantd.get(path, dtype="uint3").json()
    assert (got["scale"], got["zero_point"], got["symmetric"]) == (3, 2, False)
    assert quantd.get(f"/sessions/{session}/calibrators", num_bits=4).json()["calibrators"]["input"]["scale"] == 2
    assert quantd.get(path, method="max").json() == first

    quantd.get(path, method="entropy").refused(409, "entropy", "histogram")
    quantd.get(path, percentile=50).refused(409, "percentile")
    quantd.get(path, histogram=True).refused(409, "histogram")
    quantd.get(path, axis=0).refused(409, "axis")
    quantd.get(path, unsigned=True).refused(422, "negative")
    quantd.get(path, block_size=2).refused(400, "block_size")
    assert quantd.get(path).json() == first


def test_the_etag_is_never_used_again(quantd, session):
    path, tags = calibrator_path(session), []
    for method, route in [
        ("PUT", path),
        ("POST", f"/calibrate?session={session}"),
        ("POST", f"/sessions/{session}/reset"),
        ("POST", f"/sessions/{session}/freeze"),
    ] * 2:
        if method == "PUT" and tags:
            quantd.delete(f"/sessions/{session}").ok()
        quantd.call(method, route, [1] if route.startswith("/calibrate") else None).ok()
        tags.append(quantd.get(path).headers["ETag"])
        assert quantd.get(path).headers["ETag"] == tags[-1]
    assert len(set(tags)) == 8


def test_list_reset_and_delete(quantd, session):
    def listed():
        return quantd.get(f"/sessions/{session}/calibrators").json()["calibrators"]

    quantd.post("/calibrate", {"tensors": {"b": [1], "é": [2], "a": [3]}}, session=session, track_amax=True).ok()
    assert [(name, got["amax"], "amaxs" in got) for name, got in listed().items()] == [
        ("a", 3, False),
        ("b", 1, False),
        ("é", 2, False),
    ]
    quantd.post(f"/sessions/{session}/reset", {"name": "a"}).ok()
    assert [got["batches"] for got in listed().values()] == [0, 1, 1]
    quantd.post("/calibrate", [0.5], session=session, name="a").ok()
    assert quantd.get(calibrator_path(session, "a")).json()["amaxs"] == [0.5]

    quantd.delete(calibrator_path(session, "b")).ok()
    quantd.post("/calibrate", [9], session=session, name="b", track_amax=True).ok()
    assert quantd.get(calibrator_path(session, "b")).json()["amaxs"] == [9]
    quantd.post(f"/sessions/{session}/reset").ok()
    assert [(got["amax"], got["track_amax"]) for got in listed().values()] == [(None, True)] * 3


def test_freezing(quantd, session):
    base = f"/sessions/{session}"
    quantd.post("/calibrate", {"tensors": {"a": [1], "input": [127]}}, session=session).ok()
    assert quantd.post(f"{base}/freeze", name="input").json()["calibrators"]["input"]["frozen"] is True
    before = quantd.get(f"{base}/calibrators").json()

    quantd.post("/calibrate", {"tensors": {"a": [5], "input": [500]}}, session=session).refused(409, "input", "frozen")
    quantd.post("/fake-quantize", [500], session=session, observe=True).refused(409, "frozen")
    quantd.post(f"{base}/merge", reduced(np.float32([500]), {})).refused(409, "frozen")
    quantd.post(f"{base}/reset").refused(409, "frozen")
    assert quantd.get(f"{base}/calibrators").json() == before
    assert quantd.post("/quantize", [3], session=session).json()["values"] == [3]
    quantd.post("/calibrate", [5], session=session, name="a").ok()

    quantd.post(f"{base}/freeze").ok()
    quantd.post("/calibrate", [5], session=session, name="a").refused(409, "frozen")
    quantd.post(f"{base}/freeze", {"frozen": False}).ok()
    assert quantd.post("/calibrate", [500], session=session).json()["calibrators"]["input"]["batches"] == 2


@pytest.mark.parametrize(
    ("method", "route"),
    [
        ("GET", "/calibrators/absent"),
        ("DELETE", "/calibrators/absent"),
        ("POST", "/reset?name=absent"),
        ("POST", "/freeze?name=absent"),
    ],
)
def test_a_missing_calibrator(quantd, session, method, route):
    quantd.post("/sessions", {"session": session}).ok()
    quantd.call(method, f"/sessions/{session}{route}").refused(404, "absent")


@pytest.mark.parametrize(
    ("method", "route"),
    [
        ("GET", ""),
        ("DELETE", ""),
        ("GET", "/calibrators"),
        ("GET", "/calibrators/input"),
        ("POST", "/reset"),
        ("POST", "/freeze"),
        ("GET", "/export?to=state"),
    ],
)
def test_a_missing_session(quantd, session, method, route):
    quantd.call(method, f"/sessions/{session}{route}").refused(404, session)


def test_making_and_deleting_a_session(quantd, session):
    made = quantd.post("/sessions", {"session": session}).json()
    assert (made["created"], made["ttl_seconds"], made["expires_at"]) == (True, 0, None)
    assert abs(datetime.strptime(made["created_at"], "%Y-%m-%dT%H:%M:%S.%f%z").timestamp() - time.time()) < 300
    quantd.post("/calibrate", [1], session=session).ok()

    again = quantd.post("/sessions", {"session": session, "ttl_seconds": 500}).json()
    assert (again.pop("created"), again["calibrator_count"], again["ttl_seconds"]) == (False, 1, 500)
    assert again["expires_at"] > again["created_at"]
    assert quantd.get(f"/sessions/{session}").json() == again

    quantd.delete(f"/sessions/{session}").ok()
    assert quantd.post("/sessions", {"session": session}).json()["calibrator_count"] == 0
    quantd.post("/sessions", {"ttl_seconds": -1}).refused(400, "ttl_seconds")
    quantd.post("/sessions", {"ttl_seconds": 1e15}).refused(400, "ttl_seconds")


def test_only_an_unnamed_session_expires_unasked(quantd, session):
    made = [quantd.post("/calibrate", [1]), quantd.post("/sessions"), quantd.post("/calibrate", [1], session=session)]
    ids = [reply.json()["session"] for reply in made]
    assert [quantd.get(f"/sessions/{each}").json()["ttl_seconds"] for each in ids] == [86400, 86400, 0]
    assert len(set(ids)) == 3


def test_an_expired_session_is_gone(quantd, session):
    quantd.post("/calibrate", [7], session=session, num_bits=4).ok()
    quantd.post("/sessions", {"session": session, "ttl_seconds": 1}).ok()
    deadline = time.monotonic() + 30
    while quantd.get(f"/sessions/{session}").status == 200 and time.monotonic() < deadline:
        time.sleep(0.1)
    quantd.get(calibrator_path(session)).refused(404)
    assert quantd.post("/calibrate", [1], session=session, num_bits=8).json()["calibrators"]["input"]["max"] == 1


def test_pages(start_daemon):
    daemon = start_daemon(store="memory")
    assert daemon.get("/sessions").json() == {"sessions": [], "next": None}
    for name in "fbdace":
        daemon.post("/sessions", {"session": name}).ok()
    pages, query = [], {}
    while query is not None:
        page = daemon.get("/sessions", limit=3, **query).json()
        pages.append("".join(each["session"] for each in page["sessions"]))
        query = page["next"] and {"after": page["next"]}
    assert pages == ["abc", "def"]
    daemon.get("/sessions", limit=0).refused(400, "limit")
    daemon.get("/sessions", limit=10001).refused(400, "limit")


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_an_asymmetric_float_dtype_still_gives_its_range(quantd, session, dtype):
    scheme = {"dtype": dtype, "symmetric": False}
    quantd.put(f"/sessions/{session}/weights/w", [[1]], **scheme).refused(400, "symmetric", "leave this out")
    quantd.post("/calibrate", [-1, 2], session=session, **scheme).ok()
    quantd.post("/calibrate", [6], session=session, dtype=dtype, symmetric=True).ok()
    found = quantd.get(f"/sessions/{session}/calibrators/input").json()
    assert (found["min"], found["max"], found["symmetric"], found["zero_point"]) == (-1, 6, True, 0)


def test_an_asymmetric_float_calibrator_from_a_state_file_is_read_as_symmetric(quantd, session):
    settings = {"method": "mse", "dtype": "float8_e4m3fn", "symmetric": False}
    quantd.post(f"/sessions/{session}/merge", reduced(np.float32([-448, 448]), settings)).ok()
    found = quantd.get(f"/sessions/{session}/calibrators").json()["calibrators"]["input"]
    assert (found["symmetric"], found["scale"]) == (True, 1)
    quantd.get(f"/sessions/{session}/export", to="onnxruntime").ok()
    quantd.get(f"/sessions/{session}/calibrators", symmetric=False).refused(400, "no zero point")


def test_the_history_can_be_left_out(quantd, session):
    for batch in [[1], [-3]]:
        quantd.post("/calibrate", batch, session=session, track_amax=True).ok()
    for call in [quantd.get, quantd.put]:
        whole = call(f"/sessions/{session}/calibrators/input").json()
        assert whole.pop("amaxs") == [1, 3]
        assert call(f"/sessions/{session}/calibrators/input", amaxs=False).json() == whole
