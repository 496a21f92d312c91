"""Batches as loaders yield them, and models as exporters write them."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType
from quantd import Client, Unreachable
from quantd import onnx as quantd_onnx
from torch.utils.data import DataLoader, TensorDataset

X = np.random.default_rng(0).standard_normal((6, 2, 4)).astype(np.float32)
IDS = np.arange(6) % 3
LABELS = np.arange(6)


def save_model(folder, rows="n", opset=17, ids=False, **save):
    """Softmax over a middle axis, which means something else before opset 13, so converting it adds tensors."""
    random = np.random.default_rng(1)
    weights = {"w": random.standard_normal((4, 4), np.float32)}
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [rows, 2, 4])]
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"], "fc")]
    if ids:
        weights["table"] = random.standard_normal((3, 2, 4), np.float32)
        inputs.append(helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, [rows]))
        nodes.append(helper.make_node("Gather", ["table", "ids"], ["e"], "embed"))
    nodes.append(helper.make_node("Add", ["h", "e" if ids else "x"], ["sum"], "add"))
    nodes.append(helper.make_node("Softmax", ["sum"], ["y"], "softmax", axis=1))
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [rows, 2, 4])
    graph = helper.make_graph(nodes, "m", inputs, [output], [numpy_helper.from_array(w, n) for n, w in weights.items()])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=7)
    onnx.save(model, folder / "model.onnx", **save)
    return folder / "model.onnx"


def loader(*arrays, size=4):
    return DataLoader(TensorDataset(*map(torch.from_numpy, arrays)), batch_size=size)


@pytest.fixture
def quantize(quantd):
    def run(model, batches, **options):
        quantd_onnx.quantize(model, model.with_name("int8.onnx"), batches, client=Client(quantd.url), **options)
        return model.with_name("int8.onnx").read_bytes()

    return run


def assert_close(model, quantized):
    expected, found = (onnxruntime.InferenceSession(each).run(None, {"x": X})[0] for each in (model, quantized))
    assert b"QuantizeLinear" in quantized
    np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.parametrize("rows", ["n", 1, 2])
def test_every_form_of_a_lone_input_gives_the_same_model(quantize, tmp_path, rows):
    model = save_model(tmp_path, rows)
    expected = quantize(model, [{"x": part} for part in np.split(X, 6 if rows == 1 else 3)])
    for batches in [
        [X.astype(np.float64)],
        [X.tolist()],
        [list(X)],
        [(X,)],
        [(X, LABELS)],
        [{"x": X, "path": "a.png"}],
        [({"x": X}, LABELS)],
        loader(X, LABELS),
        X,
        torch.from_numpy(X).double(),
    ]:
        assert quantize(model, batches) == expected


@pytest.mark.parametrize("rows", ["n", 2])
def test_several_inputs_come_by_name_or_in_order(quantize, tmp_path, rows):
    model = save_model(tmp_path, rows, ids=True)
    expected = quantize(model, [{"ids": IDS[i : i + 2], "x": X[i : i + 2]} for i in (0, 2, 4)])
    for batches in [[(X, IDS.astype(np.int32))], [[X.tolist(), IDS.tolist()]], loader(X, IDS, LABELS)]:
        assert quantize(model, batches) == expected


def test_a_batch_that_does_not_fit_is_explained_and_leaves_no_session(start_daemon, tmp_path):
    model, client = save_model(tmp_path, 4, ids=True), Client(start_daemon().url)
    for batch, words in [
        (X, "lacks ids.* x, ids"),
        ({"input": X, "ids": IDS}, "lacks x"),
        ((X, IDS), "multiple of 4"),
        ((X[0], IDS), "batch axis"),
        ((X[:4, :, :3], IDS[:4]), r"'x' takes \[4, 2, 4\], not \[4, 2, 3\]"),
        ((X, X), "'ids' takes int64, not float32"),
        ((np.zeros_like(X, np.uint8), IDS), "'x' takes float32, not uint8"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            quantd_onnx.quantize(model, tmp_path / "int8.onnx", [batch], client=client)
    assert list(client.sessions()) == []


def test_wrong_options_are_found_before_any_batch_is_read(quantize, tmp_path):
    model, batches = save_model(tmp_path), iter([X])
    with pytest.raises(TypeError, match="QuantType"):
        quantize(model, batches, weight_type="int8")
    with pytest.raises(FileNotFoundError, match="absent"):
        quantd_onnx.quantize(model, tmp_path / "absent/int8.onnx", batches)
    with pytest.raises(ValueError, match="takes no percentile"):
        quantize(model, batches, method="max", percentile=99)
    with pytest.raises(ValueError, match="moving_average"):
        quantize(model, batches, averaging_constant=0.5)
    assert next(batches) is X


def test_a_methods_own_setting_is_never_ignored(quantize, tmp_path):
    model = save_model(tmp_path)
    assert quantize(model, X, percentile=90) == quantize(model, X, method="percentile", percentile=90)
    assert quantize(model, X, percentile=90) != quantize(model, X)
    assert quantize(model, X, method="moving_average", averaging_constant=1) == quantize(model, X[-1:])


@pytest.mark.parametrize(
    ("opset", "options", "final"),
    [
        (9, {}, 11),
        (11, {}, 11),
        (11, {"per_channel": True}, 13),
        (11, {"activation_type": QuantType.QInt16}, 21),
    ],
)
def test_an_old_opset_is_raised_as_far_as_the_options_need(quantize, tmp_path, opset, options, final):
    model = save_model(tmp_path, opset=opset, save_as_external_data=True, size_threshold=0)
    quantized = quantize(model, [X], **options)
    assert onnx.load_from_string(quantized).opset_import[0].version == final
    assert_close(model, quantized)


def test_nothing_is_written_beside_a_model_in_a_read_only_folder(quantize, tmp_path, monkeypatch):
    model = save_model(tmp_path)
    # Root may write anywhere, so a folder takes the place of the file that ONNX Runtime would write.
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path)
    (tmp_path / "model-inferred.onnx").mkdir()
    assert_close(model, quantize(model, [X]))


def test_a_daemon_that_dies_is_waited_for_once(start_daemon, tmp_path, caplog):
    daemon = start_daemon()

    def batches():
        daemon.kill()
        yield X

    client = Client(daemon.url, retry_seconds=0.5)
    with pytest.raises(Unreachable, match="start quantd there"):
        quantd_onnx.quantize(save_model(tmp_path), tmp_path / "int8.onnx", batches(), client=client)
    assert caplog.text.count("trying again") == 1
