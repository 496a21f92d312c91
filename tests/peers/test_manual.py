"""The Python and shell of the README and the manual that need a model or a framework, run as they are written."""

import json
import shutil
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import samples
import torch
from onnxruntime.quantization import quantize_static
from support.daemon import ROOT
from support.pages import blocks
from transformers import LlamaConfig, LlamaForCausalLM


@pytest.fixture(autouse=True)
def daemon(start_daemon, tmp_path, monkeypatch):
    started = start_daemon()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("Q", started.url)
    monkeypatch.setenv("QUANTD_URL", started.url)
    return started


@pytest.fixture
def given():
    """What the pages take their reader to have."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU()).eval()
    loader = list(torch.randn(4, 1, 3, 8, 8))
    torch.onnx.export(model, (loader[0],), "model.onnx", input_names=["x"], opset_version=17, dynamo=False)
    return {"model": model, "loader": loader, "batches": loader, "weight": model[0].weight}


def check_int8_model(given):
    image = given["loader"][0]
    [output] = onnxruntime.InferenceSession("int8.onnx").run(None, {"x": image.numpy()})
    expected = given["model"](image).detach().numpy()
    assert 0 < np.abs(output - expected).max() < 0.1 * expected.max()


def test_the_readme_gives_a_model_that_agrees_with_the_float_one():
    shutil.copy(ROOT / "LICENSE", "LICENSE")
    [code] = blocks("README.md", "python")
    names = {}
    exec(code, names)

    text = names["Tokenizer"].from_pretrained(names["model"]).encode("A cat sat on the mat all afternoon.")
    feed = {"input_ids": [text.ids], "attention_mask": [text.attention_mask], "token_type_ids": [text.type_ids]}
    a, b = (
        onnxruntime.InferenceSession(str(path)).run(None, feed)[0][0, : sum(text.attention_mask)].mean(0)
        for path in (samples.minilm(), "int8.onnx")
    )
    assert 0.995 < a @ b / np.linalg.norm(a) / np.linalg.norm(b) < 0.99999


@pytest.mark.parametrize("page", ["docs/onnx.md", "clients/python/README.md"])
def test_the_pages_that_write_an_onnx_model(page, given):
    for code in blocks(page, "python"):
        exec(code, given)
    check_int8_model(given)


def test_the_page_on_pytorch(given):
    for code in blocks("docs/pytorch.md", "python"):
        exec(code, given)
    assert 0 < given["quantized"].quantd_report["relative_error"] < 0.05


def test_the_page_on_the_client(capsys):
    names = {}
    for code in blocks("docs/python.md", "python"):
        exec(code, names)
    amax, sqnr_db = map(float, capsys.readouterr().out.split())
    assert amax == 2 and sqnr_db > 15


def test_the_page_on_exports(given, daemon, tmp_path):
    import quantd.onnx

    onnx_code, _, torch_code = blocks("docs/exports.md", "python")
    session = quantd.Client().session("s")
    quantd.onnx.calibrate(session, "model.onnx", given["batches"])
    session.export_file("onnxruntime", "ranges.json")
    exec(onnx_code, {"quantize_static": quantize_static})
    check_int8_model(given)

    daemon.post("/calibrate", [-3, 1], session="t", name="0").ok()
    (tmp_path / "amax.safetensors").write_bytes(daemon.get("/sessions/t/export", to="pytorch_quantization").ok().body)
    exec(torch_code, {"safetensors": safetensors, "model": given["model"]})
    assert given["model"][0].amax == 3


def test_the_page_on_exports_keeps_a_tensor_that_was_left_out_in_float():
    import quantd.onnx

    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (torch.nn.Conv2d(3, 3, 1), torch.nn.ReLU())][:-1]
    given = {"model": torch.nn.Sequential(*layers).eval(), "loader": list(torch.randn(4, 1, 3, 8, 8))}
    torch.onnx.export(given["model"], (given["loader"][0],), "model.onnx", input_names=["x"], dynamo=False)
    session = quantd.Client().session("s")
    quantd.onnx.calibrate(session, "model.onnx", given["loader"])
    plain_code, excluding_code, _ = blocks("docs/exports.md", "python")

    session.export_file("onnxruntime", "ranges.json", exclude="x")
    with pytest.raises(ValueError, match="Quantization parameters are not specified"):
        exec(plain_code, {"quantize_static": quantize_static})
    for name in session.calibrators():
        session.export_file("onnxruntime", "ranges.json", exclude=name)
        exec(excluding_code, {"quantize_static": quantize_static, "json": json, "onnx": onnx})
        nodes = [node for node in onnx.load("int8.onnx").graph.node if node.op_type.endswith("uantizeLinear")]
        assert nodes and not any(name in (*node.input, *node.output) for node in nodes), name
        [output] = onnxruntime.InferenceSession("int8.onnx").run(None, {"x": given["loader"][0].numpy()})
        expected = given["model"](given["loader"][0]).detach().numpy()
        assert np.abs(output - expected).max() < 0.1 * np.abs(expected).max(), name


def test_the_page_on_embeddings():
    vectors = np.random.default_rng(0).normal(1, 1, (50, 64)).astype(np.float32)
    names = {"documents": vectors, "queries": vectors[:3]}
    for code in blocks("docs/embeddings.md", "python"):
        exec(code, names)
    assert np.array_equal(names["bits"], np.packbits(vectors > vectors.mean(0, np.float64), axis=1))
    assert names["nearest"][:, 0].tolist() == [0, 1, 2]
    assert np.array_equal(names["best"][:, 0], (vectors[:3] @ vectors.T).argmax(1))


def test_the_page_on_weights(tmp_path):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=50, hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4
    )
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(".", max_shard_size="200KB")
    for script in blocks("docs/weights.md", "sh"):
        if "curl" in script:
            subprocess.run(["bash", "-e", "-o", "pipefail", "-c", script], check=True)

    loaded, problems = LlamaForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(problems.values())
    tokens = torch.arange(20)[None]
    with torch.no_grad():
        similarity = torch.cosine_similarity(loaded(tokens).logits, model(tokens).logits, dim=-1)
    assert 0.9 < similarity.min() < 0.9999
