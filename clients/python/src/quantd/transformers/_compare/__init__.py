"""How far a quantized model is from its float self."""

from ._measure import compare, measure, why_not_comparable

__all__ = ["compare", "measure", "why_not_comparable"]
