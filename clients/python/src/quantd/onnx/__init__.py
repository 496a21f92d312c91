"""Calibrates and quantizes ONNX models. Needs the `onnx` extra."""

try:
    from ._build import build
    from ._calibrate import Batch as Batch
    from ._calibrate import calibrate, tap
    from ._graph import File as File
    from ._quantize import quantize
    from ._report import Report
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; install quantd with its extra, [onnx]", name=error.name) from None

__all__ = ["Report", "build", "calibrate", "quantize", "tap"]
