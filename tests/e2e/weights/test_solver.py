"""method=gptq, and the output's error under any method."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import gaussian, read_checkpoint
from support.moments import correlated_inputs, gram, output_noise, output_sqnr_db, reference_gptq

INT4 = {"dtype": "int4", "block_size": 32}


def feed(client, session, inputs):
    client.post("/calibrate", inputs, session=session, name="x", method="moments").ok()
    return gram(inputs)


def put(client, session, weights, name="w", **options):
    query = {key: value for key, value in {"method": "gptq", "calibrator": "x", **options}.items() if value is not None}
    return client.put(f"/sessions/{session}/weights/{name}", weights, **query)


def restored(client, session, name="w"):
    return client.get(f"/sessions/{session}/weights/{name}", format="npy").array()


def codes(client, session, name="w"):
    return client.get(f"/sessions/{session}/weights/{name}", quantized=True, format="safetensors").ok().body


def scheme_of(bits, group, symmetric, signed):
    query = {"dtype": f"int{bits}" if bits else "float8_e4m3fn", "symmetric": symmetric, "signed_scales": signed}
    return {**query, "block_size": group} if group else query


@pytest.mark.parametrize("group", [None, 32, 128])
@pytest.mark.parametrize(
    ("bits", "symmetric", "signed"),
    [
        *((bits, True, True) for bits in range(2, 9)),
        (2, False, False),
        (4, False, False),
        (8, False, False),
        (3, True, False),
        (4, True, False),
        (None, True, False),
    ],
)
def test_it_equals_a_float64_version_and_beats_mse(quantd, session, bits, symmetric, signed, group):
    seed = (bits or 0) + (group or 0)
    moments = feed(quantd, session, correlated_inputs(700, 300, seed))
    weights = np.random.default_rng(seed).standard_t(6, (270, 300)).astype(np.float32)
    scheme = scheme_of(bits, group, symmetric, signed)
    reply = put(quantd, session, weights, **scheme).json()
    got = restored(quantd, session)
    expected = reference_gptq(weights, moments, bits, group or 300, symmetric, signed)
    assert output_noise(weights, got, moments) == pytest.approx(output_noise(weights, expected, moments), rel=0.01)
    assert reply["report"]["output_sqnr_db"] == pytest.approx(output_sqnr_db(weights, got, moments), abs=0.01)
    assert reply["report"]["mse"] == pytest.approx(np.mean((weights - got).astype("f8") ** 2), rel=1e-5)
    assert (reply["method"], reply["damping"], reply["rows"], reply["dead_inputs"]) == ("gptq", 0.1, 700, 0)

    del scheme["signed_scales"]
    put(quantd, session, weights, "rounded", **scheme, method="mse").ok()
    assert output_noise(weights, got, moments) < output_noise(weights, restored(quantd, session, "rounded"), moments)


@pytest.mark.parametrize(
    "scheme", [{}, {"dtype": "uint4", "block_size": 7}, {"axis": 1}, {"convention": "pytorch_quantization"}], ids=str
)
@pytest.mark.parametrize("method", ["max", "mse"])
def test_a_calibrator_only_adds_figures_to_rounding(quantd, session, method, scheme):
    moments, weights = feed(quantd, session, correlated_inputs(50, 600)), gaussian((300, 600))
    reply = put(quantd, session, weights, method=method, **scheme).json()
    plain = quantd.put(f"/sessions/{session}/weights/plain", weights, method=method, **scheme).json()
    assert codes(quantd, session) == codes(quantd, session, "plain")
    expected = output_sqnr_db(weights, restored(quantd, session), moments)
    assert reply["report"] == {**plain["report"], "output_sqnr_db": pytest.approx(expected, abs=0.01)}
    assert "output_sqnr_db" not in plain["report"] and "damping" not in reply


def test_the_codes_depend_on_neither_the_threads_nor_the_kernels(start_daemon):
    inputs, weights, results = correlated_inputs(300, 530), gaussian((600, 530)), set()
    for flags in (["--threads=1"], ["--threads=3"], ["--threads=2", "--kernels=scalar"]):
        daemon = start_daemon(*flags, store="memory")
        feed(daemon, "s", inputs)
        reply = put(daemon, "s", weights, **INT4).ok().body
        results.add((reply, codes(daemon, "s")))
    assert len(results) == 1


def test_a_checkpoints_matrices_share_the_calibrator(quantd, session):
    moments = feed(quantd, session, correlated_inputs(100, 64))
    model = {"q.weight": gaussian((300, 64), ml_dtypes.bfloat16, 1), "k.weight": gaussian((8, 64), np.float16, 2)}
    body = safetensors.numpy.save({**model, "q.bias": gaussian((300,))})
    reply = quantd.post(f"/sessions/{session}/weights", body, method="gptq", calibrator="x", **INT4).json()
    for name, weights in model.items():
        put(quantd, session, weights.astype("f4"), "alone", **INT4).ok()
        assert codes(quantd, session, name) == codes(quantd, session, "alone")
    both = [
        np.vstack(part)
        for part in zip(*((w.astype("f4"), restored(quantd, session, name)) for name, w in model.items()), strict=True)
    ]
    assert reply["report"]["output_sqnr_db"] == pytest.approx(output_sqnr_db(*both, moments), abs=0.01)
    assert (reply["quantized"], reply["kept"], reply["method"], reply["rows"]) == (2, 1, "gptq", 100)
    worst = [item["report"]["output_sqnr_db"] for item in reply["worst"]]
    assert len(worst) == 2 and worst == sorted(worst)


def test_new_moments_or_another_damping_are_factored_anew(quantd, session):
    first, second, weights = correlated_inputs(200, 96, 1), correlated_inputs(200, 96, 2), gaussian((40, 96))
    feed(quantd, session, first)
    put(quantd, session, weights, **INT4).ok()
    moments = gram(first) + feed(quantd, session, second)
    reply = put(quantd, session, weights, **INT4).json()
    expected = output_sqnr_db(weights, restored(quantd, session), moments)
    assert reply["report"]["output_sqnr_db"] == pytest.approx(expected, abs=0.01)
    timid = put(quantd, session, weights, **INT4, damping=100).json()
    assert timid["damping"] == 100 and timid["report"]["output_sqnr_db"] < expected - 1


@pytest.mark.parametrize("scale_dtype", ["float32", "float16", "bfloat16"])
def test_signed_scales_go_through_every_reader(quantd, session, scale_dtype):
    feed(quantd, session, correlated_inputs(100, 64))
    put(quantd, session, gaussian((16, 64)), "p.weight", **INT4, scale_dtype=scale_dtype).ok()
    values, file = restored(quantd, session, "p.weight"), codes(quantd, session, "p.weight")
    stored = read_checkpoint(file)
    assert (stored["scale"] < 0).any() and (stored["scale"] > 0).any()
    np.testing.assert_array_equal(values, stored["values"] * stored["scale"].repeat(32, 1))
    np.testing.assert_array_equal(quantd.post("/dequantize", file).array(), values)
    exported = read_checkpoint(quantd.get(f"/sessions/{session}/export", to="compressed-tensors").ok().body)
    assert exported["p.weight_scale"].dtype.name == scale_dtype
    np.testing.assert_array_equal(exported["p.weight_scale"].astype("f4"), stored["scale"])


@pytest.mark.parametrize("activations", ["float", "per_token"])
def test_linear_multiplies_with_signed_scales(quantd, session, activations):
    inputs = correlated_inputs(20, 64)
    feed(quantd, session, inputs)
    assert put(quantd, session, gaussian((16, 64))).json()["signed_scales"]
    expected = inputs @ restored(quantd, session).T
    got = quantd.post("/linear", inputs, session=session, weights="w", activations=activations).array()
    assert np.linalg.norm(got - expected) < 0.03 * np.linalg.norm(expected)


def test_a_float16_model_exports_signed_scales_without_scale_dtype(quantd, session):
    feed(quantd, session, correlated_inputs(100, 64))
    put(quantd, session, gaussian((16, 64), np.float16), "p.weight", **INT4).ok()
    exported = read_checkpoint(quantd.get(f"/sessions/{session}/export", to="compressed-tensors").ok().body)
    expected = read_checkpoint(codes(quantd, session, "p.weight"))["scale"].astype(np.float16)
    np.testing.assert_array_equal(exported["p.weight_scale"], expected)


@pytest.mark.parametrize(
    "inputs", [correlated_inputs(3, 64), correlated_inputs(500, 32).repeat(2, 1)], ids=["3 rows", "twins"]
)
def test_damping_rises_until_the_moments_factor(quantd, session, inputs):
    moments, weights = feed(quantd, session, inputs), gaussian((32, 64))
    assert 0 < put(quantd, session, weights, **INT4, damping=0).json()["damping"] <= 0.01
    rounded = put(quantd, session, weights, "rounded", **INT4, method="mse").json()
    assert output_sqnr_db(weights, restored(quantd, session), moments) > rounded["report"]["output_sqnr_db"]


def test_sound_moments_need_no_damping(quantd, session):
    feed(quantd, session, correlated_inputs(500, 64))
    assert put(quantd, session, gaussian((4, 64)), damping=0).json()["damping"] == 0


def test_an_input_that_is_always_zero_is_rounded_to_nearest(quantd, session):
    inputs, weights = correlated_inputs(200, 64), gaussian((50, 64))
    inputs[:, [5, 40]] = 0
    feed(quantd, session, inputs)
    assert put(quantd, session, weights, **INT4).json()["dead_inputs"] == 2
    stored = read_checkpoint(codes(quantd, session))
    nearest = np.clip(np.rint(weights / stored["scale"].repeat(32, 1)), -8, 7)
    np.testing.assert_array_equal(stored["values"][:, [5, 40]], nearest[:, [5, 40]])
    assert (stored["values"] != nearest).any() and nearest[:, [5, 40]].any()


@pytest.mark.parametrize("scheme", [{}, INT4], ids=str)
def test_a_large_weight_of_such_an_input_is_not_clipped_away(quantd, session, scheme):
    inputs, weights = correlated_inputs(400, 256), np.random.default_rng(0).standard_normal((32, 256), np.float32)
    inputs[:, 5], weights[:, 5] = 0, 30
    feed(quantd, session, inputs)
    put(quantd, session, weights, **scheme).ok()
    np.testing.assert_allclose(restored(quantd, session)[:, 5], 30, rtol=0.2)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dtype", ["int2", "int4", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("grouping", [{}, {"block_size": 32}], ids=str)
def test_weights_that_were_quantized_before_come_back(quantd, session, dtype, symmetric, grouping):
    scheme = {"dtype": dtype, "symmetric": symmetric or "float" in dtype, **grouping}
    feed(quantd, session, correlated_inputs(200, 160))
    quantd.put(f"/sessions/{session}/weights/first", gaussian((20, 160)), **scheme).ok()
    weights = restored(quantd, session, "first")
    put(quantd, session, weights, **scheme).ok()
    np.testing.assert_allclose(restored(quantd, session), weights, rtol=1e-5)


@pytest.mark.parametrize("rows", [None, 0, 3])
def test_moments_with_nothing_to_teach_lead_to_rounding(quantd, session, rows):
    quantd.put(f"/sessions/{session}/calibrators/x", {"method": "moments"}).ok()
    if rows is not None:
        feed(quantd, session, np.zeros((rows, 64), np.float32))
    assert quantd.get(f"/sessions/{session}/calibrators/x").json()["rows"] == (rows or 0)
    reply = put(quantd, session, gaussian((8, 64)), **INT4).json()
    assert (reply["method"], reply["rows"], reply["report"]["output_sqnr_db"]) == ("mse", rows or 0, None)
    quantd.put(f"/sessions/{session}/weights/plain", gaussian((8, 64)), method="mse", **INT4).ok()
    assert codes(quantd, session) == codes(quantd, session, "plain")


def test_rows_of_zeros_and_the_size_of_the_inputs_change_no_code(quantd, session):
    inputs = np.random.default_rng(0).integers(-4, 5, (100, 64)).astype(np.float32)
    variants = [inputs, np.vstack([inputs, 0 * inputs]), inputs * 2.0**50, inputs * 2.0**-50]
    for index, variant in enumerate(variants):
        feed(quantd, f"{session}-{index}", variant)
        put(quantd, f"{session}-{index}", gaussian((8, 64)), **INT4).ok()
    assert len({codes(quantd, f"{session}-{index}") for index in range(len(variants))}) == 1


@pytest.mark.parametrize(
    "scheme",
    [{"symmetric": False}, {"dtype": "uint4"}, {"dtype": "uint4", "symmetric": True}, {}, {"narrow_range": True}],
    ids=str,
)
@pytest.mark.parametrize(
    ("size", "scale_dtype"), [(1, "float32"), (1e-6, "float16"), (1e-30, "bfloat16"), (1e30, "float32")]
)
def test_awkward_groups_get_usable_scales(quantd, session, scheme, size, scale_dtype):
    moments = feed(quantd, session, correlated_inputs(200, 70))
    weights = np.random.default_rng(0).uniform(-2, -1, (5, 70))
    weights[1], weights[2, :32] = 0, 0
    weights[3] *= -1
    weights = (weights * size).astype(np.float32)
    put(quantd, session, weights, **{**INT4, **scheme}, scale_dtype=scale_dtype).ok()
    stored, values = read_checkpoint(codes(quantd, session)), restored(quantd, session)
    assert np.isfinite(stored["scale"]).all() and stored["scale"].all()
    lowest = 0 if scheme.get("dtype") else -8
    assert lowest <= stored["zero_point"].min() and stored["zero_point"].max() <= lowest + 15
    assert not values[1].any()
    # Every one of these schemes has 7 steps from 0 to 2. The yardstick is rounding to those, in float64.
    unit = weights.astype(np.float64) / size
    assert output_noise(unit, values.astype(np.float64) / size, moments) < output_noise(
        unit, np.rint(unit * 3.5) / 3.5, moments
    )


def with_value(value):
    weights = gaussian((4, 8))
    weights[2, 3] = value
    return weights


@pytest.mark.parametrize(
    ("weights", "options", "status", "words"),
    [
        (gaussian((4, 9)), {}, 409, ["8 inputs", "[4, 9]"]),
        (gaussian((8, 4)), {}, 409, ["transposed"]),
        (gaussian((2, 2, 8)), {}, 400, ["matrices"]),
        (gaussian((8,)), {"method": "max"}, 400, ["matrices"]),
        (with_value(np.nan), {}, 422, ["NaN", "[2, 3]"]),
        (with_value(np.inf), {"method": "mse"}, 422, ["infinity", "[2, 3]"]),
        (with_value(1e9), {"scale_dtype": "float16"}, 422, ["scale_dtype=float32"]),
        (gaussian((4, 8)), {"calibrator": "absent"}, 404, ["absent"]),
        (gaussian((4, 8)), {"calibrator": "plain"}, 409, ["method=max", "method=moments"]),
        (gaussian((4, 8)), {"calibrator": None}, 400, ["calibrator", "missing"]),
        (gaussian((4, 8)), {"dtype": "int12"}, 400, ["8 bits"]),
        (gaussian((4, 8)), {"axis": 1}, 400, ["axis=0"]),
        (gaussian((4, 8)), {"axis": 0, "block_size": 2}, 400, ["block_size alone"]),
        (gaussian((4, 8)), {"unsigned": True}, 400, ["signed"]),
        (gaussian((4, 8)), {"symmetric": False, "signed_scales": True}, 400, ["signed_scales", "symmetric"]),
        (gaussian((4, 8)), {"damping": -1}, 400, ["damping", "0 to 1000"]),
        (gaussian((4, 8)), {"method": "max", "damping": 0.1}, 400, ["only by method=gptq"]),
    ],
)
def test_refusals(quantd, session, weights, options, status, words):
    feed(quantd, session, correlated_inputs(20, 8))
    quantd.post("/calibrate", [1], session=session, name="plain").ok()
    put(quantd, session, weights, **options).refused(status, *words)
    assert quantd.get(f"/sessions/{session}").json()["weight_count"] == 0


def test_a_retry_gets_its_first_reply_after_the_moments_are_gone(start_daemon, store):
    daemon, key = start_daemon(store=store), {"Idempotency-Key": "k"}
    feed(daemon, "s", correlated_inputs(20, 8))
    first = put(daemon, "s", gaussian((4, 8)), headers=key).ok()
    daemon.delete("/sessions/s/calibrators/x").ok()
    retry = put(daemon, "s", gaussian((4, 8)), headers=key).ok()
    assert (retry.body, retry.headers["Idempotent-Replayed"]) == (first.body, "true")
    daemon.kill()
    daemon.start()
    listed = daemon.get("/sessions/s/weights").json()["weights"]["w"]
    assert {**listed, "session": "s", "name": "w"} == first.json()
