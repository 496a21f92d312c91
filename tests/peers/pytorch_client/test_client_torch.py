"""The client with torch: tensors, hooks, and MaxCalibrator beside NVIDIA's, as Model Optimizer ships it."""

import numpy as np
import pytest
import safetensors.torch
import torch
from modelopt.torch.quantization.calib import MaxCalibrator as NvidiaMaxCalibrator
from quantd import MaxCalibrator
from quantd.torch import calibrate
from torch import nn

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_any_torch_tensor_is_sent_as_it_is(client, dtype):
    leaf = torch.randn(4, 6, 8).to(dtype).requires_grad_()
    for x in leaf, leaf.permute(2, 0, 1), leaf[:, ::2] * 2, leaf[0].expand(3, 6, 8), leaf[1, 2, 3]:
        floats = x.detach().float()
        expected = torch.quantize_per_tensor(floats, 0.03, 0, torch.qint8).int_repr().numpy()
        found = client.quantize(x, scale=torch.tensor(0.03), convention="pytorch").values
        np.testing.assert_array_equal(found, expected, strict=True)

        raw, reduced = client.create_session(), client.create_session()
        raw.calibrate(x, method="mse", reduce=False)
        assert reduced.calibrate(x, method="mse")["input"].max == floats.max().item()
        assert reduced.export("state") == raw.export("state")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2), (3, 1)], ids=str)
def test_max_calibrator_equals_nvidias(quantd, monkeypatch, dtype, axis):
    monkeypatch.setenv("QUANTD_URL", quantd.url)
    torch.manual_seed(0)
    track = dtype != torch.bfloat16  # NVIDIA's keeps amaxs as numpy arrays, so not for bfloat16.
    ours, theirs = MaxCalibrator(8, axis, False, track), NvidiaMaxCalibrator(8, axis, False, track)
    for calibrator in ours, theirs:
        assert calibrator.compute_amax() is None
    for spread in 1, 3, 2:
        x = (torch.randn(1, 3, 4, 5) * spread).to(dtype).requires_grad_()
        ours.collect(x)
        theirs.collect(x)
        torch.testing.assert_close(ours.compute_amax(), theirs.compute_amax(), rtol=0, atol=0)
    assert hasattr(ours, "amaxs") == hasattr(theirs, "amaxs") == track
    if track:
        np.testing.assert_array_equal(np.stack(ours.amaxs), np.float32(theirs.amaxs), strict=True)
    ours.reset()
    assert ours.compute_amax() is None


class Net(nn.Module):
    """Overwrites a layer's input after the layer, calls a layer twice, and calls one by keyword."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.ConvTranspose2d(4, 6, 2))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(6, 6)

    def forward(self, x):
        features = self.stem(x)
        pooled = self.pool(features).flatten(1)
        features.mul_(100)
        return self.fc(input=self.fc(pooled) * 50)


def expected_amaxes(net, batches):
    inputs = {"stem.0": [], "stem.2": [], "pool": [], "fc": []}
    for x in batches:
        pooled = net.pool(net.stem(x)).flatten(1)
        inputs["stem.0"].append(x)
        inputs["stem.2"].append(net.stem[:2](x))
        inputs["pool"].append(net.stem(x))
        inputs["fc"] += [pooled, net.fc(pooled) * 50]
    fed = {f"{name}._input_quantizer": (None, tensors) for name, tensors in inputs.items()}
    for name, axis in {"stem.0": 0, "stem.2": 1, "fc": 0}.items():
        fed[f"{name}._weight_quantizer"] = (axis, [net.get_submodule(name).weight])
    amaxes = {}
    for name, (axis, tensors) in fed.items():
        calibrator = NvidiaMaxCalibrator(8, axis, False)
        for tensor in tensors:
            calibrator.collect(tensor)
        amaxes[f"{name}._amax"] = calibrator.compute_amax()
    return amaxes


@pytest.mark.parametrize("reduce", [True, False])
def test_hooks_export_what_nvidias_quantizers_load(client, session, reduce):
    net, batches, session = Net(), [torch.randn(2, 3, 8, 8) for _ in range(3)], client.session(session)
    for run in batches[:2], batches:  # A run that stopped early, and its repetition.
        with calibrate(session, net, reduce=reduce, key="run"):
            for x in run:
                net(x)
    net(batches[0] * 1000)  # The hooks are gone.

    exported = safetensors.torch.load(session.export("pytorch_quantization"))
    torch.testing.assert_close(exported, expected_amaxes(net, batches), rtol=0, atol=0)
    counts = {name: found.batches for name, found in session.calibrators().items()}
    assert (counts["pool._input_quantizer"], counts["fc._input_quantizer"], counts["fc._weight_quantizer"]) == (3, 6, 1)


def test_hooks_follow_select_and_settings_and_go_after_a_failure(client, session):
    net, x, session = Net(), torch.randn(2, 3, 8, 8), client.session(session)
    with calibrate(session, net, select=lambda name, _: name.startswith("stem."), weights=False, method="entropy"):
        net.stem(x)
    methods = {name: found.settings["method"] for name, found in session.calibrators().items()}
    assert methods == {f"stem.{n}._input_quantizer": "entropy" for n in range(3)}

    with pytest.raises(RuntimeError), calibrate(client.create_session(), net):
        net(torch.randn(2, 5, 8, 8))
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in net.modules())
