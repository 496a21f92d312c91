"""SmoothQuant: an input's large channels are divided by factors, and the weights that meet them are multiplied."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._types import Floats

_EXPONENTS = (0.2, 0.35, 0.5, 0.65, 0.8, 1.0)
_MOST_NOISE_LEFT = 0.9  # Smoothing costs a pass over the input, so it must take away a tenth of the noise.
_SOLVED_NOISE = 0.4  # About so much of the weights' rounding noise reaches the output once they are solved for.


@dataclass(frozen=True)
class Smoothing:
    exponent: float
    factors: Floats


def choose_smoothing(matrix: Floats, rows: Floats, extremes: Floats, weight_bits: int) -> Smoothing | None:
    """`matrix` is `[outputs, inputs]`. A rounded value's noise is taken to go with the square of its step."""
    ranges = np.abs(extremes).max((0, 1))
    if not len(rows) or not ranges.any():
        return None
    magnitudes = np.abs(matrix)
    input_power = np.square(rows, dtype=np.float64).mean(0)
    # An input that is exactly 0, as after a ReLU, is not rounded.
    weight_power = np.square(matrix, dtype=np.float64).sum(0) * (rows != 0).mean(0)

    def noise(factors: Floats) -> float:
        scaled = extremes / factors
        input_steps = (scaled.max((1, 2), initial=0) - scaled.min((1, 2), initial=0)).astype(np.float64) / 255
        weight_steps = (magnitudes * factors).max(1).astype(np.float64) / (2 ** (weight_bits - 1) - 1)
        from_inputs = np.square(input_steps).mean() * (weight_power @ np.square(factors))
        from_weights = np.square(weight_steps).sum() * (input_power @ np.square(1 / factors))
        return float(from_inputs + _SOLVED_NOISE * from_weights)

    # A channel that was quiet in these batches may not be so in others, so none is enlarged beyond the usual range.
    excess = np.maximum(ranges / np.median(ranges[ranges > 0]), 1)
    best = min((Smoothing(each, excess**each) for each in _EXPONENTS), key=lambda each: noise(each.factors))
    return best if noise(best.factors) < _MOST_NOISE_LEFT * noise(np.ones_like(ranges)) else None
