"""/linear on integer weights in groups, against numpy: bit for bit under per_block."""

import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import gaussian
from support.wire import metrics

F = np.float32
SCHEMES = [
    {"dtype": "int4", "block_size": 128},
    {"dtype": "int4", "block_size": 32, "symmetric": False, "axis": 1},
    {"dtype": "uint4", "block_size": 64, "symmetric": False, "axis": -1},
    {"dtype": "uint4", "block_size": 16, "symmetric": True, "convention": "pytorch"},
    {"dtype": "int4", "block_size": 150, "convention": "pytorch_quantization"},
    {"dtype": "int2", "block_size": 24, "symmetric": False},
    {"dtype": "uint2", "block_size": 1},
    {"dtype": "int3", "block_size": 13, "method": "mse"},
    {"dtype": "int5", "block_size": 7, "symmetric": False},
    {"dtype": "uint6", "block_size": 100, "scale_dtype": "float16"},
    {"dtype": "int7", "block_size": 300},
    {"dtype": "int8", "block_size": 32, "convention": "pytorch"},
    {"dtype": "int8", "block_size": 100000, "symmetric": False},
    {"dtype": "uint8", "block_size": 200, "symmetric": False},
]


def per_block_product(daemon, session, x, size):
    stored = daemon.get(f"/sessions/{session}/weights/w", quantized=True, format="safetensors").tensors()
    total = np.zeros((*x.shape[:-1], len(stored["values"])), F)
    for group, start in enumerate(range(0, x.shape[-1], size)):
        part = x[..., start : start + size]
        scale = np.abs(part).max(-1, keepdims=True) / F(127)
        scale[scale == 0] = 1
        weights = stored["values"][:, start : start + size].astype(np.int64) - stored["zero_point"][:, [group]]
        sums = np.clip(np.rint(part / scale), -127, 127).astype(np.int64) @ weights.T
        total += sums.astype(F) * (scale * stored["scale"][:, group])
    return total


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: f"{scheme['dtype']}-{scheme['block_size']}")
def test_per_block_is_exact_and_float_is_close(quantd, session, scheme):
    quantd.put(f"/sessions/{session}/weights/w", gaussian((531, 301)) + 1, **scheme).ok()
    x, bias = gaussian((3, 5, 301), seed=1) + F(0.5), gaussian((531,), seed=2)
    x[1, 3] = x[2, 0, :128] = 0
    x[0, 1] *= F(1e-42)  # Its scales are so coarse that a code would reach -128.
    body = safetensors.numpy.save({"input": x, "bias": bias})

    def product(mode):
        return quantd.post("/linear", body, session=session, weights="w", activations=mode).array()

    expected = per_block_product(quantd, session, x, scheme["block_size"]) + bias
    np.testing.assert_array_equal(product("per_block"), expected, strict=True)
    weights = quantd.get(f"/sessions/{session}/weights/w", format="npy").array()
    np.testing.assert_allclose(product("float"), x.astype(np.float64) @ weights.T + bias, atol=3e-4)


def test_the_float_product_uses_the_very_weights_that_are_read_back(quantd, session):
    path = f"/sessions/{session}/weights/w"
    quantd.put(path, gaussian((70, 150)), dtype="int4", block_size=20, symmetric=False).ok()
    output = quantd.post("/linear", np.eye(150, dtype=F), session=session, weights="w").array()
    np.testing.assert_array_equal(output, quantd.get(path, format="npy").array().T)


def test_the_negative_scales_that_the_solver_chooses(quantd, session):
    path, x = f"/sessions/{session}/weights/w", gaussian((200, 100), seed=1)
    quantd.post("/calibrate", x, session=session, name="c", method="moments").ok()
    quantd.put(path, gaussian((67, 100)), dtype="int4", block_size=32, method="gptq", calibrator="c").ok()
    assert (quantd.get(path, quantized=True, format="safetensors").tensors()["scale"] < 0).any()

    def product(mode):
        return quantd.post("/linear", x, session=session, weights="w", activations=mode).array()

    np.testing.assert_array_equal(product("per_block"), per_block_product(quantd, session, x, 32))
    np.testing.assert_allclose(product("float"), x.astype(float) @ quantd.get(path, format="npy").array().T, atol=1e-4)


def test_the_longest_groups_in_rows_longer_than_a_slab(quantd, session):
    weights = np.stack([np.full(140000, -128, F), gaussian((140000,))])
    quantd.put(f"/sessions/{session}/weights/w", weights, block_size=65536, symmetric=False).ok()
    x = np.ones(140000, F)
    output = quantd.post("/linear", x, session=session, weights="w", activations="per_block").array()
    np.testing.assert_array_equal(output, per_block_product(quantd, session, x, 65536))
    np.testing.assert_allclose(output[0], -128 * 140000, rtol=1e-6)


@pytest.mark.parametrize(
    ("flags", "modes"),
    [
        (("--weight-cache=0", "--threads=3"), ("per_block", "float")),
        (("--kernels=scalar", "--threads=1"), ("per_block",)),
    ],
)
def test_neither_the_cache_nor_threads_nor_kernels_change_a_bit(quantd, session, start_daemon, flags, modes):
    other, x = start_daemon(*flags), gaussian((2, 2003), seed=1)
    for daemon in (quantd, other):
        daemon.put(f"/sessions/{session}/weights/w", gaussian((2300, 2003)), block_size=96, symmetric=False).ok()
    for mode in modes:
        call = {"session": session, "weights": "w", "activations": mode}
        assert other.post("/linear", x, **call).ok().body == quantd.post("/linear", x, **call).ok().body


def test_a_product_in_several_steps_has_the_rows_of_its_parts(start_daemon):
    daemon = start_daemon("--threads=1", store="memory")
    daemon.put("/sessions/s/weights/w", gaussian((2048, 2048), np.float16), dtype="int4", block_size=128).ok()
    x = gaussian((270, 2048))
    chosen = [0, 131, 132, 263, 264, 269]

    def product(rows, mode):
        return daemon.post("/linear", rows, session="s", weights="w", activations=mode).array()

    assert np.array_equal(product(x, "per_block")[chosen], [product(x[row], "per_block") for row in chosen])
    np.testing.assert_allclose(product(x, "float")[chosen], [product(x[row], "float") for row in chosen], atol=1e-3)


@pytest.mark.parametrize(("size", "mode"), [(128, "float"), (9, "float"), (1, "per_block")])
def test_few_outputs_need_no_second_copy_of_a_large_input(start_daemon, size, mode):
    daemon = start_daemon("--max-memory=96M", "--max-body=48M", "--threads=2", store="memory")
    daemon.put("/sessions/s/weights/w", np.full((2, 1024), 7, F), dtype="int4", block_size=size).ok()
    x = np.arange(11000, dtype=F)[:, None].repeat(1024, 1)  # 43 MiB.
    output = daemon.post("/linear", x, session="s", weights="w", activations=mode).array()
    np.testing.assert_allclose(output, 7 * 1024 * x[:, :2], rtol=1e-4)


def test_the_cache_counts_the_packed_weight_once(start_daemon):
    daemon = start_daemon(store="memory")
    stored = daemon.put("/sessions/s/weights/w", gaussian((1024, 1024)), dtype="int4", block_size=128).json()
    call = {"session": "s", "weights": "w", "input": [1] * 1024, "activations": "per_block"}
    assert [daemon.post("/linear", call).json()["activations"] for _ in range(3)] == ["per_block"] * 3
    seen = {name.removeprefix("quantd_weight_cache_"): value for name, value in metrics(daemon).items()}
    assert (seen["misses_total"], seen["hits_total"]) == (1, 2)
    assert stored["stored_bytes"] < seen["size_bytes"] < 1.2 * stored["stored_bytes"]


@pytest.mark.parametrize(
    "scheme",
    [
        {},
        {"dtype": "int4"},
        {"dtype": "int4", "block_size": 2, "axis": 0},
        {"dtype": "int9", "block_size": 32},
        {"dtype": "float8_e4m3fn", "block_size": 32},
        {"dtype": "mxfp4"},
        {"block_size": 65537},
    ],
)
def test_per_block_refuses_other_weights_and_its_advice_works(quantd, session, scheme):
    path, weights = f"/sessions/{session}/weights/w", gaussian((2, 65568))
    call = {"session": session, "weights": "w"}
    quantd.put(path, weights, **scheme).ok()
    quantd.post("/linear", weights, **call, activations="per_block").refused(400, "activations", "'w'", "block_size")
    quantd.post("/linear", weights, **call).ok()
    quantd.put(path, weights, dtype="int4", block_size=65536).ok()
    quantd.post("/linear", weights, **call, activations="per_block").ok()


@pytest.mark.parametrize("mode", ["per_block", "float"])
def test_no_rows_and_values_that_are_not_finite(quantd, session, mode):
    quantd.put(f"/sessions/{session}/weights/w", np.full((3, 12), 1e30, F), dtype="int4", block_size=8).ok()

    def linear(x):
        return quantd.post("/linear", x, session=session, weights="w", activations=mode)

    assert linear(np.zeros((0, 12), F)).array().shape == (0, 3)
    linear(np.full(12, np.nan, F)).refused(422, "input")
    linear(np.full(12, 1e30, F)).refused(422, "output")
