"""The second moments of one input, summed where the model runs."""

from __future__ import annotations

import math

import torch

from ..._moments import Moments

_ROWS_AT_ONCE = 512  # With fewer rows, a product spends its time on reading and writing the sums.
_BANDS = 12
_BAND_ROWS = 96


class Sums:
    """The lower triangle of XᵀX, in bands of rows. That takes about half the products and memory of the square."""

    def __init__(self, name: str, inputs: int):
        self.name = name
        self._inputs = inputs
        self._rows = 0
        self._bands: list[torch.Tensor] = []
        self._waiting: list[torch.Tensor] = []
        self._extremes: list[torch.Tensor] = []

    def add(self, rows: torch.Tensor, extremes: torch.Tensor) -> None:
        """Takes `rows`, in float32 and already weighted. `extremes` are their least and greatest values before that."""
        self._rows += len(rows)
        self._waiting.append(rows)
        self._extremes.append(extremes)
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self._fold()

    def _fold(self) -> None:
        if not self._waiting:
            return
        x = torch.cat(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
        self._waiting = []
        if not self._bands:
            # Lower bands waste less above the diagonal, and taller ones make better use of the processor.
            height = _BAND_ROWS * (1 if self._inputs < 1024 else max(2, self._inputs // _BANDS // _BAND_ROWS))
            ends = [min(start + height, self._inputs) for start in range(0, self._inputs, height)]
            shapes = [(end - number * height, end) for number, end in enumerate(ends)]
            # One large allocation goes back to the system when it is freed. Many small ones leave holes in the heap.
            sizes = list(map(math.prod, shapes))
            self._bands = list(map(torch.Tensor.view, x.new_zeros(sum(sizes)).split(sizes), shapes))
        for band in self._bands:
            end = band.shape[1]
            band.addmm_(x[:, end - len(band) : end].T, x[:, :end])

    def finish(self) -> Moments:
        self._fold()
        low, high = map(float, torch.cat(self._extremes).aminmax())
        # No number of the matrix exceeds the largest on its diagonal.
        largest = torch.cat([band[:, -len(band) :].diagonal() for band in self._bands]).max()
        if not all(map(math.isfinite, (low, high, float(largest)))):
            raise ValueError(
                f"the input of {self.name} holds NaN, or numbers too large to be squared; check the data, and the "
                "model's weights"
            )
        parts = [part for band in self._bands for part in band.split(_BAND_ROWS)]
        # Adding zero turns -0 into +0, so that the same sums always have the same bytes.
        return Moments(
            self.name, self._inputs, self._rows, low + 0.0, high + 0.0, lambda: (part.cpu().numpy() for part in parts)
        )
