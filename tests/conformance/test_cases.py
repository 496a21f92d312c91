"""Replays every recorded case on the scalar kernels and on the best ones. README.md has the format."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from support.daemon import Daemon

FILES = sorted(Path(__file__).parent.glob("*.jsonl"))
CASES = [json.loads(line) for file in FILES for line in file.read_text().splitlines()]
# These cases record every zero as 0.0, whatever its sign. Their packed codes, and tests/peers, do hold the signs.
WITHOUT_SIGNED_ZEROS = "block-"


@pytest.fixture(scope="module", params=["scalar", "best"])
def daemon(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("QUANTD_KERNELS", raising=False)
        if request.param == "scalar":
            patch.setenv("QUANTD_KERNELS", "scalar")
        started = Daemon(tmp_path_factory.mktemp("quantd"))
    with started:
        if request.param == "scalar":
            assert started.get("/info").json()["kernels"] == "scalar"
        yield started


def is_number(value):
    return type(value) in (int, float)


def same_number(got, want, slack):
    if slack:
        return abs(got - want) <= slack.get("atol", 0) + slack.get("rtol", 0) * abs(want)
    is_equal = got == want if isinstance(want, int) else np.float32(got) == np.float32(want)
    return is_equal and math.copysign(1, got) == math.copysign(1, want)  # In Python, -0.0 == 0.0.


def mismatches(got, want, tolerances, path="reply", slack=None):
    """Yields a line for each place where `got` does not hold `want`."""
    if isinstance(want, dict) and isinstance(got, dict):
        for name in want:
            if name in got:
                yield from mismatches(got[name], want[name], tolerances, f"{path}.{name}", tolerances.get(name, slack))
            else:
                yield f"{path} lacks {name}"
    elif isinstance(want, list) and isinstance(got, list) and len(got) == len(want):
        for index, pair in enumerate(zip(got, want, strict=True)):
            yield from mismatches(*pair, tolerances, f"{path}[{index}]", slack)
    elif is_number(want) and is_number(got):
        if not same_number(got, want, slack):
            yield f"{path} is {got}, not {want}"
    elif type(got) is not type(want) or got != want:
        yield f"{path} is {got!r:.80}, not {want!r:.80}"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(daemon, session, case):
    for number, template in enumerate(case.get("steps", [case]), 1):
        step = json.loads(json.dumps(template).replace("$SESSION", session))
        reply = daemon.call(step.get("method", "POST"), step["route"], step.get("request"))
        where = f"call {number}, {step['route']}: {reply.status} {reply.body[:300]!r}"
        assert str(reply.status).startswith(str(step.get("status", "2xx")).rstrip("x")), where
        if reply.status >= 400:
            assert reply.refused(reply.status)["detail"], where
            # A 404 or 405 for a call that names no session would mean that the case has a mistyped route.
            assert reply.status not in (404, 405) or step != template, where
        read_float = (lambda text: float(text) + 0.0) if case["id"].startswith(WITHOUT_SIGNED_ZEROS) else float
        answer = json.loads(reply.body or b"{}", parse_constant=pytest.fail, parse_float=read_float)
        tolerances = step.get("tolerance", case.get("tolerance", {}))
        assert list(mismatches(answer, step.get("expect", {}), tolerances)) == [], where


def test_every_file_has_cases_with_names_of_their_own():
    assert len(FILES) >= 6 and all(file.stat().st_size for file in FILES)
    assert len({case["id"] for case in CASES}) == len(CASES)


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (2147483646, 2147483647),
        (1.0000001, 1.0),
        (0.0, -0.0),
        (-0.0, 0.0),
        (-0.0, 0),
        ([1.0], 1.0),
        ([[], []], []),
        (1, True),
        ({"a": {}}, {"a": {"b": None}}),
        ({"loose": 1.2}, {"loose": 1.0}),
        ({"strict": 1.01}, {"strict": 1.0}),
    ],
)
def test_the_comparison_sees_small_differences(got, want):
    assert list(mismatches(got, want, {"loose": {"rtol": 0.1}}))
