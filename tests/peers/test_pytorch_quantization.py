"""convention=pytorch_quantization and the max calibrator against nvidia-modelopt, pytorch-quantization's successor."""

import numpy as np
import pytest
import torch
from modelopt.torch.quantization.calib import MaxCalibrator
from modelopt.torch.quantization.tensor_quant import fake_tensor_quant
from support.exact import Draw, along, ask, assert_same, send


def draw_axes(draw, shape):
    """None, or some of the dimensions, but never all: modelopt would take that for no axis."""
    count = draw.integer(0, len(shape) - 1)
    return sorted(int(axis) for axis in draw.rng.choice(len(shape), count, replace=False)) or None


@pytest.mark.parametrize("unsigned", [False, True])
def test_fake_quantize_and_its_gradient(quantd, unsigned):
    for seed in range(250):
        draw = Draw(seed)
        shape, bits, narrow = draw.shape(), draw.one_of(8, 4, draw.integer(2, 16)), draw.flag()
        axes = draw_axes(draw, shape)
        highest = 2 ** (bits - 1 + unsigned) - 1
        amax = np.asarray(draw.scales(tuple(shape[axis] for axis in axes or [])) * np.float32(min(highest, 127)))
        x = draw.near_ties(shape, along(amax, axes, shape) / highest, -highest, highest)
        x = np.abs(x) if unsigned else x
        # Some ranges are at or beside the limit below which every code is 0.
        tiny = draw.rng.choice([0, 2.0**-25, 2.0**-24, 2.0**-23], amax.shape)
        amax = np.where(draw.rng.random(amax.shape) < 0.1, tiny, amax).astype(np.float32)
        gradients = draw.gaussian(shape)

        leaf = torch.tensor(x, requires_grad=True)
        y = fake_tensor_quant(leaf, torch.tensor(along(amax, axes, shape)), None, bits, unsigned, narrow)
        y.backward(torch.tensor(gradients))
        arguments = {"input": x, "amax": amax, "axis": axes, "convention": "pytorch_quantization"}
        arguments |= {"num_bits": bits, "unsigned": unsigned, "narrow_range": narrow}
        assert_same(ask(quantd, "/fake-quantize", **arguments)["output"], y.detach(), seed)
        got = ask(quantd, "/fake-quantize/gradient", gradients=gradients, **arguments)
        assert_same(got["input_gradient"], leaf.grad, seed)


def test_max_calibrator(quantd, session):
    for seed in range(60):
        draw = Draw(seed)
        shape = draw.shape()
        axes = draw_axes(draw, shape)
        calibrator = MaxCalibrator(axis=axes and tuple(axes), track_amax=True)
        call = {"session": session, "name": f"n{seed}"}
        for _ in range(3):
            x = draw.data(shape, 255)
            calibrator.collect(torch.tensor(x))
            settings = {"axis": axes, "track_amax": True, "convention": "pytorch_quantization"}
            send(quantd, "/calibrate", {"input": x, **call, **settings}).ok()

        # modelopt keeps dimensions of length 1 where quantd keeps only the axes, so compare them flat.
        state = quantd.get(f"/sessions/{session}/calibrators/n{seed}").json()
        amax = calibrator.compute_amax()
        assert_same(np.float32(state["amax"]).ravel(), amax.ravel(), seed)
        assert_same(np.float32(state["amaxs"]).ravel(), np.ravel(calibrator.amaxs), seed)
        want = fake_tensor_quant(torch.tensor(x), amax, None, 8, False, True)
        assert_same(ask(quantd, "/fake-quantize", input=x, **call)["output"], want, seed)
