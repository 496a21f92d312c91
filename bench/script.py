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


async def quantize(request: Request) -> Response:
    codes, scale = to_int8(np.array(Floats.model_validate_json(await request.body()).input, np.float32), None)
    reply = Codes.model_construct(values=codes.tolist(), scale=float(scale))
    return Response(reply.model_dump_json(), media_type="application/json")


if __name__ == "__main__":
    app = FastAPI()
    for path, handler in (("/calibrate", calibrate), ("/quantize-npy", quantize_npy), ("/quantize", quantize)):
        app.add_api_route(path, handler, methods=["POST"])
    config = uvicorn.Config(app, loop="uvloop", http="httptools", log_level="error", timeout_keep_alive=600)
    uvicorn.Server(config).run([socket.socket(fileno=0)])
