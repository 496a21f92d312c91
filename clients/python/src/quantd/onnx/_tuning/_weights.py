"""The codes of weights, which the daemon rounds or solves for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..._moments import MOST_INPUTS
from ..._session import Session
from ..._types import Floats

# A CPU without VNNI adds each pair of uint8 x int8 products in 16 bits, which weights of 8 bits can overflow.
INTEGER_BITS = 7
STORED_BITS = 8


@dataclass(frozen=True)
class Codes:
    values: NDArray[np.int8]
    scale: Floats  # It has the rank of `values`.
    bits: int
    method: Literal["gptq", "rounded"]


def _stored(session: Session, weight: Floats, axis: int, bits: int, **options: Any) -> Codes:
    reply = session.quantize_weights("weight", weight, dtype=f"int{bits}", axis=axis, **options)
    found = session.get_quantized_weights("weight")
    scale = np.asarray(found.scale).reshape([-1 if each == axis else 1 for each in range(weight.ndim)])
    return Codes(found.values.astype(np.int8), scale, bits, "gptq" if reply["method"] == "gptq" else "rounded")


def rounded(session: Session, weight: Floats, axis: int, bits: int) -> Codes:
    return _stored(session, weight, axis, bits)


def solved(
    session: Session, matrices: Mapping[str, Floats], rows: Floats, other_rows: Floats, bits: int
) -> dict[str, Codes]:
    """Solves each `[outputs, inputs]` matrix from `rows`, unless plain rounding does better on `other_rows`."""
    plain = {name: rounded(session, matrix, 0, bits) for name, matrix in matrices.items()}
    if not len(rows) or not len(other_rows) or rows.shape[1] > MOST_INPUTS:
        return plain
    session.calibrate(rows, name="moments", method="moments")
    # The fewer the rows, the more the solver must be kept from learning their accidents.
    damping = min(max(0.01, 0.1 * rows.shape[1] / len(rows)), 10)

    def better(name: str) -> Codes:
        options = {"method": "gptq", "calibrator": "moments", "damping": damping, "signed_scales": False}
        return min(
            (plain[name], _stored(session, matrices[name], 0, bits, **options)),
            key=lambda codes: float(np.linalg.norm(other_rows @ (codes.values * codes.scale - matrices[name]).T)),
        )

    chosen = {name: better(name) for name in matrices}
    session.delete_calibrator("moments")
    return chosen
