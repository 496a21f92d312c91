"""llm-compressor's preset schemes, as the daemon's settings."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from .._checkpoint import Entry
from .._errors import some

# The first is the presets' own. vLLM's kernels take these sizes and no others.
GROUP_SIZES = (128, 64, 32)
_BLOCK_SIZES = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}


@dataclass(frozen=True)
class Preset:
    name: str
    dtype: str
    # What has a scale of its own. The user chooses the size of a group or a tile, and the dtype that of a block.
    unit: Literal["group", "channel", "tensor", "tile", "block"]
    activations: Literal["float", "dynamic", "static"] = "float"
    symmetric: bool = True

    @property
    def bits(self) -> int:
        return 4 if self.dtype.endswith("4") else 8

    @property
    def is_packed(self) -> bool:
        """Whether a layer has `weight_packed` in place of `weight`."""
        return self.unit == "group" or self.bits == 4

    @property
    def takes_group_size(self) -> bool:
        return self.unit in ("group", "tile")

    @property
    def loads_experts(self) -> bool:
        """transformers stacks single experts without their zero points, and drops int8 codes that are not packed."""
        return self.symmetric and (self.is_packed or self.dtype != "int8")

    @property
    def fault_with_experts(self) -> str | None:
        """What transformers does wrong with experts in a scheme that vLLM runs."""
        if self.dtype == "nvfp4":
            return "drops their global scales, and so computes with wrong weights"
        if self.dtype == "mxfp8" or self.unit == "tile":
            return "fails to load them"
        return "has no place for the scales of their inputs" if self.activations == "static" else None


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("W8A16", "int8", "group"),
        Preset("W8A8", "int8", "channel", "dynamic"),
        Preset("W4A16", "int4", "group"),
        Preset("W4A16_ASYM", "int4", "group", symmetric=False),
        Preset("FP8", "float8_e4m3fn", "tensor", "static"),
        Preset("FP8_DYNAMIC", "float8_e4m3fn", "channel", "dynamic"),
        Preset("FP8_BLOCK", "float8_e4m3fn", "tile", "dynamic"),
        Preset("NVFP4", "nvfp4", "block", "static"),
        Preset("NVFP4A16", "nvfp4", "block"),
        Preset("MXFP4", "mxfp4", "block", "dynamic"),
        Preset("MXFP4A16", "mxfp4", "block"),
        Preset("MXFP8", "mxfp8", "block", "dynamic"),
        Preset("MXFP8A16", "mxfp8", "block"),
    )
}
# For each scheme that needs data, the nearest one that does not.
WITHOUT_DATA = {"FP8": "FP8_DYNAMIC", "NVFP4": "NVFP4A16"}


@dataclass(frozen=True)
class Scheme:
    """A preset, fitted to a model."""

    preset: Preset
    group_size: int | None  # The size of a group or a block, or a tile's side. None if there are none.

    @property
    def block_size(self) -> int | list[int] | None:
        """As the daemon takes it and gives it."""
        return [self.group_size] * 2 if self.group_size and self.preset.unit == "tile" else self.group_size


@dataclass(frozen=True)
class Recipe:
    """What the user asked for."""

    preset: Preset
    group_size: int | None = None
    overrides: tuple[tuple[str, Preset], ...] = ()  # Of the globs that match a layer, the last counts.
    exclude: tuple[str, ...] = ()
    kv_cache: str | None = None
    vllm_only: bool = False

    @property
    def presets(self) -> list[Preset]:
        return [self.preset, *(preset for _, preset in self.overrides)]


def _find_preset(scheme: str) -> Preset:
    if (preset := PRESETS.get(str(scheme).strip().upper())) is None:
        raise ValueError(f"the scheme {scheme} is unknown; choose one of {', '.join(PRESETS)}")
    return preset


def _split_globs(texts: str | Iterable[str] | None) -> list[str]:
    """As in the daemon's `exclude`, commas separate globs."""
    listed = [texts] if isinstance(texts, str) else texts or ()
    return [glob.strip() for text in listed for glob in text.split(",") if glob.strip()]


def _read_overrides(override: Mapping[str, str] | str | Iterable[str] | None) -> Iterable[tuple[str, Preset]]:
    if isinstance(override, Mapping):
        override = [f"{globs}={scheme}" for globs, scheme in override.items()]
    for text in [override] if isinstance(override, str) else override or ():
        globs, _, scheme = text.rpartition("=")
        if not _split_globs(globs) or "=" in globs:
            raise ValueError(f"the override {text!r} is not one GLOB=SCHEME; write it as in '*down_proj=W8A16'")
        yield from ((glob, _find_preset(scheme)) for glob in _split_globs(globs))


def _check_group_size(size: int, presets: Collection[Preset]) -> None:
    if type(size) is not int or size < 1:
        raise ValueError(f"the group size is {size!r}; give a positive whole number such as 128, or leave it out")
    if any(preset.takes_group_size or _BLOCK_SIZES.get(preset.dtype) == size for preset in presets):
        return
    preset = next(iter(presets))
    has = f"one scale for each {preset.unit}, and no groups"
    if preset.unit == "block":
        has = f"blocks of {_BLOCK_SIZES[preset.dtype]}, and no others"
    raise ValueError(f"{preset.name} has {has}; leave the group size out")


def read_recipe(
    scheme: str,
    group_size: int | None,
    override: Mapping[str, str] | str | Iterable[str] | None,
    exclude: str | Iterable[str] | None,
    kv_cache: str | None,
    vllm_only: bool,
    has_data: bool,
) -> Recipe:
    """Refuses all that can be refused before the model is looked at."""
    if kv_cache is not None and str(kv_cache).upper() != "FP8":
        raise ValueError(f"the KV cache cannot be {kv_cache}; choose FP8, or leave it out")
    overrides, globs = tuple(_read_overrides(override)), tuple(_split_globs(exclude))
    recipe = Recipe(_find_preset(scheme), group_size, overrides, globs, kv_cache and "FP8", vllm_only)
    if group_size is not None:
        _check_group_size(group_size, recipe.presets)
    for preset in recipe.presets:
        if preset.activations == "static" and not has_data:
            raise ValueError(
                f"{preset.name} needs data, from which it takes the range of each layer's inputs; give some with "
                f"--data, or choose {WITHOUT_DATA[preset.name]}"
            )
    if kv_cache and not has_data:
        raise ValueError(
            "an FP8 KV cache needs data, from which it takes the range of keys and values; give some with --data"
        )
    return recipe


def fit_scheme(preset: Preset, given: int | None, matrices: Mapping[str, Entry]) -> Scheme:
    """If no size fits every matrix, groups and tiles of 8 bits become channels. Other schemes keep their misfits."""
    if not preset.takes_group_size:
        return Scheme(preset, _BLOCK_SIZES.get(preset.dtype))

    def misfits(size: int) -> list[str]:
        return [name for name, matrix in matrices.items() if matrix.shape[-1] % size]

    fitting = next((size for size in GROUP_SIZES if not misfits(size)), None)
    if given is not None and (names := misfits(given)):
        way_out = f"use {fitting}" if fitting else "leave the group size out"
        width = matrices[min(names)].shape[-1]
        raise ValueError(f"the group size {given} does not divide the inner size ({width}) of {some(names)}; {way_out}")
    if given or fitting or preset.bits == 8:
        return Scheme(preset, given or fitting)
    return Scheme(preset, min(GROUP_SIZES, key=lambda size: sum(matrices[name].nbytes for name in misfits(size))))
