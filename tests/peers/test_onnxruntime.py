"""convention=onnx against ONNX Runtime itself, on over 2,000 seeded calls."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support.exact import Draw, along, ask, assert_same

INTEGERS = {name: np.dtype(name) for name in ("int8", "uint8", "int16", "uint16")}
INTEGERS |= {name: np.dtype(getattr(ml_dtypes, name)) for name in ("int4", "uint4", "int2", "uint2")}
FLOATS = {name: np.dtype(getattr(ml_dtypes, name)) for name in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")}
GRANULARITIES = ["tensor", "channel", "block"]


def make_model(nodes, outputs, constants):
    graph = helper.make_graph(
        nodes,
        "peer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 25)], ir_version=13)


def runtime(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def round_trip(engine, input, scale, zero_point, dtype, axis=None, block_size=None):
    """The codes, as float32 since the runtime hands no narrow type to numpy, and what they dequantize to."""
    where = {"axis": axis, "block_size": block_size}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero_point"], ["q"], **where),
        helper.make_node("DequantizeLinear", ["q", "one"], ["codes"]),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero_point"], ["y"], **where),
    ]
    constants = {"scale": scale, "zero_point": zero_point.astype((INTEGERS | FLOATS)[dtype])}
    model = make_model(nodes, ["codes", "y"], constants | {"one": np.ones((), np.float32)})
    return engine(model).run(None, {"x": input})


def draw_groups(draw, granularity):
    """A shape, where its groups lie, the shape of their scales, and a function that spreads those over the tensor."""
    shape = draw.shape()
    axis = draw.axis(shape)
    if granularity == "tensor":
        return shape, {}, (), np.asarray
    if granularity == "channel":
        return shape, {"axis": axis}, (shape[axis],), lambda values: along(values, axis, shape)
    size = draw.one_of(2, 3, 8, 16, 32, 33)
    if len(shape) == 1 and shape[0] <= size:
        shape = (shape[0] + size,)  # The runtime refuses a vector that is a single block.
    groups = list(shape)
    groups[axis] = -(-shape[axis] // size)
    blocks = np.arange(shape[axis]) // size
    return shape, {"axis": axis, "block_size": size}, tuple(groups), lambda values: values.take(blocks, axis)


def check_all_routes(quantd, arguments, codes, y, context):
    """Quantizes, dequantizes and fake-quantizes, and packs too if the dtype can be."""
    element = (INTEGERS | FLOATS)[arguments["dtype"]]
    got = ask(quantd, "/quantize", **arguments)["values"]
    if arguments["dtype"] in FLOATS:
        assert_same(got.view(element).astype(np.float32), codes, context)
    else:
        assert_same(got, codes, context)
    given = {name: value for name, value in arguments.items() if name != "input"}
    assert_same(ask(quantd, "/dequantize", values=got, **given)["output"], y, context)
    assert_same(ask(quantd, "/fake-quantize", **arguments)["output"], y, context)
    if arguments["dtype"] in ("int4", "uint4", "int2", "uint2", "float4_e2m1fn"):
        packed = ask(quantd, "/quantize", packed=True, **arguments)["values"]
        assert packed.tobytes() == numpy_helper.from_array(codes.astype(element)).raw_data, context


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_codes(quantd, dtype, granularity):
    limits = ml_dtypes.iinfo(INTEGERS[dtype])
    for seed in range(65):
        draw = Draw(seed + 100 * limits.max)
        shape, where, groups, spread = draw_groups(draw, granularity)
        scale = draw.scales(groups)
        zero_point = np.asarray(draw.rng.integers(limits.min, limits.max + 1, groups) * draw.flag(), np.int32)
        x = draw.near_ties(shape, spread(scale), limits.min - spread(zero_point), limits.max - spread(zero_point))
        x.flat[draw.integer(0, x.size - 1)] = draw.one_of(3e38, -3e38, 1e10, -1e10, -0.0, 1e-42)
        arguments = {"input": x, "scale": scale, "zero_point": zero_point, "dtype": dtype, **where}
        check_all_routes(quantd, arguments, *round_trip(runtime, **arguments), (seed, shape, where))


def near_float_ties(draw, shape, element):
    patterns = np.arange(2 ** ml_dtypes.finfo(element).bits, dtype=np.uint8).view(element).astype(np.float32)
    values = np.unique(patterns[np.isfinite(patterns)]).astype(np.float64)
    index = draw.rng.integers(0, len(values) - 1, shape)
    share = np.where(draw.rng.random(shape) < 0.7, 0.5, draw.rng.choice([0, 1, 0.3, -3, 4], shape))
    return values[index] + share * (values[index + 1] - values[index])


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_codes(quantd, dtype, granularity):
    # The runtime has no float4 kernel for the CPU.
    engine = ReferenceEvaluator if dtype == "float4_e2m1fn" else runtime
    for seed in range(60):
        draw = Draw(seed)
        shape, where, groups, spread = draw_groups(draw, granularity)
        scale = draw.scales(groups)
        x = draw.jiggle(near_float_ties(draw, shape, FLOATS[dtype]) * spread(scale))
        arguments = {"input": x, "scale": scale, "zero_point": np.zeros(groups, np.int32), "dtype": dtype, **where}
        check_all_routes(quantd, arguments, *round_trip(engine, **arguments), (seed, shape, where))


def test_dynamic_quantize_linear(quantd):
    names = ["values", "scale", "zero_point"]
    session = runtime(make_model([helper.make_node("DynamicQuantizeLinear", ["x"], names)], names, {}))
    for seed in range(400):
        draw = Draw(seed)
        x = draw.data(draw.shape(), 255) * np.float32(draw.one_of(*[1] * 10, 1e-20, 0))
        got = ask(quantd, "/quantize", input=x, dtype="uint8")
        for name, want in zip(names, session.run(None, {"x": x}), strict=True):
            assert_same(got[name], want, (seed, name))
