"""A histogram's estimate of what its range loses, against fake-quantizing the values themselves."""

import numpy as np
import pytest
from support.calibration import DISTRIBUTIONS, calibrator_path, sample

SCHEMES = [
    {},
    {"dtype": "uint8"},
    {"dtype": "int4"},
    {"dtype": "int12", "convention": "pytorch"},
    {"dtype": "int16"},
    {"convention": "pytorch_quantization"},
    {"dtype": "float8_e4m3fn"},
    {"dtype": "float8_e4m3fn", "convention": "compressed_tensors"},
    {"dtype": "float8_e5m2"},
    {"dtype": "float4_e2m1fn"},
]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_estimate_is_near_what_fake_quantizing_loses(quantd, session, distribution):
    x = sample(distribution, 0, 1 << 18)
    quantd.post("/calibrate", x, session=session, method="percentile").ok()
    for scheme in SCHEMES:
        for question in {}, {"percentile": 99}, {"method": "max"}, {"method": "mse"}:
            found = quantd.get(calibrator_path(session), **scheme, **question).json()
            low, high = max(found["min"], -found["amax"]), min(found["max"], found["amax"])
            y = quantd.post("/fake-quantize", x, min=low, max=high, **scheme).array().astype(np.float64)
            sqnr = 10 * np.log10(np.sum(x.astype(np.float64) ** 2) / np.sum((x - y) ** 2))
            assert found["sqnr_db"] == pytest.approx(sqnr, abs=0.2), (scheme, question)
            assert found["zeroed_share"] == pytest.approx(np.mean(y[x != 0] == 0), abs=0.002), (scheme, question)
            listed = quantd.get(f"/sessions/{session}/calibrators", **scheme, **question).json()
            assert listed["calibrators"]["input"]["sqnr_db"] == found["sqnr_db"]


def test_a_mask_has_a_fine_sqnr_and_shows_in_the_zeroed_share(quantd, session):
    x = sample("gaussian", 0, 4000)
    x[::4] = -3e38
    quantd.post("/calibrate", x, session=session, method="mse").ok()
    found = quantd.get(calibrator_path(session)).json()
    assert found["sqnr_db"] > 40 and found["zeroed_share"] == 0.75


@pytest.mark.parametrize(
    ("values", "scheme", "zeroed_share"),
    [([], {}, None), ([0, 0], {}, 0), ([127], {}, 0), ([-3e38, 3e38], {"dtype": "uint8"}, None)],
)
def test_there_is_no_sqnr_without_a_loss_or_a_scale(quantd, session, values, scheme, zeroed_share):
    quantd.post("/calibrate", values, session=session, method="percentile", **scheme).ok()
    found = quantd.get(calibrator_path(session)).json()
    assert (found["sqnr_db"], found["zeroed_share"]) == (None, zeroed_share)


def test_only_a_histogram_has_one(quantd, session):
    quantd.post("/calibrate", [1, 2.5], session=session).ok()
    assert "sqnr_db" not in quantd.get(calibrator_path(session)).json()
