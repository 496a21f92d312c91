"""Each Python example, run small, as a user runs it."""

import os
import re
import subprocess
import sys

import numpy as np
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


def recalls(printed):
    return {kind: float(value) for kind, value in re.findall(r"(.+): recall@10 ([\d.]+)", printed)}


def test_embeddings(example):
    printed = example("embeddings.py", "--sentences", "300")
    recall = recalls(printed)
    assert recall["int8, one scale"] >= 0.97
    assert recall["int8, a range for each dimension"] < 0.9
    assert 0.4 < recall["binary, above the mean"] < recall["int8, one scale"]  # Chance is 0.04.
    assert "frozen" in printed


def test_embeddings_that_are_far_from_centred(example):
    recall = recalls(example("embeddings.py", "--sentences", "300", "--model", "intfloat/e5-small-v2"))
    assert recall["binary, above the mean"] > recall["binary, above 0"] + 0.05


def test_the_examples_indexes_rank_by_the_plain_dot_product_and_by_hamming_distance():
    import embeddings

    codes = np.random.default_rng(0).integers(-128, 128, (200, 384), np.int8)
    bits = np.unpackbits(codes.view(np.uint8), axis=1)
    products = codes.astype(np.int64) @ codes.T
    agreements = (bits[:, None] == bits).sum(axis=2)
    for vectors, scores in (codes, products), (codes.view(np.uint8), agreements):
        found = embeddings.search(vectors, vectors)
        assert np.array_equal(np.take_along_axis(scores, found, 1), -np.sort(-scores)[:, :10])
