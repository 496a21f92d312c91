"""Feeding a session with a model's activations."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from .. import _histogram
from .._feeds import Feed, Inputs
from .._session import Session
from .._threads import started_pool
from .._types import Settings, Tensor
from ._gathering import Activations, Gatherer
from ._graph import File, Model, activations_of, inputs_of, without_links
from ._runner import Run, Runtime

if TYPE_CHECKING:
    from typing_extensions import Unpack

Batch = Mapping[str, Any] | Sequence[Any] | Tensor  # The model's inputs by name or in order, or its only one.


def activation_names(model: Model, op_types: Sequence[str] | None) -> list[str]:
    if not (activations := activations_of(model.graph, op_types)):
        raise ValueError(
            f"{os.fspath(model)} has no float tensor next to an operator that is to be quantized; if its layers are "
            "inside an If or a Loop, use quantize with tune=True"
        )
    return list(activations)


def _open_activations(model: Model, op_types: Sequence[str] | None, runtime: Runtime) -> tuple[Inputs, Run]:
    """The model's inputs, and a function from them to its activations."""
    names = activation_names(model, op_types)
    with without_links(model) as source:
        return inputs_of(model.graph), runtime.tap(source, model.graph, names)


def tap(
    model: File,
    *,
    op_types: Sequence[str] | None = None,
    providers: Sequence[Any] | None = None,
    threads: int | None = None,
) -> Callable[[Batch], dict[str, NDArray[Any]]]:
    """A function that runs `model` on a batch and returns its activations, named as the `onnxruntime` export needs.

    `op_types` are the operators that will be quantized: by default, all that ONNX Runtime can. `providers` and
    `threads` are for its inference session.
    """
    inputs, run = _open_activations(Model(model), op_types, Runtime(providers, threads))

    def run_batch(batch: Batch) -> dict[str, NDArray[Any]]:
        inputs.check(feed := inputs.feed(batch))
        return run(feed)

    return run_batch


def _progress_bar(batches: Any, is_shown: bool) -> Any:
    try:
        total = len(batches)
    except (TypeError, NotImplementedError):  # A data loader has a __len__ even when it has no length.
        total = None
    line = "calibrating [{bar:30}] {n}/{total_fmt} batches, {elapsed_s:.0f} s"
    return tqdm(iter(batches), total=total, bar_format=line, ascii=" #", mininterval=1, disable=not is_shown)


def refuse_moments(method: str | None) -> None:
    if method == "moments":
        raise ValueError(
            "method='moments' is for solving weights, and an ONNX model is built from ranges; choose another method, "
            "or use quantd.transformers with data"
        )


def feeds_of(inputs: Inputs, batches: Iterable[Batch], progress: bool) -> Iterator[Feed]:
    with _progress_bar(inputs.batches(batches), progress) as shown:
        for batch in shown:
            for feed in inputs.split(inputs.feed(batch)):
                inputs.check(feed)
                yield feed


def _send(session: Session, reduce: bool, key: str | None, settings: Settings, activations: Activations) -> None:
    def with_a_value(x: NDArray[Any]) -> NDArray[Any]:
        """The quantizer needs a range even for an empty tensor, such as Resize's `roi`, or a mask's lone infinity.

        Adding a 0 does no harm, since a quantized range always includes 0.
        """
        has_value = np.isfinite(x).any() if settings.get("non_finite") == "skip" else x.size
        return x if has_value else np.append(x, x.dtype.type(0))

    session.calibrate({name: with_a_value(x) for name, x in activations.items()}, reduce=reduce, key=key, **settings)


def _run_all(run: Run, feeds: Iterable[Feed], take: Callable[[int, Activations], None]) -> int:
    """`take` gets a batch's number and activations in another thread, while the model runs on the next."""
    count = 0
    with started_pool(1, "quantd") as taker:
        taken = taker.submit(lambda: None)
        for feed in feeds:
            activations = run(feed)
            taken.result()
            taken = taker.submit(take, count, activations)
            count += 1
        taken.result()
    return count


def _send_each(
    session: Session, run: Run, feeds: Iterable[Feed], reduce: bool, key: str | None, settings: Settings
) -> int:
    return _run_all(run, feeds, lambda index, x: _send(session, reduce, key and f"{key}/{index}", settings, x))


def send_gathered(
    session: Session, run: Run, feeds: Iterable[Feed], relus: Mapping[str, str], settings: Settings
) -> int:
    """Sends several batches at a time. A run that is cut short loses the last few, so it cannot be taken up again."""
    if settings.get("method") not in ("max", *_histogram.METHODS):  # The daemon needs each batch for the others.
        return _send_each(session, run, feeds, True, None, settings)
    gatherer = Gatherer(session, settings, relus, functools.partial(_send, session, True, None, settings))
    count = _run_all(run, feeds, lambda _, activations: gatherer.add(activations))
    gatherer.flush()
    return count


def calibrate(
    session: Session,
    model: File,
    batches: Iterable[Batch],
    *,
    op_types: Sequence[str] | None = None,
    providers: Sequence[Any] | None = None,
    threads: int | None = None,
    reduce: bool = True,
    key: str | None = None,
    progress: bool = True,
    **settings: Unpack[Settings],
) -> int:
    """Runs `model` on each of `batches`, and feeds its activations to `session`. Any number of workers may at once.

    Give each worker a `key` of its own. If a worker is restarted with its key and the same batches, no batch is
    counted twice. Returns the number of batches sent.
    """
    refuse_moments(settings.get("method"))
    inputs, run = _open_activations(Model(model), op_types, Runtime(providers, threads))
    return _send_each(session, run, feeds_of(inputs, batches, progress), reduce, key, settings)
