"""Sending a block's weights to be solved, once its moments are all in the session."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._planning._layers import owner
from .._planning._source import Source
from .._planning._weights import Weight
from .._settings import Settings
from .._transfer import batches, send_weights
from ._layers import layers_of, why_rounded
from ._ledger import Ledger
from ._ranges import send_input_ranges

_LEAST_DAMPING, _MOST_DAMPING = 0.1, 1000.0
_FEWEST_ROWS_TO_TRUST = 8


def _damping(inputs: int, rows: int) -> float:
    """Sums of few rows are mostly chance, and codes that are fitted to them do worse on other data.

    The noise in them grows with inputs / rows, and so does the damping that does best on other data.
    """
    return _MOST_DAMPING if rows < _FEWEST_ROWS_TO_TRUST else min(max(inputs / rows, _LEAST_DAMPING), _MOST_DAMPING)


def _has_signed_scales(weight: Weight) -> bool:
    """Negative scales use every integer code, but vLLM's kernels for quantized activations get them wrong."""
    return weight.scheme.preset.symmetric and weight.scheme.preset.unit == "group"


def _method(weight: Weight, calibrator: str, rows: int) -> dict[str, Any]:
    if rows == 1:  # At any damping, one token leads the search for scales astray.
        return {"method": "mse", "calibrator": calibrator}
    options = {"damping": _damping(weight.matrix.shape[-1], rows), "signed_scales": _has_signed_scales(weight)}
    return {"method": "gptq", "calibrator": calibrator, **options}


@dataclass(frozen=True)
class Solver:
    ledger: Ledger
    source: Source
    settings: Settings
    keeps_moments: bool

    def unsolved(self, weights: Sequence[Weight]) -> list[Weight]:
        """Those of `weights` that the session does not hold in this plan's scheme."""
        stored = self.ledger.weights()

        def is_solved(weight: Weight, found: Mapping[str, Any]) -> bool:
            # A run with no data uses the method "max".
            is_gptq = found.get("method") == "gptq" and bool(found.get("signed_scales")) == _has_signed_scales(weight)
            return (is_gptq or found.get("method") == "mse") and self.settings.is_stored_so(weight, found)

        return [weight for weight in weights if not is_solved(weight, stored.get(weight.name, {}))]

    def solve(self, block: str, weights: Sequence[Weight], rows: Mapping[str, int]) -> None:
        """Solves this rank's share of a block. A weight with no moments is rounded.

        `rows` must be read before this call. Then, if another rank has deleted a weight's moments, it is seen solved.
        """
        # A layer that is called in several ways may be in several calibrators, and takes the one with the most rows.
        calibrators = {layer: name for name in sorted(rows, key=rows.__getitem__) for layer in layers_of(name)}
        shared = defaultdict(list)
        for weight in self.unsolved(weights):
            shared[None if why_rounded(self.source, weight) else calibrators.get(owner(weight.name))].append(weight)
        own = {calibrator: share for calibrator, share in shared.items() if self.ledger.ranks.owns(calibrator or block)}
        send_input_ranges(self.ledger.session, [weight for share in own.values() for weight in share])
        for calibrator, share in own.items():
            for alike in self.settings.split(share):
                if calibrator is None:
                    for batch in batches(alike):
                        self._send(batch, {"method": "mse"})
                else:
                    self._send(alike, _method(alike[0], calibrator, rows[calibrator]))
            if calibrator is not None and not self.keeps_moments:
                self.ledger.session.delete_calibrator(calibrator)

    def _send(self, weights: Sequence[Weight], method: Mapping[str, Any]) -> None:
        query = {**self.settings.query(weights[0]), **method}
        self.ledger.patiently(lambda: send_weights(self.ledger.session, weights, query, self.ledger.stop))
