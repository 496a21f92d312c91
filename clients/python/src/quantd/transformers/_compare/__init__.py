"""How far a quantized model is from its float self."""

from ._measure import check_comparable, compare, measure

__all__ = ["check_comparable", "compare", "measure"]
