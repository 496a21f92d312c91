"""The /oneflow routes against OneFlow itself: the conformance cases, which came from its source, and seeded calls."""

import json

import numpy as np
import oneflow as flow
import pytest
from support.daemon import ROOT
from support.exact import Draw, along, ask, assert_same, send

CASES = [json.loads(line) for line in (ROOT / "tests/conformance/oneflow.jsonl").read_text().splitlines()]
ANSWERED = [case for case in CASES if "status" not in case]
ROUNDING = {"quantization": flow.nn.Quantization, "fake_quantization": flow.nn.FakeQuantization}
AVERAGE = "moving_average_min_max_observer"
SCHEMES = [("google", "symmetric"), ("google", "affine"), ("cambricon", "symmetric"), ("cambricon", "affine")]


def tensor(values, dtype=np.float32):
    return flow.tensor(np.atleast_1d(np.asarray(values, dtype)))


def real(function, input, **settings):
    """What OneFlow gives for the arguments of a route, under the names of its reply."""
    x = flow.tensor(np.asarray(input, np.float32))
    if function in ROUNDING:
        scales = tensor(settings.pop("scale")), tensor(settings.pop("zero_point"))
        return {"output": ROUNDING[function](**settings)(x, *scales).numpy()}
    if function == "min_max_observer":
        scale, zero_point = flow.nn.MinMaxObserver(**settings)(x)
        return {"scale": scale.numpy(), "zero_point": zero_point.numpy()}
    state = {name: tensor(settings.pop(name, 0)) for name in ("moving_max", "moving_min")}
    step, training = tensor(settings.pop("current_train_step"), np.int64), settings.pop("training", True)
    module = flow.nn.MovingAverageMinMaxObserver(**settings).train(training)
    module.moving_max, module.moving_min = state.values()
    scale, zero_point = module(x, step)
    return {name: value.numpy() for name, value in {"scale": scale, "zero_point": zero_point, **state}.items()}


def compare(quantd, function, arguments, seed):
    """Gives OneFlow's answer, or None if it is not finite, which quantd must refuse."""
    wanted = real(function, **arguments)
    if not all(np.isfinite(value).all() for value in wanted.values()):
        send(quantd, f"/oneflow/{function}", arguments).refused(422, "input")
        return None
    got = ask(quantd, f"/oneflow/{function}", **arguments)
    assert got.keys() == wanted.keys()
    for name, want in wanted.items():
        assert_same(got[name], want, (seed, name))
    return wanted


def draw_settings(draw, formula, scheme):
    bits = draw.one_of(8, draw.integer(2, 8))
    return {"quantization_formula": formula, "quantization_scheme": scheme, "quantization_bit": bits}, 2**bits - 1


@pytest.mark.parametrize("case", ANSWERED, ids=lambda case: case["id"])
def test_oneflow_gives_what_the_conformance_case_expects(case):
    for step in case.get("steps", [case]):
        request = step["request"]
        if isinstance(request["input"], dict):
            request = request | {"input": np.reshape(request["input"]["data"], request["input"]["shape"])}
        got = real(step["route"].removeprefix("/oneflow/"), **request)
        for name, want in step["expect"].items():
            assert_same(got[name], np.asarray(want, np.float32), name)


@pytest.mark.parametrize(("formula", "scheme"), SCHEMES)
@pytest.mark.parametrize("function", ROUNDING)
def test_rounding(quantd, function, formula, scheme):
    for seed in range(150):
        draw = Draw(seed)
        shape = draw.shape()
        settings, steps = draw_settings(draw, formula, scheme)
        axis = draw.one_of(None, 0)
        groups = (1 if axis is None else shape[0],)
        # Some zero points are halves, and some lie outside a byte.
        zero_point = np.float32(draw.rng.integers(0, steps + 1, groups) + draw.one_of(0, 0, 0, 0.5, -256.5, 512))
        scale = draw.scales(groups)
        step, low = along(scale, axis, shape), -(steps + 1) / 2
        if formula == "cambricon":
            scale = np.float32(draw.rng.integers(-24, 12, groups) / 2)
            step = 2.0 ** np.trunc(scale[0])
        elif scheme == "affine":
            low = -np.floor(along(zero_point, axis, shape) % 256)
        x = draw.near_ties(shape, step, low, low + steps)
        assert compare(quantd, function, {"input": x, "scale": scale, "zero_point": zero_point, **settings}, seed)


def draw_batch(draw, shape, formula, steps):
    x = draw.data(shape, steps)
    if formula == "cambricon" and x.any() and draw.flag():
        # The greatest magnitude is at or just beside a power of two.
        return draw.jiggle(x / np.abs(x).max() * 2.0 ** draw.integer(-20, 20))
    return x


@pytest.mark.parametrize(("formula", "scheme"), SCHEMES)
def test_min_max_observer(quantd, formula, scheme):
    answered = 0
    for seed in range(150):
        draw = Draw(seed)
        settings, steps = draw_settings(draw, formula, scheme)
        x = draw_batch(draw, draw.shape(), formula, steps)
        arguments = {"input": x, "per_layer_quantization": formula == "cambricon" or draw.flag(), **settings}
        answered += compare(quantd, "min_max_observer", arguments, seed) is not None
    assert answered > 100


@pytest.mark.parametrize(("formula", "scheme"), SCHEMES)
def test_moving_average_observer(quantd, formula, scheme):
    answered = 0
    for seed in range(30):
        draw = Draw(seed)
        settings, steps = draw_settings(draw, formula, scheme)
        settings["momentum"] = draw.one_of(0.95, 0.0, 1.0, float(draw.rng.random()))
        settings["stop_update_after_iters"] = draw.one_of(1, 3, 100)
        for step in range(5):
            call = {"current_train_step": step, "training": step == 0 or draw.integer(0, 4) > 0}
            x = draw_batch(draw, draw.shape(), formula, steps)
            if answer := compare(quantd, AVERAGE, {"input": x, **call, **settings}, (seed, step)):
                settings |= {name: answer[name] for name in ("moving_max", "moving_min")}
                answered += 1
    assert answered > 100


@pytest.mark.parametrize(
    ("function", "arguments", "field"),
    [
        ("quantization", {"scale": 1, "zero_point": 0, "quantization_bit": 1}, "quantization_bit"),
        ("quantization", {"scale": 1, "zero_point": 0, "quantization_scheme": "other"}, "quantization_scheme"),
        (AVERAGE, {"current_train_step": 0, "stop_update_after_iters": 0}, "stop_update_after_iters"),
    ],
)
def test_settings_that_eager_oneflow_leaves_unchecked_are_refused(quantd, function, arguments, field):
    assert all(np.isfinite(value).all() for value in real(function, [1, 2], **arguments).values())
    quantd.post(f"/oneflow/{function}", {"input": [1, 2], **arguments}).refused(400, field)
