"""export?to=state and /merge."""

import gzip
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from support.calibration import calibrator_path, histogram_bytes, reduced, state_file, varints
from support.daemon import ROOT

f32 = np.float32
INF = float("inf")

KINDS = {
    "plain": {},
    "channels": {"axis": [-1, 0], "track_amax": True, "dtype": "uint4", "convention": "pytorch"},
    "average": {"method": "moving_average", "averaging_constant": 0.3, "axis": 1, "track_amax": True},
    "histogram": {"method": "percentile", "percentile": 99.123456789, "non_finite": "skip", "narrow_range": True},
    "float": {"method": "mse", "dtype": "float8_e4m3fn"},
    "unsigned": {"unsigned": True, "convention": "pytorch_quantization"},
}


def export(quantd, session):
    return quantd.get(f"/sessions/{session}/export?to=state").ok().body


def test_a_restored_session_goes_on_as_the_first_does(quantd, session):
    rng = np.random.default_rng(0)

    def feed(*sessions):
        for name, settings in KINDS.items():
            batch = rng.random((2, 3, 4))
            batch[0, 0, 0] = np.nan if name == "histogram" else 0
            for each in sessions:
                quantd.post("/calibrate", {"input": batch, **settings}, session=each, name=name).ok()

    copy = session + "-copy"
    quantd.put(calibrator_path(session, "empty"), {"method": "entropy", "track_amax": True}).ok()
    quantd.post("/calibrate", np.zeros((0, 2), f32), session=session, name="no values", axis=1).ok()
    feed(session)
    feed(session)
    reply = quantd.put(f"/sessions/{copy}/merge", gzip.compress(export(quantd, session))).json()
    assert reply["calibrators"]["histogram"]["skipped"] == 2
    assert export(quantd, copy) == export(quantd, session)

    feed(session, copy)
    assert export(quantd, copy) == export(quantd, session)
    first, second = (quantd.get(f"/sessions/{each}/calibrators").json()["calibrators"] for each in (session, copy))
    assert first == second


def test_the_file_is_as_documented(quantd, session):
    x = f32([0, 1.5, 1.5, -2, -0.0])
    quantd.post("/calibrate", x, session=session, name="b", method="mse").ok()
    for batch in ([[1, -3]], [[5, 1]]):
        settings = {"axis": 1, "track_amax": True, "method": "moving_average", "averaging_constant": 0.5}
        quantd.post("/calibrate", batch, session=session, name="a", **settings).ok()

    body = export(quantd, session)
    assert json.loads(body[8 : 8 + int.from_bytes(body[:8], "little")])["__metadata__"] == {"quantd_state": "1"}
    parts = safetensors.numpy.load(body)
    a, b = json.loads(parts.pop("manifest").tobytes())
    assert (a.pop("settings")["averaging_constant"], b.pop("settings")["method"]) == (0.5, "mse")
    assert a == {"name": "a", "batches": 2, "rank": 2, "channels": [2], "count": 4, "skipped": 0, "amaxs": True}
    assert (b["channels"], b["count"], b["zeros"], b["buckets"]) == ([], 5, 2, 2)
    assert {name: part.tolist() for name, part in parts.items()} == {
        "min": [3, -1, -2],
        "max": [3, -1, 1.5],
        "observed_amax": [5, 3],
        "amaxs": [1, 3, 5, 1],
        "histogram": list(histogram_bytes(x)),
    }


def test_the_manuals_writer(quantd, session, tmp_path):
    program = re.search(r"<<'END'\n(.*?)\nEND\n", (ROOT / "docs/state-file.md").read_text(), re.DOTALL)[1]
    subprocess.run([sys.executable, "-c", program, tmp_path / "state"], check=True)
    body = (tmp_path / "state").read_bytes()
    assert round(len(body) / 1000) == 16
    quantd.post(f"/sessions/{session}/merge", body).ok()
    x = np.random.RandomState(0).standard_normal(1_000_000).astype(f32)
    quantd.post("/calibrate", x, session=session + "-raw", name="act", method="percentile").ok()
    assert export(quantd, session) == export(quantd, session + "-raw")


def test_settings_that_are_left_out_are_the_stored_ones(quantd, session):
    quantd.put(calibrator_path(session), {"method": "percentile", "percentile": 50, "dtype": "uint4"}).ok()
    quantd.post(f"/sessions/{session}/merge", reduced(f32([0, 0, 0, 8]), {})).ok()
    got = quantd.get(calibrator_path(session)).json()
    assert (got["amax"], got["observed_amax"], got["dtype"]) == (0, 8, "uint4")


def test_a_merge_with_a_key_counts_once(quantd, session):
    replies = [
        quantd.post(f"/sessions/{session}/merge", reduced(f32([1]), {}), headers={"Idempotency-Key": "k"}).ok().body
        for _ in range(2)
    ]
    assert replies[0] == replies[1]
    assert quantd.get(calibrator_path(session)).json()["batches"] == 1


ONE, TWO, MINUS_ONE = (int(f32(value).view(np.uint32)) >> 15 for value in (1, 2, -1))


def changed(entry=(), **parts):
    """A file that would merge, of the values 1 and 2, but for these changes. A sound entry comes before it."""
    entry = {"name": "new", "batches": 1, "rank": 1, "count": 2, "buckets": 2, **dict(entry)}
    parts = {"min": [1], "max": [2], "histogram": varints([ONE, 1, TWO - ONE, 1]), **parts}
    for name in ("min", "max"):
        parts[name] = [9, *parts[name]] if isinstance(parts[name], list) else parts[name]
    return state_file([{"name": "max", "batches": 1, "count": 1}, entry], **parts)


def plain(entry=(), **parts):
    return changed({"buckets": None, **dict(entry)}, histogram=None, **parts)


PAIR = {"settings": {"axis": 0}, "channels": [2]}
AVERAGE = {"name": "average", "settings": {"method": "moving_average"}}
REFUSALS = {
    "not a state file": (safetensors.numpy.save({"x": f32([1])}), 400, "quantd_state"),
    "json": (b"{}", 400, "state file"),
    "no body": (b"", 400, "state file"),
    "cut off": (changed()[:-1], 400, "bytes"),
    "later version": (changed(version="4"), 400, "version"),
    "no manifest": (changed(manifest=None), 400, "manifest"),
    "empty manifest": (state_file([]), 400, "manifest"),
    "manifest not json": (changed(manifest=b'[{"name": '), 400, "manifest"),
    "manifest an object": (state_file({"name": "a"}), 400, "manifest"),
    "entry a number": (state_file([1]), 400, "manifest"),
    "name not utf-8": (state_file([], manifest=b'[{"name": "\xff"}]'), 400, "UTF-8"),
    "unknown tensor": (changed(extra=[1]), 400, "extra"),
    "wrong element": (changed(min=np.array([9.0, 1.0])), 400, "float32"),
    "unknown field": (changed({"counts": 2}), 400, "counts"),
    "unknown setting": (changed({"settings": {"metod": "mse"}}), 400, "metod"),
    "settings a list": (changed({"settings": []}), 400, "settings"),
    "wrong setting": (changed({"settings": {"method": "percentile", "percentile": 101}}), 400, "percentile"),
    "no name": (changed({"name": None}), 400, "name"),
    "name twice": (changed({"name": "max"}), 400, "twice"),
    "short part": (changed(max=[]), 400, "short"),
    "long part": (changed(max=[2, 3]), 400, "long"),
    "data without batches": (changed({"batches": 0}), 400, "batches"),
    "negative count": (changed({"count": -2}), 400, "count"),
    "huge count": (plain({"count": 2**64 + 2}), 400, "count"),
    "count too low for the extremes": (plain({"count": 1}), 400, "count"),
    "count of nothing": (plain(min=[INF], max=[-INF]), 400, "count"),
    "min above max": (plain(min=[3]), 400, "min"),
    "nan": (plain(max=[float("nan")]), 400, "nan"),
    "infinity": (plain(max=[INF]), 400, "inf"),
    "channels without axis": (plain({"channels": [1]}), 400, "channels"),
    "axis without channels": (plain({"settings": {"axis": 0}}), 400, "channels"),
    "axis beyond rank": (plain({"settings": {"axis": 1}, "channels": [1]}), 400, "axis"),
    "channels overflow": (plain({"settings": {"axis": [0, 1, 2, 3]}, "rank": 4, "channels": [2**20] * 4}), 413, "chan"),
    "amaxs missing": (plain({"amaxs": True}), 400, "amaxs"),
    "amaxs overflow": (plain({"amaxs": True, "batches": 2**53 - 1}, amaxs=[2]), 400, "amaxs"),
    "amaxs too high": (plain({"amaxs": True}, amaxs=[3]), 400, "amaxs"),
    "amaxs too low": (plain({"amaxs": True}, amaxs=[1]), 400, "amaxs"),
    "amaxs nan": (plain({"amaxs": True, "batches": 2}, amaxs=[2, float("nan")]), 400, "amaxs"),
    "average without its peak": (plain(AVERAGE), 400, "observed_amax"),
    "zeros without buckets": (plain({"zeros": 1}), 400, "zeros"),
    "histogram per channel": (changed(PAIR, min=[1, 2], max=[1, 2]), 400, "per channel"),
    "counts too few": (changed({"count": 3}), 400, "fewer"),
    "counts too many": (changed(histogram=varints([ONE, 2, TWO - ONE, 1])), 400, "more"),
    "counts wrap round": (
        changed({"buckets": 3}, histogram=varints([ONE, 2**63 - 1, 1, 2**63 - 1, TWO - ONE - 1, 4])),
        400,
        "more",
    ),
    "count of 64 bits": (changed(histogram=varints([ONE, 2**63, TWO - ONE, 1])), 400, "malformed"),
    "empty bucket": (changed({"buckets": 3}, histogram=varints([ONE, 1, 1, 0, TWO - ONE - 1, 1])), 400, "malformed"),
    "repeated key": (changed(histogram=varints([ONE, 1, 0, 1]), max=[1]), 400, "malformed"),
    "key too large": (changed(histogram=varints([ONE, 1, 2**32 + TWO - ONE, 1])), 400, "malformed"),
    "padded varint": (changed(histogram=varints([ONE, 1, TWO - ONE]) + b"\x81\x00"), 400, "malformed"),
    "cut varint": (changed(histogram=varints([ONE, 1, TWO - ONE]) + b"\x81"), 400, "malformed"),
    "bucket of nan": (changed(histogram=varints([ONE, 1, 0xFF80 - ONE, 1])), 400, "NaN"),
    "bucket above max": (changed(max=[1.5]), 400, "outermost"),
    "bucket below min": (changed(histogram=varints([TWO, 1, MINUS_ONE - TWO, 1])), 400, "outermost"),
    "max in no bucket": (changed(max=[3]), 400, "outermost"),
    "zeros outside the range": (changed({"zeros": 1, "count": 3}), 400, "outermost"),
    "another method": (changed({"name": "mse", "settings": {"method": "entropy"}}), 409, "method"),
    "no histogram": (plain({"name": "mse"}), 409, "histogram"),
    "no amaxs": (plain({"name": "tracked"}), 409, "amaxs"),
    "per tensor into per channel": (plain({"name": "channels"}), 409, "axis"),
    "other channels": (plain({"name": "channels", **PAIR}, min=[1, 2], max=[1, 2]), 409, "[3]"),
    "two averages": (plain(AVERAGE, observed_amax=[2]), 409, "empty"),
    "extremes into an average": (plain({"name": "average"}), 409, "moving_average"),
    "sum overflows": (plain({"name": "unsigned", "count": 2**53 - 1}), 409, "overflow"),
    "skipped": (plain({"skipped": 1}), 422, "non_finite"),
    "negative": (plain({"name": "unsigned"}, min=[-1]), 422, "negative"),
}


@pytest.fixture(scope="module")
def target(quantd):
    for name, settings in {
        "max": {},
        "mse": {"method": "mse"},
        "tracked": {"track_amax": True},
        "channels": {"axis": 0},
        "average": {"method": "moving_average"},
        "unsigned": {"unsigned": True},
    }.items():
        quantd.post("/calibrate", [1, 2, 3], session="merge-target", name=name, **settings).ok()
    return "merge-target"


@pytest.mark.parametrize("body", [changed(), plain()], ids=["histogram", "plain"])
def test_the_files_that_the_refusals_start_from_are_sound(quantd, session, body):
    assert quantd.post(f"/sessions/{session}/merge", body).json()["calibrators"]["new"]["count"] == 2


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_names_its_cause_and_changes_nothing(quantd, target, case):
    body, status, word = REFUSALS[case]
    before = export(quantd, target)
    quantd.post(f"/sessions/{target}/merge", body).refused(status, word)
    assert export(quantd, target) == before


def test_a_damaged_file_is_refused_or_leaves_a_sound_session(quantd, session):
    rng = np.random.default_rng(1)
    for name, settings in KINDS.items():
        quantd.post("/calibrate", {"input": rng.random((2, 3, 4)), **settings}, session=session, name=name).ok()
    parts = safetensors.numpy.load(export(quantd, session))
    statuses = set()
    for number in range(200):
        damaged = {name: part.copy() for name, part in parts.items()}
        victim = damaged[rng.choice(sorted(damaged))].view(np.uint8)
        victim[rng.integers(victim.size)] ^= 1 << rng.integers(8)
        copy = f"{session}-{number}"
        reply = quantd.post(f"/sessions/{copy}/merge", state_file([], **damaged))
        statuses.add(reply.status)
        if reply.status == 200:
            quantd.get(f"/sessions/{copy}/calibrators").json()
            quantd.post(f"/sessions/{copy}-again/merge", export(quantd, copy)).ok()
    assert {200, 400} <= statuses <= {200, 400, 409, 413, 422}


def test_a_state_file_is_not_taken_for_a_batch(quantd, session):
    quantd.post("/calibrate", [1, 2], session=session).ok()
    state = quantd.get(f"/sessions/{session}/export", to="state").ok().body
    quantd.post("/calibrate", state, session=session).refused(400, "state file", "/merge")
    assert quantd.get(f"/sessions/{session}").json()["calibrator_count"] == 1
