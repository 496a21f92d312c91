"""Loading a quantized model, and measuring how far it is from the float one, at its outputs and at each layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .._feeds import Feed
from .._quality import Distance, Layer, OutputDistance, Quality, judge, layer
from ._graph import FLOATS, QUANTIZABLE, File, Model
from ._report import Tuning
from ._runner import Run, Runtime

Outputs = Mapping[str, Any]

_MOST_JITTER = 1e-3  # A GPU may add in another order each time.
_FUSED = ("Relu", "Clip", "BatchNormalization")  # These count as part of the layer before them.


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def distances(want: Sequence[Outputs], run: Run, feeds: Sequence[Feed]) -> dict[str, OutputDistance]:
    """`want` is what `comparable_outputs` gave for `feeds`."""
    found: dict[str, OutputDistance] = defaultdict(OutputDistance)
    for expected, feed in zip(want, feeds, strict=False):
        for name, got in run(feed).items():
            if name in expected:
                found[name].add(expected[name], got)
    return found


def _is_repeatable(first: Any, second: Any) -> bool:
    distance = Distance()
    distance.add(first, second)
    return distance.relative_error < _MOST_JITTER


def comparable(outputs: Sequence[Outputs], again: Outputs) -> list[Outputs]:
    """The float outputs, but for those that are random, as the speech of a voice is. `again` repeats the first run."""
    names = [name for name, value in outputs[0].items() if is_float(value) and _is_repeatable(value, again[name])]
    return [{name: each[name] for name in names} for each in outputs]


def comparable_outputs(model: File, feeds: Sequence[Feed], runtime: Runtime) -> list[Outputs]:
    run = runtime.open(Path(model).read_bytes(), Path(model).parent)
    return comparable(list(map(run, feeds)), run(feeds[0]))


def _quantized_tensors(model: File, graph: Any, names: Sequence[str], feed: Feed, runtime: Runtime) -> dict[str, Any]:
    """The values that stand for the float model's tensors `names`. A tensor that was fused away has none."""
    made = {name for node in graph.node for name in node.output}
    constants = {each.name: each for each in graph.initializer}
    # These are quantize_static's names for a rounded tensor: as floats, or in the QOperator format as codes.
    twins = {}
    for name in names:
        codes = [f"{name}_quantized"] if {f"{name}_scale", f"{name}_zero_point"} <= constants.keys() else []
        if twin := next((each for each in (f"{name}_DequantizeLinear_Output", name, *codes) if each in made), None):
            twins[name] = twin
    values = runtime.tap(model, graph, set(twins.values()))(feed)

    def dequantized(name: str, value: Any) -> Any:
        if is_float(value):
            return value
        scale, zero = (onnx.numpy_helper.to_array(constants[f"{name}_{part}"]) for part in ("scale", "zero_point"))
        return (value.astype(np.float32) - zero) * scale

    return {name: dequantized(name, values[twin]) for name, twin in twins.items()}


def _wiring(node: Any) -> tuple[str, ...]:
    return (node.op_type, *node.input, *node.output)


def _layers(model: Model, quantized: Model, feed: Feed, runtime: Runtime) -> list[Layer]:
    """Only nodes that were quantized are listed. Others may magnify an error too, but nothing can be done for them."""
    graph, other = model.graph, quantized.graph
    floats = {value.name for value in (*graph.value_info, *graph.output) if value.type.tensor_type.elem_type in FLOATS}
    names = [name for node in graph.node if node.op_type != "Constant" for name in node.output if name in floats]
    got = _quantized_tensors(quantized, other, names, feed, runtime)
    want = runtime.tap(model, graph, list(got))(feed)
    unchanged = set(map(_wiring, other.node))
    errors: dict[str, float] = defaultdict(float)
    # For each tensor, its quantized node and the error of that one's inputs.
    origins: dict[str, tuple[Any, float]] = {}
    for node in graph.node:
        before = max((errors[name] for name in node.input), default=0)
        for name in node.output:
            errors[name] = before
            if name in got and got[name].shape == want[name].shape:
                distance = Distance()
                distance.add(want.pop(name), got.pop(name))
                errors[name] = distance.relative_error
            if node.op_type in _FUSED and node.input[0] in origins:
                origins[name] = origins.pop(node.input[0])
            elif node.op_type in QUANTIZABLE and _wiring(node) not in unchanged:
                origins[name] = node, before
    return [
        layer(node.name or node.output[0], node.op_type, errors[name], before)
        for name, (node, before) in origins.items()
    ]


def check(
    model: Model,
    quantized: Model,
    feeds: Sequence[Feed],
    want: Sequence[Outputs],
    runtime: Runtime,
    way_out: str,
    tuning: Tuning | None,
) -> Quality:
    """`want` holds the comparable outputs of `model` for `feeds`."""
    try:
        outputs = distances(want, runtime.open(Path(quantized).read_bytes(), Path(quantized).parent), feeds)
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        raise ValueError(
            f"ONNX Runtime cannot run the quantized model, so it was not saved ({error}); {way_out}. If the model is "
            "for another runtime, say check=False"
        ) from error
    layers = _layers(model, quantized, feeds[0], runtime)
    if tuning:  # It has also rewired nodes that it only simplified.
        chosen = {each["name"] for each in tuning["choices"]}
        layers = [each for each in layers if each["name"] in chosen]
    quality = judge(outputs, len(feeds), layers, way_out)
    if not outputs:
        quality["warnings"].append(
            "the model has no float output that is the same each time, so its quality is not known; test it on your "
            "own task"
        )
    return quality
