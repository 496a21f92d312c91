"""Each piece of work as PyTorch, ONNX Runtime and numpy do it, on one thread and into memory that is already mapped."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from library import Array, mapped
from onnx.helper import make_node

torch.set_num_threads(1)
warnings.filterwarnings("ignore", message=".*quantize_per_tensor.*deprecated")

# The peers' ways to do one piece of work, by name. The first way is the call that their users most often make.
Ways = dict[str, Callable[[], Any]]
CODE_RANGES = {"int8": (-128, 127), "int4": (-8, 7), "float8_e4m3fn": (-448, 448)}
ONNX_TYPES = {
    "int8": onnx.TensorProto.INT8,
    "int4": onnx.TensorProto.INT4,
    "float8_e4m3fn": onnx.TensorProto.FLOAT8E4M3FN,
}
BUCKET_SHIFT = 15
BUCKETS = 1 << (32 - BUCKET_SHIFT)


@dataclass(frozen=True)
class Grouping:
    name: str
    axis: int | None = None
    block_size: int = 0

    def view(self, x: Array) -> Array:
        """`x` reshaped so that reducing it over the axis `reduced` gives one number for each group."""
        return x.reshape(-1, self.block_size) if self.block_size else x

    @property
    def reduced(self) -> Any:
        return None if self.axis is None else 1 if self.block_size else 1 - self.axis

    def onnx_scale(self, scale: Array, side: int) -> Array:
        return scale.reshape(() if self.axis is None else (side, -1) if self.block_size else (side,))

    @property
    def onnx_attributes(self) -> dict[str, Any]:
        return {} if self.axis is None else {"axis": self.axis, "block_size": self.block_size}


def onnx_call(
    nodes: Sequence[Any], x: Array, constants: Mapping[str, Array], output: Array, kind: int = onnx.TensorProto.FLOAT
) -> Callable[[], Array]:
    """Runs a graph from `x` to `y`, which is written to `output`."""
    shape = x.shape if kind == onnx.TensorProto.INT4 else output.shape
    graph = onnx.helper.make_graph(
        nodes,
        "bench",
        [onnx.helper.make_tensor_value_info("x", onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [onnx.helper.make_tensor_value_info("y", kind, shape)],
        [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # No operator is replaced.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, kind, shape, output.ctypes.data)

    def call() -> Array:
        session.run_with_iobinding(binding)
        return output

    return call


def find_range(x: Array, grouping: Grouping) -> Ways:
    view, axis = grouping.view(x), grouping.reduced
    tensor, dims = torch.from_numpy(view), (0, 1) if axis is None else (axis,)
    nodes = [
        make_node("ReduceMin", ["x", "axes"], ["min"]),
        make_node("ReduceMax", ["x", "axes"], ["max"]),
        make_node("Concat", ["min", "max"], ["y"], axis=0),
    ]
    ends = np.concatenate([view.min(axis, keepdims=True)] * 2)
    return {
        "torch `aminmax`": lambda: torch.aminmax(tensor, dim=axis),
        "torch `amin`, `amax`": lambda: (tensor.amin(dims), tensor.amax(dims)),
        "numpy `min`, `max`": lambda: (view.min(axis), view.max(axis)),
        "ORT `ReduceMin`, `ReduceMax`": onnx_call(nodes, view, {"axes": np.array(dims)}, ends),
    }


def torch_quantizer(x: Array, grouping: Grouping, scale: Array) -> Callable[[], Any]:
    """PyTorch has no blocks, so each block becomes a row of a reshaped matrix, with one scale for each row."""
    tensor, scales = torch.from_numpy(grouping.view(x)), torch.from_numpy(scale.ravel()).double()
    if grouping.axis is None:
        one_scale = scale.item()
        return lambda: torch.quantize_per_tensor(tensor, one_scale, 0, torch.qint8)
    zeros = torch.zeros(scale.size, dtype=torch.int64)
    return lambda: torch.quantize_per_channel(tensor, scales, zeros, 1 - grouping.reduced, torch.qint8)


def quantize(x: Array, grouping: Grouping, scale: Array, dtype: str) -> Ways:
    view, (low, high), kind = grouping.view(x), CODE_RANGES[dtype], ONNX_TYPES[dtype]
    codes = mapped(view.shape, np.int8)
    output = mapped((x.size // 2,), np.int8) if dtype == "int4" else codes
    tensor, factor, room = map(torch.from_numpy, (view, 1 / scale, mapped(view.shape, np.float32)))
    stored = torch.from_numpy(codes).view(torch.float8_e4m3fn if dtype == "float8_e4m3fn" else torch.int8)
    pairs, packed = torch.from_numpy(codes.ravel().view(np.int16)), torch.from_numpy(output)

    def in_place() -> Array:
        torch.mul(tensor, factor, out=room).clamp_(low, high)
        stored.copy_(room if dtype == "float8_e4m3fn" else room.round_())
        if dtype == "int4":
            packed.copy_(pairs.bitwise_and_(0x0F0F).bitwise_or_(pairs >> 4))
        return output

    direct = [make_node("QuantizeLinear", ["x", "s"], ["y"], output_dtype=kind, **grouping.onnx_attributes)]
    scaled = [make_node("Mul", ["x", "f"], ["t"]), make_node("QuantizeLinear", ["t", "s"], ["y"], output_dtype=kind)]
    constants = {"s": grouping.onnx_scale(scale, len(x))}
    ways: Ways = {}
    if dtype == "int8" and not grouping.block_size:
        name = "quantize_per_tensor" if grouping.axis is None else "quantize_per_channel"
        ways[f"torch `{name}`"] = torch_quantizer(x, grouping, scale)
    return ways | {
        "ORT `QuantizeLinear`": onnx_call(
            direct, x, constants, output if dtype == "int4" else codes.reshape(x.shape), kind
        ),
        "ORT `Mul`, `QuantizeLinear`": onnx_call(scaled, view, {"f": 1 / scale, "s": np.ones((), "f")}, output, kind),
        "torch in place": in_place,
    }


def dequantize(x: Array, codes: Array, grouping: Grouping, scale: Array) -> Ways:
    view, output = grouping.view(codes), mapped(codes.shape, np.float32)
    grouped = grouping.view(output)
    tensor, step, room = map(torch.from_numpy, (view, scale, grouped))
    nodes = [make_node("DequantizeLinear", ["x", "s"], ["y"], **grouping.onnx_attributes)]
    return {
        "torch `dequantize`": torch_quantizer(x, grouping, scale)().dequantize,
        "ORT `DequantizeLinear`": onnx_call(nodes, codes, {"s": grouping.onnx_scale(scale, len(x))}, output),
        "torch in place": lambda: room.copy_(tensor).mul_(step),
        "numpy `multiply`": lambda: np.multiply(view, scale, out=grouped),
    }


def fake_quantize(x: Array, grouping: Grouping, scale: Array) -> Ways:
    output = mapped(x.shape, np.float32)
    tensor, step, factor, room = map(torch.from_numpy, (grouping.view(x), scale, 1 / scale, grouping.view(output)))
    scales, zeros = step.ravel(), torch.zeros(scale.size, dtype=torch.int32)
    nodes = [
        make_node("QuantizeLinear", ["x", "s"], ["q"], output_dtype=ONNX_TYPES["int8"], **grouping.onnx_attributes),
        make_node("DequantizeLinear", ["q", "s"], ["y"], **grouping.onnx_attributes),
    ]

    def usual() -> Any:
        if grouping.axis is None:
            return torch.fake_quantize_per_tensor_affine(tensor, scale.item(), 0, -128, 127)
        return torch.fake_quantize_per_channel_affine(tensor, scales, zeros, 1 - grouping.reduced, -128, 127)

    return {
        "torch `fake_quantize_*`": usual,
        "ORT there and back": onnx_call(nodes, x, {"s": grouping.onnx_scale(scale, len(x))}, output),
        "torch in place": lambda: torch.mul(tensor, factor, out=room).round_().clamp_(-128, 127).mul_(step),
    }


def histogram(x: Array) -> Ways:
    """numpy's `histogram` and torch's `histc` are given the range for free. quantd's buckets do not depend on it."""
    tensor, bits, keys = torch.from_numpy(x), x.ravel().view(np.uint32), mapped((x.size,), np.intp)
    low, high = float(x.min()), float(x.max())
    return {
        "numpy `histogram`": lambda: np.histogram(x, 2048, (low, high))[0],
        "torch `histc`": lambda: torch.histc(tensor, 2048, low, high),
        "numpy `bincount` of the bits": lambda: np.bincount(
            np.right_shift(bits, BUCKET_SHIFT, out=keys), None, BUCKETS
        ),
    }
