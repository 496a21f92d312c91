"""A network trained through quantd ends with the very weights that PyTorch's own fake quantization gives."""

import pytest
import torch
from support.exact import ask, assert_same
from torch import nn
from torch.ao import quantization as ao

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
STEPS = 60


class ThroughQuantd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, quantd, calibrator, settings):
        ctx.call = quantd, {"input": x.detach().numpy(), **calibrator}
        return torch.tensor(ask(quantd, "/fake-quantize", observe=True, **ctx.call[1], **settings)["output"])

    @staticmethod
    def backward(ctx, gradients):
        quantd, arguments = ctx.call
        reply = ask(quantd, "/fake-quantize/gradient", gradients=gradients.numpy(), **arguments)
        return torch.tensor(reply["input_gradient"]), None, None, None


def train(round_weights, round_activations):
    """Each argument has a function for each layer. Gives the weights, and the loss of each step."""
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.Linear(8, 24), nn.Linear(24, 3)])
    truth = torch.randn(8, 3)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        x = torch.randn(64, 8)
        labels = (x @ truth).argmax(1)
        for i, layer in enumerate(layers):
            x = nn.functional.linear(
                round_activations[i](x.relu() if i else x), round_weights[i](layer.weight), layer.bias
            )
        loss = nn.functional.cross_entropy(x, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return nn.utils.parameters_to_vector(layers.parameters()).detach(), losses


def test_four_bit_training_ends_with_pytorchs_weights(quantd, session):
    def ours(name, **scheme):
        settings = {"convention": "pytorch", "method": "moving_average", **scheme}
        return lambda x: ThroughQuantd.apply(x, quantd, {"session": session, "name": name}, settings)

    per_channel = {"dtype": torch.qint8, "qscheme": torch.per_channel_symmetric, "ch_axis": 0}
    want, losses = train(
        [ao.FakeQuantize(ao.MovingAveragePerChannelMinMaxObserver, -8, 7, **per_channel) for _ in range(2)],
        [ao.FakeQuantize(ao.MovingAverageMinMaxObserver, 0, 15) for _ in range(2)],
    )
    got, our_losses = train(
        [ours(f"weight{i}", dtype="int4", axis=0) for i in range(2)],
        [ours(f"activation{i}", dtype="uint4") for i in range(2)],
    )
    assert_same(got, want)
    assert our_losses == losses

    # The network did learn, and the rounding did matter.
    assert losses[-1] < losses[0] / 2
    unrounded, _ = train([nn.Identity()] * 2, [nn.Identity()] * 2)
    assert (unrounded - want).abs().max() > 0.05
