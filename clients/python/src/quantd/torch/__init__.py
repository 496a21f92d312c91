"""Calibrates a torch.nn.Module as it runs, and makes a copy that fake-quantizes. Needs the `torch` extra."""

from ._calibrate import calibrate
from ._convert import convert

__all__ = ["calibrate", "convert"]
