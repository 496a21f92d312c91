"""The output's config.json."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from .._session import Session
from ._conv1d import describe_blocks
from ._planning._layers import owner
from ._planning._source import Source
from ._planning._weights import Plan
from ._transfer import export_options


def _add_renamed_targets(source: Source, plan: Plan, groups: Mapping[str, Any]) -> None:
    """The daemon's patterns go by the names in the checkpoint, and the loader by those of its modules."""
    patterns = [
        (re.compile(target.removeprefix("re:")), group) for group in groups.values() for target in group["targets"]
    ]
    for weight in plan.quantized:
        if weight.target and weight.target != weight.name and not weight.is_expert:
            group = next(group for pattern, group in patterns if pattern.match(owner(weight.name)))
            group["targets"].extend(source.spellings(owner(weight.target)))


def make_config(source: Source, plan: Plan, session: Session) -> dict[str, Any]:
    exported = session.export("compressed-tensors", file="config", **export_options(plan))
    quantization = json.loads(exported)["quantization_config"] | {"ignore": plan.ignore}
    describe_blocks(plan, quantization)
    if len(quantization["config_groups"]) > 1:
        _add_renamed_targets(source, plan, quantization["config_groups"])
    quantization.pop("dequantize", None)
    if plan.loading.dequantize:
        quantization["dequantize"] = True
    # That key names the float model's file of weights.
    config = {key: value for key, value in source.config.items() if key != "transformers_weights"}
    # Without a dtype the loader takes that of the first tensor, which is no longer the same tensor.
    keys = [key for key in ("dtype", "torch_dtype") if config.get(key)]
    if not keys or plan.loading.dtype != source.dtype:
        config |= dict.fromkeys(keys or ["dtype"], str(plan.loading.dtype).removeprefix("torch."))
    return config | {"quantization_config": quantization}
