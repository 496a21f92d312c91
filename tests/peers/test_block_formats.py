"""NVFP4, MXFP4, MXFP8 and FP8 tiles beside compressed-tensors, Model Optimizer and torchao, bit for bit."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from support.block_libraries import BLOCK_SIZES, LIBRARIES, Job
from support.exact import Draw, assert_same

DTYPES = [*BLOCK_SIZES, "float8_e4m3fn"]
CALLS = 40  # For each of 3 libraries, 4 formats and 3 types of input.
E2M1_TIES = [0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]


def call(quantd, route, x, **query):
    reply = quantd.post(route, safetensors.torch.save({"input": x}), format="safetensors", **query)
    return reply.body, safetensors.torch.load(reply.ok().body)


def bits(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().ravel()


def draw_input(draw, job, element):
    """Blocks of very different sizes, rich in ties, zeros of both signs, and magnitudes at which a scale changes."""
    height, width = (1, BLOCK_SIZES[job.dtype]) if job.dtype in BLOCK_SIZES else job.tile
    shape = (draw.integer(1, 9), height, draw.integer(1, 5), width)
    each = (shape[0], 1, shape[2], 1)
    largest = 6 if "4" in job.dtype[-1] else 448
    if largest == 6:
        ties = draw.rng.choice(E2M1_TIES, shape)
    else:
        ties = np.minimum(draw.rng.integers(0, 32, shape) * 2.0 ** draw.rng.integers(-10, 5, shape), 448)
    blocks = np.where(draw.rng.random(each) < 0.5, ties, np.abs(draw.gaussian(shape)) * largest / 3)
    blocks[:, 0, :, 0] = draw.rng.choice([1, 1, 1, 2 / 3, 7 / 6, 4 / 7], (shape[0], shape[2])) * largest
    # In float16 the libraries' scales soon under- or overflow, as test_known_differences shows.
    low, high = (-6, 3) if element == torch.float16 else draw.one_of((-8, 2), (-24, 0), (-70, -50), (60, 100))
    if job.dtype.startswith("mx") and element != torch.float16 and draw.integer(0, 4) == 0:
        low, high = -140, -120
    blocks *= 2.0 ** draw.rng.integers(low, high, each) * draw.one_of(1, draw.rng.uniform(0.5, 1))
    if job.dtype == "nvfp4" or (job.dtype in BLOCK_SIZES and element != torch.float16):
        blocks *= np.where(np.arange(each[0] * each[2]).reshape(each) == draw.integer(1, 12), 0, 1)
    values = draw.jiggle(blocks) if blocks[blocks > 0].min() > 1e-37 else blocks.astype(np.float32)
    values *= draw.rng.choice(np.float32([-1, 1]), shape)
    return torch.from_numpy(values.reshape(shape[0] * height, -1)).to(element)


def dequantized(result, job, convention, shape):
    """The library's codes and scales multiplied out by numpy, in float32."""
    codes = bits(result.codes)
    if job.dtype.endswith("4"):
        values = np.stack([codes & 15, codes >> 4], -1).view(ml_dtypes.float4_e2m1fn)
    else:
        values = codes.view(ml_dtypes.float8_e4m3fn)
    height, width = (1, BLOCK_SIZES[job.dtype]) if job.dtype in BLOCK_SIZES else job.tile
    step = result.decoded_scale().numpy().reshape(shape[0] // height, 1, -1, 1)
    if result.global_scale is not None:
        global_scale = np.float32(result.global_scale.item())
        step = step / global_scale if convention == "compressed_tensors" else step * global_scale
    return (values.astype(np.float32).reshape(len(step), height, -1, width) * step).reshape(shape)


@pytest.mark.parametrize("element", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("convention", LIBRARIES)
def test_codes_and_scales_are_the_librarys(quantd, convention, dtype, element):
    for seed in range(CALLS):
        draw = Draw(seed)
        job = Job(dtype, draw.one_of((4, 4), (2, 16), (3, 40), (128, 128)), draw.one_of("floor", "rceil"))
        x = draw_input(draw, job, element)
        query = {"dtype": dtype, "convention": convention}
        if dtype not in BLOCK_SIZES:
            query["block_size"] = "{},{}".format(*job.tile)
        elif dtype != "nvfp4" and convention == "torchao":
            query["scaling_mode"] = job.scaling_mode
        elif dtype == "nvfp4" and draw.integer(0, 2) == 0:
            given = LIBRARIES[convention](x, job).global_scale.reshape(()) * draw.rng.uniform(0.3, 3)
            job, query["global_scale"] = job._replace(global_scale=given), given.item()
        theirs = LIBRARIES[convention](x, job)

        reply, ours = call(quantd, "/quantize", x, packed=dtype.endswith("4"), **query)
        assert_same(ours["scale"].ravel(), theirs.decoded_scale().ravel(), (seed, query))
        assert_same(bits(ours["values"]), bits(theirs.codes), (seed, query))
        if dtype == "nvfp4":
            assert ours["global_scale"].item() == theirs.global_scale.item(), (seed, query)
        output = dequantized(theirs, job, convention, x.shape)
        assert_same(call(quantd, "/fake-quantize", x, **query)[1]["output"], output, (seed, query))
        assert_same(quantd.post("/dequantize", reply, format="npy").array(), output, (seed, query))


@pytest.mark.parametrize(
    ("convention", "dtype", "element", "value", "scale"),
    [
        ("modelopt", "nvfp4", torch.float32, 0, 1),
        ("torchao", "nvfp4", torch.float32, 0, 2**-6),
        ("modelopt", "float8_e4m3fn", torch.float32, 0, 1),
        ("torchao", "float8_e4m3fn", torch.float32, 0, 1),
        ("modelopt", "float8_e4m3fn", torch.float32, 600 * 2.0**-149, 2.0**-149),
        ("compressed_tensors", "mxfp4", torch.float16, 0, 2.0**-127),
        ("compressed_tensors", "mxfp4", torch.float16, 2.0**-24, 2.0**-26),
        ("compressed_tensors", "mxfp4", torch.float16, 57344, 2.0**14),
        ("compressed_tensors", "mxfp8", torch.float16, 2.0**-20, 2.0**-28),
    ],
)
def test_known_differences(quantd, convention, dtype, element, value, scale):
    """The manual lists these. The library gives a NaN or loses the scale, and quantd gives the value back."""
    x, job = torch.full((1, 32), value, dtype=element), Job(dtype, (1, 32))
    theirs = LIBRARIES[convention](x, job)
    is_nan = np.isnan(dequantized(theirs, job, convention, x.shape)).any()
    assert is_nan or (theirs.decoded_scale() != scale).all()
    query = {"dtype": dtype, "convention": convention} | ({} if dtype in BLOCK_SIZES else {"block_size": "1,32"})
    assert (call(quantd, "/quantize", x, **query)[1]["scale"] == scale).all()
    assert call(quantd, "/fake-quantize", x, **query)[1]["output"].numpy() == pytest.approx(value, rel=0.3, abs=0)
