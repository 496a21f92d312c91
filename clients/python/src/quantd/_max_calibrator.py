"""NVIDIA's MaxCalibrator, with its state in the daemon."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Sequence
from typing import Any

from . import _state, _tensors
from ._client import Client
from ._http import Error
from ._session import Session
from ._types import Calibration, Floats, Settings


class MaxCalibrator:
    """Stands in for `pytorch_quantization.calib.MaxCalibrator`.

    Calibrators that are given the same `session` and `name` share one range, across processes and machines. With no
    `session`, the first batch makes a private one on `client`, or on the daemon at $QUANTD_URL.
    """

    def __init__(
        self,
        num_bits: int = 8,
        axis: int | Sequence[int] | None = None,
        unsigned: bool = False,
        track_amax: bool = False,
        *,
        session: Session | None = None,
        name: str = "input",
        client: Client | None = None,
    ):
        # These names are NVIDIA's, and its quantizers read and set them.
        self._num_bits = num_bits
        self._axis = axis
        self._unsigned = unsigned
        self._track_amax = track_amax

        self._client = session.client if session else client or Client()
        self._session = session
        self._private = session is None
        self._name = name
        self._torch_like: Any = None  # An empty tensor with the latest batch's dtype and device, if it was torch's.

    def collect(self, x: Any) -> None:
        """Adds a batch."""
        self._session = self._session or self._client.create_session()
        settings: Settings = {
            "method": "max",
            "convention": "pytorch_quantization",
            "num_bits": self._num_bits,
            "axis": self._axis,
            "unsigned": self._unsigned,
            "track_amax": self._track_amax,
        }
        self._session.calibrate(x, name=self._name, **settings)
        self._torch_like = x.detach().new_empty(0) if _tensors.is_torch(x) else None

    def compute_amax(self) -> Any:
        """The largest magnitudes so far, or None before the first batch.

        It has the batches' rank, with 1 in each reduced dimension, unless it is a single number. It is a torch
        tensor like the latest batch that this object collected, or else a numpy array.
        """
        found = self._read()
        if found is None or found.amax is None:
            return None
        amax = _keep_dimensions(found.amax, found)
        if self._torch_like is None:
            return amax
        return importlib.import_module("torch").from_numpy(amax).to(self._torch_like)

    @property
    def amaxs(self) -> list[Floats]:
        """Each batch's own amax, as numpy arrays."""
        if not self._track_amax:
            raise AttributeError("amaxs are kept only with track_amax=True")
        found = self._read(amaxs=True)
        if found is None or found.amaxs is None:
            return []
        return [_keep_dimensions(found.amaxs[batch, ...], found) for batch in range(len(found.amaxs))]

    def reset(self) -> None:
        """Forgets every batch, and `amaxs` too."""
        if self._session and self._read():
            self._session.reset(self._name)

    def _read(self, amaxs: bool = False) -> Calibration | None:
        try:
            return self._session.calibrator(self._name, amaxs=amaxs) if self._session else None
        except Error as error:
            if error.status != 404:
                raise
            return None

    def __deepcopy__(self, memo: dict[int, Any]) -> MaxCalibrator:
        """Copies a private session, so that a copied model does not feed the original's. A given session is shared."""
        twin = copy.copy(self)
        if self._private:
            twin._session = None
            if self._session and self._read():
                twin._session = self._client.create_session()
                twin._session.merge(self._session.export("state"))
        return twin

    def __repr__(self) -> str:
        return (
            f"MaxCalibrator(num_bits={self._num_bits} axis={self._axis} unsigned={self._unsigned} "
            f"track_amax={self._track_amax})"
        )


def _keep_dimensions(amax: Floats, calibration: Calibration) -> Floats:
    if amax.size == 1:
        return amax.reshape(())
    lengths = dict(zip(_state.kept_axes(calibration.settings["axis"], calibration.rank) or (), amax.shape, strict=True))
    return amax.reshape([lengths.get(axis, 1) for axis in range(calibration.rank)])
