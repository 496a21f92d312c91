"""What quantize says of the model that it wrote, and the files that it takes, with and without tuning."""

import json
import os
import warnings

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from quantd import Error
from quantd.onnx import _quantize
from quantd.onnx._graph import Model
from support.onnx_graphs import branching, chain, error_of, feeds, graph, masked, matrices, node, perceptron, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both_ways = pytest.mark.parametrize("tune", [False, True], ids=["plain", "tuned"])
# Without VNNI, the default of int8 by int8 may saturate.
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}


def way(tune):
    return {"tune": True} if tune else UNSIGNED


@pytest.mark.parametrize("format", list(QuantFormat))
def test_the_report_has_the_error_that_a_user_would_measure(quantize, source, output, format):
    report = quantize(perceptron(source), iter(feeds()), quant_format=format, **UNSIGNED)
    assert report["compared_batches"] == 4 and report["warnings"] == [] and report["tuning"] is None
    assert report["relative_error"] == report["outputs"]["y"] == pytest.approx(error_of(source, output, feeds()[:4]))
    assert (report["original_bytes"], report["quantized_bytes"]) == (source.stat().st_size, output.stat().st_size)
    layers = {layer["name"]: layer for layer in report["layers"]}
    assert layers["fc1"]["sqnr_db"] == pytest.approx(-20 * np.log10(error_of(source, output, feeds()[:1])), abs=0.3)
    assert "fc0" in layers and json.loads(json.dumps(report, allow_nan=False)) == report
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize("lowest", [np.finfo(np.float32).min, -1e4])
def test_a_ruined_model_is_a_warning_that_names_the_layer(quantize, source, output, lowest):
    with pytest.warns(UserWarning, match="layers that add most are softmax.*tune=True") as said:
        report = quantize(*masked(source, lowest))
    assert said[0].filename.endswith("conftest.py") and report["warnings"] == [str(said[0].message)]
    assert report["relative_error"] > 0.3 and output.exists()


def test_an_offset_in_the_logits_does_not_hide_their_ruin(quantize, source):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Add", ["h", "offset"], ["y"])]
    body = graph(nodes, matrices("w") | {"offset": np.full(64, 500, np.float32)}, feeds()[0])
    with pytest.warns(UserWarning, match="as softmax does"):
        assert quantize(save(source, body), feeds(), **UNSIGNED)["relative_error"] < 0.01


@pytest.mark.parametrize("is_constant", [False, True])
def test_every_advice_for_an_infinite_mask_can_be_followed(quantize, source, output, is_constant):
    model, batches = masked(source, -np.inf, is_constant)
    with pytest.raises(Error, match=r"non_finite=skip.*tune=True"):
        quantize(model, batches)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        quantize(model, batches, non_finite="skip", **UNSIGNED)
    assert any("tune=True" in str(each.message) for each in said) == (error_of(model, output, batches[:4]) > 0.1)
    quantize(model, batches, tune=True)
    assert error_of(model, output, batches) < 0.05


def test_a_model_that_does_not_load_leaves_the_old_file(quantize, source, output, monkeypatch):
    def write(session, model, draft, options):
        proto = onnx.load(model)
        proto.graph.node[0].op_type = "Unheard"
        onnx.save(proto, draft)
        return Model(draft)

    monkeypatch.setattr(_quantize, "write", write)
    output.write_bytes(b"earlier")
    with pytest.raises(ValueError, match=r"cannot run the quantized model.*Unheard.*check=False"):
        quantize(perceptron(source), feeds())
    assert list(output.parent.iterdir()) == [output] and output.read_bytes() == b"earlier"
    with pytest.warns(UserWarning, match="of its size"):
        assert quantize(source, feeds(), check=False)["relative_error"] is None
    assert onnx.load(output).graph.node[0].op_type == "Unheard"


def test_float16_gets_the_opset_that_it_needs(quantize, source, output):
    batches = [{"x": feed["x"].astype(np.float16)} for feed in feeds()]
    quantize(perceptron(source, np.float16), batches, **UNSIGNED)
    assert onnx.load(output).opset_import[0].version == 19 and error_of(source, output, batches) < 0.05
    with pytest.raises(ValueError, match="export it in float32"):
        quantize(source, batches, tune=True)


@both_ways
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_weights_that_are_links(quantize, tmp_path, output, tune, link):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    perceptron(tmp_path / "blobs/model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for number, name in enumerate(("model.onnx", "weights")):
        link((tmp_path / "blobs" / name).rename(tmp_path / f"blobs/{number}"), tmp_path / "snapshot" / name)
    report = quantize(tmp_path / "snapshot/model.onnx", feeds(), **way(tune))
    assert report["original_bytes"] > 2 * 64 * 64 * 4
    assert error_of(perceptron(tmp_path / "twin.onnx"), output, feeds(seed=1)) < 0.05


def test_an_output_with_external_weights(quantize, source, output):
    for _ in range(2):
        report = quantize(perceptron(source), feeds(), use_external_data_format=True, **UNSIGNED)
        assert sorted(each.name for each in output.parent.iterdir()) == ["int8.onnx", "int8.onnx.data"]
        assert report["quantized_bytes"] == sum(each.stat().st_size for each in output.parent.iterdir())
    assert error_of(source, output, feeds()) < 0.05


@both_ways
def test_files_that_are_not_whole(quantize, source, tune):
    perceptron(source, save_as_external_data=True, location="weights", size_threshold=0)
    source.with_name("weights").unlink()
    with pytest.raises(ValueError, match="has weights in weights, which is not in its folder"):
        quantize(source, feeds(), tune=tune)
    source.write_bytes(perceptron(source).read_bytes()[:1000])
    with pytest.raises(ValueError, match="not a whole ONNX model"):
        quantize(source, feeds(), tune=tune)


def test_layers_in_subgraphs_are_named_and_tuning_stores_them(quantize, source, output):
    model, batches = branching(source)
    with pytest.warns(UserWarning, match="2 layers stay in float because they are in a subgraph.*tune=True"):
        quantize(model, batches, **UNSIGNED)
    report = quantize(model, batches, tune=True)
    assert {each["name"] for each in report["tuning"]["choices"]} == {"fc0", "a", "b"}
    assert report["quantized_bytes"] < 0.35 * report["original_bytes"] and error_of(model, output, batches) < 0.04
    onnx.checker.check_model(output, full_check=True)


def test_a_model_that_is_already_quantized(quantize, source, output):
    quantize(perceptron(source), feeds(), nodes_to_exclude=["fc1"], **UNSIGNED)
    output.replace(source)
    with pytest.raises(ValueError, match=r"already quantized.*start from the float model"):
        quantize(source, feeds(), tune=True)
    with pytest.raises(ValueError, match=r"cannot run.*already quantized"):
        quantize(source, feeds(), **UNSIGNED)
    assert not output.exists()

    quantize_dynamic(perceptron(source), source, nodes_to_exclude=["fc1"], reduce_range=True)
    with pytest.warns(UserWarning, match="already quantized"):
        assert quantize(source, feeds(), op_types_to_quantize=["MatMul"], **UNSIGNED)["relative_error"] < 0.05


def test_a_model_with_no_float_output_is_not_called_good(quantize, source):
    body = graph([node("MatMul", ["x", "w"], ["h"]), node("ArgMax", ["h"], ["y"], axis=1)], matrices("w"), feeds()[0])
    body.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    with pytest.warns(UserWarning, match="no float output"):
        assert quantize(save(source, body), feeds())["relative_error"] is None


def test_a_random_output_is_neither_blamed_nor_mended(quantize, source):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("RandomNormalLike", ["h"], ["n"]), node("Add", ["h", "n"], ["y"])]
    with pytest.warns(UserWarning, match="no float output that is the same each time"):
        report = quantize(save(source, graph(nodes, matrices("w"), feeds()[0])), feeds(), tune=True)
    assert report["relative_error"] is None and report["tuning"]["float_share"] == 0


@pytest.mark.parametrize("large", [-1e9, -1e4, 600])
def test_large_channels_do_not_hide_the_ruin_of_the_others(quantize, source, large):
    offset = np.where(np.arange(64) < 4, large, 0).astype(np.float32)
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Sigmoid", ["h"], ["s"]), node("Add", ["s", "offset"], ["y"])]
    save(source, graph(nodes, matrices("w") | {"offset": offset}, feeds()[0]))
    with pytest.warns(UserWarning, match="dominant channels left out"):
        assert quantize(source, feeds(), **UNSIGNED)["relative_error"] < 0.01
    quantize(source, feeds(), tune=True)


def test_weights_in_constant_nodes_are_not_left_in_silence(quantize, source):
    constants = [node("Constant", [], [name], value=from_array(each)) for name, each in matrices("w0", "w1").items()]
    save(source, graph(constants + chain(), {}, feeds()[0]))
    with pytest.warns(UserWarning, match="of its size.*tune=True"):
        quantize(source, feeds(), **UNSIGNED)
    assert quantize(source, feeds(), tune=True)["quantized_bytes"] < 0.35 * source.stat().st_size


def test_a_local_function_at_an_old_opset(quantize, source, output):
    proto = onnx.load(perceptron(source))
    proto.opset_import[0].version = 12
    body = [node("Relu", ["a"], ["b"])]
    proto.functions.append(onnx.helper.make_function("local", "Act", ["a"], ["b"], body, proto.opset_import))
    proto.opset_import.append(onnx.helper.make_opsetid("local", 1))
    proto.graph.node[1].op_type, proto.graph.node[1].domain = "Act", "local"
    onnx.save(proto, source)
    quantize(source, feeds(), tune=True)
    assert error_of(source, output, feeds(seed=1)) < 0.04


def test_float16_that_is_not_quantized_leaves_the_opset_alone(quantize, source, output):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Cast", ["h"], ["c"], to=10), node("Relu", ["c"], ["y"], "half")]
    body = graph(nodes, matrices("w"), feeds()[0])
    body.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    quantize(save(source, body), feeds(), nodes_to_exclude=["half"], **UNSIGNED)
    assert onnx.load(output).opset_import[0].version == 17


def test_an_output_that_is_no_file_is_refused(quantize, source, output):
    os.mkfifo(output)
    with pytest.raises(ValueError, match="name a file"):
        quantize(perceptron(source), feeds())


def test_an_output_that_is_a_link_is_written_through(quantize, source, output):
    (target := source.with_name("target.onnx")).touch(0o600)
    output.symlink_to(target)
    report = quantize(perceptron(source), feeds(), **UNSIGNED)
    assert output.is_symlink() and (target.stat().st_size, target.stat().st_mode & 0o777) == (
        report["quantized_bytes"],
        0o600,
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"activation_type": QuantType.QFLOAT8E4M3FN}, "activation_type is float8"),
        ({"weight_type": QuantType.QFLOAT8E4M3FN}, "weight_type is float8"),
        ({"tune": True, "per_channel": True, "method": "mse"}, "leave out method, per_channel"),
        ({"tune_seconds": 5}, "needs tune=True"),
        ({"tune": True, "tune_seconds": 0}, "above 0"),
    ],
)
def test_options_that_cannot_work_are_refused_before_any_batch_is_read(quantize, source, options, words):
    batches = iter([1])
    with pytest.raises(ValueError, match=words):
        quantize(perceptron(source), batches, **options)
    assert list(batches) == [1]


def test_a_kept_session_has_histograms_and_changes_no_byte(quantize, client, session, source, output):
    quantize(perceptron(source), feeds(), **UNSIGNED)
    expected = output.read_bytes()
    assert quantize(source, feeds(), session=session, **UNSIGNED)["session"] == session
    assert output.read_bytes() == expected
    histogram = client.session(session).calibrator("x", histogram=True).histogram
    assert sum(histogram["counts"]) == 12 * 16 * 64
    with pytest.raises(ValueError, match="already holds ranges"):
        quantize(source, feeds(), session=client.session(session))
