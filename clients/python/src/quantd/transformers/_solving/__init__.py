"""Choosing codes from data: the model's inputs are summed here, and the daemon solves for each layer."""

from ._findings import add_findings
from ._job import Job
from ._ranks import Ranks
from ._samples import without_padding

__all__ = ["Job", "Ranks", "add_findings", "without_padding"]
