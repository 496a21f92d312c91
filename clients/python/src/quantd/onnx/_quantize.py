"""From a float model and batches to a quantized model that was checked."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import onnx

from .._client import Client, temporary_session
from .._feeds import Feed
from .._http import Error
from .._quality import judge
from .._session import Session
from .._types import Settings
from . import _check, _tuning
from ._build import activation_scheme, check_options, prepared, write
from ._calibrate import Batch, activation_names, feeds_of, refuse_moments, send_gathered
from ._graph import File, Model, data_files, graphs, inputs_of, quantized_operator, relus_among, without_links
from ._report import Report
from ._runner import Runtime

_BATCHES_TO_COMPARE = 4
_SMALLEST_FILE_TO_JUDGE, _MOST_SIZE_LEFT = 2**15, 0.7
_USE_TUNE = "use tune=True with no other options"
_AFTER_TUNING = "test it on your own task before you use it, and if it falls short there, keep the float model"


def _unused(session: Session) -> Session:
    """The ranges of an earlier run would be mixed with this one's."""
    try:
        is_used = any(each.batches for each in session.calibrators().values())
    except Error as error:
        if error.status != 404:
            raise
        return session
    if is_used:
        raise ValueError(f"session {session.id!r} already holds ranges; name a new session, or delete that one")
    return session


def _settings(method: str | None, percentile: float | None, averaging_constant: float | None) -> Settings:
    method = method or ("max" if percentile is None else "percentile")
    refuse_moments(method)
    if percentile is not None and method != "percentile":
        raise ValueError(f"method={method!r} takes no percentile; leave one of them out")
    if averaging_constant is not None and method != "moving_average":
        raise ValueError("averaging_constant needs method='moving_average'")
    return {"method": method, "percentile": percentile, "averaging_constant": averaging_constant}


def _doubts(model: Model) -> Iterator[str]:
    """What keeps quantize_static from doing all that its user expects."""
    graph = model.outline.graph
    if operator := quantized_operator(graph):
        yield f"the model is already quantized, as its {operator} shows, so errors add up; start from the float model"
    _, *bodies = graphs(graph)
    products = ("MatMul", "Gemm", "Conv")
    if inside := [node.name or node.output[0] for body in bodies for node in body.node if node.op_type in products]:
        yield (
            f"{len(inside)} layers stay in float because they are in a subgraph of an If or a Loop, such as "
            f"{inside[0]}; tune=True stores their weights in int8"
        )


def _doubts_of_size(before: int, after: int, options: Mapping[str, Any]) -> list[str]:
    is_selective = any(options.get(name) for name in ("op_types_to_quantize", "nodes_to_quantize", "nodes_to_exclude"))
    if is_selective or before < _SMALLEST_FILE_TO_JUDGE or after < _MOST_SIZE_LEFT * before:
        return []
    return [
        f"the file is still {after / before:.0%} of its size, since quantize_static leaves weights in float that are "
        f"in Constant nodes, in functions or in operators that it does not know; {_USE_TUNE}"
    ]


def _way_out(model: Model) -> str:
    """What to do if quantize_static's result is bad. Tuning takes neither quantized nor float16 models."""
    graph = model.outline.graph
    if quantized_operator(graph):
        return "the model was already quantized, so start from the float model"
    is_half = any(weight.data_type == onnx.TensorProto.FLOAT16 for weight in graph.initializer)
    return f"export the model in float32, and {_USE_TUNE}" if is_half else _USE_TUNE


@contextlib.contextmanager
def _explaining_masks(model: Model) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if error.status != 422:
            raise
        detail = f"{error.detail}. If that tensor holds an attention mask, {_way_out(model)}, which leaves masks alone"
        raise Error(error.status, error.code, detail, error.request_id) from None


def _calibrate(
    session: Session,
    model: Model,
    feeds: Iterable[Feed],
    runtime: Runtime,
    op_types: Sequence[str] | None,
    settings: Settings,
    check: bool,
) -> tuple[list[Feed], list[_check.Outputs]]:
    """With `check`, returns the first few feeds and the model's comparable outputs for them."""
    names = activation_names(model, op_types)
    constants = {each.name for each in model.graph.initializer}
    outputs = [each.name for each in model.graph.output if check and each.name not in constants]
    run = runtime.tap(model, model.graph, dict.fromkeys((*names, *outputs)))
    first: list[Feed] = []
    results: list[_check.Outputs] = []

    def activations(feed: Feed) -> dict[str, Any]:
        found = run(feed)
        if check and len(first) < _BATCHES_TO_COMPARE:
            first.append(feed)
            # ONNX Runtime's own arrays would keep all the memory of the run.
            results.append({name: copy.copy(found[name]) for name in outputs})
        return {name: found[name] for name in names}

    # Another provider may give a Relu's input and output in different precisions.
    relus = relus_among(model.graph, set(names)) if runtime.is_cpu else {}
    if not send_gathered(session, activations, feeds, relus, settings):
        raise ValueError("there were no batches to calibrate on")
    return first, _check.comparable(results, run(first[0])) if check else []


def _bytes_of(model: Model) -> int:
    return sum(each.stat().st_size for each in (Path(model), *data_files(model)))


def quantize(
    model: File,
    output: File,
    batches: Iterable[Batch],
    *,
    tune: bool = False,
    tune_seconds: float | None = None,
    check: bool = True,
    client: Client | None = None,
    session: Session | str | None = None,
    method: str | None = None,
    percentile: float | None = None,
    averaging_constant: float | None = None,
    non_finite: Literal["error", "skip"] = "error",
    providers: Sequence[Any] | None = None,
    threads: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Writes a quantized copy of `model`, and reports how far it is from the float one. A poor result is a warning.

    tune: whether to find out what suits this model, searching for at most `tune_seconds` (600). It takes neither
        `method` nor `options`.
    check: whether to load and measure the result. If it does not load, that is an error, and nothing is written.
    session: a new session in which to keep the ranges. By default they are deleted.
    method: `max` by default, or `percentile` if one is given.
    options: those of `quantize_static`, such as `per_channel` and `activation_type`.
    """
    settings = _settings(method, percentile, averaging_constant)
    check_options(output, options)
    given = {"method": method, "percentile": percentile, "averaging_constant": averaging_constant, **options}
    if tune and (chosen := [name for name, value in given.items() if value is not None]):
        raise ValueError(f"tune=True makes its own choices; leave out {', '.join(chosen)}, or else tune")
    if tune_seconds is not None and not (tune and 0 < tune_seconds < math.inf):
        raise ValueError("tune_seconds needs tune=True, and must be above 0")
    target = Path(output).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(output)} is a folder or a device; name a file for the model")
    client = client or (session.client if isinstance(session, Session) else Client())
    kept = None if session is None else _unused(client.session(session) if isinstance(session, str) else session)
    if kept and settings["method"] == "max":
        # This gives the same ranges, and keeps the histograms that the page shows.
        settings |= {"method": "percentile", "percentile": 100}
    original = Model(model)
    runtime, original_bytes, tuning = Runtime(providers, threads), _bytes_of(original), None

    with contextlib.ExitStack() as stack:
        # The files get their place only when they have passed the check.
        draft = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix=".quantd-", dir=target.parent)), target.name
        )
        source = stack.enter_context(without_links(original) if tune else prepared(original, options))
        scratch = stack.enter_context(temporary_session(client))
        if tune:
            job = _tuning.Job(scratch, kept or scratch, runtime, tune_seconds, progress)
            tuning, feeds, doubts = _tuning.tune(job, source, draft, batches)
            written, want = Model(draft), _check.comparable_outputs(source, feeds, runtime) if check else []
        else:
            settings = {**settings, "non_finite": non_finite, **activation_scheme(options)}
            with _explaining_masks(source):
                op_types = options.get("op_types_to_quantize")
                fed = feeds_of(inputs_of(source.graph), batches, progress)
                feeds, want = _calibrate(kept or scratch, source, fed, runtime, op_types, settings, check)
                written = write(kept or scratch, source, draft, options)
            doubts = list(_doubts(source)) or _doubts_of_size(original_bytes, _bytes_of(written), options)
        way_out = _AFTER_TUNING if tune else _way_out(source)
        quality = (
            _check.check(source, written, feeds, want, runtime, way_out, tuning) if check else judge({}, 0, [], way_out)
        )
        quantized_bytes = _bytes_of(written)
        if target.exists():
            shutil.copymode(target, draft)
        for each in (*data_files(written), draft):
            each.replace(target.parent / each.name)

    quality["warnings"] += doubts
    for warning in quality["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return {
        "model": os.fspath(model),
        "output": os.fspath(output),
        "original_bytes": original_bytes,
        "quantized_bytes": quantized_bytes,
        "session": kept.id if kept else None,
        "tuning": tuning,
        **quality,
    }
