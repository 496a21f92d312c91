"""What else a program may do with a model while it is being calibrated."""

import copy
import io
import threading
import weakref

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


@pytest.fixture
def conversions_swap():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


SWAPS = {
    "a parameter": lambda m: torch.utils.swap_tensors(m[1].weight, nn.Parameter(torch.ones(2, 8))),
    "a tensor made from a weight": lambda m: torch.utils.swap_tensors(m.scale, m[1].weight.detach() * 2),
    "a conversion": lambda m: m.double().float(),
    "a checkpoint": lambda m: m.load_state_dict({name: x + 1 for name, x in m.state_dict().items()}),
}


@pytest.mark.parametrize("case", SWAPS)
@pytest.mark.usefixtures("conversions_swap")
def test_a_weight_may_be_swapped_and_is_still_watched(store, model, case):
    model.register_buffer("scale", torch.ones(2, 8))
    SWAPS[case](twin := copy.deepcopy(model))
    with pytest.warns(UserWarning, match=r"products with 1\.weight,"), calibrate(store, model), torch.no_grad():
        model(X)
        SWAPS[case](model)
        X @ model[1].weight.T
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_nothing_that_is_made_from_a_weight_is_kept_or_taken_for_a_later_tensor(store, model):
    with calibrate(store, model), torch.no_grad():
        for _ in range(100):
            storage = weakref.ref((model[1].weight * 2).untyped_storage())
            assert storage() is None
            X @ torch.from_numpy(X[0].numpy().T)  # The block does not see this one being made.


def test_tensors_with_no_storage_are_watched_too(store, model):
    model.register_parameter("sparse", nn.Parameter(torch.eye(8).to_sparse()))
    with pytest.warns(UserWarning, match="products with sparse,"), calibrate(store, model), torch.no_grad():
        torch.vmap(lambda x: (x + model[1].weight[0]) @ x.T)(X)
        torch.mm(model.sparse.t(), X[0].T)


@pytest.mark.parametrize("duplicate", [lambda module: module, copy.deepcopy], ids=["itself", "a copy"])
def test_a_part_with_no_selected_layer_may_be_scripted(store, model, duplicate):
    encoder, attention = model[0], model[0].layers[0].self_attn
    with torch.no_grad():
        expected = encoder(X), attention(X, X, X)
        with calibrate(store, model, select=lambda name, _: name == "1"):
            found = torch.jit.script(duplicate(encoder))(X), torch.jit.script(duplicate(attention))(X, X, X)
            model(X)
    torch.testing.assert_close(found, expected)
    assert store.calibrator("1._input_quantizer").batches == 1


@pytest.mark.parametrize("select", [None, lambda name, _: name == "1"], ids=["hooked", "left out"])
def test_the_model_may_be_exported_which_is_no_batch(store, model, select):
    attention = model[0].layers[0].self_attn
    with calibrate(store, model, select=select, weights=False), torch.no_grad():
        part, whole = torch.export.export(attention, (X, X, X)), torch.export.export(model, (X,))
        model(X)
    torch.testing.assert_close(part.module()(X, X, X), attention(X, X, X))
    torch.testing.assert_close(whole.module()(X), model(X))
    assert {each.batches for each in store.calibrators().values()} == {1}
