"""What the report says about a plan and its result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ._errors import some
from ._planning._layers import EMBEDDING, FUSED_EXPERTS, HEAD, leads_partners, owner
from ._planning._loader import is_conv1d
from ._planning._schemes import GROUP_SIZES
from ._planning._source import Source
from ._planning._weights import EXCLUDED, FUSED_WITH_KEPT, UNUSED, Plan, Weight
from ._report import Kept, Layer
from ._transfer import Written

_LEAST_SHARE = 0.5
_MOST_UNEXPECTED_SHARE = 0.1  # Of what is kept for a reason that the user does not expect.
_LEAST_SQNR_DB = 10  # Rounding to 4 bits gives about 20 dB.
_SUFFIXES = ("", "_packed", "_scale", "_shape", "_zero_point", "_global_scale")


def layers(plan: Plan, stored: Mapping[str, Mapping[str, Any]], written: Written, has_data: bool) -> list[Layer]:
    """`stored` is the daemon's list of the session's weights."""
    return [
        Layer(
            name=owner(weight.name),
            shape=list(weight.tensor.shape),
            scheme=weight.scheme.preset.name,
            group_size=weight.scheme.group_size,
            method=stored[weight.name]["method"],
            original_bytes=weight.tensor.nbytes,
            quantized_bytes=sum(
                written.entries[name].nbytes for end in _SUFFIXES if (name := weight.name + end) in written.entries
            ),
            sqnr_db=stored[weight.name]["report"]["sqnr_db"],
            output_sqnr_db=stored[weight.name]["report"].get("output_sqnr_db"),
            tokens=(stored[weight.name].get("rows") or 0) if has_data else None,
        )
        for weight in plan.quantized
    ]


def kept(plan: Plan) -> list[Kept]:
    return [
        Kept(name=weight.name, shape=list(weight.tensor.shape), bytes=weight.tensor.nbytes, reason=weight.why_kept)
        for weight in plan.kept
        if weight.tensor.is_matrix and weight.why_kept
    ]


def _shares(plan: Plan) -> dict[str | None, float]:
    """The share of the matrices' bytes that is kept for each reason, largest first. None stands for the quantized."""
    nbytes: Counter[str | None] = Counter()
    for weight in [*plan.quantized, *plan.kept]:
        nbytes[weight.why_kept] += weight.tensor.nbytes * weight.tensor.is_matrix
    return {reason: part / nbytes.total() for reason, part in nbytes.most_common() if part}


def quantized_share(plan: Plan) -> float:
    return _shares(plan)[None]


def notes(source: Source, plan: Plan, left_out: Collection[str]) -> Iterator[str]:
    for scheme in plan.schemes:
        if scheme.preset.takes_group_size and plan.recipe.group_size is None and scheme.group_size != GROUP_SIZES[0]:
            chosen = f"the group size is {scheme.group_size}" if scheme.group_size else "each channel has one scale"
            chosen = f"under {scheme.preset.name} {chosen}" if len(plan.schemes) > 1 else chosen
            yield f"{chosen}, since the usual group size of {GROUP_SIZES[0]} does not divide every layer's inner size"
    if drawn := [owner(weight.name) for weight in plan.quantized if weight.follows_override]:
        yield f"vLLM fuses {some(drawn)} with layers that have an override, so they have that scheme too"
    if fused := [owner(weight.name) for weight in plan.kept if weight.why_kept == FUSED_WITH_KEPT]:
        yield f"vLLM fuses {some(fused)} with layers that are kept, so they stay in float too"
    if plan.loading.dtype != source.dtype:
        yield "config.json has the dtype bfloat16, the only one in which transformers runs this scheme"
    if plan.loading.dequantize:
        is_weight_only = all(scheme.preset.activations == "float" for scheme in plan.schemes)
        effect = "" if is_weight_only else ", and does not quantize its activations"
        yield f'config.json has "dequantize": true, so transformers turns the codes into floats as it loads{effect}'
    if any(is_conv1d(source, each) for each in plan.quantized):
        yield "Conv1D layers are saved as [in, out], which transformers loads and vLLM does not"
    if left_out:
        yield f"these files were left out, as they belong to other copies of the weights: {some(left_out)}"


def _is_poor(layer: Layer) -> bool:
    """The solver moves weights far where their inputs are small, so a solved layer is judged by its output."""
    sqnr = layer["output_sqnr_db"] if layer["method"] == "gptq" else layer["sqnr_db"]
    return sqnr is not None and sqnr < _LEAST_SQNR_DB


def _has_short_fused_tile(weight: Weight) -> bool:
    side = weight.scheme.group_size if weight.scheme.preset.unit == "tile" else None
    return bool(side and weight.tensor.shape[0] % side) and leads_partners(weight.name)


def warnings(source: Source, plan: Plan, written: Written, quantized: list[Layer]) -> Iterator[str]:
    shares = _shares(plan)
    in_float = 1 - shares.pop(None)
    unexpected = sum(share for reason, share in shares.items() if reason not in (EMBEDDING, HEAD, EXCLUDED, UNUSED))
    if in_float > 1 - _LEAST_SHARE or unexpected > _MOST_UNEXPECTED_SHARE or FUSED_EXPERTS in shares:
        parts = ", ".join(f"{reason} ({share:.0%})" for reason, share in shares.items() if share >= 0.005)
        yield f"{in_float:.0%} of the matrices' bytes stay in float, for these reasons: {parts}"
    if written.with_nan:
        yield f"the float checkpoint has NaN in {some(written.with_nan)}, and so has the output"
    if source.missing:
        yield f"the float checkpoint is missing {some(source.missing)}, which the loader makes up, for the output too"
    if poor := [each["name"] for each in quantized if _is_poor(each)]:
        yield f"little is left of {some(poor)}, with an SQNR under {_LEAST_SQNR_DB} dB; consider excluding them"
    if plan.loading.fault:
        yield f"load this folder only in vLLM, and measure it there, as it could not be checked: {plan.loading.fault}"
    for size in {each.group_size for each in plan.schemes if each.preset.takes_group_size} - {None, *GROUP_SIZES}:
        yield f"vLLM's kernels do not take a group size of {size}; they take 32, 64 and 128"
    if short := [owner(weight.name) for weight in plan.quantized if _has_short_fused_tile(weight)]:
        yield (
            f"vLLM will refuse {some(short)}, whose rows do not fill whole tiles, and which it fuses with others; "
            "give a group size that divides them, or choose FP8_DYNAMIC"
        )
    if any(scheme.preset.bits == 4 for scheme in plan.schemes) and quantized[0]["tokens"] is None:
        yield (
            "with no data, weights are rounded to their nearest code, which at 4 bits can raise a small model's "
            "perplexity by a third; give some text with --data, or choose W8A16"
        )
