"""quantd-model on an ONNX file."""

import json
import signal

import numpy as np
import pytest
from quantd._command import main
from support.onnx_graphs import error_of, feeds, masked, perceptron

BATCHES = np.stack([feed["x"] for feed in feeds(16, (8, 64))])
SAMPLES = BATCHES.reshape(-1, 64)


@pytest.fixture
def call(quantd, source, output, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(source.parent)

    def run(*options):
        status = main(["quantize", str(source), str(output), f"--url={quantd.url}", "--no-progress", *options])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.savez(file, x=SAMPLES, labels=np.arange(3)),
        lambda file: np.savez_compressed(file, x=SAMPLES.astype(np.float64)),
        lambda file: np.savez(file, SAMPLES),
        lambda file: np.savez(file, x=BATCHES),
        lambda file: np.save(file, SAMPLES),
    ],
    ids=["named", "doubles", "unnamed", "stacked batches", "npy"],
)
def test_data_as_numpy_saves_it_gives_what_python_gives(call, quantize, source, output, write):
    quantize(perceptron(source), list(BATCHES), tune=True)
    expected = output.read_bytes()
    output.unlink()
    with open("data", "wb") as file:
        write(file)
    status, out, err = call("--data=data")
    assert (status, err) == (0, "") and "on 12 batches" in out and "Relative error" in out
    assert output.read_bytes() == expected


def test_a_mask_for_all_samples(call, source, output):
    _, batches = masked(source, -np.inf)
    np.savez("data.npz", x=SAMPLES, mask=batches[0]["mask"])
    status, out, _ = call("--data=data.npz", "--json")
    assert status == 0 and json.loads(out)["relative_error"] < 0.05 and error_of(source, output, batches) < 0.05


@pytest.mark.parametrize(
    ("arrays", "options", "words"),
    [
        ({"x": SAMPLES}, ["--scheme=W8A8"], "--scheme is not for ONNX models"),
        ({"x": SAMPLES}, ["--data=model.onnx"], "is not an .npz or .npy file"),
        ({"x": SAMPLES}, [], "lacks mask"),
        ({"x": SAMPLES, "mask": SAMPLES[:3]}, [], "different numbers of samples"),
        ({"x": SAMPLES.astype(np.uint8), "mask": SAMPLES[0]}, [], "takes float32, not uint8"),
    ],
)
def test_a_mistake_is_one_sentence(call, source, output, arrays, options, words):
    masked(source, -1e4)
    np.savez("data.npz", **arrays)
    status, out, err = call("--data=data.npz", *options)
    assert (status, out) == (1, "") and words in err and err.count("\n") == 1 and "unexpected" not in err
    assert not list(output.parent.iterdir())


def test_labels_are_not_taken_for_inputs(call, source):
    perceptron(source)
    np.savez("data.npz", images=SAMPLES, labels=SAMPLES)
    assert "none of the arrays images, labels has the input's name" in call("--data=data.npz")[2]


def test_an_existing_file_is_not_replaced(call, source, output):
    output.write_bytes(perceptron(source).read_bytes())
    assert "exists; name a new file" in call("--data=data.npz")[2] and output.read_bytes() == source.read_bytes()


def test_a_scoped_token_is_told_the_way_out(call, source, output, start_daemon, tmp_path_factory, monkeypatch):
    tokens = tmp_path_factory.mktemp("tokens") / "tokens"
    tokens.write_text("secret sessions=team-*\n")
    options = ["--data=data.npz", f"--url={start_daemon('--token-file', str(tokens)).url}", "--session=team-kept"]
    monkeypatch.setenv("QUANTD_TOKEN", "secret")
    perceptron(source)
    np.savez("data.npz", x=SAMPLES)
    status, _, err = call(*options)
    assert status == 1 and "set QUANTD_SESSION_PREFIX=team-" in err
    monkeypatch.setenv("QUANTD_SESSION_PREFIX", "team-")
    assert call(*options)[0] == 0 and output.exists()
