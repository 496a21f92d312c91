"""The client for quantd. `quantd.transformers`, `.onnx` and `.torch` work on whole models, and need those extras."""

from ._client import Client
from ._http import Error, Unreachable
from ._max_calibrator import MaxCalibrator
from ._session import Session
from ._types import Calibration, Call, Observed, Quantized

__all__ = ["Calibration", "Call", "Client", "Error", "MaxCalibrator", "Observed", "Quantized", "Session", "Unreachable"]
