import pytest
from quantd import Client
from quantd import onnx as quantd_onnx


@pytest.fixture
def client(quantd):
    return Client(quantd.url)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/int8.onnx"


@pytest.fixture
def quantize(client, output):
    def call(model, batches, **options):
        return quantd_onnx.quantize(model, output, batches, client=client, progress=False, **options)

    return call
