"""From a Hugging Face model to a quantized one that `from_pretrained` loads. It needs the extra `[transformers]`."""

from ._report import Report

__all__ = ["Report"]
