"""compressed-tensors, Model Optimizer and torchao, each quantizing a matrix to the block-scaled formats."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from modelopt.torch.quantization.utils import reduce_block_amax
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8

BLOCK_SIZES = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}
_PRESETS = {
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized"),
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized"),
    "mxfp8": ("MXFP8", "mxfp8-quantized"),
    "float8_e4m3fn": ("FP8_BLOCK", "float-quantized"),
}


class Job(NamedTuple):
    dtype: str
    tile: tuple[int, int] = (128, 128)  # For float8_e4m3fn.
    scaling_mode: str = "floor"  # For torchao.
    global_scale: torch.Tensor | None = None  # If None, it is derived.


class Result(NamedTuple):
    codes: torch.Tensor  # Those of 4 bits are packed.
    scale: torch.Tensor  # In the library's own type. As uint8 it is an exponent plus 127.
    global_scale: torch.Tensor | None = None

    def decoded_scale(self) -> torch.Tensor:
        scale = self.scale.view(torch.float8_e8m0fnu) if self.scale.dtype == torch.uint8 else self.scale
        return scale.float()


def compressed_tensors(x: torch.Tensor, job: Job) -> Result:
    preset, format = _PRESETS[job.dtype]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if job.dtype in BLOCK_SIZES:
        blocks = x.unflatten(1, (-1, BLOCK_SIZES[job.dtype]))
        low, high = blocks.amin(-1), blocks.amax(-1)
    else:
        scheme.weights.block_structure = list(job.tile)
        tiles = x.unflatten(1, (-1, job.tile[1])).unflatten(0, (-1, job.tile[0]))
        low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    state, global_scale = {"weight": x}, job.global_scale
    if job.dtype == "nvfp4":
        global_scale = generate_gparam(low.min(), high.max()) if global_scale is None else global_scale.reshape(1)
        state["weight_global_scale"] = global_scale
    state["weight_scale"], _ = calculate_qparams(low, high, scheme.weights, global_scale)
    state = BaseCompressor.get_value_from_registry(format).compress(state, scheme)
    return Result(state.get("weight_packed", state.get("weight")), state["weight_scale"], global_scale)


def modelopt(x: torch.Tensor, job: Job) -> Result:
    if job.dtype == "nvfp4":
        codes, *scales = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=job.global_scale)
    elif job.dtype == "mxfp4":
        codes, *scales = MXFP4QTensor.quantize(x, 32)
    elif job.dtype == "mxfp8":
        codes, *scales = MXFP8QTensor.quantize(x)
    else:
        # Its exporter gives float32 scales. Left to itself, FP8QTensor would compute them in the input's type.
        sizes = {-2: job.tile[0], -1: job.tile[1]}
        codes, *scales = FP8QTensor.quantize(x, reduce_block_amax(x, sizes).float() / 448, block_sizes=sizes)
    return Result(codes._quantized_data, *scales)


def torchao(x: torch.Tensor, job: Job) -> Result:
    if job.dtype == "float8_e4m3fn":
        scale = _choose_scale_float8(x, list(job.tile))
        return Result(_quantize_affine_float8(x, scale), scale)
    x = x.float() if x.dtype == torch.float16 else x  # It refuses float16, and widens the other types first of all.
    if job.dtype == "nvfp4":
        global_scale = per_tensor_amax_to_scale(x.abs().max()) if job.global_scale is None else job.global_scale
        scale, codes = nvfp4_quantize(x, 16, global_scale)
        return Result(codes, scale, global_scale)
    element = torch.float4_e2m1fn_x2 if job.dtype == "mxfp4" else torch.float8_e4m3fn
    scale, codes = to_mx(x, element, 32, ScaleCalculationMode(job.scaling_mode))
    return Result(codes, scale)


LIBRARIES: dict[str, Callable[[torch.Tensor, Job], Result]] = {
    library.__name__: library for library in (compressed_tensors, modelopt, torchao)
}
