"""quantize sends several batches at a time, and the daemon must not be able to tell."""

import math
from unittest import mock

import numpy as np
import pytest
from onnx.numpy_helper import from_array
from quantd import Error, Session
from quantd import onnx as quantd_onnx
from quantd._http import Transport
from quantd.onnx import _gathering
from support.onnx_graphs import WIDTH, feeds, graph, matrices, node, perceptron, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def one_merge(monkeypatch):
    monkeypatch.setattr(_gathering, "_SECONDS_TO_A_MERGE", math.inf)


def relus(path, dtype):
    """Relus of the input, of a product, of another Relu and of a constant."""
    weights = {name: each.astype(dtype) for name, each in matrices("w0", "w1").items()}
    nodes = [
        node("Relu", ["x"], ["a"]),
        node("MatMul", ["a", "w0"], ["b"]),
        node("Relu", ["b"], ["c"]),
        node("Relu", ["c"], ["d"]),
        node("Constant", [], ["e"], value=from_array(-np.ones(WIDTH, dtype))),
        node("Relu", ["e"], ["f"]),
        node("Add", ["d", "f"], ["g"]),
        node("MatMul", ["g", "w1"], ["y"]),
    ]
    return save(path, graph(nodes, weights, {"x": np.zeros((1, WIDTH), dtype)}), opset=19)


def awkward_batches(dtype):
    batches = [feed["x"].astype(dtype) for feed in feeds(9)]
    batches[1] = -np.abs(batches[1])
    batches[2] = batches[2][:0]
    batches[3][0, :4] = 0, -0.0, np.finfo(dtype).smallest_subnormal, -np.finfo(dtype).smallest_subnormal
    batches[4][0, 0] = -np.inf
    batches[5][0, :2] = np.nan, np.inf
    batches[6][:] = np.nan
    return batches


@pytest.mark.parametrize("limit", [{}, {"_SECONDS_TO_A_MERGE": 0}, {"_MOST_TALLIES": 2}], ids=str)
@pytest.mark.parametrize(
    ("method", "dtype"), [("percentile", np.float32), ("mse", np.float16), ("moving_average", np.float32)]
)
def test_the_session_is_that_of_raw_batches(quantize, client, source, monkeypatch, method, dtype, limit):
    for name, value in limit.items():
        monkeypatch.setattr(_gathering, name, value)
    model, batches = relus(source, dtype), awkward_batches(dtype)
    gathered, raw = client.create_session(), client.create_session()
    quantize(model, batches, session=gathered, method=method, non_finite="skip", check=False)
    settings = {"method": method, "non_finite": "skip", "dtype": "int8", "symmetric": False}
    quantd_onnx.calibrate(raw, model, batches, reduce=False, progress=False, **settings)
    assert gathered.export("state") == raw.export("state")
    assert {name: each.batches for name, each in gathered.calibrators().items()} == dict.fromkeys("abcdefgxy", 9)


@pytest.mark.parametrize(("seconds", "merges"), [(math.inf, 1), (0, 12)])
def test_batches_wait_for_a_merge_only_so_long(quantize, source, monkeypatch, seconds, merges):
    monkeypatch.setattr(_gathering, "_SECONDS_TO_A_MERGE", seconds)
    with mock.patch.object(Session, "merge", autospec=True, side_effect=Session.merge) as merge:
        quantize(perceptron(source), feeds(12), percentile=99.9, check=False)
    assert merge.call_count == merges


def test_a_merge_that_is_sent_twice_counts_once(quantize, client, source, monkeypatch):
    def twice(transport, request, read, send=Transport.send):
        if request.path.endswith("/merge"):
            send(transport, request, read)
        return send(transport, request, read)

    monkeypatch.setattr(Transport, "send", twice)
    quantize(perceptron(source), feeds(12), session=(session := client.create_session()), check=False)
    assert {(each.batches, each.count) for each in session.calibrators().values()} == {(12, 12 * 16 * WIDTH)}


def test_a_nan_is_refused_before_the_batches_run_out(quantize, source):
    batches = feeds(12)
    batches[2]["x"][0, 0] = np.nan
    with pytest.raises(Error, match="non_finite=skip"):
        quantize(perceptron(source), left := iter(batches))
    assert len(list(left)) == 8  # The model runs one batch ahead.
