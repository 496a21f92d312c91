"""The report on how far a quantized model is from the float one, which quantd.onnx and quantd.torch share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

POOR_ERROR = 0.1

# Centered errors run higher: distilgpt2 is all but unharmed at 0.11, and ruined at 0.38.
_POOR_CENTERED_ERROR = 0.25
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


def _centered(values: NDArray[Any]) -> NDArray[Any]:
    """Takes its mean off each row of what may be logits. An image has more axes, and is left as it is."""
    if not 1 <= values.ndim <= 3 or values.shape[-1] < 2:
        return values
    finite = np.isfinite(values)
    total = values.sum(-1, np.float32, keepdims=True, where=finite)
    result: NDArray[Any] = values - total / np.maximum(finite.sum(-1, keepdims=True, dtype=np.float32), 1)
    return result


@dataclass
class OutputDistance(Distance):
    """Softmax ignores what a row of logits has in common. In GPT-2 that is most of their norm, and hides the error."""

    centered: Distance = field(default_factory=Distance)

    def add(self, want: NDArray[Any], got: NDArray[Any]) -> None:
        super().add(want, got)
        self.centered.add(_centered(want), _centered(got))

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
            off = f"{outputs[worst].centered.relative_error:.0%} with each row's mean taken off, as softmax does"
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
