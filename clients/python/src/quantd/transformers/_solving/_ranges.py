"""The calibrators from which the daemon's export takes the scales of static inputs, and of the KV cache.

They keep the largest magnitude that they are sent, so sending one again, as a resumed run may, changes nothing.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ..._session import Session
from .._errors import some
from .._planning._layers import owner
from .._planning._schemes import WITHOUT_DATA
from .._planning._weights import Plan, Weight
from ._layers import layers_of

CACHE = "(KV cache)"  # This stands for a block in the ledger. Its mark says that a rank has sent the cache's ranges.


def _send(session: Session, ranges: Mapping[str, float]) -> None:
    if ranges:
        session.calibrate({name: np.array([amax], np.float32) for name, amax in ranges.items()})


def _static(weights: Iterable[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.scheme.preset.activations == "static"]


def _input_of(weight: Weight) -> str:
    return f"{owner(weight.name)}._input_quantizer"


def send_input_ranges(session: Session, weights: Sequence[Weight]) -> None:
    """Copies the ranges of the static layers among `weights` out of their moments, which may be deleted afterwards."""
    if not (static := _static(weights)):
        return
    seen: dict[str, float] = defaultdict(float)
    for name, calibrator in session.calibrators().items():
        if calibrator.rows and calibrator.observed_amax is not None:
            seen |= {layer: max(seen[layer], float(calibrator.observed_amax)) for layer in layers_of(name)}
    _send(session, {_input_of(each): seen[owner(each.name)] for each in static if owner(each.name) in seen})


def complete_ranges(session: Session, plan: Plan) -> None:
    """Gives each expert that no token reached the largest range of its peers, and refuses any other lack."""
    static = _static(plan.quantized)
    if not static and not plan.caches:
        return
    known = {name: float(each.amax.max()) for name, each in session.calibrators().items() if each.amax is not None}
    peers_of = partial(re.sub, r"\bexperts\.\d+", "experts")
    largest: dict[str, float] = defaultdict(float)
    for name, amax in known.items():
        largest[peers_of(name)] = max(largest[peers_of(name)], amax)
    lacking = [weight for weight in static if _input_of(weight) not in known]
    if unreached := [weight for weight in lacking if peers_of(_input_of(weight)) not in largest]:
        preset = unreached[0].scheme.preset.name
        raise ValueError(
            f"{preset} needs the range of each layer's inputs, and the data gave none for "
            f"{some([owner(weight.name) for weight in unreached])}; exclude those layers, or give them "
            f"{WITHOUT_DATA[preset]} with --override"
        )
    if idle := [name for name in plan.caches.values() if f"{name}._k_quantizer" not in known]:
        raise ValueError(
            f"the data put nothing in the KV cache of {some(idle)}; give data that does, or leave --kv-cache out"
        )
    _send(session, {_input_of(weight): largest[peers_of(_input_of(weight))] for weight in lacking})


class CacheRanges:
    """Watches the keys and values that a model puts in its cache, at the place where the loader will quantize them."""

    def __init__(self, caches: Mapping[str, str]):
        self._caches = caches
        self._seen: dict[str, list[torch.Tensor]] = defaultdict(list)

    def watch(self, model: Any) -> None:
        if not self._caches:
            return
        # Only a KV cache needs the library here, so other runs do not wait for its import.
        from compressed_tensors.modeling import initialize_hooked_kv_cache, register_key_hook, register_value_hook

        for module, name in self._caches.items():
            attention = model.get_submodule(module)
            initialize_hooked_kv_cache(model, attention)
            register_key_hook(attention, partial(self._note, f"{name}._k_quantizer"))
            register_value_hook(attention, partial(self._note, f"{name}._v_quantizer"))

    def _note(self, name: str, _attention: Any, states: torch.Tensor) -> None:
        if states.numel():
            self._seen[name].append(states.abs().amax())

    def send(self, session: Session) -> None:
        ranges = {name: float(torch.stack(seen).amax()) for name, seen in self._seen.items()}
        if spoilt := [owner(name) for name, amax in ranges.items() if not math.isfinite(amax)]:
            raise ValueError(f"the KV cache of {some(spoilt)} holds NaN; check the data, and the model's weights")
        _send(session, ranges)
