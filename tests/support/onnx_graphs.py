"""Small ONNX models with the traits of real ones, and a measure of what quantizing does to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

WIDTH = 64

Array = NDArray[Any]
node = helper.make_node


def gaussian(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def matrices(*names: str) -> dict[str, Array]:
    return {name: gaussian(WIDTH, WIDTH, seed=seed) / 8 for seed, name in enumerate(names)}


def feeds(
    count: int = 12, shape: Sequence[int] = (16, WIDTH), seed: int = 0, **others: Array
) -> list[dict[str, Array]]:
    return [{"x": x, **others} for x in gaussian(count, *shape, seed=seed)]


def graph(nodes: Sequence[Any], weights: Mapping[str, Array], example: Mapping[str, Array], output: str = "y") -> Any:
    """Its inputs have the types and shapes of `example`, but `x` takes any number of rows."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), ["n", *x.shape[1:]] if name == "x" else x.shape
        )
        for name, x in example.items()
    ]
    is_half = any(each.dtype == np.float16 for each in weights.values())
    result = helper.make_tensor_value_info(output, TensorProto.FLOAT16 if is_half else TensorProto.FLOAT, None)
    constants = [numpy_helper.from_array(each, name) for name, each in weights.items()]
    return helper.make_graph(nodes, output, inputs, [result], constants)


def save(path: Path, body: Any, opset: int = 17, **saving: Any) -> Path:
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    onnx.save(onnx.shape_inference.infer_shapes(model), path, **saving)
    return path


def chain(depth: int = 2) -> list[Any]:
    """Products from `x` to `y` with a Relu between them. Number `i` is named `fc{i}`, and its weight `w{i}`."""
    nodes = []
    for i in range(depth):
        nodes.append(
            node("MatMul", [f"r{i - 1}" if i else "x", f"w{i}"], [f"h{i}" if i < depth - 1 else "y"], f"fc{i}")
        )
        nodes.append(node("Relu", [f"h{i}"], [f"r{i}"], f"relu{i}"))
    return nodes[:-1]


def perceptron(path: Path, dtype: type = np.float32, **saving: Any) -> Path:
    weights: dict[str, Array] = {name: each.astype(dtype) for name, each in matrices("w0", "w1").items()}
    return save(path, graph(chain(), weights, {"x": np.zeros((1, WIDTH), dtype)}), **saving)


def masked(path: Path, lowest: float, is_constant: bool = False) -> tuple[Path, list[dict[str, Array]]]:
    """Attention's softmax, with a mask that is added to the scores, or a constant that takes their place."""
    is_seen = np.arange(WIDTH) < 48
    weights = matrices("w0", "w1") | ({"lowest": np.array(lowest, np.float32)} if is_constant else {})
    batches = feeds(mask=is_seen if is_constant else np.where(is_seen, 0, lowest).astype(np.float32))
    nodes = [
        node("MatMul", ["x", "w0"], ["h"], "scores"),
        node("Where", ["mask", "h", "lowest"], ["s"], "hide")
        if is_constant
        else node("Add", ["h", "mask"], ["s"], "hide"),
        node("Softmax", ["s"], ["p"], "softmax"),
        node("MatMul", ["p", "w1"], ["y"], "values"),
    ]
    if is_constant:
        nodes.insert(0, node("Constant", [], ["lowest"], value=numpy_helper.from_array(weights.pop("lowest"))))
    return save(path, graph(nodes, weights, batches[0])), batches


def branching(path: Path) -> tuple[Path, list[dict[str, Array]]]:
    """One product, then an If. One branch has a weight of its own, and the other reads that of the outer graph."""
    weights = matrices("w0", "outer", "inner")
    branches = {
        "then_branch": graph([node("MatMul", ["h", "inner"], ["a"], "a")], {"inner": weights.pop("inner")}, {}, "a"),
        "else_branch": graph([node("MatMul", ["h", "outer"], ["b"], "b")], {}, {}, "b"),
    }
    batches = [feed | {"flag": np.array(number % 3 == 0)} for number, feed in enumerate(feeds())]
    nodes = [node("MatMul", ["x", "w0"], ["h"], "fc0"), node("If", ["flag"], ["y"], **branches)]
    return save(path, graph(nodes, weights, batches[0])), batches


def error_of(model: Path, quantized: Path, batches: Sequence[Mapping[str, Array]]) -> float:
    runners = (onnxruntime.InferenceSession(path) for path in (model, quantized))
    want, got = (np.array([each.run(None, feed)[0] for feed in batches], np.float64) for each in runners)
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def operators_as_run(path: Path) -> Counter[str]:
    """Those that are left once ONNX Runtime has fused what it can."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("as-run.onnx"))
    onnxruntime.InferenceSession(path, options)
    return Counter(each.op_type for each in onnx.load(options.optimized_model_filepath).graph.node)
