"""What else a program may do with a model while it is being calibrated."""

import copy
import io
import threading

import pytest
import torch
from quantd import Client
from quantd.torch import calibrate
from torch import nn

X = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def store(quantd, session):
    return Client(quantd.url).session(session)


@pytest.fixture
def model():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    return nn.Sequential(encoder, nn.Linear(8, 2)).eval()


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    ("duplicate", "select"), [(copy.deepcopy, None), (saved_and_loaded, lambda name, _: name == "1")]
)
def test_a_copy_runs_its_own_weights(store, model, duplicate, select):
    with calibrate(store, model, select=select), torch.no_grad():
        twin = duplicate(model[0] if select else model)
        for parameter in twin.parameters():
            parameter.zero_()
        assert not twin(X).any() and model(X).any()
    assert not twin(X).any()


def test_two_calibrations_may_end_in_any_order(store, model):
    before = [set(vars(module)) for module in model.modules()]
    first, second = calibrate(store, model), calibrate(store, model)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert [set(vars(module)) for module in model.modules()] == before


def test_a_calibration_may_end_in_another_thread(store, model):
    block = calibrate(store, model)
    (thread := threading.Thread(target=block.__enter__)).start()
    thread.join()
    model(X)
    block.__exit__(None, None, None)
    assert store.calibrator("1._input_quantizer").count == X.numel()


def test_a_histogram_of_a_weight_is_of_all_its_channels(store, model):
    with calibrate(store, model, weights={"method": "mse"}):
        assert store.calibrator("1._weight_quantizer").observed_amax == model[1].weight.abs().max().item()
