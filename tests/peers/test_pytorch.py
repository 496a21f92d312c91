"""convention=pytorch against PyTorch itself, on over 2,000 seeded calls, and the places where they part."""

import numpy as np
import pytest
import torch
from support.exact import Draw, along, ask, assert_same, send
from torch.ao import quantization as ao

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def draw_scheme(draw, bits, per_channel):
    """A shape, quantd's scheme parameters, and the lowest and highest code."""
    # PyTorch's per-channel observers and learnable gradients refuse a vector.
    shape, signed = draw.shape(least_rank=1 + per_channel), draw.flag()
    narrow = signed and draw.flag()
    scheme = {
        "convention": "pytorch",
        "dtype": f"{'int' if signed else 'uint'}{bits}",
        "narrow_range": narrow,
        "axis": draw.axis(shape) % len(shape) if per_channel else None,
    }
    low, high = (-(2 ** (bits - 1)) + narrow, 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    return shape, scheme, low, high


def draw_given(draw, bits, per_channel):
    """The arguments of a call with a given scale and zero point, and the lowest and highest code."""
    shape, scheme, low, high = draw_scheme(draw, bits, per_channel)
    axis = scheme["axis"]
    groups = (shape[axis],) if per_channel else ()
    scale = draw.scales(groups)
    zero_point = np.asarray(draw.rng.integers(low, high + 1, groups) * draw.flag(), np.int32)
    zero = along(zero_point, axis, shape)
    x = draw.near_ties(shape, along(scale, axis, shape), low - zero, high - zero)
    return {"input": x, "scale": scale, "zero_point": zero_point, **scheme}, low, high


def any_width(draw):
    return draw.one_of(8, 4, draw.integer(2, 16), draw.integer(2, 16))


def torch_fake_quantize(x, arguments, low, high):
    scale, zero_point, axis = arguments["scale"], arguments["zero_point"], arguments["axis"]
    if axis is None:
        return torch.fake_quantize_per_tensor_affine(x, float(scale), int(zero_point), low, high)
    return torch.fake_quantize_per_channel_affine(x, torch.tensor(scale), torch.tensor(zero_point), axis, low, high)


def observer_settings(scheme, low, high):
    if scheme["axis"] is None:
        settings = {"qscheme": torch.per_tensor_symmetric if scheme["symmetric"] else torch.per_tensor_affine}
    else:
        qscheme = torch.per_channel_symmetric if scheme["symmetric"] else torch.per_channel_affine
        settings = {"qscheme": qscheme, "ch_axis": scheme["axis"]}
    if low == 0 and high in (255, 65535):
        return settings | {"dtype": torch.quint8 if high == 255 else torch.uint16}
    dtype = torch.qint32 if high > 127 else torch.quint8 if low == 0 else torch.qint8
    return settings | {"dtype": dtype, "quant_min": low, "quant_max": high}


def draw_derived(draw, per_channel):
    shape, scheme, low, high = draw_scheme(draw, any_width(draw), per_channel)
    # PyTorch has no unsigned type of 9 to 15 bits to be symmetric in.
    scheme["symmetric"] = draw.flag() and not (low == 0 and 255 < high < 65535)
    return shape, scheme, low, high


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantize_and_dequantize(quantd, per_channel):
    for seed in range(200):
        arguments, low, _ = draw_given(Draw(seed), 8, per_channel)
        arguments["narrow_range"] = False
        x, dtype = torch.tensor(arguments["input"]), torch.qint8 if low else torch.quint8
        scale, zero_point = torch.tensor(arguments["scale"]), torch.tensor(arguments["zero_point"])
        if per_channel:
            want = torch.quantize_per_channel(x, scale, zero_point, arguments["axis"], dtype)
        else:
            want = torch.quantize_per_tensor(x, float(scale), int(zero_point), dtype)
        codes = ask(quantd, "/quantize", **arguments)["values"]
        assert_same(codes, want.int_repr(), seed)
        del arguments["input"]
        assert_same(ask(quantd, "/dequantize", values=codes, **arguments)["output"], want.dequantize(), seed)


@pytest.mark.parametrize("per_channel", [False, True])
def test_fake_quantize_and_its_gradient(quantd, per_channel):
    for seed in range(250):
        draw = Draw(seed)
        arguments, low, high = draw_given(draw, any_width(draw), per_channel)
        gradients = draw.gaussian(arguments["input"].shape)
        x = torch.tensor(arguments["input"], requires_grad=True)
        y = torch_fake_quantize(x, arguments, low, high)
        y.backward(torch.tensor(gradients))
        assert_same(ask(quantd, "/fake-quantize", **arguments)["output"], y.detach(), seed)
        got = ask(quantd, "/fake-quantize/gradient", gradients=gradients, **arguments)
        assert_same(got["input_gradient"], x.grad, seed)


@pytest.mark.parametrize("per_channel", [False, True])
def test_observers(quantd, per_channel):
    for seed in range(250):
        draw = Draw(seed)
        shape, scheme, low, high = draw_derived(draw, per_channel)
        x = draw.data(shape, high - low) * np.float32(draw.one_of(*[1] * 10, 1e-6, 0))
        kind = ao.PerChannelMinMaxObserver if per_channel else ao.MinMaxObserver
        observer = kind(**observer_settings(scheme, low, high))
        observer(torch.tensor(x))
        scale, zero_point = (tensor.numpy() for tensor in observer.calculate_qparams())

        got = ask(quantd, "/quantize", input=x, **scheme)
        assert_same(got["scale"].ravel(), scale, (seed, scheme))
        assert_same(got["zero_point"].ravel(), zero_point, (seed, scheme))
        derived = {"scale": got["scale"], "zero_point": got["zero_point"].astype(np.int32), "axis": scheme["axis"]}
        want = torch_fake_quantize(torch.tensor(x), derived, low, high)
        assert_same(ask(quantd, "/fake-quantize", input=x, **scheme)["output"], want, (seed, scheme))


def learnable_gradients(arguments, gradients, low, high):
    x, scale, zero_point = (
        torch.tensor(np.atleast_1d(arguments[name]), dtype=torch.float32, requires_grad=True)
        for name in ("input", "scale", "zero_point")
    )
    if arguments["axis"] is None:
        y = torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero_point, low, high, 1.0)
    else:
        y = torch._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, arguments["axis"], low, high, 1.0)
    y.backward(torch.tensor(gradients))
    return x.grad.numpy(), scale.grad.numpy(), zero_point.grad.numpy()


@pytest.mark.parametrize("per_channel", [False, True])
def test_learnable_gradients(quantd, per_channel):
    for seed in range(150):
        draw = Draw(seed)
        arguments, low, high = draw_given(draw, draw.integer(2, 8), per_channel)
        x, axis = arguments["input"], arguments["axis"]
        # Keep clear of the two known differences: a negative zero point per tensor, and the fused multiply-add.
        if not per_channel:
            arguments["zero_point"] = np.asarray(np.maximum(arguments["zero_point"], 0))
        inverse = np.float32(1) / along(arguments["scale"], axis, x.shape)
        zero = along(arguments["zero_point"], axis, x.shape).astype(np.float32)
        fused = (x.astype(np.float64) * inverse + zero).astype(np.float32)
        x[np.rint(fused) != np.rint(x * inverse + zero)] = 0

        gradients = draw.gaussian(x.shape)
        by_input, by_scale, by_zero_point = learnable_gradients(arguments, gradients, low, high)
        got = ask(quantd, "/fake-quantize/gradient", gradients=gradients, learnable=True, **arguments)
        assert_same(got["input_gradient"], by_input, seed)
        # PyTorch adds in float32, so its error grows with the terms' magnitudes.
        weight = np.abs(gradients).sum(tuple(i for i in range(x.ndim) if i != axis)) * 2.0**-22
        assert np.all(np.abs(got["scale_gradient"] - by_scale) <= weight * (high - low)), seed
        assert np.all(np.abs(got["zero_point_gradient"] - by_zero_point) <= weight * arguments["scale"]), seed


@pytest.mark.parametrize("per_channel", [False, True])
def test_moving_average_while_training(quantd, session, per_channel):
    for seed in range(40):
        draw = Draw(seed)
        shape, scheme, low, high = draw_derived(draw, per_channel)
        constant = draw.one_of(0.01, 0.1, 1.0, float(draw.rng.random()))
        kind = ao.MovingAveragePerChannelMinMaxObserver if per_channel else ao.MovingAverageMinMaxObserver
        observer = kind(averaging_constant=constant, **observer_settings(scheme, low, high))
        call = {"session": session, "name": f"n{seed}", "method": "moving_average", "averaging_constant": constant}
        for batch in range(5):
            x = draw.data(shape, high - low)
            observer(torch.tensor(x))
            scale, zero_point = observer.calculate_qparams()
            if batch % 2:
                send(quantd, "/calibrate", {"input": x, **call, **scheme}).ok()
            else:
                derived = {"scale": scale.numpy(), "zero_point": zero_point.int().numpy(), "axis": scheme["axis"]}
                if not per_channel:
                    derived |= {"scale": scale.item(), "zero_point": zero_point.item()}
                got = ask(quantd, "/fake-quantize", input=x, observe=True, **call, **scheme)
                assert_same(got["output"], torch_fake_quantize(torch.tensor(x), derived, low, high), (seed, batch))

        state = quantd.get(f"/sessions/{session}/calibrators/n{seed}").json()
        wanted = {"min": observer.min_val, "max": observer.max_val, "scale": scale, "zero_point": zero_point}
        for name, want in wanted.items():
            assert_same(np.float32(state[name]).ravel(), want.ravel(), (seed, name))


# The differences that docs/conventions.md lists. Each test shows both sides.

INT8 = {"convention": "pytorch", "dtype": "int8"}


def test_huge_values_saturate_where_pytorch_wraps(quantd):
    one, zero = torch.tensor([1.0]), torch.tensor([0], dtype=torch.int32)
    assert torch.fake_quantize_per_channel_affine(torch.tensor([1e30]), one, zero, 0, -128, 127) == -128
    assert ask(quantd, "/fake-quantize", input=np.float32([1e30]), scale=one.numpy(), axis=0, **INT8)["output"] == 127

    assert torch.quantize_per_tensor(torch.tensor([-1e10]), 1.0, -3, torch.qint8).int_repr() == 127
    assert ask(quantd, "/quantize", input=np.float32([-1e10]), scale=1, zero_point=-3, **INT8)["values"] == -128


def test_a_negative_learnable_zero_point_is_not_raised_by_one(quantd):
    arguments = {"input": np.float32([130]), "scale": 1, "zero_point": -3, "axis": None}  # The highest code.
    gradients = np.float32([1])
    assert learnable_gradients(arguments, gradients, -128, 127)[0] == 0
    got = ask(quantd, "/fake-quantize/gradient", gradients=gradients, learnable=True, **arguments, **INT8)
    assert got["input_gradient"] == 1


def test_a_learnable_gradient_does_not_fuse_the_multiply_add(quantd):
    # The product is a little below -100.5, and rounds to it.
    arguments = {"input": np.float32([-10.05]), "scale": 0.1, "zero_point": 100, "axis": None}
    gradients = np.float32([1])
    assert learnable_gradients(arguments, gradients, 0, 255)[0] == 0
    arguments |= {"convention": "pytorch", "dtype": "uint8", "learnable": True}
    assert ask(quantd, "/fake-quantize/gradient", gradients=gradients, **arguments)["input_gradient"] == 1
