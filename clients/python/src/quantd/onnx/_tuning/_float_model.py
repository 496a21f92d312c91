"""The float model in a plain form, with its weights in a file that all the trial models share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from ..._types import Floats
from .._graph import Model, graphs, load, quantized_operator, with_opset
from .._runner import Runtime

_LEAST_OPSET = 13  # For a scale for each channel.
_MOST_WEIGHTS = 1_800_000_000  # At a byte each, they must fit in the 2 GB of one protobuf message.


@dataclass(frozen=True)
class FloatModel:
    path: Path
    proto: Any  # Without its weights' values.

    def read(self, tensor: Any) -> Floats:
        copy = onnx.TensorProto()
        copy.CopyFrom(tensor)  # to_array would leave the values in the tensor that it is given.
        values: Floats = onnx.numpy_helper.to_array(copy, str(self.path.parent))
        return values


def _refuse_unfit(graph: Any) -> None:
    if operator := quantized_operator(graph):
        raise ValueError(f"the model is already quantized, as its {operator} shows; start from the float model")
    weights = [tensor for each in graphs(graph) for tensor in each.initializer]
    if sum(math.prod(tensor.dims) for tensor in weights) > _MOST_WEIGHTS:
        raise ValueError(
            f"tune=True takes at most {_MOST_WEIGHTS:,} weights; leave it out, or use quantd.transformers on the "
            "model that this one was exported from"
        )


def simplified(model: Model, folder: Path, runtime: Runtime) -> FloatModel:
    """Has ONNX Runtime fold constants and batch norms, so that each layer has one constant weight."""
    _refuse_unfit(model.outline.graph)
    path = folder / "float.onnx"
    with with_opset(model, _LEAST_OPSET) as source:
        proto = load(source)
        # An old exporter lists weights among the inputs, and ONNX Runtime does not take those for constants.
        weights = {tensor.name for tensor in proto.graph.initializer}
        inputs = [value for value in proto.graph.input if value.name not in weights]
        del proto.graph.input[:]
        proto.graph.input.extend(inputs)
        proto.ir_version = max(proto.ir_version, onnx.IR_VERSION_2020_5_8)
        domains = {each.domain for each in proto.opset_import} | {""}

        options = runtime.options(Path(source).parent)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "float.data")
        options.add_session_config_entry("session.disable_prepacking", "1")
        # That fusion would put each product between two reshapes, so that q, k and v no longer share their input.
        left_out = ["MatMulAddFusion"]
        try:
            onnxruntime.InferenceSession(
                proto.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=left_out
            )
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
            raise ValueError(f"ONNX Runtime cannot load the float model ({error}); export it again") from error
    proto = load(path)
    # ONNX Runtime has listed every domain that it knows, and another runtime would refuse those that it does not.
    domains |= {node.domain for graph in graphs(proto.graph) for node in graph.node}
    imports = [each for each in proto.opset_import if each.domain in domains]
    del proto.opset_import[:]
    proto.opset_import.extend(imports)
    return FloatModel(path, proto)
