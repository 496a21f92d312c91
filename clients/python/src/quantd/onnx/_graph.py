"""Reading an ONNX file: its graph, its inputs, and the tensors that need a range."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry

from .._feeds import Input, Inputs

File = str | os.PathLike[str]

FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
QUANTIZABLE = frozenset((*QDQRegistry, *QLinearOpsRegistry))

# Shape inference reads the values of small constants, such as shapes and axes. A longer constant is a weight.
_LONGEST_OPERAND = 4096


def load(model: File) -> Any:
    """The model, without the weights that are in other files."""
    try:
        return onnx.load(os.fspath(model), load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{os.fspath(model)} is not a whole ONNX model; download or export it again") from error


def graphs(graph: Any) -> Iterator[Any]:
    """`graph`, and then the bodies of its `If`, `Loop` and `Scan` nodes, at any depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def opset_of(proto: Any) -> int:
    """That of the standard operators. A model that has none of those needs no newer one."""
    versions = (each.version for each in proto.opset_import if each.domain in ("", "ai.onnx"))
    return int(min(versions, default=onnx.defs.onnx_opset_version()))


def quantized_operator(graph: Any) -> str | None:
    """An operator that shows the model to be quantized already, if it has one."""
    marks = ("uantize", "QLinear", "Integer", "NBits")
    kinds = (node.op_type for each in graphs(graph) for node in each.node)
    return next((kind for kind in kinds if any(mark in kind for mark in marks)), None)


class Model(os.PathLike[str]):
    """The path of a model, which remembers what was read from the file. The file must not change meanwhile."""

    def __init__(self, path: File):
        self._path = os.fspath(path)

    def __fspath__(self) -> str:
        return self._path

    @functools.cached_property
    def outline(self) -> Any:
        """The model without its weights' values."""
        proto = load(self)
        for weight in proto.graph.initializer:
            if math.prod(weight.dims) > _LONGEST_OPERAND:
                weight.ClearField("raw_data")
        return copy.deepcopy(proto)  # Protobuf keeps a cleared field's memory for as long as its message lives.

    @functools.cached_property
    def graph(self) -> Any:
        """The outline's graph, with its tensors' types inferred."""
        return onnx.shape_inference.infer_shapes(self.outline).graph


def data_files(model: Model) -> list[Path]:
    """The files beside the model that hold its weights."""
    tensors = [
        tensor
        for graph in graphs(model.outline.graph)
        for tensor in (*graph.initializer, *(each.t for node in graph.node for each in node.attribute))
    ]
    places = {Path(ExternalDataInfo(tensor).location) for tensor in tensors if uses_external_data(tensor)}
    for place in places:
        if place.is_absolute() or ".." in place.parts or not (Path(model).parent / place).is_file():
            raise ValueError(f"{os.fspath(model)} has weights in {place}, which is not in its folder; put it there")
    return [Path(model).parent / place for place in sorted(places)]


@contextlib.contextmanager
def without_links(model: Model) -> Iterator[Model]:
    """Yields `model`, or a copy if its weights are links, as in the Hugging Face cache. onnx refuses those."""
    files = data_files(model)
    if not any(each.is_symlink() or each.stat().st_nlink > 1 for each in files):
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="quantd-") as folder:
        for each in (Path(model), *files):
            place = folder / each.relative_to(Path(model).parent)
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(each, place)
        yield Model(Path(folder, Path(model).name))


@contextlib.contextmanager
def with_opset(model: Model, least: int) -> Iterator[Model]:
    """Yields `model`, or a converted copy if its opset is older than `least`. A copy may have other activations."""
    if (opset := opset_of(model.outline)) >= least:
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="quantd-") as folder:
        path = Path(folder, "model.onnx")
        try:
            proto = onnx.load(os.fspath(model))
            if proto.functions:  # The converter would drop them.
                proto = onnx.inliner.inline_local_functions(proto)
            onnx.save(onnx.version_converter.convert_version(proto, max(least, 11)), path)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise ValueError(
                f"the model has opset {opset}, and cannot be converted to the opset {least} that is needed "
                f"({error}); export it again with that opset"
            ) from error
        yield Model(path)


def activations_of(graph: Any, op_types: Sequence[str] | None) -> dict[str, Any]:
    """The tensors that need a range: the float ones that enter or leave an operator that is to be quantized."""
    wanted = set(op_types or QUANTIZABLE)
    floats = {
        value.name: value
        for value in (*graph.value_info, *graph.output, *graph.input)
        if value.type.tensor_type.elem_type in FLOATS
    }
    for weight in graph.initializer:
        floats.pop(weight.name, None)
    nodes = (node for node in graph.node if node.op_type in wanted)
    return {name: floats[name] for node in nodes for name in (*node.input, *node.output) if name in floats}


def relus_among(graph: Any, names: Collection[str]) -> dict[str, str]:
    """The input of each Relu, by its output, where `names` has both."""
    nodes = (node for node in graph.node if node.op_type == "Relu" and node.domain in ("", "ai.onnx"))
    return {node.output[0]: node.input[0] for node in nodes if node.input[0] in names and node.output[0] in names}


def inputs_of(graph: Any) -> Inputs:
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
