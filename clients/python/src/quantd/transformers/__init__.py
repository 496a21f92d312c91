"""From a Hugging Face model to a quantized one that `from_pretrained` loads. It needs the extra `[transformers]`."""

from ._compare import compare
from ._comparison import Comparison
from ._quantize import quantize
from ._report import Report

__all__ = ["Comparison", "Report", "compare", "quantize"]
