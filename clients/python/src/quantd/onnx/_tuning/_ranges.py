"""The ranges of static activations. The daemon keeps a histogram of each, from which every method gives a range."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..._session import Session
from ..._types import Floats, Question

_METHODS: dict[str, Question] = {
    "max": {"method": "percentile", "percentile": 100},
    "percentile 99.999": {"method": "percentile", "percentile": 99.999},
    "percentile 99.99": {"method": "percentile", "percentile": 99.99},
    "mse": {"method": "mse"},
}


@dataclass(frozen=True)
class Range:
    method: str
    scale: float
    zero_point: int


def observe(session: Session, tensors: Mapping[str, Floats]) -> None:
    if tensors:
        filled = {name: x if x.size else np.zeros(1, np.float32) for name, x in tensors.items()}
        session.calibrate(filled, method="mse", dtype="uint8", symmetric=False)


def read_range(session: Session, name: str, method: str) -> Range:
    found = session.calibrator(name, **_METHODS[method])
    if found.scale is None or found.zero_point is None:
        raise ValueError(f"the values of {name!r} are too far apart for any scale; check the batches")
    return Range(method, float(found.scale), int(found.zero_point))


def choose_range(session: Session, name: str, unseen: Floats) -> Range:
    """The range that loses least of `unseen`, which are values that the calibrator has not had."""

    def noise(each: Range) -> float:
        rounded = session.client.fake_quantize(
            unseen, dtype="uint8", symmetric=False, scale=each.scale, zero_point=each.zero_point
        )
        return float(np.linalg.norm(rounded - unseen))

    return min((read_range(session, name, method) for method in _METHODS), key=noise)
