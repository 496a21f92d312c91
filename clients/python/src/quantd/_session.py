"""A session: its calibrators, its weights and their exports."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _moments, _state, _tensors
from ._download import Download, download, save_as
from ._http import Error, Request, T, segment
from ._types import (
    Calibration,
    Floats,
    Observed,
    Quantized,
    Question,
    Scheme,
    Settings,
    Tensor,
    WeightOptions,
    read_calibration,
    read_observed,
    read_quantized,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._client import Client


def _observed(reply: Mapping[str, Any]) -> dict[str, Observed]:
    return {name: read_observed(fields) for name, fields in reply["calibrators"].items()}


class Session:
    """A handle for a session, whose state is all in the daemon. `Client.session` and `create_session` make one."""

    def __init__(self, client: Client, id: str):
        if not id:
            raise ValueError("a session's id cannot be empty")
        self.client = client
        self.id = id
        self._transport = client._transport

    def __repr__(self) -> str:
        return f"{self.client!r}.session({self.id!r})"

    def _path(self, *segments: str) -> str:
        return "/".join(["/sessions", *map(segment, (self.id, *segments))])

    def info(self) -> dict[str, Any]:
        return dict(self._transport.read(self._path()))

    def delete(self) -> None:
        self._transport.write("DELETE", self._path(), {})

    # Calibrators

    def calibrate(
        self,
        batch: Mapping[str, Tensor] | Tensor,
        /,
        *,
        name: str | None = None,
        reduce: bool = True,
        key: str | None = None,
        **settings: Unpack[Settings],
    ) -> dict[str, Observed]:
        """Feeds one tensor to the calibrator `name` ("input"), or each of a mapping to its own, all or nothing.

        With `reduce`, a summary is sent in place of the tensors, to the same effect. A batch that comes again with
        the same `key` within the daemon's --receipt-ttl (a day) counts once, even from another process. It then
        returns the calibrators as they are by that time.
        """
        if isinstance(batch, Mapping) and name is not None:
            raise TypeError("`name` is for a lone tensor; a mapping names its own")
        tensors = batch if isinstance(batch, Mapping) else {"input" if name is None else name: batch}
        if not tensors:
            raise ValueError("the batch has no tensors")
        if reduce and (summaries := _state.summarize_all(tensors, settings)):
            try:
                return self.merge(_state.encode(summaries), key=key)
            except Error as error:
                if error.status != 409 or error.code == "frozen":
                    raise
            # The summary may conflict because the calibrator has a setting, such as an axis, that this call left out.
            # The daemon applies stored settings to raw tensors, so they are sent instead. They need a different key:
            # a rerun of this call sends the summary again, and the daemon refuses one key with two bodies.
            key = key and f"{key}/raw"
        query = {"session": self.id, **settings}
        return _observed(self._transport.write("POST", "/calibrate", query, _tensors.encode(tensors), key))

    def merge(self, state: bytes, /, *, key: str | None = None) -> dict[str, Observed]:
        """Merges what `export("state")` gave, as if its batches had been sent here."""
        return _observed(self._transport.write("POST", self._path("merge"), {}, [state], key))

    def merge_moments(
        self,
        moments: Tensor,
        /,
        *,
        rows: int,
        name: str = "input",
        min: float | None = None,
        max: float | None = None,
        key: str | None = None,
    ) -> Observed:
        """Adds `X.T @ X`, summed elsewhere over `rows` rows of X, to a calibrator of the method "moments".

        `min` and `max` are those of X. A solve does not use them, and by default they are the bounds that the diagonal
        gives. A matrix that is not square, symmetric and finite is a ValueError.
        """
        state = _moments.encode([_moments.from_matrix(name, moments, rows, min, max)])
        return _observed(self._transport.write("POST", self._path("merge"), {}, state, key))[name]

    def create_calibrator(self, name: str = "input", **settings: Unpack[Settings]) -> None:
        self._transport.write("PUT", self._path("calibrators", name), {**settings, "amaxs": False})

    def calibrator(
        self, name: str = "input", *, histogram: bool = False, amaxs: bool = True, **question: Unpack[Question]
    ) -> Calibration:
        """The calibrator's range. `question` asks for the range under another scheme, method or percentile.

        `amaxs=False` leaves out the history that `track_amax` keeps, which grows with every batch.
        """
        path = self._path("calibrators", name)
        reply = self._transport.read(path, histogram=histogram or None, amaxs=None if amaxs else False, **question)
        return read_calibration(reply)

    def calibrators(self, **question: Unpack[Question]) -> dict[str, Calibration]:
        """Every calibrator of the session, by name, without its `amaxs`. `question` is as for `calibrator`."""
        reply = self._transport.read(self._path("calibrators"), **question)
        return {name: read_calibration(fields) for name, fields in reply["calibrators"].items()}

    def delete_calibrator(self, name: str) -> None:
        self._transport.write("DELETE", self._path("calibrators", name), {})

    def reset(self, name: str | None = None) -> None:
        """Forgets the data of one calibrator or of all, and keeps their settings."""
        self._transport.write("POST", self._path("reset"), {"name": name})

    def freeze(self, name: str | None = None, *, frozen: bool = True) -> None:
        """Makes one calibrator, or all, refuse every change until `frozen=False`."""
        self._transport.write("POST", self._path("freeze"), {"name": name, "frozen": frozen})

    def quantize(
        self,
        tensor: Tensor,
        /,
        *,
        name: str = "input",
        report: bool = False,
        packed: bool = False,
        **scheme: Unpack[Scheme],
    ) -> Quantized:
        """Quantizes with a calibrator's range and, unless `scheme` says otherwise, its scheme.

        With `dtype="binary"`, the threshold is the mean that a calibrator of the method "mean" keeps.
        """
        fields = {"session": self.id, "name": name, "report": report or None, "packed": packed or None, **scheme}
        return read_quantized(self.client.call("/quantize", input=_tensors.as_tensor(tensor), **fields))

    def fake_quantize(
        self, tensor: Tensor, /, *, name: str = "input", observe: bool = False, **settings: Unpack[Settings]
    ) -> Floats:
        """With `observe`, the calibrator is first fed the tensor, as in training."""
        fields = {"session": self.id, "name": name, "observe": observe or None, **settings}
        output: Floats = self.client.call("/fake-quantize", input=_tensors.as_tensor(tensor), **fields)["output"]
        return output

    # Exports

    def export(self, to: str, /, **options: Any) -> bytes:
        """The file for `to`: onnxruntime, tensorrt, pytorch_quantization, compressed-tensors or state."""
        return self._download_export(to, options, Download.read)

    def export_file(self, to: str, path: str | os.PathLike[str], /, **options: Any) -> None:
        """As `export`, streamed into `path`."""
        self._download_export(to, options, save_as(Path(path)))

    def _download_export(self, to: str, options: Mapping[str, Any], read: Callable[[Download], T]) -> T:
        return download(self._transport, Request("GET", self._path("export"), {"to": to, **options}), read)

    # Weights

    def quantize_weights(
        self, name: str, tensor: Tensor, /, *, method: str | None = None, **options: Unpack[WeightOptions]
    ) -> dict[str, Any]:
        """Stores `tensor` quantized. Returns its scheme, sizes and error report.

        With `method="gptq"`, the codes are solved for from the moments in `calibrator`.
        """
        body = _tensors.encode({"input": tensor})
        return dict(self._transport.write("PUT", self._path("weights", name), {"method": method, **options}, body))

    def quantize_checkpoint(
        self,
        path: str | os.PathLike[str],
        /,
        *,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        method: str | None = None,
        **options: Unpack[WeightOptions],
    ) -> dict[str, Any]:
        """Streams a safetensors checkpoint, or one shard of it, into the session's weights."""
        query = {"include": include, "exclude": exclude, "method": method, **options}
        return dict(self._transport.write("POST", self._path("weights"), query, Path(path)))

    def get_weights(self, name: str) -> Floats:
        """Stored weights, dequantized."""
        output: Floats = _tensors.exchange(self._transport, "GET", self._path("weights", name), {})["output"]
        return output

    def get_quantized_weights(self, name: str) -> Quantized:
        path = self._path("weights", name)
        return read_quantized(_tensors.exchange(self._transport, "GET", path, {"quantized": True}))

    def weights(self) -> dict[str, dict[str, Any]]:
        """The scheme, sizes and error report of each stored tensor."""
        return dict(self._transport.read(self._path("weights"))["weights"])

    def delete_weights(self, name: str) -> None:
        self._transport.write("DELETE", self._path("weights", name), {})

    def linear(
        self,
        weights: str,
        tensor: Tensor,
        /,
        *,
        bias: Tensor | None = None,
        activations: Literal["dynamic", "per_token", "per_block", "float"] | None = None,
    ) -> Floats:
        """`tensor @ W.T + bias`, where W is the stored tensor named `weights`.

        `activations="per_block"` multiplies in integers by a weight in groups, such as int4 with a `block_size`.
        """
        tensors = {"input": _tensors.as_tensor(tensor), "bias": None if bias is None else _tensors.as_tensor(bias)}
        reply = self.client.call("/linear", session=self.id, weights=weights, activations=activations, **tensors)
        output: Floats = reply["output"]
        return output
