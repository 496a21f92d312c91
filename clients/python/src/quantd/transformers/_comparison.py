"""What `compare` returns, and the statistics behind it. The result is made of JSON's own types."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

import numpy as np

Task = Literal["causal_lm", "masked_lm", "seq2seq_lm", "classification", "features"]

FEW_SAMPLES = 8  # A standard error from fewer samples than this is itself too uncertain to rely on.

# Beyond any of these limits, a model is called much worse. Sound 8-bit models stay far within them.
_MOST_PERPLEXITY_CHANGE = 0.2
_MOST_KL_DIVERGENCE = 0.2
_MOST_RELATIVE_ERROR = 0.2
_LEAST_TOKEN_AGREEMENT = 0.75
_LEAST_CLASS_AGREEMENT = 0.9

_LARGEST_EXPONENT = 700  # The exponential of a larger number would not fit in a float.


class Estimate(TypedDict):
    value: float
    standard_error: float | None  # None means that there was only one sample.


class Figures(TypedDict):
    """A figure is None where it has no meaning for the task, or where the quantized model gave NaN."""

    float_perplexity: Estimate | None
    quantized_perplexity: Estimate | None
    perplexity_change: Estimate | None  # 0.05 means that the quantized model's perplexity is 5% higher.
    kl_divergence: Estimate | None  # KL(float || quantized), in nats for each prediction.
    top1_agreement: Estimate | None  # The share of predictions in which both models make the same first choice.
    relative_error: Estimate | None  # The norm of the outputs' difference, over the norm of the float output.


class Comparison(Figures):
    model: str
    output: str
    task: Task
    samples: int
    predictions: int
    dtype: str  # Both models ran in this type.
    warnings: list[str]


def figures(samples: Sequence[Mapping[str, float]]) -> Figures:
    """Takes each sample's sums over its predictions."""

    def mean(name: str, over: str = "predictions") -> Estimate | None:
        having = [sample for sample in samples if name in sample]
        return _ratio([sample[name] for sample in having], [sample[over] for sample in having])

    change = _exp(mean("added_loss"))
    if change:
        change["value"] -= 1
    return {
        "float_perplexity": _exp(mean("float_loss")),
        "quantized_perplexity": _exp(mean("quantized_loss")),
        "perplexity_change": change,
        "kl_divergence": mean("kl_divergence"),
        "top1_agreement": mean("agreements"),
        "relative_error": _sqrt(mean("squared_error", over="squared_norm")),
    }


def _ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate | None:
    """The ratio of two totals.

    The predictions within one sample are not independent, so the standard error is that of a cluster sample: it comes
    from how far each whole sample lies from the ratio.
    """
    top, bottom = np.array(numerators), np.array(denominators)
    if not bottom.sum() > 0 or not np.isfinite(top).all():
        return None
    value, count = float(top.sum() / bottom.sum()), len(top)
    if count == 1:
        return {"value": value, "standard_error": None}
    spread = np.square(top - value * bottom).sum() * count / (count - 1)
    return {"value": value, "standard_error": float(np.sqrt(spread) / bottom.sum())}


def _exp(estimate: Estimate | None) -> Estimate | None:
    if estimate is None:
        return None
    value, error = math.exp(min(estimate["value"], _LARGEST_EXPONENT)), estimate["standard_error"]
    return {"value": value, "standard_error": error and error * value}


def _sqrt(estimate: Estimate | None) -> Estimate | None:
    if estimate is None:
        return None
    value, error = math.sqrt(estimate["value"]), estimate["standard_error"]
    return {"value": value, "standard_error": error and error / (2 * value)}


def signs_of_harm(task: Task, measured: Figures) -> list[str]:
    """A phrase for each figure that shows the quantized model to be much worse."""
    signs = []
    if (change := measured["perplexity_change"]) and change["value"] > _MOST_PERPLEXITY_CHANGE:
        signs.append(f"its perplexity is {1 + change['value']:.3g} times as high")
    if (divergence := measured["kl_divergence"]) and divergence["value"] > _MOST_KL_DIVERGENCE:
        signs.append(f"the KL divergence is {divergence['value']:.2f}")
    least = _LEAST_CLASS_AGREEMENT if task == "classification" else _LEAST_TOKEN_AGREEMENT
    if (agreement := measured["top1_agreement"]) and agreement["value"] < least:
        signs.append(f"only {agreement['value']:.0%} of its first choices are the same")
    if (error := measured["relative_error"]) and error["value"] > _MOST_RELATIVE_ERROR:
        signs.append(f"its output is off by {error['value']:.0%}")
    if divergence is None and error is None:
        signs.append("its output holds NaN or infinities")
    return signs
