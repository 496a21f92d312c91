"""Matches the calibrators of a session to the inputs and weights of a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from torch import nn

from .._session import Session
from .._types import Calibration, Question
from . import _layers

_HISTOGRAM_METHODS = ("percentile", "entropy", "mse")


@dataclass
class LayerPlan:
    inputs: dict[str, Calibration] = field(default_factory=dict)  # By quantizer.
    weights: dict[str, Calibration] = field(default_factory=dict)


def weight_attributes(module: nn.Module) -> dict[str, str]:
    """By quantizer. The user may have calibrated the `weight` of a layer that the hooks do not know."""
    known = {quantizer: weight.attribute for quantizer, weight in _layers.weights_of(module).items()}
    has_weight = isinstance(getattr(module, "weight", None), torch.Tensor)
    return known or ({_layers.WEIGHT: "weight"} if has_weight else {})


def read_calibrators(session: Session, question: Question) -> dict[str, Calibration]:
    """The histograms are read as `question` says, and the other calibrators as they are."""
    calibrators = session.calibrators()
    if all(value is None for value in question.values()):
        return calibrators
    histograms = [name for name, found in calibrators.items() if found.settings["method"] in _HISTOGRAM_METHODS]
    if not histograms:
        raise ValueError(
            f"`method` and `percentile` read histograms, and session {session.id!r} has none; leave them out, or "
            "calibrate a new session with method='percentile', 'entropy' or 'mse'"
        )
    return calibrators | {name: session.calibrator(name, **question) for name in histograms}


def _excluded(layers: Sequence[str], patterns: Sequence[str]) -> set[str]:
    excluded = set()
    for pattern in patterns:
        matches = [x for x in layers if x == pattern or fnmatchcase(x, pattern) or fnmatchcase(x, f"{pattern}.*")]
        if not matches:
            raise ValueError(
                f"exclude has {pattern!r}, which matches no layer; use the names of model.named_modules(), such as "
                f"{layers[-1]!r}"
            )
        excluded.update(matches)
    return excluded


def make_plan(
    model: nn.Module, calibrators: dict[str, Calibration], exclude: Sequence[str]
) -> tuple[dict[str, LayerPlan], list[str]]:
    """Returns what to quantize in each layer, and warnings about the calibrators that cannot be followed."""
    modules = dict(model.named_modules())
    excluded = _excluded(list(modules), exclude)
    plan: dict[str, LayerPlan] = {}
    strays, empty, indices = [], [], []
    for name, calibration in calibrators.items():
        layer, _, quantizer = name.rpartition(".")
        if layer in excluded:
            continue
        module = modules.get(layer)
        is_input = module is not None and quantizer in _layers.inputs_of(module)
        if module is None or not (is_input or quantizer in weight_attributes(module)):
            strays.append(name)
        elif not calibration.count:
            empty.append(name)
        elif is_input and isinstance(module, nn.Embedding | nn.EmbeddingBag):
            indices.append(name)
        else:
            planned = plan.setdefault(layer, LayerPlan())
            (planned.inputs if is_input else planned.weights)[quantizer] = calibration

    if not plan:
        raise ValueError(
            f"there is nothing to quantize: none of the session's {len(calibrators)} calibrators has data for a layer "
            "of this model that is not excluded; run this same model inside `with quantd.torch.calibrate(session, "
            "model)` first"
        )
    idle = [layer or "the model" for layer, planned in plan.items() if not planned.inputs]
    idle = [x for x in idle if _layers.join(x, _layers.INPUT) not in empty + indices]
    faults = [
        (
            strays,
            "calibrators are not used, as they name no input or weight of a layer",
            "check that it is their model",
        ),
        (empty, "calibrators are not used, as they have seen no value", "calibrate on batches that reach their layers"),
        (indices, "calibrators are not used, as their inputs are indices", "leave those layers out of `select`"),
        (
            idle,
            "layers take their inputs in float, as only their weights are calibrated",
            "calibrate on batches that make the model call them, or name them in `exclude`",
        ),
    ]
    return plan, [f"these {fault}: {', '.join(names)}; {way_out}" for names, fault, way_out in faults if names]
