"""Calibrates and quantizes ONNX models. Needs the `onnx` extra."""

from __future__ import annotations

import contextlib
import inspect
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from ._client import Client
from ._feeds import Feed, Input, Inputs
from ._http import Error, Unreachable
from ._session import Session
from ._types import Scheme, Settings, Tensor

try:
    import onnx
    import onnxruntime
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static
    from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry
    from tqdm import tqdm
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; install quantd with its extra, [onnx]", name=error.name) from None

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["build", "calibrate", "quantize", "tap"]

File = str | os.PathLike[str]
Batch = Mapping[str, Any] | Sequence[Any] | Tensor  # The model's inputs by name or in order, or its only one.

# Shape inference reads the values of small constants, such as shapes and axes. A longer constant is a weight.
_LONGEST_OPERAND = 4096


def _load_graph(model: File) -> Any:
    """The model's graph with its tensors' types inferred. The weights' values are dropped first, to save memory."""
    proto = onnx.load(os.fspath(model), load_external_data=False)
    for weight in proto.graph.initializer:
        if math.prod(weight.dims) > _LONGEST_OPERAND:
            weight.ClearField("raw_data")
    return onnx.shape_inference.infer_shapes(proto).graph


def _activations(graph: Any, op_types: Sequence[str] | None) -> dict[str, Any]:
    """The tensors that need a range: the float ones that enter or leave an operator that is to be quantized."""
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


def _inputs(graph: Any) -> Inputs:
    # Old models list their weights among their inputs, but a batch need not give them.
    weights = {weight.name for weight in graph.initializer}

    def describe(value: Any) -> Input:
        tensor = value.type.tensor_type
        if not tensor.elem_type:
            raise TypeError(f"the model's input {value.name!r} is not a tensor; export it with tensors as its inputs")
        shape = tuple(size.dim_value if size.dim_value > 0 else size.dim_param or "?" for size in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return Input(value.name, dtype, shape if tensor.HasField("shape") else None, value.name not in weights)

    return Inputs([describe(value) for value in graph.input])


def _open(
    model: File, op_types: Sequence[str] | None, providers: Sequence[Any] | None, threads: int | None
) -> tuple[Inputs, Callable[[Feed], dict[str, NDArray[Any]]]]:
    """The model's inputs, and a function from them to its activations."""
    graph = _load_graph(model)
    activations = _activations(graph, op_types)
    if not activations:
        raise ValueError(f"{os.fspath(model)} has no float tensor next to an operator that is to be quantized")
    names = list(activations)
    fed = {value.name for value in graph.input}
    computed = [name for name in names if name not in fed]
    outputs = {value.name for value in graph.output}
    added = onnx.GraphProto(output=[activations[name] for name in computed if name not in outputs])
    # Protobuf merges messages that are concatenated, so this adds the activations to the model's outputs. External
    # weights stay on disk, which keeps a large model under protobuf's limit of 2 GB.
    tapped = Path(model).read_bytes() + onnx.ModelProto(graph=added).SerializeToString()

    options = onnxruntime.SessionOptions()
    # Fused operators round differently, and the ranges would no longer be those of ONNX Runtime's own calibration.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads or 0
    # Idle threads that spin would take CPU time from the thread that is reducing the previous batch.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    folder = str(Path(model).absolute().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    runner = onnxruntime.InferenceSession(tapped, options, providers or ["CPUExecutionProvider"])
    inputs = _inputs(graph)

    def run(feed: Feed) -> dict[str, NDArray[Any]]:
        inputs.check(feed)
        found = {**feed, **dict(zip(computed, runner.run(computed, feed), strict=True))}
        return {name: found[name] for name in names}

    return inputs, run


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
    inputs, run = _open(model, op_types, providers, threads)
    return lambda batch: run(inputs.feed(batch))


def _progress_bar(batches: Any, is_shown: bool) -> Any:
    try:
        total = len(batches)
    except (TypeError, NotImplementedError):  # A data loader has a __len__ even when it has no length.
        total = None
    line = "calibrating [{bar:30}] {n}/{total_fmt} batches, {elapsed_s:.0f} s"
    return tqdm(iter(batches), total=total, bar_format=line, ascii=" #", mininterval=1, disable=not is_shown)


def _refuse_moments(method: str | None) -> None:
    if method == "moments":
        raise ValueError(
            "method='moments' is for solving weights, and an ONNX model is built from ranges; choose another method, "
            "or use quantd.transformers with data"
        )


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

    Give each worker a `key` of its own. If a worker is restarted with its key and the same batches, no batch is
    counted twice. Returns the number of batches sent.
    """
    _refuse_moments(settings.get("method"))
    inputs, run = _open(model, op_types, providers, threads)
    batches = inputs.batches(batches)

    def send(index: int, activations: Mapping[str, NDArray[Any]]) -> None:
        # The quantizer needs a range even for a tensor that is always empty, such as Resize's `roi`. Sending a 0 for an
        # empty tensor does no harm, since a quantized range always includes 0.
        filled = {name: x if x.size else np.zeros(1, x.dtype) for name, x in activations.items()}
        session.calibrate(filled, reduce=reduce, key=key and f"{key}/{index}", **settings)

    # One batch is reduced and sent while the model runs on the next.
    count = 0
    with _progress_bar(batches, progress) as shown, ThreadPoolExecutor(1, "quantd") as sender:
        sent = sender.submit(lambda: None)
        for batch in shown:
            for feed in inputs.split(inputs.feed(batch)):
                activations = run(feed)
                sent.result()
                sent = sender.submit(send, count, activations)
                count += 1
        sent.result()
    return count


def _check_options(output: File, options: Mapping[str, Any]) -> None:
    """Refuses early the options that quantize_static would ignore, or would reject only after all the calibration."""
    for name in (*options, *(options.get("extra_options") or ())):
        if name.lower().startswith("calib") or name == "SmoothQuant":
            raise TypeError(f"{name} belongs to ONNX Runtime's own calibration; use `method` and `percentile`")
    inspect.signature(quantize_static).bind(None, output, **options)
    for name, kind in {"activation_type": QuantType, "weight_type": QuantType, "quant_format": QuantFormat}.items():
        if name in options and not isinstance(options[name], kind):
            raise TypeError(f"{name} is {options[name]!r}; give an onnxruntime.quantization.{kind.__name__}")
    if not Path(output).parent.is_dir():
        raise FileNotFoundError(f"there is no folder {Path(output).parent} for the output; make it first")


def _least_opset(options: Mapping[str, Any]) -> int:
    """The oldest opset whose QuantizeLinear and DequantizeLinear can do what `options` ask."""
    types = {options.get("activation_type"), options.get("weight_type")}
    if types & {QuantType.QInt16, QuantType.QUInt16} or (options.get("extra_options") or {}).get("BlockSize"):
        return 21
    return 13 if options.get("per_channel") and options.get("quant_format") != QuantFormat.QOperator else 10


@contextlib.contextmanager
def _converted(model: File, options: Mapping[str, Any]) -> Iterator[File]:
    """Yields `model`, or a converted copy if its opset is too old for `options`. A copy may have other activations."""
    imports = onnx.load(os.fspath(model), load_external_data=False).opset_import
    least = _least_opset(options)
    if all(each.version >= least for each in imports if each.domain in ("", "ai.onnx")):
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="quantd-") as folder:
        path = Path(folder, "model.onnx")
        onnx.save(onnx.version_converter.convert_version(onnx.load(os.fspath(model)), max(least, 11)), path)
        yield path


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
    _check_options(output, options)
    ranges = json.loads(session.export("onnxruntime", method=method, percentile=percentile))
    with _converted(model, options) as source, tempfile.TemporaryDirectory(prefix="quantd-") as folder:
        for name, value in _activations(_load_graph(source), options.get("op_types_to_quantize")).items():
            if name not in ranges["data"]:
                opset = "" if source is model else f", converted to opset {_least_opset(options)} as these options need"
                raise ValueError(f"session {session.id!r} has no range for {name!r}; calibrate it on {model}{opset}")
            if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16:  # A scale gets the type of its range.
                ranges["data"][name]["lowest"]["dtype"] = ranges["data"][name]["highest"]["dtype"] = "float16"
        cache = Path(folder, "ranges.json")
        cache.write_text(json.dumps(ranges))
        # Given a path, quantize_static writes a file in the model's folder. If it cannot, it gets the loaded model.
        given = os.fspath(source) if os.access(Path(source).parent, os.W_OK) else onnx.load(os.fspath(source))
        quantize_static(given, os.fspath(output), None, calibration_cache_path=cache, **options)


@contextlib.contextmanager
def _temporary_session(client: Client) -> Iterator[Session]:
    """A session that is deleted after the `with` block. If the daemon cannot be reached, it is left to expire."""
    session = client.create_session()
    is_reachable = True
    try:
        yield session
    except Unreachable:
        is_reachable = False
        raise
    finally:
        if is_reachable:
            with contextlib.suppress(Error, Unreachable):
                session.delete()


def quantize(
    model: File,
    output: File,
    batches: Iterable[Batch],
    *,
    client: Client | None = None,
    method: str | None = None,
    percentile: float | None = None,
    averaging_constant: float | None = None,
    non_finite: Literal["error", "skip"] = "error",
    providers: Sequence[Any] | None = None,
    threads: int | None = None,
    progress: bool = True,
    **options: Any,
) -> None:
    """From a model and batches to a quantized model: `calibrate`, then `build`, in a session that is then deleted.

    `method` is `max` by default, or `percentile` if one is given. `options` are those of `quantize_static`, such as
    `per_channel` and `activation_type`.
    """
    method = method or ("max" if percentile is None else "percentile")
    _refuse_moments(method)
    if percentile is not None and method != "percentile":
        raise ValueError(f"method={method!r} takes no percentile; leave one of them out")
    if averaging_constant is not None and method != "moving_average":
        raise ValueError("averaging_constant needs method='moving_average'")
    _check_options(output, options)
    with _converted(model, options) as source, _temporary_session(client or Client()) as session:
        count = calibrate(
            session,
            source,
            batches,
            op_types=options.get("op_types_to_quantize"),
            providers=providers,
            threads=threads,
            progress=progress,
            method=method,
            percentile=percentile,
            averaging_constant=averaging_constant,
            non_finite=non_finite,
            **_activation_scheme(options),
        )
        if not count:
            raise ValueError("there were no batches to calibrate on")
        build(session, source, output, **options)
