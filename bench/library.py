"""Calls the functions of native/kernels.h from Python, and makes the arrays that they work on."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from support.daemon import BINARY

Array = NDArray[Any]
BUILD = BINARY.parent
BUILT = BUILD / "bench"
SCRATCH_BYTES = 96 << 20
SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "start": (c_bool, c_char_p, c_void_p, c_size_t),
    "error": (c_char_p,),
    "table_name": (c_char_p,),
    "blas_name": (c_char_p,),
    "read": (c_uint64, c_void_p, c_size_t),
    "case_new": (c_void_p, c_void_p, c_size_t, c_char_p, c_int, c_size_t, c_void_p),
    "quantize_blocks": (c_void_p, c_void_p, c_size_t, c_char_p, c_int),
    "weights_new": (c_void_p, c_void_p, c_size_t, c_void_p),
    "linear": (c_void_p, c_void_p, c_void_p, c_size_t),
    "groups_new": (c_void_p, c_void_p, c_size_t, c_size_t, c_void_p),
    "grouped_linear": (c_void_p, c_void_p, c_void_p, c_size_t, c_bool),
    **dict.fromkeys(["range", "quantize", "dequantize", "fake_quantize", "histogram"], (c_void_p, c_void_p)),
}


def mapped(shape: tuple[int, ...], dtype: DTypeLike, values: Any = 0) -> Array:
    """An array that starts on a cache line. Its pages are touched here, so that no timed call pays for that."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + 64, np.uint8)
    array = room[-room.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
    array[...] = values
    return array


@functools.cache
def scratch(build: Path) -> Array:
    """Each build has its own, because its arena keeps notes in this memory from one call to the next."""
    return mapped((SCRATCH_BYTES,), np.uint8)


@functools.cache
def load(build: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(build / "bench" / "libbench_kernels.so"))
    for name, (result, *arguments) in SIGNATURES.items():
        if function := getattr(library, f"bench_{name}", None):  # An older build, for --against, may lack one.
            function.restype, function.argtypes = result, arguments
    if not library.bench_start(os.environb.get(b"QUANTD_KERNELS"), scratch(build).ctypes.data, SCRATCH_BYTES):
        raise RuntimeError(library.bench_error().decode())
    return library


def checked(address: int | None, build: Path = BUILD) -> int:
    if not address:
        raise RuntimeError(load(build).bench_error().decode())
    return address


def array_at(address: int | None, count: int, dtype: DTypeLike) -> Array:
    """A copy of the result at `address`, which the next call will overwrite."""
    return np.frombuffer(ctypes.string_at(checked(address), count * np.dtype(dtype).itemsize), dtype)
