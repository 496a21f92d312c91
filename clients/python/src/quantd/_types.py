"""What calls take and return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

Tensor = ArrayLike  # A torch tensor is an ArrayLike too.
Floats = NDArray[np.float32]


class Scheme(TypedDict, total=False):
    dtype: str | None
    num_bits: int | None
    unsigned: bool | None
    symmetric: bool | None
    narrow_range: bool | None
    axis: int | Sequence[int] | None
    block_size: int | Sequence[int] | None  # A sequence is the shape of a tile.
    convention: Literal["onnx", "pytorch", "pytorch_quantization", "compressed_tensors", "modelopt", "torchao"] | None


class Format(Scheme, total=False):
    scaling_mode: Literal["floor", "rceil"] | None


class SchemeAndRange(Format, total=False):
    scale: Tensor | None
    global_scale: Tensor | None
    zero_point: Tensor | None
    amax: Tensor | None
    min: Tensor | None
    max: Tensor | None


class QuantizeOptions(SchemeAndRange, total=False):
    threshold: Tensor | None  # For `binary`: one number, or one for each index of the last axis.


class Question(Scheme, total=False):
    """The settings that can be changed when a calibrator is read, to get another range from the same data."""

    method: str | None
    percentile: float | None


class Settings(Question, total=False):
    averaging_constant: float | None
    track_amax: bool | None
    non_finite: Literal["error", "skip"] | None


class WeightOptions(Format, total=False):
    global_scale: float | None  # This and `amax` are for nvfp4.
    amax: float | None
    activations: Literal["float", "per_token", "dynamic", "static"] | None
    scale_dtype: str | None
    linear: bool | None
    calibrator: str | None  # The moments of the weight's inputs, which `method="gptq"` needs.
    damping: float | None
    signed_scales: bool | None


class Call(TypedDict):
    """A solve that is running."""

    id: str  # Its X-Request-Id.
    session: str
    name: str
    stage: str
    progress: float  # From 0 to 1.
    seconds: float


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes, and all that `Client.dequantize` needs to read them."""

    values: NDArray[Any]  # For a float dtype, bit patterns.
    scale: Floats | None  # None for `binary`, as is `zero_point`.
    zero_point: NDArray[Any] | None
    scheme: dict[str, Any]
    report: dict[str, Any] | None
    global_scale: Floats | None = field(default=None, kw_only=True)  # Only nvfp4 has one.


@dataclass(frozen=True, eq=False)
class Observed:
    """What a calibrator has seen. The arrays have the shape of its channels, and are None until it has a value."""

    batches: int
    count: int
    skipped: int
    min: Floats | None
    max: Floats | None
    observed_amax: Floats | None
    inputs: int | None = field(default=None, kw_only=True)  # This and `rows` are None but for method="moments".
    rows: int | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Calibration(Observed):
    """What a calibrator has seen, and the range that its method makes of it."""

    amax: Floats | None
    scale: Floats | None
    zero_point: NDArray[np.int32] | None
    amaxs: Floats | None  # One row for each batch, under `track_amax`.
    rank: int
    frozen: bool
    histogram: dict[str, Any] | None  # If asked for: `zeros`, and the `low`, `high` and `counts` of its buckets.
    settings: dict[str, Any]
    # These two are estimates, which only a histogram gives. `sqnr_db` is None too if its range loses nothing.
    sqnr_db: float | None = field(default=None, kw_only=True)
    zeroed_share: float | None = field(default=None, kw_only=True)  # Of the nonzero values, those that become 0.
    mean: Floats | None = field(default=None, kw_only=True)  # Only for method="mean".


def _floats(numbers: Any) -> Floats | None:
    if numbers is None:
        return None
    doubles = np.array(numbers, np.float64)
    # Python reads a JSON number as a double, so it is rounded twice on its way to float32. Among the shortest decimals
    # of all float32 values, only 7.038531e-26 comes out wrong that way.
    return np.where(np.abs(doubles) == 7.038531e-26, np.nextafter(doubles, 0), doubles).astype(np.float32)


def read_quantized(reply: Mapping[str, Any]) -> Quantized:
    rest = dict(reply)
    values, scale, zero_point, report = (rest.pop(name, None) for name in ("values", "scale", "zero_point", "report"))
    global_scale = rest.pop("global_scale", None)
    return Quantized(values, scale, zero_point, rest, report, global_scale=global_scale)


def read_observed(reply: Mapping[str, Any]) -> Observed:
    ranges = (_floats(reply[name]) for name in ("min", "max", "observed_amax"))
    moments = {name: reply.get(name) for name in ("inputs", "rows")}
    return Observed(reply["batches"], reply["count"], reply["skipped"], *ranges, **moments)


def read_calibration(reply: Mapping[str, Any]) -> Calibration:
    zero_point = reply.get("zero_point")
    return Calibration(
        **vars(read_observed(reply)),
        amax=_floats(reply.get("amax")),
        scale=_floats(reply.get("scale")),
        zero_point=None if zero_point is None else np.array(zero_point, np.int32),
        amaxs=_floats(reply.get("amaxs")),
        rank=reply.get("rank") or 0,
        frozen=reply["frozen"],
        histogram=reply.get("histogram"),
        settings={name: value for name, value in reply.items() if name in Settings.__optional_keys__},
        sqnr_db=reply.get("sqnr_db"),
        zeroed_share=reply.get("zeroed_share"),
        mean=_floats(reply.get("mean")),
    )
