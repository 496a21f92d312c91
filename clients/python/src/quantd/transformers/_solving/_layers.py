"""The layers whose inputs are summed, and the names of their calibrators."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from transformers.core_model_loading import dot_natural_key

from ..._moments import MOST_INPUTS
from .._planning._layers import owner
from .._planning._loader import is_conv1d
from .._planning._source import Source
from .._planning._weights import Plan, Weight
from ._blocks import block_of, find_blocks

_JOINER = "+"
_MOST_NAME_BYTES = 512


@dataclass(frozen=True)
class Layer:
    name: str  # As the report has it.
    parameter: str
    expert: int | None  # Its place in the parameter, if the loader stacks it with others.
    inputs: int
    block: str


def _inputs(source: Source, weight: Weight) -> int:
    return weight.tensor.shape[0 if is_conv1d(source, weight) else -1]


def why_rounded(source: Source, weight: Weight) -> str | None:
    """Why the solver cannot take `weight`, or None."""
    if is_conv1d(source, weight) and not weight.is_transposed:
        return "a Conv1D is solved only in a model with no other kind of layer, under one scheme of groups or channels"
    if _inputs(source, weight) > MOST_INPUTS:
        return f"the solver takes at most {MOST_INPUTS:,} inputs"
    return None


def find_layers(source: Source, plan: Plan) -> list[Layer]:
    places: dict[str, int] = {}
    for conversion in source.names.conversions({each.name: None for each in plan.quantized if each.is_expert}):
        by_pattern = defaultdict(list)
        for name, pattern in conversion.sources.items():
            by_pattern[pattern].append(name)
        places |= {name: place for names in by_pattern.values() for place, name in enumerate(names)}
    blocks = set(find_blocks(source.model))
    return [
        Layer(
            owner(each.name), each.target, places.get(each.name), _inputs(source, each), block_of(each.target, blocks)
        )
        for each in sorted(plan.quantized, key=lambda weight: dot_natural_key(weight.target or ""))
        if each.target and _inputs(source, each) <= MOST_INPUTS
    ]


def calibrator_names(layers: Iterable[str]) -> Iterator[str]:
    """The name for layers that share an input, or several if one would be too long.

    The name lists the layers, so a later run, or another rank, needs no pass to learn which layer has which moments.
    """
    members: list[str] = []
    for layer in layers:
        if members and len(_JOINER.join([*members, layer]).encode()) > _MOST_NAME_BYTES:
            yield _JOINER.join(members)
            members = []
        members.append(layer)
    yield _JOINER.join(members)


def layers_of(calibrator: str) -> Sequence[str]:
    return calibrator.split(_JOINER)
