"""tune=True, on models that each have one of the traits which it must cope with."""

import itertools

import numpy as np
import onnx
import onnx.reference
import pytest
from onnxruntime.quantization import quantize_dynamic
from quantd.onnx._tuning import _samples
from quantd.onnx._tuning._layers import Product
from support.onnx_graphs import (
    WIDTH,
    chain,
    error_of,
    feeds,
    gaussian,
    graph,
    masked,
    matrices,
    node,
    operators_as_run,
    perceptron,
    save,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def tune(quantize, output):
    def call(model, batches, **options):
        report = quantize(model, batches, tune=True, **options)
        onnx.checker.check_model(output, full_check=True)
        assert {each.domain for each in onnx.load(output).opset_import} == {""}
        return report, {each["name"]: each for each in report["tuning"]["choices"]}

    return call


def dynamic_error(model, batches):
    quantize_dynamic(model, model.with_name("dynamic.onnx"), per_channel=True, reduce_range=True)
    return error_of(model, model.with_name("dynamic.onnx"), batches)


def test_it_is_judged_on_batches_that_it_did_not_calibrate_on(tune, client, session, source, output):
    batches = feeds()
    for number in (1, 5, 9):
        batches[number]["x"] *= 100
    report, _ = tune(perceptron(source), batches, session=session)
    assert (report["tuning"]["calibration_batches"], report["compared_batches"]) == (9, 3)
    assert report["relative_error"] == pytest.approx(error_of(source, output, batches[1::4]))
    assert max(each.observed_amax for each in client.session(session).calibrators().values()) < 10


def test_products_are_fused_and_cannot_saturate(tune, source, output):
    tune(perceptron(source), feeds())
    assert operators_as_run(output)["DynamicQuantizeMatMul"] == 2
    codes = [onnx.numpy_helper.to_array(each) for each in onnx.load(output).graph.initializer if len(each.dims) == 2]
    assert [each.dtype for each in codes] == [np.int8] * 2
    assert 2 * 255 * max(np.abs(each.astype(int)).max() for each in codes) <= 32767


def test_the_same_batches_give_the_same_file(tune, source, output):
    tune(perceptron(source), feeds())
    first = output.read_bytes()
    tune(source, feeds())
    assert output.read_bytes() == first


def test_large_channels_are_smoothed(tune, source, output):
    sizes = np.where(np.arange(WIDTH) % 16 == 0, 60, 1).astype(np.float32)
    weights = matrices("w0", "w1")
    weights["w0"] /= sizes[:, None]
    given, unseen = ([{"x": feed["x"] * sizes} for feed in feeds(seed=seed)] for seed in (0, 1))
    _, choices = tune(save(source, graph(chain(), weights, given[0])), given)
    assert choices["fc0"]["smoothing"] > 0.5 and choices["fc1"]["smoothing"] is None
    assert error_of(source, output, unseen) < 0.2 * dynamic_error(source, unseen)


def test_weights_are_solved_where_inputs_are_correlated(tune, source, output):
    mixing = gaussian(4, WIDTH)
    given, unseen = ([{"x": feed["x"][:, :4] @ mixing} for feed in feeds(seed=seed)] for seed in (0, 1))
    _, choices = tune(save(source, graph(chain(1), matrices("w0"), given[0])), given)
    assert choices["fc0"]["weights"] == "gptq"
    assert error_of(source, output, unseen) < 0.75 * dynamic_error(source, unseen)


def test_the_layer_at_fault_computes_in_float(tune, source, output):
    """The first layer's signal rides on an offset in every channel, which no scale can take away."""
    weights = matrices(*(f"w{i}" for i in range(6)))
    weights["w0"] -= weights["w0"].mean(0)
    given, unseen = ([{"x": feed["x"] + 40} for feed in feeds(seed=seed)] for seed in (0, 1))
    report, choices = tune(save(source, graph(chain(6), weights, given[0])), given)
    assert [name for name in choices if choices[name]["activations"] == "float"] == ["fc0"]
    assert report["tuning"]["float_share"] == pytest.approx(1 / 6)
    assert report["quantized_bytes"] < 0.35 * report["original_bytes"]
    assert error_of(source, output, unseen) < 0.4 * dynamic_error(source, unseen)
    assert "Cast" not in operators_as_run(output)  # Its weights are unpacked once, as the model loads.


def test_a_model_that_integers_ruin_is_left_in_float_and_still_small(tune, source, output):
    weights = matrices("w0")
    weights["w0"] = np.sign(weights["w0"][:32]).repeat(2, 0) * np.tile(np.float32([[1], [-1]]), (32, 1))
    given, unseen = ([{"x": feed["x"] + 1000} for feed in feeds(seed=seed)] for seed in (0, 1))
    report, _ = tune(save(source, graph(chain(1), weights, given[0])), given)
    assert report["tuning"]["float_share"] == 1 and report["quantized_bytes"] < 0.35 * report["original_bytes"]
    assert error_of(source, output, unseen) < 0.02 < 0.5 < dynamic_error(source, unseen)


def test_a_range_is_static_where_clipping_costs_nothing(tune, source, output):
    """A huge value in any channel ruins a dynamic range, and after the Tanh its own row is much the same if clipped."""

    def spiky(seed):
        batches = feeds(shape=(2048, WIDTH), seed=seed)
        for number, feed in enumerate(batches):
            feed["x"][0, :] = 0
            feed["x"][0, number] = 2000 if number % 4 == 1 else 0
        return batches

    nodes = [node("MatMul", ["x", "w"], ["h"], "fc"), node("Tanh", ["h"], ["y"])]
    _, choices = tune(save(source, graph(nodes, matrices("w"), feeds()[0])), spiky(0))
    assert choices["fc"]["activations"] == "static" and choices["fc"]["method"]
    assert error_of(source, output, spiky(1)) < 0.05 and operators_as_run(output)["MatMulIntegerToFloat"] == 1


@pytest.mark.parametrize("lowest", [np.finfo(np.float32).min, -1e4, -np.inf])
def test_masks_are_left_alone(tune, source, output, lowest):
    model, batches = masked(source, lowest)
    tune(model, batches)
    assert error_of(model, output, batches) < 0.05


def test_embeddings_tied_heads_gemms_and_shared_weights(tune, source, output):
    weights = matrices("shared", "scaled") | {"table": gaussian(300, WIDTH), "bias": gaussian(WIDTH)}
    nodes = [
        node("Gather", ["table", "x"], ["e"], "embed"),
        node("Gemm", ["e", "shared", "bias"], ["a"], "first", transB=1),
        node("Gemm", ["a", "shared"], ["b"], "second", transB=1),
        node("MatMul", ["b", "shared"], ["c"], "transposed"),
        node("Gemm", ["c", "scaled", "bias"], ["d"], "halved", alpha=0.5),
        node("Gemm", ["d", "table"], ["y"], "head", transB=1),
    ]
    batches = [{"x": ids} for ids in np.random.default_rng(0).integers(300, size=(16, 20))]
    _, choices = tune(save(source, graph(nodes, weights, batches[0])), batches[:12])
    assert choices.keys() == {each.name for each in nodes} and error_of(source, output, batches[12:]) < 0.05
    with pytest.raises(ValueError, match="the float model fails on a batch"):
        tune(source, [*batches, {"x": np.array([300])}])
    stored = [each for each in onnx.load(output).graph.initializer if np.prod(each.dims) > 1000]
    assert {each.data_type for each in stored} == {onnx.TensorProto.INT8} and len(stored) == 5


def convolutional(path, offset=0):
    """A stem, a pool, a residual block with a dead channel, and a depthwise layer. `offset` harms the second layer."""
    weights = {f"w{i}": gaussian(8, 8, 3, 3, seed=i) / 8 for i in range(4)} | {
        "b": gaussian(8),
        "d": gaussian(8, 1, 3, 3),
    }
    weights["w2"][0] *= 1e-12
    weights["w1"] = weights["w1"][:, :, :1, :1] * 3
    weights["w1"] -= weights["w1"].mean(1, keepdims=True)
    weights["offset"] = np.full(8, offset, np.float32)
    weights["zero"], weights["six"] = np.float32(0), np.float32(6)
    same = {"pads": [1] * 4}
    nodes = [
        node("Conv", ["x", "w0", "offset"], ["c0"], "stem", **same),
        node("Relu", ["c0"], ["r0"]),
        node("MaxPool", ["r0"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["p", "w1"], ["c1"], "pointwise"),
        node("Conv", ["c1", "w2", "b"], ["c2"], "dead", dilations=[2, 2], pads=[2] * 4),
        node("Clip", ["c2", "zero", "six"], ["r2"]),
        node("Conv", ["r2", "w3"], ["c3"], "last", auto_pad="SAME_UPPER"),
        node("Add", ["c3", "c1"], ["sum"]),
        node("Conv", ["sum", "d"], ["y"], "depthwise", group=8, **same),
    ]
    return save(path, graph(nodes, {name: np.asarray(each) for name, each in weights.items()}, images()[0]))


def images(seed=0):
    return feeds(shape=(4, 8, 16, 16), seed=seed)


@pytest.mark.parametrize("offset", [0, 8])
def test_convolutions_run_as_the_report_says(tune, source, output, offset):
    _, choices = tune(convolutional(source, offset), images())
    in_float = [name for name in choices if choices[name]["activations"] == "float"]
    operators = operators_as_run(output)
    assert (operators["QLinearConv"], operators["Conv"] + operators["FusedConv"]) == (5 - len(in_float), len(in_float))
    assert len(in_float) < 4 and (not offset or "pointwise" in in_float)
    assert error_of(source, output, images(1)) < 0.09


@pytest.mark.parametrize(
    ("kernel", "options"), [((3,), {}), ((3, 2), {"pads": [1, 0, 2, 1]}), ((2, 3, 2), {"dilations": [2, 1, 3]})]
)
def test_a_convolutions_patches_times_its_weight_are_its_output(kernel, options):
    x, weight = gaussian(2, 3, *[7] * len(kernel)), gaussian(5, 3, *kernel)
    conv = node("Conv", ["x", "w"], ["y"], **options)
    [expected] = onnx.reference.ReferenceEvaluator(conv).run(None, {"x": x, "w": weight})
    patches = _samples._patches(Product(conv, onnx.numpy_helper.from_array(weight), "y"), x)
    got = patches.reshape(-1, weight[0].size) @ weight.reshape(5, -1).T
    np.testing.assert_allclose(got, np.moveaxis(expected, 1, -1).reshape(-1, 5), atol=1e-4)


def test_an_old_export_that_lists_its_weights_as_inputs(tune, source, output):
    weights = matrices("w0", "w1")
    _, choices = tune(save(source, graph(chain(), weights, feeds()[0] | weights), opset=9), feeds())
    assert len(choices) == 2 and error_of(source, output, feeds(seed=1)) < 0.04


def test_it_stops_when_the_time_is_up_and_still_writes_a_model(tune, source, output):
    with pytest.warns(UserWarning, match="raise tune_seconds"):
        report, choices = tune(perceptron(source), itertools.cycle(feeds()), tune_seconds=1e-6)
    assert not report["tuning"]["finished"] and report["tuning"]["calibration_batches"] == 1
    assert {each["weights"] for each in choices.values()} == {"rounded"}
    assert error_of(source, output, feeds(seed=1)) < 0.04


def test_one_batch_is_cut_and_one_sample_is_too_few(tune, source):
    report, _ = tune(perceptron(source), feeds(1))
    assert (report["tuning"]["calibration_batches"], report["compared_batches"]) == (12, 4)
    with pytest.raises(ValueError, match="give at least 2"):
        tune(source, feeds(1, (1, WIDTH)))


def test_nan_in_a_batch_is_named(tune, source, output):
    batches = feeds()
    batches[3]["x"][2, 5] = np.nan
    with pytest.raises(ValueError, match="NaN or infinity in 'x'"):
        tune(perceptron(source), batches)
    assert not list(output.parent.iterdir())
