import warnings

import pytest
import torch
from quantd import Client
from quantd.torch import calibrate


@pytest.fixture
def client(quantd):
    torch.manual_seed(0)
    with Client(quantd.url) as client:
        yield client


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    """A false alarm from quantd.torch fails the test."""
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "error", "these |the hooks |the quantized model |the model's output |no padding |with each row"
        )
        warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
        yield


@pytest.fixture
def calibrated(client):
    """Gives a new session that has seen one pass of a model. A mapping among the inputs holds keyword arguments."""

    def run(model, *inputs, **options):
        session = client.create_session()
        args, kwargs = (inputs[:-1], inputs[-1]) if isinstance(inputs[-1], dict) else (inputs, {})
        with calibrate(session, model, **options), torch.no_grad():
            model(*args, **kwargs)
        return session

    return run
