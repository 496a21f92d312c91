"""Writing the quantized graph for a plan, in standard operators and in the patterns that ONNX Runtime fuses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx

from .._graph import graphs
from ._float_model import FloatModel
from ._layers import Group, Product, Table, attribute, readers_of
from ._ranges import Range
from ._smoothing import Smoothing
from ._weights import Codes

_LARGEST_BIAS_CODE = 2**30  # This leaves half of an int32 for the sum of the products.
_MOVERS = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Flatten")  # These can work on codes.


@dataclass(frozen=True)
class Recipe:
    """How one group is computed."""

    activations: Literal["dynamic", "static", "float"]
    codes: Mapping[str, Codes]  # By the weight's name, as `[outputs, inputs]`.
    smoothing: Smoothing | None = None
    range: Range | None = None  # That of a static input of matrix products, once it is smoothed.


@dataclass(frozen=True)
class Plan:
    """Whatever it does not name stays as it is."""

    recipes: Mapping[Group, Recipe]
    ranges: Mapping[str, Range] = field(default_factory=dict)  # Those of the tensors around convolutions.
    tables: Mapping[Table, Codes] = field(default_factory=dict)


class _Nodes:
    """Gathers the nodes and constants of one graph. A tensor that is asked for again is made only once."""

    def __init__(self, graph: Any):
        self.graph = graph
        self.nodes: list[Any] = []
        self._made: set[str] = set()

    def constant(self, name: str, values: Any) -> str:
        if name not in self._made:
            self._made.add(name)
            self.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
        return name

    def add(self, operator: str, inputs: Sequence[str], *outputs: str, **attributes: Any) -> str:
        if outputs[0] not in self._made:
            self._made.add(outputs[0])
            self.nodes.append(
                onnx.helper.make_node(operator, inputs, outputs, f"{outputs[0]}/{operator}", **attributes)
            )
        return outputs[0]

    def to_float(self, codes: str) -> str:
        return self.add("Cast", [codes], f"{codes}/float", to=onnx.TensorProto.FLOAT)

    def unpacked(self, name: str, values: Any, scale: Any) -> str:
        """ONNX Runtime computes this once, as it loads the model. A DequantizeLinear would run at every call."""
        codes = self.to_float(self.constant(f"{name}/codes", values))
        return self.add("Mul", [codes, self.constant(f"{name}/scale", scale)], f"{name}/unpacked")

    def dequantized(self, name: str, values: Any, scale: Any, axis: int) -> str:
        parts = {"codes": values, "scale": scale.ravel(), "zero_point": np.zeros(scale.size, values.dtype)}
        inputs = [self.constant(f"{name}/{part}", each) for part, each in parts.items()]
        return self.add("DequantizeLinear", inputs, f"{name}/dequantized", axis=axis)

    def rounded(self, name: str, source: str, within: Range, output: str) -> str:
        scale = self.constant(f"{name}/scale", np.float32(within.scale))
        zero_point = self.constant(f"{name}/zero_point", np.uint8(within.zero_point))
        codes = self.add("QuantizeLinear", [source, scale, zero_point], f"{name}/codes")
        return self.add("DequantizeLinear", [codes, scale, zero_point], output)

    def finish(self) -> None:
        del self.graph.node[:]
        self.graph.node.extend(self.nodes)
        del self.graph.value_info[:]
        used = readers_of(self.graph).keys() | {value.name for each in graphs(self.graph) for value in each.output}
        for index in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[index].name not in used:
                del self.graph.initializer[index]


def _in_weights_shape(product: Product, codes: Codes) -> tuple[Any, Any]:
    if product.is_transposed:
        return codes.values.T, codes.scale.T
    shape = list(product.weight.dims)
    return codes.values.reshape(shape), codes.scale.reshape([-1] + [1] * (len(shape) - 1))


def _put_matrix_product(out: _Nodes, node: Any, product: Product, recipe: Recipe) -> None:
    name, x, codes = f"{product.input}/input", node.input[0], recipe.codes[product.weight.name]
    weight, has_bias = f"{product.weight.name}/integer", len(node.input) > 2 and node.input[2]
    result = f"{node.output[0]}/product" if has_bias else node.output[0]
    if recipe.smoothing:
        x = out.add("Mul", [x, out.constant(f"{name}/smoothing", 1 / recipe.smoothing.factors)], f"{name}/smoothed")
    if recipe.range:
        x = out.rounded(name, x, recipe.range, f"{name}/rounded")
        out.add("MatMul", [x, out.dequantized(weight, codes.values.T, codes.scale, 1)], result)
    else:
        out.add("DynamicQuantizeLinear", [x], f"{name}/codes", f"{name}/scale", f"{name}/zero_point")
        factors = [f"{name}/codes", out.constant(f"{weight}/codes", codes.values.T)]
        zero_points = [f"{name}/zero_point", out.constant(f"{weight}/zero_point", np.int8(0))]
        sums = out.add("MatMulInteger", factors + zero_points, f"{result}/sums")
        scales = [f"{name}/scale", out.constant(f"{weight}/scale", codes.scale.ravel())]
        out.add("Mul", [out.to_float(sums), out.add("Mul", scales, f"{result}/scales")], result)
    if has_bias:
        out.add("Add", [result, node.input[2]], node.output[0])


def _put_conv(out: _Nodes, node: Any, product: Product, codes: Codes, input_scale: float, bias: Any) -> None:
    values, scale = _in_weights_shape(product, codes)
    weight = f"{product.weight.name}/integer"
    if bias is not None:
        # A bias is coded in steps of the two scales' product. Those are too fine in a channel of nearly zero weights.
        least = (np.abs(bias) / input_scale / _LARGEST_BIAS_CODE).reshape(scale.shape)
        if (least > scale).any():
            weight, coarser = f"{node.output[0]}/weight", np.maximum(scale, least)
            values, scale = np.rint(values * (scale / coarser)).astype(np.int8), coarser
        steps = np.maximum(scale.ravel() * np.float32(input_scale), np.finfo(np.float32).tiny)
        node.input[2] = out.dequantized(f"{node.output[0]}/bias", np.rint(bias / steps).astype(np.int32), steps, 0)
    node.input[1] = out.dequantized(weight, values, scale, 0)
    out.nodes.append(node)


def _static_tensors(graph: Any, plan: Plan) -> dict[str, Range]:
    """ONNX Runtime does a convolution in integers only if both its input and its result are quantized."""
    groups = (group for group, recipe in plan.recipes.items() if group.is_conv and recipe.activations == "static")
    ranges = {
        name: plan.ranges[name] for group in groups for each in group.products for name in (each.input, each.result)
    }
    for node in graph.node:
        # With the same range on both sides, the pool is done on the codes.
        if node.op_type == "MaxPool" and node.input[0] in ranges and node.output[0] in ranges:
            ranges[node.output[0]] = ranges[node.input[0]]
    return ranges


def _put_tables(out: _Nodes, tables: Mapping[Table, Codes], nodes: Sequence[Any]) -> dict[str, tuple[str, str]]:
    """Points the tables' readers at their codes. Returns the codes and scales of those that are only looked up."""
    own = {tensor.name: tensor for tensor in out.graph.initializer}
    looked_up = {}
    for table, codes in tables.items():
        name = table.weight.name
        if own.get(name) != table.weight:
            continue
        is_lookup = (each.op_type == "Gather" and attribute(each, "axis", 0) == 0 for each in table.readers)
        if all(is_lookup) and all(each in nodes for each in table.readers):
            looked_up[name] = out.constant(f"{name}/table", codes.values), out.constant(f"{name}/rows", codes.scale)
            continue
        unpacked = out.unpacked(f"{name}/table", codes.values, codes.scale)
        for reader in readers_of(out.graph)[name]:
            reader.input[:] = [unpacked if each == name else each for each in reader.input]
    return looked_up


def _rewrite_graph(model: FloatModel, graph: Any, plan: Plan) -> None:
    out = _Nodes(graph)
    looked_up = _put_tables(out, plan.tables, graph.node)
    products = {
        each.node.output[0]: (each, recipe) for group, recipe in plan.recipes.items() for each in group.products
    }
    constants = {tensor.name: tensor for tensor in graph.initializer}
    static = _static_tensors(graph, plan)
    fed = {value.name for value in graph.input} & static.keys()
    twins = {name: out.rounded(name, name, static[name], f"{name}/rounded") for name in sorted(fed)}
    seen_as_codes = set(static)

    for node in graph.node:
        product, recipe = products.get(node.output[0], (None, None))
        is_integer = recipe is not None and recipe.activations != "float"
        is_exposed = bool(node.input) and node.input[0] in seen_as_codes
        if is_exposed and node.op_type in _MOVERS:
            seen_as_codes.add(node.output[0])
        node.input[:] = [twins.get(name, name) for name in node.input]
        if is_exposed and not is_integer and node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            # Between quantized tensors, ONNX Runtime would quantize this layer's weights, with one scale for them all.
            # An operator that changes no value keeps it from seeing the pattern.
            lowest = out.constant("quantd/lowest", np.finfo(np.float32).min)
            node.input[0] = out.add("Max", [node.input[0], lowest], f"{node.input[0]}/for_float")
        # A static result is renamed, and its rounded copy gets the old name. So later nodes need no change.
        results = [name for name in node.output if name in static]
        node.output[:] = [f"{name}/exact" if name in static else name for name in node.output]

        if product and recipe and not is_integer:
            node.input[1] = out.unpacked(
                product.weight.name, *_in_weights_shape(product, recipe.codes[product.weight.name])
            )
            out.nodes.append(node)
        elif product and recipe and node.op_type == "Conv":
            bias = model.read(constants[node.input[2]]) if len(node.input) > 2 and node.input[2] else None
            _put_conv(out, node, product, recipe.codes[product.weight.name], static[product.input].scale, bias)
        elif product and recipe:
            _put_matrix_product(out, node, product, recipe)
        elif node.op_type == "Gather" and node.input[0] in looked_up:
            codes, scales = (
                out.add("Gather", [table, node.input[1]], f"{node.output[0]}/{part}")
                for table, part in zip(looked_up[node.input[0]], ("found", "scales"), strict=True)
            )
            out.add("Mul", [out.to_float(codes), scales], node.output[0])
        else:
            out.nodes.append(node)
        for name in results:
            out.rounded(name, f"{name}/exact", static[name], name)
    out.finish()


def rewrite(model: FloatModel, plan: Plan) -> Any:
    """The weights that stay in float are still in the float model's file."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    # Inner graphs come first, since a node is copied, with its subgraphs, when its own graph is rewritten.
    for graph in reversed(list(graphs(proto.graph))[1:]):
        _rewrite_graph(model, graph, Plan({}, tables=plan.tables))
    _rewrite_graph(model, proto.graph, plan)
    return proto
