"""What the tests of the weight store share."""

from __future__ import annotations

import json
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import DTypeLike, NDArray

DTYPES: dict[str, DTypeLike] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "U8": np.uint8,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
}


def gaussian(shape: tuple[int, ...], dtype: DTypeLike = np.float32, seed: int = 0) -> NDArray[Any]:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def read_header(file: bytes) -> Any:
    return json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])


def read_checkpoint(file: bytes) -> dict[str, NDArray[Any]]:
    """Like safetensors.numpy.load, but with bfloat16 and float8."""
    return {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(file)  # type: ignore[no-untyped-call]
    }
