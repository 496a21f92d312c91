"""Makes the copy of a model that fake-quantizes as a session was calibrated."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import _quality
from .._session import Session
from .._types import Calibration
from . import _attention, _layers, _plan
from ._calibrate import Observer
from ._comparison import compare
from ._compiled import mark_as_changed
from ._copying import standalone_copy
from ._padding import Mask, Padding
from ._quantizer import Quantizer

_WAY_OUT = (
    "leave those in float with exclude=[...], or try another range: method='mse' or 'percentile' in calibrate, and "
    "then any `method` or `percentile` here"
)


def _quantize_inputs(
    quantizers: Mapping[str, Quantizer], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _layers.Arguments:
    return _layers.map_inputs(module, (args, kwargs), lambda name, x: quantizers[name](x) if name in quantizers else x)


def _hook_inputs(layer: str, module: nn.Module, calibrations: Mapping[str, Calibration]) -> None:
    # nn.Sequential would run a quantizer that was added to it as one more layer. So for a container, the quantizer is
    # attached to the first layer inside.
    home = module
    while isinstance(home, nn.Sequential | nn.ModuleList | nn.ModuleDict) and len(home):
        home = next(home.children())
    device = next((parameter.device for parameter in module.parameters()), None)

    quantizers: dict[str, Quantizer] = {}
    quantizer = None
    for name in _layers.inputs_of(module):
        if name in calibrations:
            quantizer = Quantizer(_layers.join(layer, name), calibrations[name]).to(device).train(module.training)
            home.add_module(name if home is module else f"{name}_of_{layer.replace('.', '_')}", quantizer)
        # A key or value with no calibrator was the same tensor as the input before it, and so shares that one's range.
        if quantizer is not None:
            quantizers[name] = quantizer
    module.register_forward_pre_hook(functools.partial(_quantize_inputs, quantizers), with_kwargs=True)
    mark_as_changed(module)


def _quantize_weight(layer: str, module: nn.Module, name: str, calibration: Calibration) -> bool:
    """Returns whether the weight lies in the range that the calibrator has seen, as its own weight must."""
    attribute = _plan.weight_attributes(module)[name]
    weight = getattr(module, attribute)
    quantizer = Quantizer(_layers.join(layer, name), calibration).to(weight.device).train(module.training)
    module.add_module(name, quantizer)  # It runs only here, and is kept so that the state_dict has the weight's scales.
    values = quantizer(weight.detach())
    # A new parameter leaves a tied one, such as the embedding of an lm_head, as it was.
    setattr(module, attribute, nn.Parameter(values, weight.requires_grad))
    seen = torch.tensor(calibration.observed_amax).max()
    return bool(weight.detach().abs().max().float().cpu() <= seen * (1 + 2**-7))  # It may have been cast to bfloat16.


def _check_model(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Quantizer):
            raise ValueError("the model is converted already; pass the float model that it was made from")
        if any(isinstance(hook, Observer) for hook in module._forward_pre_hooks.values()):
            raise ValueError("the model is still being calibrated; call convert after the `with` block has ended")


def convert(
    model: nn.Module,
    session: Session,
    batches: Iterable[Any] | None = None,
    *,
    exclude: str | Sequence[str] = (),
    method: str | None = None,
    percentile: float | None = None,
    mask: Mask | None = None,
) -> nn.Module:
    """Returns a copy of `model` that fake-quantizes each input and weight that has a calibrator in `session`.

    The copy needs no daemon, and `model` is left as it was. Layers that match a name or glob in `exclude`, and those
    inside them, stay in float. `method` and `percentile` read the session's histograms in another way.

    The two models are compared on `batches`, without the padding that `mask` marks, as in `calibrate`. The report is
    the copy's `quantd_report`, and its warnings are raised too. Without batches, its `relative_error` is None.
    """
    _check_model(model)
    padding = Padding(mask)
    calibrators = _plan.read_calibrators(session, {"method": method, "percentile": percentile})
    plan, faults = _plan.make_plan(model, calibrators, [exclude] if isinstance(exclude, str) else exclude)

    converted = standalone_copy(model)
    modules = dict(converted.named_modules())
    changed = []
    for layer, planned in plan.items():
        module = modules[layer]
        for quantizer, calibration in planned.weights.items():
            if not _quantize_weight(layer, module, quantizer, calibration):
                changed.append(_layers.join(layer, quantizer))
        if planned.inputs:
            _hook_inputs(layer, module, planned.inputs)
    for attention in _attention.around(converted, plan):
        attention.forward = _attention.through_out_proj(attention)
    if changed:
        faults.append(
            "these calibrators clip their weights, as those have changed since they were calibrated: "
            f"{', '.join(changed)}; calibrate this model in a new session"
        )

    if batches is None:
        report = _quality.judge({}, 0, [], _WAY_OUT)
    else:
        report = compare(model, converted, list(plan), batches, padding, _WAY_OUT)
    report["warnings"] += faults
    vars(converted)["quantd_report"] = report
    for warning in report["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return converted
