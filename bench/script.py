"""What a careful user would write instead of quantd: FastAPI and numpy, with no log and no store.

Its standard input is the listening socket.
"""

import io
import socket

import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from library import Array
from pydantic import BaseModel

amaxs: dict[str, float] = {}


class Floats(BaseModel):
    input: list[float]


class Codes(BaseModel):
    values: list[int]
    scale: float


class CodeRows(BaseModel):
    values: list[list[int]]
    scale: float


class Output(BaseModel):
    output: list[float]


def view_npy(body: bytes) -> Array:
    file = io.BytesIO(body)
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    return np.frombuffer(body, dtype, offset=file.tell()).reshape(shape)


def to_int8(x: Array, reduced: int | None) -> tuple[Array, Array]:
    scale = np.maximum(x.max(reduced), -x.min(reduced)) / np.float32(127)
    scaled = x / scale
    return np.rint(scaled, out=scaled).astype(np.int8), scale


async def calibrate(request: Request) -> dict[str, float]:
    x = view_npy(await request.body())
    amaxs["input"] = max(amaxs.get("input", 0), float(x.max()), -float(x.min()))
    return amaxs


async def quantize_npy(request: Request) -> Response:
    codes, scale = to_int8(view_npy(await request.body()), 0)
    return Response(b"".join([scale.data, codes.data]))


def codes_in_json(x: Array, model: type[BaseModel]) -> Response:
    codes, scale = to_int8(x, None)
    reply = model.model_construct(values=codes.tolist(), scale=float(scale))
    return Response(reply.model_dump_json(), media_type="application/json")


async def quantize(request: Request) -> Response:
    return codes_in_json(np.array(Floats.model_validate_json(await request.body()).input, np.float32), Codes)


async def quantize_csv(request: Request) -> Response:
    return codes_in_json(np.loadtxt(io.BytesIO(await request.body()), np.float32, delimiter=","), CodeRows)


async def fake_quantize(request: Request) -> Response:
    codes, scale = to_int8(view_npy(await request.body()), None)
    reply = Output.model_construct(output=(codes * scale).tolist())
    return Response(reply.model_dump_json(), media_type="application/json")


if __name__ == "__main__":
    app = FastAPI()
    for handler in (calibrate, quantize_npy, quantize, quantize_csv, fake_quantize):
        app.add_api_route("/" + handler.__name__.replace("_", "-"), handler, methods=["POST"])
    config = uvicorn.Config(app, loop="uvloop", http="httptools", log_level="error", timeout_keep_alive=600)
    uvicorn.Server(config).run([socket.socket(fileno=0)])
