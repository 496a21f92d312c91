"""Calibrates and quantizes ONNX models. Needs the `onnx` extra."""

from __future__ import annotations

import contextlib
import inspect
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.quantization import QuantType, quantize_static
from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry

from . import _tensors
from ._client import Client
from ._http import Error, Unreachable
from ._progress import with_progress
from ._session import Session
from ._types import Scheme, Settings, Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["build", "calibrate", "quantize", "tap"]

File = str | os.PathLike[str]
Batch = Mapping[str, Tensor] | Tensor  # The model's inputs by name, or its only one.

_LONGEST_OPERAND = 4096  # Inference reads shapes, axes and the like. Anything longer is a weight.


def _load_graph(model: File) -> Any:
    """The model's graph with its tensors' types inferred, which takes none of the weights' values."""
    proto = onnx.load(os.fspath(model), load_external_data=False)
    for weight in proto.graph.initializer:
        if math.prod(weight.dims) > _LONGEST_OPERAND:
            weight.ClearField("raw_data")
    return onnx.shape_inference.infer_shapes(proto).graph


def _activations(graph: Any, op_types: Sequence[str] | None) -> dict[str, Any]:
    """The float tensors that enter or leave an operator to be quantized: those of which the quantizer needs a range."""
    wanted = set(op_types or (*QDQRegistry, *QLinearOpsRegistry))
    floats = {
        value.name: value
        for value in (*graph.value_info, *graph.output, *graph.input)
        if value.type.tensor_type.elem_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    }
    for weight in graph.initializer:
        floats.pop(weight.name, None)
    nodes = (node for node in graph.node if node.op_type in wanted)
    return {name: floats[name] for node in nodes for name in (*node.input, *node.output) if name in floats}


def _to_feed(tensor: Any) -> NDArray[Any]:
    """A copy, since inputs are activations too, and a loader may refill its buffer before they have been sent."""
    return np.array(tensor.numpy(force=True) if _tensors.is_torch(tensor) else tensor)


def tap(
    model: File,
    *,
    op_types: Sequence[str] | None = None,
    providers: Sequence[Any] | None = None,
    threads: int | None = None,
) -> Callable[[Batch], dict[str, NDArray[Any]]]:
    """A function that runs `model` on a batch and returns its activations, named as the `onnxruntime` export needs.

    `op_types` are the operators that will be quantized: by default, all that ONNX Runtime can. `providers` and
    `threads` are for its inference session.
    """
    graph = _load_graph(model)
    activations = _activations(graph, op_types)
    if not activations:
        raise ValueError(f"{os.fspath(model)} has no float tensor next to an operator that is to be quantized")
    names = list(activations)
    inputs = {value.name for value in graph.input}
    computed = [name for name in names if name not in inputs]
    outputs = {value.name for value in graph.output}
    added = onnx.GraphProto(output=[activations[name] for name in computed if name not in outputs])
    # Protocol buffers that are joined are read as one. External weights stay on disk, so the model may be of any size.
    tapped = Path(model).read_bytes() + onnx.ModelProto(graph=added).SerializeToString()

    options = onnxruntime.SessionOptions()
    # Fused operators round differently, and the ranges would no longer be those of ONNX Runtime's own calibration.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads or 0
    # Threads that spin would take the cores on which the batch before is being reduced.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    folder = str(Path(model).absolute().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    runner = onnxruntime.InferenceSession(tapped, options, providers or ["CPUExecutionProvider"])
    required = [value.name for value in runner.get_inputs()]

    def run(batch: Batch) -> dict[str, NDArray[Any]]:
        if not isinstance(batch, Mapping):
            if len(required) != 1:
                raise TypeError(f"the model takes {', '.join(required)}: give each batch as a mapping of them")
            batch = {required[0]: batch}
        feed = {name: _to_feed(tensor) for name, tensor in batch.items()}
        found = {**feed, **dict(zip(computed, runner.run(computed, feed), strict=True))}
        return {name: found[name] for name in names}

    return run


def calibrate(
    session: Session,
    model: File,
    batches: Iterable[Batch],
    *,
    op_types: Sequence[str] | None = None,
    providers: Sequence[Any] | None = None,
    threads: int | None = None,
    reduce: bool = True,
    key: str | None = None,
    progress: bool = True,
    **settings: Unpack[Settings],
) -> int:
    """Runs `model` on each of `batches`, and feeds its activations to `session`. Any number of workers may at once.

    Give each worker a `key` of its own. Restarted with that key and the same batches, it counts none of them twice.
    Returns the number of batches.
    """
    if isinstance(batches, Mapping):
        raise TypeError("`batches` is one batch; put it in a list")
    run = tap(model, op_types=op_types, providers=providers, threads=threads)

    def send(index: int, activations: Mapping[str, NDArray[Any]]) -> None:
        # A tensor that is always empty, as Resize's `roi` is, needs a range all the same. Every range will hold 0.
        filled = {name: x if x.size else np.zeros(1, x.dtype) for name, x in activations.items()}
        session.calibrate(filled, reduce=reduce, key=key and f"{key}/{index}", **settings)

    # One batch is reduced and sent while the model runs on the next.
    count = 0
    with ThreadPoolExecutor(1, "quantd") as sender:
        sent = sender.submit(lambda: None)
        for batch in with_progress(batches) if progress else batches:
            activations = run(batch)
            sent.result()
            sent = sender.submit(send, count, activations)
            count += 1
        sent.result()
    return count


def _check_options(options: Mapping[str, Any]) -> None:
    """Refuses what quantize_static would ignore in silence, once it is handed ranges."""
    for name in (*options, *(options.get("extra_options") or ())):
        if name.lower().startswith("calib") or name == "SmoothQuant":
            raise TypeError(f"{name} belongs to ONNX Runtime's own calibration; use `method` and `percentile`")


def _activation_scheme(options: Mapping[str, Any]) -> Scheme:
    """The codes that quantize_static will give activations. `entropy` and `mse` choose their range for them."""
    dtype = options.get("activation_type", QuantType.QInt8).name.removeprefix("Q").lower()
    return {"dtype": dtype, "symmetric": bool((options.get("extra_options") or {}).get("ActivationSymmetric"))}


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
    _check_options(options)
    ranges = json.loads(session.export("onnxruntime", method=method, percentile=percentile))
    for name, value in _activations(_load_graph(model), options.get("op_types_to_quantize")).items():
        if name not in ranges["data"]:
            raise ValueError(f"session {session.id!r} has no range for {name!r}; calibrate it on {os.fspath(model)}")
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16:  # A scale gets the type of its range.
            ranges["data"][name]["lowest"]["dtype"] = ranges["data"][name]["highest"]["dtype"] = "float16"
    with tempfile.TemporaryDirectory(prefix="quantd-") as folder:
        cache = Path(folder, "ranges.json")
        cache.write_text(json.dumps(ranges))
        quantize_static(os.fspath(model), os.fspath(output), None, calibration_cache_path=cache, **options)


def quantize(
    model: File,
    output: File,
    batches: Iterable[Batch],
    *,
    client: Client | None = None,
    method: str = "max",
    percentile: float | None = None,
    non_finite: Literal["error", "skip"] = "error",
    providers: Sequence[Any] | None = None,
    threads: int | None = None,
    progress: bool = True,
    **options: Any,
) -> None:
    """From a model and batches to a quantized model: `calibrate`, then `build`, in a session that is then deleted.

    `options` are those of `quantize_static`, such as `per_channel` and `activation_type`.
    """
    _check_options(options)
    inspect.signature(quantize_static).bind(model, output, **options)  # Find a misspelt option before the long part.
    session = (client or Client()).create_session()
    try:
        count = calibrate(
            session,
            model,
            batches,
            op_types=options.get("op_types_to_quantize"),
            providers=providers,
            threads=threads,
            progress=progress,
            method=method,
            percentile=percentile,
            non_finite=non_finite,
            **_activation_scheme(options),
        )
        if not count:
            raise ValueError("there were no batches to calibrate on")
        build(session, model, output, **options)
    finally:
        with contextlib.suppress(Error, Unreachable):  # It expires by itself.
            session.delete()
