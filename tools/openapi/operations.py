"""For each route: its name, what it answers, and an example. Run in order, the examples all succeed."""

from dataclasses import dataclass, field, replace
from typing import Any

from schemas import FILE, NUMBERS, STRING, Schema, about, list_of, record, ref, tensors


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    tag: str
    name: str
    reply: Schema | None  # In JSON.
    example: dict[str, Any] = field(default_factory=dict)  # Fields, wherever the route takes them.
    other_replies: dict[str, Schema] = field(default_factory=dict)
    file: Schema | None = None  # The forms of the body, for a route that reads it as a file.


X = [[0.5, -1.25], [2.0, 0.1]]
ONES = [[1, 1], [1, 1]]
SESSION = {"session": "demo"}
CALIBRATOR = {**SESSION, "name": "fc1"}
WEIGHT = {**SESSION, "name": "fc1.weight"}
OUTPUT = tensors("output")
RANGED = tensors("output", "output_min", "output_max")
BACKPROPS = tensors("backprops_wrt_input", "backprop_wrt_min", "backprop_wrt_max")


def stateless(path: str, reply: Schema, **example: Any) -> Operation:
    tag = {"tf": "TensorFlow", "oneflow": "OneFlow"}.get(path.split("/")[1], "Quantization")
    return Operation("post", path, tag, path[1:].replace("/", "_").replace("-", "_"), reply, example)


def tensorflow_fake_quant(suffix: str, gradient: Schema, **bounds: Any) -> list[Operation]:
    path = f"/tf/fake_quant_with_min_max_{suffix}"
    return [
        stateless(path, OUTPUT, inputs=X, **bounds),
        stateless(f"{path}_gradient", gradient, gradients=ONES, inputs=X, **bounds),
    ]


def in_session(method: str, path: str, name: str, reply: Schema, example: dict[str, Any]) -> Operation:
    tag = "Weights" if "/weights" in path else "Calibration" if path else "Sessions"
    return Operation(method, "/sessions/{session}" + path, tag, name, reply, example)


OPERATIONS = [
    stateless("/quantize", ref("Quantized"), input=X, dtype="int8", axis=0, report=True),
    stateless("/dequantize", ref("Output"), values=[25, -62, 100], scale=0.02),
    stateless("/fake-quantize", ref("Output"), input=X, dtype="int4", amax=2),
    stateless("/fake-quantize/gradient", ref("Gradients"), input=X, gradients=ONES, scale=0.01, learnable=True),
    stateless("/quantize-activation", ref("Quantized"), input=X),
    Operation("post", "/sessions", "Sessions", "create_session", ref("Session"), {**SESSION, "ttl_seconds": 3600}),
    Operation("get", "/sessions", "Sessions", "list_sessions", ref("Sessions"), {"limit": 10}),
    in_session("get", "", "get_session", ref("Session"), SESSION),
    in_session("put", "/calibrators/{name}", "create_calibrator", ref("Calibrator"), {**CALIBRATOR, "method": "mse"}),
    Operation("post", "/calibrate", "Calibration", "calibrate", ref("Progress"), {**CALIBRATOR, "input": X}),
    in_session("get", "/calibrators/{name}", "get_calibrator", ref("Calibrator"), {**CALIBRATOR, "histogram": True}),
    in_session("get", "/calibrators", "list_calibrators", ref("Calibrators"), SESSION),
    Operation(
        "get",
        "/sessions/{session}/export",
        "Sessions",
        "export",
        {"type": "object", "description": "For onnxruntime, and for the config of compressed-tensors."},
        {**SESSION, "to": "onnxruntime"},
        {"text/plain": STRING, "application/x-safetensors": FILE},
    ),
    replace(
        in_session("post", "/merge", "merge", ref("Progress"), SESSION),
        file={"application/octet-stream": {"schema": about(FILE, "What export?to=state gives.")}},
    ),
    in_session("post", "/reset", "reset", ref("Progress"), CALIBRATOR),
    in_session("post", "/freeze", "freeze", ref("Progress"), CALIBRATOR),
    in_session(
        "put", "/weights/{name}", "put_weight", {"anyOf": [ref("Weight"), ref("Checkpoint")]}, {**WEIGHT, "input": X}
    ),
    in_session("post", "/weights", "put_checkpoint", ref("Checkpoint"), {**SESSION, "tensors": {"fc2.weight": X}}),
    Operation(
        "post",
        "/sessions/{session}/export",
        "Weights",
        "export_config",
        {"type": "object", "description": "The config that was sent, with a quantization_config."},
        {**SESSION, "to": "compressed-tensors", "file": "config"},
        file={
            "application/json": {
                "schema": {"type": "object", "description": "The model's config.json."},
                "example": {"model_type": "llama"},
            }
        },
    ),
    in_session("get", "/weights", "list_weights", ref("Weights"), SESSION),
    in_session("get", "/weights/{name}", "get_weight", ref("WeightValues"), WEIGHT),
    Operation(
        "post",
        "/linear",
        "Weights",
        "linear",
        record({"output": NUMBERS, "activations": STRING}),
        {**SESSION, "weights": "fc1.weight", "input": [[1, 2]]},
    ),
    in_session("delete", "/weights/{name}", "delete_weight", ref("Deleted"), WEIGHT),
    in_session("delete", "/calibrators/{name}", "delete_calibrator", ref("Deleted"), CALIBRATOR),
    in_session("delete", "", "delete_session", ref("Deleted"), SESSION),
    stateless("/tf/quantize", RANGED, input=X, min_range=-2, max_range=2, T="qint8"),
    stateless("/tf/dequantize", OUTPUT, input=[0, 128, 255], min_range=0, max_range=6, T="quint8"),
    stateless(
        "/tf/quantized_concat",
        RANGED,
        concat_dim=0,
        values=[[0, 255], [128]],
        input_mins=[0, 0],
        input_maxes=[1, 2],
        T="quint8",
    ),
    *tensorflow_fake_quant("args", tensors("backprops"), min=-1, max=1),
    *tensorflow_fake_quant("vars", BACKPROPS, min=-1, max=1),
    *tensorflow_fake_quant("vars_per_channel", BACKPROPS, min=[-1, -2], max=[1, 2]),
    stateless("/oneflow/quantization", OUTPUT, input=X, scale=0.02, zero_point=0),
    stateless("/oneflow/fake_quantization", OUTPUT, input=X, scale=0.02, zero_point=0),
    stateless("/oneflow/min_max_observer", tensors("scale", "zero_point"), input=X),
    stateless(
        "/oneflow/moving_average_min_max_observer",
        tensors("scale", "zero_point", "moving_max", "moving_min"),
        input=X,
        current_train_step=0,
    ),
    Operation("get", "/healthz", "Status", "health", ref("Status")),
    Operation("get", "/readyz", "Status", "readiness", ref("Status")),
    Operation("get", "/info", "Status", "info", ref("Info")),
    Operation("get", "/metrics", "Status", "metrics", None, other_replies={"text/plain": STRING}),
    Operation("get", "/calls", "Status", "calls", record({"calls": list_of(ref("Call"))})),
    Operation("get", "/openapi.json", "Status", "openapi", {"type": "object"}),
    Operation("get", "/", "Status", "page", None, other_replies={"text/html": STRING}),
]
