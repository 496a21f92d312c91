"""Each Python example, run small, as a user runs it."""

import os
import re
import subprocess
import sys

import pytest
from support.daemon import ROOT


@pytest.fixture
def example(quantd):
    def run(name, *arguments):
        env = {**os.environ, "QUANTD_URL": quantd.url, "PYTHONPATH": str(ROOT / "clients/python/src")}
        command = [sys.executable, ROOT / "examples" / name, *arguments]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_resnet_activations(example, quantd):
    printed = example("resnet_activations.py", "--batches", "2")
    assert f"kernels: {quantd.get('/info').json()['kernels']}" in printed
    for kind in "tensor", "channel":
        assert re.search(rf"per {kind}: amax equals numpy's in 61 of 61 layers; ([\d,]{{10}}) of \1 codes", printed)


def test_onnx_workers(example, tmp_path):
    printed = example("onnx_workers.py", tmp_path, "--images", "16")
    assert "4 workers fed 50 calibrators 16 batches" in printed
    assert (tmp_path / "resnet18.int8.onnx").stat().st_size < (tmp_path / "resnet18.onnx").stat().st_size / 3.5
    assert int(re.search(r"on (\d+) of 16", printed)[1]) >= 12


def test_embeddings(example):
    printed = example("embeddings.py", "--sentences", "300")
    recall = {kind: float(value) for kind, value in re.findall(r"(\w+): recall@10 ([\d.]+)", printed)}
    assert recall["int8"] >= 0.97
    assert 0.4 < recall["binary"] < recall["int8"]  # Chance is 0.04.
    assert "frozen" in printed
