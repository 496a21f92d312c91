"""Storing, reading, listing and deleting weights, one at a time and as checkpoints."""

import json
import re
import struct
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import gaussian, read_checkpoint, read_header
from support.wire import metrics, read_reply, send_head, wait_for

# Most of these shapes have several slabs. In some schemes a group lies within one slab, and in others it spans many.
SCHEMES = [
    ((700, 401), {"axis": 0}),
    ((700, 401), {"axis": "[]"}),
    ((700, 401), {"axis": -1, "dtype": "uint8"}),
    ((700, 401), {"block_size": 32, "dtype": "int4", "convention": "pytorch"}),
    ((700, 401), {"block_size": 500, "axis": 0, "dtype": "int3", "symmetric": False}),
    ((2, 150001), {"axis": 0, "dtype": "int2"}),
    ((2, 150001), {"axis": 1, "dtype": "uint16"}),
    ((2, 150001), {"block_size": 7, "dtype": "float4_e2m1fn"}),
    ((3, 5, 99, 101), {"axis": "1,3", "dtype": "uint4", "symmetric": True}),
    ((3, 5, 99, 101), {"axis": 2, "dtype": "int12", "convention": "pytorch_quantization"}),
    ((3, 5, 99, 101), {"axis": 0, "dtype": "float8_e5m2"}),
    ((2200, 2001), {"axis": 1, "dtype": "int4"}),  # This is too large to buffer, so it is spilled to the store.
    ((5,), {"axis": 0}),
    ((), {"axis": "[]"}),
    ((), {}),
]


def contents(reply):
    return read_header(reply.ok().body)["__metadata__"], dict(safetensors.deserialize(reply.body))


@pytest.mark.parametrize(("shape", "scheme"), SCHEMES)
def test_a_weight_comes_back_as_the_stateless_routes_give_it(quantd, session, shape, scheme):
    x = gaussian(shape)
    path = f"/sessions/{session}/weights/w"
    stored = quantd.put(path, x, **scheme).json()
    expected = quantd.post("/quantize", x, **scheme).ok()
    assert contents(quantd.get(path, quantized=True, format="safetensors")) == contents(expected)
    assert (
        quantd.get(path, quantized=True, format="npy").ok().body
        == quantd.post("/quantize", x, format="npy", **scheme).body
    )

    output = quantd.get(path, format="npy").array()
    np.testing.assert_array_equal(output, quantd.post("/dequantize", expected.body).array(), strict=True)
    error = x.astype(np.float64) - output
    assert stored["shape"] == list(shape)
    assert stored["report"]["mse"] == pytest.approx(np.mean(error**2), rel=1e-5, abs=1e-12)
    assert stored["report"]["max_abs"] == pytest.approx(np.abs(error).max(), rel=1e-5, abs=1e-12)


def test_the_default_is_symmetric_int8_for_each_row(quantd, session):
    stored = quantd.put(f"/sessions/{session}/weights/a%2Fb", {"input": [[1, -127], [0, 0], [63.5, 0.25]]}).json()
    assert (stored["name"], stored["dtype"], stored["axis"], stored["symmetric"]) == ("a/b", "int8", 0, True)
    codes = quantd.get(f"/sessions/{session}/weights/a%2Fb", quantized=True).json()
    assert (codes["values"], codes["scale"]) == ([[1, -127], [0, 0], [127, 0]], [1, 1, 0.5])
    assert quantd.get(f"/sessions/{session}/weights/a%2Fb").json() == {"output": [[1, -127], [0, 0], [63.5, 0]]}


@pytest.mark.parametrize(
    ("scheme", "size"),
    [
        ({}, 8 * 256 + 8 * 4),
        ({"dtype": "int4", "block_size": 128}, 8 * 128 + 16 * 4),
        ({"dtype": "int3"}, 8 * 128 + 8 * 4),
        ({"dtype": "uint2"}, 8 * 64 + 8 * 5),
        ({"dtype": "int16", "symmetric": False}, 8 * 512 + 8 * 6),
    ],
)
def test_sizes_count_packed_codes_scales_and_zero_points(quantd, session, scheme, size):
    stored = quantd.put(f"/sessions/{session}/weights/w", gaussian((8, 256), np.float16), **scheme).json()
    assert (stored["original_bytes"], stored["stored_bytes"]) == (4096, size)
    assert stored["compression_ratio"] == 4096 / size


def test_mse_gains_over_a_decibel_and_loses_in_no_group(quantd, session):
    x = gaussian((256, 1024))
    errors, decibels = {}, {}
    for method in ("max", "mse"):
        path = f"/sessions/{session}/weights/{method}"
        decibels[method] = quantd.put(path, x, dtype="int4", block_size=128, method=method).json()["report"]["sqnr_db"]
        errors[method] = ((x.astype(np.float64) - quantd.get(path, format="npy").array()) ** 2).reshape(-1, 128).sum(1)
        assert decibels[method] == pytest.approx(10 * np.log10(np.sum(x**2) / errors[method].sum()), abs=1e-3)
    assert decibels["max"] == pytest.approx(18.6, abs=0.1)
    assert decibels["mse"] >= 19.8
    assert (errors["mse"] <= errors["max"]).all()


def test_list_replace_and_delete(quantd, session):
    weights = f"/sessions/{session}/weights"
    quantd.get(weights).refused(404, session)
    quantd.put(f"{weights}/b", [[1.0, 2.0]]).ok()
    quantd.put(f"{weights}/a", [[1.0, 2.0]]).ok()
    replaced = quantd.put(f"{weights}/b", gaussian((3, 4)), dtype="int4").json()
    listed = quantd.get(weights).json()
    assert list(listed["weights"]) == ["a", "b"]
    assert {"session": session, "name": "b", **listed["weights"]["b"]} == replaced
    assert listed["stored_bytes"] == 6 + 18

    quantd.delete(f"{weights}/a").ok()
    quantd.get(f"{weights}/a").refused(404, "'a'")
    quantd.delete(f"{weights}/a").refused(404, "'a'")
    assert list(quantd.get(weights).json()["weights"]) == ["b"]


@pytest.mark.parametrize(
    ("body", "query", "status", "words"),
    [
        ([[1.0, float("nan")]], {}, 422, ["NaN", "[0, 1]"]),
        (np.array([[1e300]]), {}, 422, ["infinity"]),
        ([[1.0, -1.0]], {"unsigned": True}, 422, ["negative", "[0, 1]"]),
        ([[3e38, -3e38]], {"symmetric": False}, 422, []),
        ([[], []], {}, 400, ["no elements"]),
        ([[1.0]], {"axis": 2}, 400, ["axis"]),
        ([[1.0]], {"dtype": "binary"}, 400, ["binary"]),
        ([[1.0]], {"dtype": "float8_e5m2", "activations": "per_token"}, 400, ["activations", "float8_e4m3fn"]),
        ([[1.0]], {"method": "entropy"}, 400, ["mse"]),
        ([[1.0]], {"exclude": "*"}, 400, ["checkpoint"]),
        ({"tensors": {"a": [[1.0]], "b": [[1.0]]}}, {}, 400, ["2 tensors", "checkpoint"]),
    ],
)
def test_a_refused_weight_makes_no_session(quantd, session, body, query, status, words):
    quantd.put(f"/sessions/{session}/weights/w", body, **query).refused(status, *words)
    quantd.get(f"/sessions/{session}").refused(404)


def test_json_too_large_to_buffer_is_refused_with_the_way_out(start_daemon):
    daemon = start_daemon("--max-body", "1MiB")
    daemon.put("/sessions/s/weights/w", gaussian((600, 600))).ok()
    daemon.get("/sessions/s/weights/w").refused(413, "format=npy", "[600, 600]")
    assert daemon.get("/sessions/s/weights/w", format="npy").array().shape == (600, 600)


def small_model():
    return {
        "model.embed_tokens.weight": gaussian((300, 500), ml_dtypes.bfloat16),
        "model.layers.0.up.weight": gaussian((16, 32), ml_dtypes.bfloat16, seed=1),
        "model.layers.0.down.weight": gaussian((32, 16), np.float16, seed=2) ** 3,
        "model.layers.0.mask": np.array([-np.inf, np.nan, 0], np.float32),
        "model.positions": np.arange(6).reshape(2, 3) + 2**60,
        "model.step": np.array(0.1),
        "model.unused": np.zeros((0, 4), np.float32),
        "lm_head.weight": gaussian((4, 16)),
    }


def quantized_names(quantd, session):
    weights = quantd.get(f"/sessions/{session}/weights").json()["weights"]
    return {name for name, weight in weights.items() if not weight["kept"]}


def test_a_checkpoint_is_summed_up_and_what_is_kept_stays_as_it_came(quantd, session):
    model = small_model()
    reply = quantd.put(f"/sessions/{session}/weights", safetensors.numpy.save(model, {"format": "pt"})).json()
    quantized = ["model.layers.0.down.weight", "model.layers.0.up.weight"]
    assert quantized_names(quantd, session) == set(quantized)
    assert (reply["quantized"], reply["kept"]) == (2, 6)
    assert reply["original_bytes"] == sum(tensor.nbytes for tensor in model.values())
    assert reply["stored_bytes"] == reply["original_bytes"] - 2 * 512 + 4 * (16 + 32)
    assert [worst["name"] for worst in reply["worst"]] == quantized

    for name in model.keys() - quantized:
        path = f"/sessions/{session}/weights/{name}"
        kept = read_checkpoint(quantd.get(path, quantized=True, format="safetensors").ok().body)["values"]
        assert (kept.dtype, kept.shape, kept.tobytes()) == (model[name].dtype, model[name].shape, model[name].tobytes())
        expected = model[name].astype(np.float32) if "embed" in name else model[name]
        np.testing.assert_array_equal(quantd.get(path, format="npy").array(), expected, strict=True)
        quantd.get(path).json()


def test_the_five_that_lost_most_are_named(quantd, session):
    model = {f"w{i}": gaussian((8, 64), seed=i) for i in range(600)}
    worst = quantd.post(f"/sessions/{session}/weights", safetensors.numpy.save(model)).json()["worst"]
    weights = quantd.get(f"/sessions/{session}/weights").json()["weights"]
    ranked = sorted(weights, key=lambda name: weights[name]["report"]["sqnr_db"])
    assert worst == [{"name": name, "report": weights[name]["report"]} for name in ranked[:5]]


@pytest.mark.parametrize(
    ("globs", "names"),
    [
        ({"include": "*.up.*,*embed*"}, {"model.layers.0.up.weight", "model.embed_tokens.weight"}),
        ({"include": "model.*"}, {"model.layers.0.up.weight", "model.layers.0.down.weight"}),
        ({"include": "*n*.weight,lm_head.weight"}, {"model.layers.0.down.weight", "lm_head.weight"}),
        ({"include": "*embed*,lm_head.*", "exclude": "model.*"}, {"lm_head.weight"}),
        ({"exclude": "model.layers.*,*embed*"}, {"lm_head.weight"}),
        ({"include": "*embed*", "exclude": ""}, {"model.embed_tokens.weight"}),
    ],
)
def test_include_and_exclude(quantd, session, globs, names):
    quantd.post(f"/sessions/{session}/weights", safetensors.numpy.save(small_model()), **globs).ok()
    assert quantized_names(quantd, session) == names


@pytest.mark.concurrent
def test_streamed_uploads_wait_for_a_work_slot_or_get_429(start_daemon):
    x = gaussian((512, 512))

    def crowd(daemon):
        def put(_):
            session = uuid.uuid4().hex
            status = daemon.put(f"/sessions/{session}/weights/w", x, method="mse").status
            assert daemon.get(f"/sessions/{session}").status == {200: 200, 429: 404}[status]
            return status

        with ThreadPoolExecutor(4) as pool:
            return set(pool.map(put, range(4)))

    patient = start_daemon("--max-work", "1")
    assert crowd(patient) == {200}
    patient.post("/sessions/s/weights", {"tensors": {"empty": [], "buffered": x[:64].tolist()}}).ok()
    impatient = start_daemon("--max-work", "1", "--queue-timeout", "0")
    wait_for(lambda: 429 in crowd(impatient))
    assert metrics(impatient)["quantd_work_running"] == 0


def test_a_stalled_upload_takes_no_work_slot(start_daemon):
    daemon = start_daemon("--max-work", "1")
    body = safetensors.numpy.save({"w": gaussian((512, 512))})
    with send_head(daemon, "PUT /sessions/s/weights", f"Content-Length: {len(body)}") as stalled:
        stalled.sendall(body[:-1])
        daemon.put("/sessions/s/weights/other", gaussian((512, 512))).ok()
        stalled.sendall(body[-1:])
        assert read_reply(stalled).json()["quantized"] == 1


def test_curl_sends_shard_after_shard_with_or_without_the_last_slash(quantd, session, tmp_path):
    for name, ending in (("a", ""), ("b", "/")):
        shard = tmp_path / f"model-{name}.safetensors"
        safetensors.numpy.save_file({f"{name}.weight": gaussian((4, 4))}, shard)
        url = f"{quantd.url}/sessions/{session}/weights{ending}?dtype=int4"
        reply = subprocess.run(["curl", "-sSf", "-T", shard, url], check=True, capture_output=True)
        assert json.loads(reply.stdout)["quantized"] == 1
    assert quantized_names(quantd, session) == {"a.weight", "b.weight"}


def test_a_checkpoint_that_fails_late_changes_nothing(quantd, session):
    weights = f"/sessions/{session}/weights"
    quantd.put(f"{weights}/a", [[1.0, 2.0]]).ok()
    before = quantd.get(weights).json()
    model = {"a": gaussian((2500, 2000)), "b": gaussian((400, 400))}
    sound = safetensors.numpy.save(model)
    quantd.post(weights, sound[:-4] + struct.pack("<f", np.inf)).refused(422, "'b'", "[399, 399]")
    quantd.post(weights, sound[:-4]).refused(400)
    quantd.post(weights, sound, axis=2).refused(400, "'a'", "axis")
    quantd.post(weights, {"tensors": {}}).refused(400)
    assert quantd.get(weights).json() == before
    assert quantd.get(f"{weights}/a").json()["output"][0][1] == 2


def test_a_full_store_is_507_and_reading_and_deleting_still_work(start_daemon):
    daemon = start_daemon("--max-stored", "8MiB")
    x = gaussian((2500, 2000))
    daemon.put("/sessions/s/weights/first.weight", x).ok()
    before = daemon.get("/sessions/s/weights/first.weight", format="npy").ok().body
    daemon.put("/sessions/s/weights/second.weight", x).refused(507)
    assert list(daemon.get("/sessions/s/weights").json()["weights"]) == ["first.weight"]
    assert daemon.get("/sessions/s/weights/first.weight", format="npy").ok().body == before
    daemon.get("/sessions/s/export", to="compressed-tensors").ok()
    daemon.delete("/sessions/s/weights/first.weight").ok()
    wait_for(lambda: daemon.put("/sessions/s/weights/second.weight", x).status == 200)


LARGEST = np.finfo(np.float32).max


def with_late_values(*values):
    """A weight of three slabs, whose last slab has `values` from [680, 7] on."""
    x = gaussian((700, 401))
    x[680, 7 : 7 + len(values)] = values
    return x


@pytest.mark.parametrize("method", ["max", "mse"])
@pytest.mark.parametrize("scheme", [{"axis": 0}, {"axis": 1}, {"axis": "[]"}, {"block_size": 32}], ids=str)
@pytest.mark.parametrize("value", [LARGEST, np.inf, np.nan])
def test_a_refused_element_is_located_in_the_whole_weight(quantd, session, value, scheme, method):
    quantd.put(f"/sessions/{session}/weights/w", with_late_values(value), method=method, **scheme).refused(
        422, "[680, 7]"
    )


def test_a_refused_element_is_located_in_a_spilled_tensor_of_a_checkpoint(quantd, session):
    x = gaussian((2200, 2001))
    x[2100, 7] = LARGEST
    checkpoint = safetensors.numpy.save({"w": x})
    quantd.post(f"/sessions/{session}/weights", checkpoint, axis=1).refused(422, "tensor 'w'", "[2100, 7]")


@pytest.mark.parametrize("method", ["max", "mse"])
@pytest.mark.parametrize(("scheme", "group"), [({"axis": 0}, 680), ({"block_size": 32}, 680 * 13)])
def test_a_group_that_overflows_is_numbered_in_the_whole_weight(quantd, session, scheme, group, method):
    x = with_late_values(-LARGEST, LARGEST)
    reply = quantd.put(f"/sessions/{session}/weights/w", x, symmetric=False, method=method, **scheme)
    assert re.search(rf"group {group}\b", reply.refused(422, "overflows")["detail"])


def test_an_overflow_on_reading_is_located_in_the_whole_weight(quantd, session):
    # This convention's report divides the code by 127 / amax, which is finite. Reading multiplies it by the scale.
    quantd.put(f"/sessions/{session}/weights/w", with_late_values(LARGEST), convention="pytorch_quantization").ok()
    quantd.get(f"/sessions/{session}/weights/w").refused(422, "[680, 7]")
    row = np.zeros((1, 401), np.float32)
    quantd.post("/linear", row, session=session, weights="w", activations="float").refused(422, "[680, 7]")
