"""Reading the README and the manual."""

from __future__ import annotations

import re

from .daemon import ROOT


def blocks(page: str, language: str) -> list[str]:
    """The code blocks of `page` that are marked as `language`."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
