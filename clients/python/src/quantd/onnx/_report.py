"""What `quantize` returns, and the same as text."""

from __future__ import annotations

from collections import Counter
from typing import Literal, TypedDict

from .._quality import Quality

_LAYERS_TO_SHOW = 3


class Choice(TypedDict):
    """What tuning chose for one layer."""

    name: str
    operator: str
    activations: Literal["dynamic", "static", "float"]
    method: str | None  # How the range of a static input was chosen.
    smoothing: float | None  # SmoothQuant's exponent.
    weights: Literal["gptq", "rounded"]
    bits: int


class Tuning(TypedDict):
    choices: list[Choice]
    calibration_batches: int
    float_share: float  # The part of the layers' multiplications that are done in float, from 0 to 1.
    seconds: float
    finished: bool  # False if the time ran out, so that some choices were not tried.


class Report(Quality):
    model: str
    output: str
    original_bytes: int
    quantized_bytes: int
    session: str | None  # The one that was kept.
    tuning: Tuning | None


def _counted(values: list[str]) -> str:
    return ", ".join(f"{count} {value}" for value, count in Counter(values).most_common())


def report_text(report: Report) -> str:
    before, after = report["original_bytes"], report["quantized_bytes"]
    rows = {"Model": report["model"], "Size": f"{before / 1e6:.1f} MB -> {after / 1e6:.1f} MB ({after / before:.0%})"}
    if tuning := report["tuning"]:
        choices = tuning["choices"]
        rows["Tuned"] = f"on {tuning['calibration_batches']} batches, in {tuning['seconds']:.0f} s"
        rows["Activations"] = _counted([each["activations"] for each in choices])
        rows["Smoothed"] = f"{sum(each['smoothing'] is not None for each in choices)} of {len(choices)} layers"
        rows["Weights"] = _counted([f"{each['weights']} in {each['bits']} bits" for each in choices])
        rows["In float"] = f"{tuning['float_share']:.0%} of the multiplications"
    if report["relative_error"] is not None:
        errors = sorted(report["outputs"].items(), key=lambda each: -each[1])[:_LAYERS_TO_SHOW]
        rows["Relative error"] = ", ".join(f"{error:.2%} in {name}" for name, error in errors)
        rows["Compared on"] = f"{report['compared_batches']} batches that had no part in the calibration"
    if report["layers"]:
        rows["Worst layers"] = ", ".join(each["name"] for each in report["layers"][:_LAYERS_TO_SHOW])
    rows["Saved as"] = report["output"]
    return "\n".join(f"{label:<17}{text}" for label, text in rows.items())
