"""Other libraries' errors, as part of a sentence of ours."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable


def summary(error: BaseException) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 240, placeholder=" ...").rstrip(".")


def some(names: Iterable[str]) -> str:
    """The first few of `names`, and how many more there are."""
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


class UnfitData(ValueError):
    """The data says nothing of a quantized model, since the float one cannot be measured on it either."""
