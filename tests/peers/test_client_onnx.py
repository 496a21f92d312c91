"""The model built from our ranges is, byte for byte, the one that ONNX Runtime's own calibration builds."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import samples
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static
from quantd import Client, Error
from quantd import onnx as quantd_onnx
from support.daemon import ROOT

WORKERS = 4
EACH = 3

# Stops before its last batch, by when the daemon has acknowledged its first, until a line comes on stdin.
WORKER = """
import pickle, sys
import quantd, quantd.onnx

url, model, share = sys.argv[1:]

def batches():
    *early, last = pickle.load(open(share, "rb"))
    yield from early
    print("midway", flush=True)
    input()
    yield last

session = quantd.Client(url, retry_seconds=120).session("model")
quantd.onnx.calibrate(session, model, batches(), key=share, threads=1, progress=False)
"""


class Reader:
    def __init__(self, batches):
        self.batches = iter(batches)

    def get_next(self):
        return next(self.batches, None)


def reference(model, batches, **options):
    quantize_static(model, model.with_name("reference.onnx"), Reader(batches), **options)
    return model.with_name("reference.onnx").read_bytes()


def assert_built(path, expected):
    same = path.read_bytes() == expected  # Apart, or pytest would try to show the difference of megabytes.
    assert same
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(path).graph.node}


@pytest.fixture(scope="module", params=["resnet18", "minilm"])
def real(request, tmp_path_factory):
    """A model, its batches, and what ONNX Runtime makes of them."""
    model = tmp_path_factory.mktemp(request.param) / "model.onnx"
    if request.param == "resnet18":
        samples.export_resnet18(model)
        batches = [{"image": batch} for batch in samples.image_batches(range(WORKERS * EACH))]
    else:
        shutil.copyfile(samples.minilm(), model)
        texts = samples.sentences()
        batches = [samples.tokenize(texts[2 * n : 2 * n + 2]) for n in range(WORKERS * EACH)]
    return model, batches, reference(model, batches)


@pytest.mark.parametrize("crash", [False, True], ids=["steady", "crash"])
def test_four_workers_build_onnx_runtimes_model(real, start_daemon, tmp_path, crash):
    model, batches, expected = real
    daemon = start_daemon()
    session = Client(daemon.url).session("model")

    with contextlib.ExitStack() as stack:

        def start(worker):
            share = tmp_path / f"share-{worker}"
            share.write_bytes(pickle.dumps(batches[worker::WORKERS]))
            command = [sys.executable, "-c", WORKER, daemon.url, model, share.name]
            env = {**os.environ, "PYTHONPATH": str(ROOT / "clients/python/src")}
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=env, bufsize=0, **pipes))
            stack.callback(process.kill)
            return process

        workers = [start(worker) for worker in range(WORKERS)]
        for worker in workers:
            assert worker.stdout.readline().strip() == b"midway", worker.stderr.read()
        if crash:
            acknowledged = min(found.batches for found in session.calibrators().values())
            assert WORKERS <= acknowledged < len(batches)
            workers[0].kill()
            daemon.kill()
            workers[0] = start(0)
        for worker in workers:
            worker.stdin.write(b"\n")
        if crash:
            assert any(b"trying again" in line for line in workers[1].stderr)
            daemon.start()
        for worker in workers:
            assert worker.wait(300) == 0, worker.stderr.read()

    assert {found.batches for found in session.calibrators().values()} == {len(batches)}
    quantd_onnx.build(session, model, tmp_path / "ours.onnx")
    assert_built(tmp_path / "ours.onnx", expected)


def small_model(path, dtype=np.float32, **save):
    """A residual block, then a Resize whose `roi` is an empty float tensor, as exporters write it."""
    random = np.random.default_rng(0)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    weights = {name: random.standard_normal((8, 8, 3, 3)).astype(dtype) / 8 for name in ("w1", "w2")}
    nodes = [
        helper.make_node("Conv", ["x:0", "w1"], ["/c1/out"], "c1", pads=[1] * 4),
        helper.make_node("Relu", ["/c1/out"], ["relu"], "relu"),
        helper.make_node("Conv", ["relu", "w2"], ["/c2/out"], "c2", pads=[1] * 4),
        helper.make_node("Add", ["/c2/out", "x:0"], ["sum"], "add"),
        helper.make_node("Constant", [], ["roi"], "roi", value=numpy_helper.from_array(np.float32([]))),
        helper.make_node("Constant", [], ["by"], "by", value=numpy_helper.from_array(np.float32([1, 1, 2, 2]))),
        helper.make_node("Resize", ["sum", "roi", "by"], ["y"], "resize"),
    ]
    graph = helper.make_graph(
        nodes,
        "small",
        [helper.make_tensor_value_info("x:0", element, ["n", 8, 6, 6])],
        [helper.make_tensor_value_info("y", element, ["n", 8, 12, 12])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9), path, **save)
    return path, [{"x:0": random.standard_normal((n, 8, 6, 6)).astype(dtype)} for n in (1, 3, 2)]


@pytest.mark.parametrize(
    ("model_options", "options"),
    [
        ({}, {}),
        ({}, {"per_channel": True, "activation_type": QuantType.QUInt8, "quant_format": QuantFormat.QOperator}),
        ({}, {"op_types_to_quantize": ["Conv"], "extra_options": {"ActivationSymmetric": True}}),
        ({}, {"activation_type": QuantType.QUInt16}),
        ({"dtype": np.float16}, {}),
        ({"save_as_external_data": True}, {}),
    ],
    ids=["default", "qoperator", "symmetric-conv", "uint16", "float16", "external-weights"],
)
def test_one_call_builds_onnx_runtimes_model(start_daemon, tmp_path, capsys, model_options, options):
    model, batches = small_model(tmp_path / "model.onnx", **model_options)
    client = Client(start_daemon().url)
    lone_tensors = [torch.from_numpy(batch["x:0"]).requires_grad_() for batch in batches]
    quantd_onnx.quantize(model, tmp_path / "ours.onnx", lone_tensors, client=client, **options)
    assert "#] 3/3 batches" in capsys.readouterr().err
    assert_built(tmp_path / "ours.onnx", reference(model, batches, **options))
    assert list(client.sessions()) == []


@pytest.mark.parametrize("progress", [True, False])
def test_a_loader_of_unknown_length(quantd, session, tmp_path, capsys, progress):
    model, batches = small_model(tmp_path / "model.onnx")

    class Loader:
        def __iter__(self):
            return iter(batches)

        def __len__(self):
            raise NotImplementedError

    assert quantd_onnx.calibrate(Client(quantd.url).session(session), model, Loader(), progress=progress) == 3
    printed = capsys.readouterr().err
    assert "3/? batches" in printed if progress else printed == ""


def test_a_histogram_gives_other_models_with_no_new_data(quantd, session, tmp_path):
    model, batches = small_model(tmp_path / "model.onnx")
    session = Client(quantd.url).session(session)
    quantd_onnx.calibrate(session, model, batches, method="percentile", percentile=90)

    quantd_onnx.build(session, model, tmp_path / "all.onnx", percentile=100)
    assert_built(tmp_path / "all.onnx", reference(model, batches))

    quantd_onnx.build(session, model, tmp_path / "clipped.onnx")
    (scale,) = (t for t in onnx.load(tmp_path / "clipped.onnx").graph.initializer if t.name == "x:0_scale")
    threshold = np.percentile(np.abs(np.concatenate([batch["x:0"] for batch in batches])), 90)
    assert numpy_helper.to_array(scale) == pytest.approx(2 * threshold / 255, rel=0.002)
    assert onnxruntime.InferenceSession(tmp_path / "clipped.onnx").run(None, batches[0])[0].shape == (1, 8, 12, 12)


def test_a_loader_may_refill_one_buffer(quantd, session, tmp_path):
    model, _ = small_model(tmp_path / "model.onnx")
    buffer = np.empty((1, 8, 6, 6), np.float32)
    session = Client(quantd.url).session(session)
    quantd_onnx.calibrate(session, model, (buffer.fill(n) or buffer for n in range(20)), track_amax=True)
    assert session.calibrator("x:0").amaxs.tolist() == list(range(20))


def test_mistakes_are_named(quantd, session, tmp_path):
    model, batches = small_model(tmp_path / "model.onnx")
    client, output = Client(quantd.url), tmp_path / "ours.onnx"
    for options, word in [
        ({"per_chanel": True}, "per_chanel"),
        ({"calibrate_method": None}, "calibrate_method"),
        ({"extra_options": {"CalibMovingAverage": True}}, "CalibMovingAverage"),
    ]:
        with pytest.raises(TypeError, match=word):
            quantd_onnx.quantize(model, output, batches, client=client, **options)
    with pytest.raises(ValueError, match="no batches"):
        quantd_onnx.quantize(model, output, [], client=client)
    with pytest.raises(Error, match="non_finite"):
        quantd_onnx.quantize(model, output, [*batches, np.full((1, 8, 6, 6), np.nan, np.float32)], client=client)

    quantd_onnx.calibrate(client.session(session), model, batches, op_types=["Relu"])
    with pytest.raises(ValueError, match="no range for 'x:0'"):
        quantd_onnx.build(client.session(session), model, output)
    assert not output.exists()
