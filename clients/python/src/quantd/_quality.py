"""The report on how far a quantized model is from the float one, which quantd.onnx and quantd.torch share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

POOR_ERROR = 0.1

# This is for OutputDistance.centered, which runs higher: distilgpt2 is all but unharmed at 0.11, and ruined at 0.38.
_POOR_CENTERED_ERROR = 0.25
_MASKED = -5e3  # A lower output is a logit that was masked.
_LEAST_DOMINANT, _DOMINANCE = 10, 20
_LAYERS_TO_NAME = 3


class Layer(TypedDict):
    name: str
    operator: str
    added_error: float  # By how much the relative error of its output exceeds the largest of its inputs.
    sqnr_db: float | None  # Of its output, with the noise of all earlier layers. None means that there is no noise.


class Quality(TypedDict):
    relative_error: float | None  # That of the worst output. None means that it was not measured.
    outputs: dict[str, float]  # The relative error of each.
    compared_batches: int
    layers: list[Layer]  # The worst come first.
    warnings: list[str]


@dataclass
class Distance:
    """Sums, over any number of batches, how far one tensor is from its float twin."""

    signal: float = 0
    noise: float = 0

    def add(self, want: NDArray[Any], got: NDArray[Any]) -> None:
        """Where `want` is infinite or NaN, as in a mask, nothing is counted."""
        if want.shape != got.shape:  # The length of an output may depend on its values, as a list of detections does.
            got = np.zeros_like(want)
        counted = np.isfinite(want)
        exact = want[counted].astype(np.float64)
        difference = got[counted] - exact
        self.signal += float(exact @ exact)
        self.noise += float(difference @ difference)

    @property
    def relative_error(self) -> float:
        """`|got - want| / |want|` in the Euclidean norm. It is 1 for a tensor that has become infinite or NaN."""
        if not math.isfinite(self.noise) or (self.noise and not self.signal):
            return 1.0
        return math.sqrt(self.noise / self.signal) if self.noise else 0.0


def _dominant_channels(values: NDArray[Any], axis: int) -> NDArray[np.bool_]:
    """Marks the channels along `axis` that are far larger than all the others, as a detector's boxes beside its scores.

    A probability is too small to be one, so the winner of a softmax is not taken for one.
    """
    others = tuple(each for each in range(values.ndim) if each != axis)
    magnitudes = np.abs(values)
    means, peaks = magnitudes.mean(others, np.float64, keepdims=True), magnitudes.max(others, keepdims=True)
    order = np.argsort(means, None)
    rising, peaks_below = means.ravel()[order][1:], np.maximum.accumulate(peaks.ravel()[order])[:-1]
    gaps = rising[(rising > _LEAST_DOMINANT) & (rising / _DOMINANCE > peaks_below) & (peaks_below > 0)]
    marks: NDArray[np.bool_] = means >= gaps.min(initial=np.inf)
    return marks


def _centered(want: NDArray[Any], got: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Both, less the mean of each row. `want` has NaN where nothing is to be counted. An image is left as it is."""
    if not 1 <= want.ndim <= 3 or want.shape[-1] < 2 or not want.size or want.shape != got.shape:
        return want, got
    counted = np.isfinite(want) & (want > _MASKED)
    unmasked = np.where(counted, want, 0)
    for axis in range(min(1, want.ndim - 1), want.ndim):
        counted &= ~_dominant_channels(unmasked, axis)
    count = np.maximum(counted.sum(-1, keepdims=True, dtype=np.float32), 1)
    with np.errstate(invalid="ignore", over="ignore"):
        want, got = (x - x.sum(-1, np.float32, keepdims=True, where=counted) / count for x in (want, got))
    return np.where(counted, want, np.nan), got


@dataclass
class OutputDistance(Distance):
    """Large values that say little can hide an output's error, so it is measured a second time without them.

    They are masks, channels that dwarf the others, and each row's mean. Softmax ignores that mean, and in GPT-2's
    logits it is most of their norm.
    """

    centered: Distance = field(default_factory=Distance)

    def add(self, want: NDArray[Any], got: NDArray[Any]) -> None:
        super().add(want, got)
        self.centered.add(*_centered(want, got))

    @property
    def severity(self) -> float:
        """The worse of the two errors, on a scale where POOR_ERROR is poor for both."""
        return max(self.relative_error, self.centered.relative_error * POOR_ERROR / _POOR_CENTERED_ERROR)


def layer(name: str, operator: str, output_error: float, input_error: float) -> Layer:
    sqnr = -20 * math.log10(output_error) if output_error else None
    return {"name": name, "operator": operator, "added_error": max(output_error - input_error, 0), "sqnr_db": sqnr}


def judge(outputs: Mapping[str, OutputDistance], batches: int, layers: Sequence[Layer], way_out: str) -> Quality:
    """The report. If the result is poor, it has a warning that names the worst layers and ends with `way_out`."""
    errors = {name: distance.relative_error for name, distance in outputs.items()}
    ranked = sorted(layers, key=lambda each: -each["added_error"])
    worst = max(outputs, key=lambda name: outputs[name].severity, default=None)
    warnings = []
    if worst is not None and outputs[worst].severity >= POOR_ERROR:
        off = f"{errors[worst]:.0%}"
        if errors[worst] < POOR_ERROR:
            off = (
                f"{outputs[worst].centered.relative_error:.0%} with each row's mean taken off, as softmax does, and "
                "any masks and dominant channels left out"
            )
        names = ", ".join(each["name"] for each in ranked[:_LAYERS_TO_NAME] if each["added_error"])
        blame = f", and the layers that add most are {names}" if names else ""
        warnings.append(
            f"the quantized model is far from the float one: its output {worst!r} is off by {off}{blame}; {way_out}"
        )
    return {
        "relative_error": max(errors.values(), default=None),
        "outputs": errors,
        "compared_batches": batches,
        "layers": ranked,
        "warnings": warnings,
    }
