"""Sending a block's weights to be solved, once its moments are all in the session."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._planning._layers import owner
from .._planning._plan import Plan, Weight
from .._planning._source import Source
from .._transfer import batches, scheme_query, send_weights
from ._layers import layers_of, why_rounded
from ._ledger import Ledger

_LEAST_DAMPING, _MOST_DAMPING = 0.1, 1000.0
_FEWEST_ROWS_TO_TRUST = 8


def _damping(inputs: int, rows: int) -> float:
    """Sums of few rows are mostly chance, and codes that are fitted to them do worse on other data.

    The noise in them grows with inputs / rows, and so does the damping that does best on other data.
    """
    return _MOST_DAMPING if rows < _FEWEST_ROWS_TO_TRUST else min(max(inputs / rows, _LEAST_DAMPING), _MOST_DAMPING)


@dataclass(frozen=True)
class Solver:
    ledger: Ledger
    source: Source
    plan: Plan
    scale_dtype: torch.dtype
    keeps_moments: bool

    @property
    def _signed_scales(self) -> bool:
        """Negative scales use every code, but vLLM's kernels for quantized activations get them wrong."""
        return self.plan.preset.symmetric and self.plan.preset.activations == "float"

    def unsolved(self, weights: Sequence[Weight]) -> list[Weight]:
        """Those of `weights` that the session does not hold in this plan's scheme."""
        preset, stored = self.plan.preset, self.ledger.weights()
        scheme = {"dtype": preset.dtype, "symmetric": preset.symmetric, "block_size": self.plan.group_size}

        def is_solved(found: Mapping[str, Any]) -> bool:
            # A run with no data uses the method "max".
            is_gptq = found.get("method") == "gptq" and bool(found.get("signed_scales")) == self._signed_scales
            return (is_gptq or found.get("method") == "mse") and all(found.get(k) == v for k, v in scheme.items())

        return [weight for weight in weights if not is_solved(stored.get(weight.name, {}))]

    def solve(self, block: str, weights: Sequence[Weight], rows: Mapping[str, int]) -> None:
        """Solves this rank's share of a block. A weight with no moments is rounded.

        `rows` must be read before this call. Then, if another rank has deleted a weight's moments, it is seen solved.
        """
        # A layer that is called in several ways may be in several calibrators, and takes the one with the most rows.
        calibrators = {layer: name for name in sorted(rows, key=rows.__getitem__) for layer in layers_of(name)}
        shared = defaultdict(list)
        for weight in self.unsolved(weights):
            shared[None if why_rounded(self.source, weight) else calibrators.get(owner(weight.name))].append(weight)
        for calibrator, together in shared.items():
            if not self.ledger.ranks.owns(calibrator or block):
                continue
            if calibrator is None:
                for batch in batches(together):
                    self._send(batch, {"method": "mse"})
                continue
            self._send(together, self._method(calibrator, together[0].matrix.shape[-1], rows[calibrator]))
            if not self.keeps_moments:
                self.ledger.session.delete_calibrator(calibrator)

    def _method(self, calibrator: str, inputs: int, rows: int) -> dict[str, Any]:
        if rows == 1:  # At any damping, one token leads the search for scales astray.
            return {"method": "mse", "calibrator": calibrator}
        options = {"damping": _damping(inputs, rows), "signed_scales": self._signed_scales}
        return {"method": "gptq", "calibrator": calibrator, **options}

    def _send(self, weights: Sequence[Weight], method: Mapping[str, Any]) -> None:
        query = {**scheme_query(self.plan, self.scale_dtype), **method}
        self.ledger.patiently(lambda: send_weights(self.ledger.session, weights, query, self.ledger.stop))
