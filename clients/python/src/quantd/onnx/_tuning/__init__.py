"""Finds out how a model is best quantized, by trying. docs/onnx.md describes the steps."""

from ._search import Job, tune

__all__ = ["Job", "tune"]
