"""/linear against numpy: bit for bit where the product is in integers."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import gaussian
from support.daemon import npy
from support.wire import log_line, metrics, read_reply, reset_once_at_work, send_head, wait_for

F = np.float32


def centred_activations(x, mode):
    """Codes less their zero point, and their scale."""
    if mode == "per_token":
        scale = np.abs(x).max(-1, keepdims=True) / F(127)
        scale[scale == 0] = 1
        return np.rint(x / scale).astype(np.int64), scale
    low, high = min(x.min(), F(0)), max(x.max(), F(0))
    scale = (high - low) / F(255)
    zero = np.rint(-low / scale)
    return (np.clip(np.rint(x / scale) + zero, 0, 255) - zero).astype(np.int64), scale


def integer_product(daemon, session, x, mode):
    stored = daemon.get(f"/sessions/{session}/weights/w", quantized=True, format="safetensors").tensors()
    weights = stored["values"].astype(np.int64) - stored["zero_point"].reshape(-1, 1)
    codes, scale = centred_activations(x, mode)
    return (codes @ weights.T).astype(F) * (scale * stored["scale"])


@pytest.mark.parametrize("mode", ["dynamic", "per_token"])
@pytest.mark.parametrize(
    "scheme", [{}, {"symmetric": False}, {"axis": "[]", "symmetric": False}, {"convention": "pytorch"}]
)
def test_the_integer_product_is_exact(quantd, session, mode, scheme):
    quantd.put(f"/sessions/{session}/weights/w", gaussian((531, 301)) + 1, **scheme).ok()
    x, bias = gaussian((2, 15, 301), seed=1) + F(0.5), gaussian((531,), seed=2)
    x[1, 3] = 0
    body = safetensors.numpy.save({"input": x, "bias": bias})
    output = quantd.post("/linear", body, session=session, weights="w", activations=mode).array()
    np.testing.assert_array_equal(output, integer_product(quantd, session, x, mode) + bias, strict=True)


def test_sums_past_32_bits(quantd, session):
    quantd.put(f"/sessions/{session}/weights/w", np.full((3, 140000), -128, F), symmetric=False).ok()
    output = quantd.post("/linear", np.full(140000, 255, F), session=session, weights="w").array()
    np.testing.assert_allclose(output, [-128 * 255 * 140000] * 3, rtol=1e-6)


@pytest.mark.parametrize("rows", [1, 5, 300])
@pytest.mark.parametrize(
    ("scheme", "mode"),
    [
        ({}, "float"),
        ({"axis": 1}, "dynamic"),
        ({"dtype": "int4", "block_size": 32}, "dynamic"),
        ({"dtype": "float8_e4m3fn"}, "per_token"),
    ],
)
def test_everything_else_is_a_float_product(quantd, session, rows, scheme, mode):
    quantd.put(f"/sessions/{session}/weights/w", gaussian((4100, 270)), **scheme).ok()
    weights = quantd.get(f"/sessions/{session}/weights/w", format="npy").array()
    x = gaussian((rows, 270), seed=1)
    output = quantd.post("/linear", x, session=session, weights="w", activations=mode).array()
    np.testing.assert_allclose(output, x.astype(np.float64) @ weights.T, atol=2e-4)


def test_json_says_which_product_ran_and_a_kept_matrix_works(quantd, session):
    matrix = [[1, 0], [0, 127]]
    quantd.post(f"/sessions/{session}/weights", {"tensors": {"w": matrix, "lm_head": matrix}}).ok()
    call = {"session": session, "input": [0, 255], "bias": [1, 2]}
    assert quantd.post("/linear", {**call, "weights": "w"}).json() == {"output": [1, 32387], "activations": "dynamic"}
    assert quantd.post("/linear", {**call, "weights": "lm_head"}).json() == {
        "output": [1, 32387],
        "activations": "float",
    }
    assert quantd.post("/linear", np.zeros((0, 2), F), session=session, weights="w").array().shape == (0, 2)


@pytest.mark.parametrize(
    "flags", [("--weight-cache", "0", "--threads", "3"), ("--kernels", "scalar", "--threads", "1")]
)
def test_neither_the_cache_nor_threads_nor_kernels_change_a_bit(quantd, session, start_daemon, flags):
    other, x = start_daemon(*flags), gaussian((2, 2003), seed=1)
    for daemon in (quantd, other):
        daemon.put(f"/sessions/{session}/weights/w", gaussian((2300, 2003)), symmetric=False).ok()
    for mode in ("dynamic", "per_token", "float"):
        call = {"session": session, "weights": "w", "activations": mode}
        assert other.post("/linear", x, **call).ok().body == quantd.post("/linear", x, **call).ok().body


def test_refusals(quantd, session):
    weights = f"/sessions/{session}/weights"
    quantd.put(f"{weights}/w", np.full((3, 4), 1e30, F)).ok()
    quantd.put(f"{weights}/conv", gaussian((2, 3, 4))).ok()
    quantd.put(f"{weights}/tall", gaussian((100000, 1))).ok()

    def linear(**fields):
        return quantd.post("/linear", {"session": session, "weights": "w", "input": [[1, 2, 3, 4]], **fields})

    linear(weights="other").refused(404, "other")
    linear(session="unknown").refused(404, "unknown")
    linear(input=[[1, 2, 3, 4, 5]] * 2).refused(400, "[2, 5]", "[3, 4]")
    linear(input=1).refused(400, "[]", "[3, 4]")
    linear(bias=[1, 2]).refused(400, "bias", "[2]", "[3]")
    linear(weights="conv").refused(400, "[2, 3, 4]")
    linear(weights="tall", input=[[1]] * 10000).refused(413, "[10000, 100000]", "fewer rows")
    linear(bias=[1, 2, float("inf")]).refused(422, "bias")
    for mode in ("dynamic", "per_token", "float"):
        linear(input=[1, 2, 3, float("nan")], activations=mode).refused(422, "input")
        linear(input=[1e30] * 4, activations=mode).refused(422, "output")
    quantd.delete(f"{weights}/w").ok()
    linear().refused(404, "'w'")


@pytest.mark.concurrent
def test_each_call_sees_one_whole_version_while_a_small_cache_turns_over(start_daemon):
    daemon = start_daemon("--weight-cache", "400KiB")
    x = np.ones(400, F)

    def replace_and_multiply(worker):
        for step in range(1, 9):
            daemon.put(f"/sessions/s/weights/own{worker}", np.full((350, 400), step, F)).ok()
            daemon.put("/sessions/s/weights/shared", np.full((350, 400), step, F)).ok()
            mode = ["dynamic", "float"][worker % 2]
            own = daemon.post("/linear", x, session="s", weights=f"own{worker}", activations=mode).array()
            np.testing.assert_allclose(own, 400 * step, rtol=1e-5)
            shared = daemon.post("/linear", x, session="s", weights="shared", activations=mode).array()
            np.testing.assert_allclose(shared, 400 * round(shared[0] / 400), rtol=1e-5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(replace_and_multiply, range(4)))


def test_a_replica_never_uses_a_weight_that_another_has_replaced(start_daemon, postgres):
    database = postgres.new_database()
    writer, reader = start_daemon(store=database), start_daemon(store=database)
    for value in (1, 2):
        writer.put("/sessions/s/weights/w", np.full((2100, 2100), value, F), axis="[]").ok()
        for mode in ("dynamic", "float"):
            output = reader.post("/linear", np.ones(2100, F), session="s", weights="w", activations=mode).array()
            np.testing.assert_allclose(output, 2100 * value, rtol=1e-5)
    writer.delete("/sessions/s/weights/w").ok()
    reader.post("/linear", np.ones(2100, F), session="s", weights="w").refused(404, "'w'")


def test_a_cache_that_is_a_little_too_small_serves_most_of_a_cycle(start_daemon):
    daemon = start_daemon("--weight-cache", "1MiB", store="memory")  # With their overhead, 15 of the weights fit.
    for layer in range(16):
        daemon.put(f"/sessions/s/weights/{layer}", gaussian((4, 4))).ok()
    for call in range(160):
        daemon.post("/linear", [1, 2, 3, 4], session="s", weights=call % 16).ok()
    seen = {name.removeprefix("quantd_weight_cache_"): value for name, value in metrics(daemon).items()}
    assert seen["hits_total"] > 100 and seen["hits_total"] + seen["misses_total"] == 160
    assert seen["evictions_total"] == seen["misses_total"] - 15 and 900_000 < seen["size_bytes"] <= 1 << 20


def test_a_product_in_several_steps_has_the_rows_of_its_parts(start_daemon):
    daemon = start_daemon("--threads=1", store="memory")
    daemon.put("/sessions/s/weights/w", gaussian((2048, 2048), np.float16)).ok()
    x = gaussian((400, 2048))

    def product(rows):
        return daemon.post("/linear?session=s&weights=w&activations=per_token", rows).array()

    assert np.array_equal(product(x)[-20:], product(x[-20:]))


def begin_product(daemon, activations, shape):
    scheme = {"dtype": "int4", "block_size": 128} if activations == "per_block" else {}
    daemon.put("/sessions/s/weights/w", np.ones(shape[1:], np.float16), **scheme).ok()
    body = npy(np.ones((shape[0], shape[2]), np.float16))
    first_line = f"POST /linear?session=s&weights=w&activations={activations}"
    connection = send_head(daemon, first_line, f"Content-Length: {len(body)}", "X-Request-Id: mine")
    connection.sendall(body)
    return connection


LONG_PRODUCT = (8192, 4096, 4096)  # Rows, outputs and inputs: some hundred billion operations.


@pytest.mark.parametrize(
    ("activations", "cache"),
    [("dynamic", "1G"), ("dynamic", "0"), ("float", "1G"), ("per_block", "1G"), ("per_block", "0")],
)
def test_a_product_stops_when_its_client_goes(start_daemon, activations, cache):
    daemon = start_daemon("--threads=1", "--kernels=scalar", "--max-memory=2G", "--weight-cache", cache, store="memory")
    with begin_product(daemon, activations, LONG_PRODUCT) as connection:
        assert "hung up" in reset_once_at_work(daemon, connection)


def test_a_product_is_answered_to_a_client_that_closed_its_sending_side(start_daemon):
    daemon = start_daemon("--threads=1", "--kernels=scalar", store="memory")
    with begin_product(daemon, "dynamic", (512, 1024, 2048)) as connection:
        connection.shutdown(socket.SHUT_WR)
        read_reply(connection).ok()


def test_a_product_stops_when_the_drain_ends(start_daemon):
    daemon = start_daemon("--threads=1", "--kernels=scalar", "--max-memory=2G", "--drain-timeout=1ms", store="memory")
    with begin_product(daemon, "dynamic", LONG_PRODUCT):
        wait_for(lambda: metrics(daemon)["quantd_work_running"] == 1)
        daemon.process.terminate()
        assert daemon.process.wait(300) == 0
    assert "nothing changed" in log_line(daemon, "id=mine")
