"""Finding the products that can be done in integers, and the other weights that can be stored so."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from .._graph import graphs

_FEWEST_WEIGHTS_TO_STORE = 1024

# The axis of a weight that gets a scale for each index, by the operator and the place among its inputs.
_SCALE_AXES = {("Gather", 0): 0, ("MatMul", 0): -2, ("MatMul", 1): -1, ("Conv", 1): 0, ("ConvTranspose", 1): 1} | {
    (operator, place): 1 for operator in ("LSTM", "GRU", "RNN") for place in (1, 2)
}


def attribute(node: Any, name: str, default: Any) -> Any:
    return next((onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


@dataclass(frozen=True, eq=False)
class Product:
    """A MatMul, Gemm or Conv of an activation with a weight."""

    node: Any
    weight: Any  # Its TensorProto.
    result: str  # Its output, or for a Conv that of the Relu or Clip which alone reads it.

    @property
    def input(self) -> str:
        return str(self.node.input[0])

    @property
    def is_transposed(self) -> bool:
        """Whether the weight is `[inputs, outputs]`."""
        return bool(self.node.op_type != "Conv" and not attribute(self.node, "transB", 0))

    @property
    def outputs(self) -> int:
        return int(self.weight.dims[1 if self.is_transposed else 0])


@dataclass(frozen=True, eq=False)
class Group:
    """Products that are quantized alike: those that share a weight, and the matrix products that share an input."""

    products: Sequence[Product]

    @property
    def is_conv(self) -> bool:
        return bool(self.products[0].node.op_type == "Conv")

    @property
    def is_solvable(self) -> bool:
        """The solver needs all of a weight's outputs to have the same inputs."""
        return all(attribute(each.node, "group", 1) == 1 for each in self.products)

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(each.input for each in self.products))

    @property
    def width(self) -> int:
        """How many inputs each output has."""
        return math.prod(self.products[0].weight.dims) // self.products[0].outputs

    @property
    def by_weight(self) -> dict[str, Product]:
        return {each.weight.name: each for each in self.products}


@dataclass(frozen=True, eq=False)
class Table:
    """A weight that is stored in int8 and used in float."""

    weight: Any
    axis: int
    readers: Sequence[Any]


def readers_of(graph: Any) -> dict[str, list[Any]]:
    """The nodes that read each tensor, those in subgraphs included."""
    found = defaultdict(list)
    for each in graphs(graph):
        for node in each.node:
            for name in dict.fromkeys(node.input):
                found[name].append(node)
    return found


def _is_product(node: Any, weights: Mapping[str, Any]) -> bool:
    if node.op_type not in ("MatMul", "Gemm", "Conv") or node.input[0] in weights or node.input[1] not in weights:
        return False
    if node.op_type == "Conv":
        return all(name in weights for name in node.input[1:] if name)
    is_plain = not attribute(node, "transA", 0) and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    return is_plain and len(weights[node.input[1]].dims) == 2


def _float_weights(graph: Any) -> dict[str, Any]:
    floats = (each for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT)
    return {each.name: each for each in floats if math.prod(each.dims)}


def _products(graph: Any) -> Iterator[Product]:
    weights, readers, outputs = _float_weights(graph), readers_of(graph), {value.name for value in graph.output}
    layouts: dict[str, bool] = {}
    for node in graph.node:
        if not _is_product(node, weights):
            continue
        result, after = node.output[0], readers[node.output[0]]
        if node.op_type == "Conv" and result not in outputs and len(after) == 1:
            is_fused = after[0].op_type in ("Relu", "Clip") and after[0] in graph.node
            result = after[0].output[0] if is_fused else result
        product = Product(node, weights[node.input[1]], result)
        # One set of codes cannot serve a weight that is used both as it is and transposed.
        if layouts.setdefault(product.weight.name, product.is_transposed) == product.is_transposed:
            yield product


def find_groups(graph: Any) -> list[Group]:
    """In the order of the graph."""
    products = list(_products(graph))
    group_of: dict[str, list[Product]] = {}

    def keys(product: Product) -> list[str]:
        return [product.weight.name] + ([] if product.node.op_type == "Conv" else [product.input])

    for product in products:
        joined = [*dict.fromkeys(each for key in keys(product) for each in group_of.get(key, ())), product]
        group_of |= {key: joined for each in joined for key in keys(each)}
    return list(map(Group, dict.fromkeys(tuple(group_of[each.weight.name]) for each in products)))


def _scale_axis(node: Any, name: str) -> int | None:
    place = list(node.input).index(name)
    if node.op_type == "Gemm" and place == 1:
        return 0 if attribute(node, "transB", 0) else 1
    return _SCALE_AXES.get((node.op_type, place))


def find_tables(graph: Any, groups: Sequence[Group]) -> list[Table]:
    """Embeddings, and the weights of other products, also in subgraphs. Constants that are added are left alone."""
    in_groups = {product.node.output[0] for group in groups for product in group.products}
    tables = []
    for owner in graphs(graph):
        readers = readers_of(owner)
        for name, weight in _float_weights(owner).items():
            others = [node for node in readers[name] if node.output[0] not in in_groups]
            axes = [_scale_axis(node, name) for node in others]
            is_large = len(weight.dims) >= 2 and math.prod(weight.dims) >= _FEWEST_WEIGHTS_TO_STORE
            if is_large and axes and axes[0] is not None and None not in axes:
                tables.append(Table(weight, axes[0] % len(weight.dims), others))
    return tables
