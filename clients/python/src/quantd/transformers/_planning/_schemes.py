"""llm-compressor's preset schemes, as the daemon's settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .._checkpoint import Entry
from .._errors import some

# The first is the presets' own. vLLM's kernels take these sizes and no others.
GROUP_SIZES = (128, 64, 32)
_OTHER_PRESETS = ("FP8", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16", "MXFP8")


@dataclass(frozen=True)
class Preset:
    name: str
    dtype: str
    symmetric: bool = True
    activations: str = "float"

    @property
    def bits(self) -> int:
        return 4 if self.dtype == "int4" else 8

    @property
    def is_packed(self) -> bool:
        """Whether its codes are packed into words. These are also the schemes that have groups."""
        return self.activations == "float"

    @property
    def loads_experts(self) -> bool:
        """transformers stacks single experts without their zero points, and drops int8 codes that are not packed."""
        return self.symmetric and (self.is_packed or self.dtype != "int8")


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("W8A16", "int8"),
        Preset("W8A8", "int8", activations="per_token"),
        Preset("W4A16", "int4"),
        Preset("W4A16_ASYM", "int4", symmetric=False),
        Preset("FP8_DYNAMIC", "float8_e4m3fn", activations="per_token"),
    )
}


def find_preset(scheme: str, group_size: int | None) -> Preset:
    preset = PRESETS.get(str(scheme).upper())
    if preset is None:
        fault = "is not supported" if str(scheme).upper() in _OTHER_PRESETS else "is unknown"
        raise ValueError(f"the scheme {scheme} {fault}; choose one of {', '.join(PRESETS)}")
    if group_size is not None and not preset.is_packed:
        raise ValueError(f"{preset.name} has one scale for each channel, and no groups; leave the group size out")
    if group_size is not None and (type(group_size) is not int or group_size < 1):
        raise ValueError(f"the group size is {group_size!r}; give a positive whole number such as 128, or leave it out")
    return preset


def choose_group_size(preset: Preset, given: int | None, matrices: Mapping[str, Entry]) -> int | None:
    """None means a scale for each channel. At 4 bits, the size that is chosen may not fit every matrix."""

    def misfits(size: int) -> list[str]:
        return [name for name, matrix in matrices.items() if matrix.shape[-1] % size]

    fitting = next((size for size in GROUP_SIZES if not misfits(size)), None)
    if given is not None and (names := misfits(given)):
        way_out = f"use {fitting}" if fitting else "leave the group size out"
        width = matrices[min(names)].shape[-1]
        raise ValueError(f"the group size {given} does not divide the inner size ({width}) of {some(names)}; {way_out}")
    if given is not None or not preset.is_packed:
        return given
    if fitting or preset.bits == 8:
        return fitting
    return min(GROUP_SIZES, key=lambda size: sum(matrices[name].nbytes for name in misfits(size)))
