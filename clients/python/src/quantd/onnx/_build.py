"""Writing a model from a session's ranges, through ONNX Runtime's quantize_static."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

from .._session import Session
from .._types import Scheme
from ._graph import File, Model, activations_of, data_files, opset_of, with_opset, without_links

_FLOAT16_OPSET = 19


def check_options(output: File, options: Mapping[str, Any]) -> None:
    """Refuses early the options that quantize_static would ignore, or would reject only after all the calibration."""
    for name in (*options, *(options.get("extra_options") or ())):
        if name.lower().startswith("calib") or name == "SmoothQuant":
            raise TypeError(f"{name} belongs to ONNX Runtime's own calibration; use `method` and `percentile`")
    inspect.signature(quantize_static).bind(None, output, **options)
    for name, kind in {"activation_type": QuantType, "weight_type": QuantType, "quant_format": QuantFormat}.items():
        if name in options and not isinstance(options[name], kind):
            raise TypeError(f"{name} is {options[name]!r}; give an onnxruntime.quantization.{kind.__name__}")
        if options.get(name) == QuantType.QFLOAT8E4M3FN:
            raise ValueError(
                f"{name} is float8, which quantize_static writes only from its own calibration by Distribution; "
                "choose QInt8 or QUInt8"
            )
    if not Path(output).parent.is_dir():
        raise FileNotFoundError(f"there is no folder {Path(output).parent} for the output; make it first")


def _least_opset(options: Mapping[str, Any]) -> int:
    """The oldest opset whose QuantizeLinear and DequantizeLinear can do what `options` ask."""
    types = {options.get("activation_type"), options.get("weight_type")}
    if types & {QuantType.QInt16, QuantType.QUInt16} or (options.get("extra_options") or {}).get("BlockSize"):
        return 21
    return 13 if options.get("per_channel") and options.get("quant_format") != QuantFormat.QOperator else 10


@contextlib.contextmanager
def prepared(model: Model, options: Mapping[str, Any]) -> Iterator[Model]:
    """Yields `model`, or a copy that quantize_static can read and that has the opset for `options`."""
    with without_links(model) as plain, with_opset(plain, _least_opset(options)) as source:
        yield source


def activation_scheme(options: Mapping[str, Any]) -> Scheme:
    """The codes that quantize_static will give activations. `entropy` and `mse` choose their range for them."""
    dtype = options.get("activation_type", QuantType.QInt8).name.removeprefix("Q").lower()
    return {"dtype": dtype, "symmetric": bool((options.get("extra_options") or {}).get("ActivationSymmetric"))}


def _needs_newer_opset(quantized: Model) -> bool:
    """Whether it has float16 scales where its opset allows none. That depends on too many options to be told before."""
    proto = quantized.outline
    halves = {each.name for each in proto.graph.initializer if each.data_type == onnx.TensorProto.FLOAT16}
    nodes = (node for node in proto.graph.node if not node.domain and node.op_type.endswith("uantizeLinear"))
    return opset_of(proto) < _FLOAT16_OPSET and any(halves.intersection(node.input[1:2]) for node in nodes)


def _write(
    session: Session, model: Model, source: Model, ranges: Any, output: File, options: Mapping[str, Any], opset: int
) -> Model:
    """`source` is `model` with at least `opset`."""
    for name, value in activations_of(source.graph, options.get("op_types_to_quantize")).items():
        if name not in ranges["data"]:
            converted = f", converted to opset {opset} as these options need" if opset_of(model.outline) < opset else ""
            raise ValueError(
                f"session {session.id!r} has no range for {name!r}; calibrate it on {os.fspath(model)}{converted}"
            )
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16:  # A scale gets the type of its range.
            ranges["data"][name]["lowest"]["dtype"] = ranges["data"][name]["highest"]["dtype"] = "float16"
    with tempfile.TemporaryDirectory(prefix="quantd-") as folder:
        cache = Path(folder, "ranges.json")
        cache.write_text(json.dumps(ranges))
        # Given a path, quantize_static writes a file in the model's folder. If it cannot, it gets the loaded model.
        given = os.fspath(source) if os.access(Path(source).parent, os.W_OK) else onnx.load(os.fspath(source))
        quantize_static(given, os.fspath(output), None, calibration_cache_path=cache, **options)
    return Model(output)


def write(session: Session, model: Model, output: File, options: Mapping[str, Any], **question: Any) -> Model:
    """`question` chooses among the ranges that the session's histograms can give."""
    ranges = json.loads(session.export("onnxruntime", **question))
    with prepared(model, options) as source:
        written = _write(session, model, source, ranges, output, options, _least_opset(options))
        if not _needs_newer_opset(written):
            return written
        for each in data_files(written):
            each.unlink()
        with with_opset(source, _FLOAT16_OPSET) as newer:
            return _write(session, model, newer, ranges, output, options, _FLOAT16_OPSET)


def build(
    session: Session,
    model: File,
    output: File,
    *,
    method: str | None = None,
    percentile: float | None = None,
    **options: Any,
) -> None:
    """Writes to `output` the quantized model for the ranges in `session`. `options` are those of `quantize_static`.

    If the session keeps histograms, `method` and `percentile` choose other ranges with no new data.
    """
    check_options(output, options)
    write(session, Model(model), output, options, method=method, percentile=percentile)
