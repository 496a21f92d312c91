"""The arithmetic of /fake-quantize (docs/conventions.md), in plain PyTorch."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _state
from .._types import Calibration


class _FloatFormat(NamedTuple):
    largest: float
    least_normal: float
    mantissa_bits: int


_FLOAT_FORMATS = {
    "float8_e4m3fn": _FloatFormat(448, 2**-6, 3),
    "float8_e5m2": _FloatFormat(57344, 2**-14, 2),
    "float4_e2m1fn": _FloatFormat(6, 1, 1),
}
_CONVENTIONS = ("onnx", "pytorch", "pytorch_quantization", "compressed_tensors", "modelopt", "torchao")
_FLOAT32_EXPONENT = 0x7F800000
_DEAD_AMAX = 2**-24  # pytorch_quantization gives the code 0 to all of a group whose amax is at most this.


def _code_range(dtype: str, narrow_range: bool) -> tuple[float, float] | None:
    if dtype in _FLOAT_FORMATS:
        return -_FLOAT_FORMATS[dtype].largest, _FLOAT_FORMATS[dtype].largest
    if not (match := re.fullmatch(r"(u?)int(\d+)", dtype)):
        return None
    count = 1 << int(match[2])
    return (0, count - 1) if match[1] else (-count // 2 + narrow_range, count // 2 - 1)


def _round_to_format(values: torch.Tensor, to: _FloatFormat) -> torch.Tensor:
    """torch has no cast to float4, and not every device has the casts to float8."""
    power_below = (values.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32)
    spacing = power_below.clamp(min=to.least_normal) * 2.0**-to.mantissa_bits
    return (values / spacing).round() * spacing


class Quantizer(nn.Module):  # type: ignore[misc, unused-ignore]
    """Fake-quantizes as one calibrator would. It computes in float32, and returns the dtype that it was given."""

    def __init__(self, name: str, calibration: Calibration):
        super().__init__()
        settings = calibration.settings
        self.name, self.axis = name, settings["axis"]
        self.scheme, self.convention = settings["dtype"], settings["convention"]
        codes = _code_range(self.scheme, settings["narrow_range"])
        if codes is None or self.convention not in _CONVENTIONS or settings["block_size"]:
            raise ValueError(
                f"{name} has {self.scheme} under the convention {self.convention}, which this client cannot compute; "
                "upgrade the client, or name the layer in `exclude`"
            )
        if calibration.scale is None:
            raise ValueError(
                f"{name} has a range too wide for a float32 scale; calibrate with a symmetric scheme, or name the "
                "layer in `exclude`"
            )
        self.low, self.high = codes
        for buffer in "scale", "zero_point", "amax":
            self.register_buffer(buffer, torch.tensor(getattr(calibration, buffer), dtype=torch.float32))

    def extra_repr(self) -> str:
        return f"{self.scheme}, axis={self.axis}, convention={self.convention}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """The buffers follow the model to another device, but `half()` and its like must not round them."""

        def move(buffer: torch.Tensor) -> torch.Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        return super()._apply(move, *args, **kwargs)

    def _shape_for(self, x: torch.Tensor) -> list[int]:
        """The shape that lines the channels up with those of `x`."""
        kept = _state.kept_axes(self.axis, x.ndim)
        if kept is None or [x.shape[axis] for axis in kept] != list(self.scale.shape):
            raise ValueError(
                f"{self.name} was calibrated with the channels {list(self.scale.shape)} along axis {self.axis}, and "
                f"got a tensor of shape {list(x.shape)}; calibrate this model, along an axis whose size does not vary"
            )
        return [size if axis in kept else 1 for axis, size in enumerate(x.shape)]

    def _fake_quantize(self, x: torch.Tensor) -> torch.Tensor:
        shape, given, x = self._shape_for(x), x.dtype, x.float()
        scale, zero_point, amax = (
            each.reshape(shape).to(x.device) for each in (self.scale, self.zero_point, self.amax)
        )
        # A number over a tensor would be computed as the number times a reciprocal, which rounds twice.
        if self.convention == "pytorch_quantization":
            is_dead, factor = amax <= _DEAD_AMAX, torch.full_like(amax, self.high) / amax
            codes = (x * factor.masked_fill(is_dead, 0)).round().clamp(self.low, self.high)
            return codes / factor.masked_fill(is_dead, 1)
        # These two libraries compute in a 16-bit input's own type (docs/block-formats.md).
        is_narrowed = self.convention in ("compressed_tensors", "torchao") and given in (torch.float16, torch.bfloat16)
        if is_narrowed:
            scale = (amax / torch.full_like(amax, self.high)).to(given).float()
            scale = scale.masked_fill(scale == 0, 1 if self.convention == "torchao" else torch.finfo(given).eps)
        steps = x * (torch.ones_like(scale) / scale) if self.convention == "pytorch" else x / scale
        if is_narrowed and self.convention == "compressed_tensors":
            steps = steps.to(given).float()
        if self.scheme in _FLOAT_FORMATS:
            return _round_to_format(steps.clamp(self.low, self.high), _FLOAT_FORMATS[self.scheme]) * scale
        return ((steps.round() + zero_point).clamp(self.low, self.high) - zero_point) * scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            raise TypeError(f"{self.name} rounds floats, and got {x.dtype}; convert with its layer in `exclude`")
        if not x.is_nested:
            return self._fake_quantize(x).to(x.dtype)
        # A clone keeps the structure that lets the result be added to other nested tensors.
        result = x.detach().clone()
        for part in result.unbind():
            part.copy_(self._fake_quantize(part[None])[0])
        return result
