"""The steps from a float model to a quantized folder."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._client import Client
from .._session import Session
from . import _findings
from ._check import Checker
from ._compare import measure, why_not_comparable
from ._compare._predictions import Inputs
from ._compare._samples import Sampler
from ._config import make_config
from ._data import MOST_DEFAULT_SAMPLES, Data, DataSource, check_data
from ._errors import UnfitData, summary
from ._folder import local_files, locate, other_files
from ._loading import quietly
from ._output import new_folder, refuse_existing, write_json
from ._planning._plan import make_plan
from ._planning._schemes import PRESETS, Recipe, read_recipe
from ._planning._source import Source, open_source
from ._planning._weights import EXCLUDED, MISFIT, Plan
from ._report import REPORT_FILE, Check, Report
from ._solving import Job, Ranks, add_findings, without_padding
from ._transfer import open_session, upload, write_weights

_MOST_REUSED_BATCHES = 32


def _is_default_glob(client: Client | None, glob: str) -> bool:
    """An `exclude` for the routes has to repeat the daemon's defaults, so a list that is reused here may have them."""
    with contextlib.nullcontext(client) if client else Client() as asked:
        routes = asked._transport.read("/openapi.json")
    parameters = routes["components"]["parameters"].values()
    return any(glob in each["schema"].get("default", ()) for each in parameters if each["name"] == "exclude")


def _refuse_absent(device: str | torch.device | None) -> None:
    try:
        torch.empty(0, device=device)
    except Exception as error:
        raise ValueError(f"the device {device} cannot be used ({summary(error)}); name another, such as cpu") from error


def _left_out(source: Source, names: Iterable[str], copied: Iterable[str]) -> list[str]:
    replaced = {"config.json", *copied, *(file.name for file in source.files)}
    return [name for name in names if name not in replaced and not re.search(r"\.index\.json$|__pycache__", name)]


def _copy_files(source: Source, names: Iterable[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / name, folder / name)


def _widest_plan(source: Source, plan: Plan) -> Plan:
    """A plan with every layer that another scheme, group size or `exclude` could quantize."""
    if not any(weight.why_kept in (EXCLUDED, MISFIT) for weight in plan.kept):
        return plan
    try:
        with quietly():
            return make_plan(source, Recipe(PRESETS["W8A16"]), lambda _: False)
    except ValueError:  # The model can be quantized only with what is excluded.
        return plan


def _planned_report(model: str, output: str, source: Source, plan: Plan, rank: int) -> Report:
    """All of the report that is known before the work."""
    why_unchecked = (
        "it is left to rank 0"
        if rank
        else "transformers cannot load it rightly"
        if plan.loading.fault
        else "it was turned off"
    )
    return Report(
        model=model,
        output=output,
        architecture=type(source.model).__name__,
        scheme=plan.scheme.preset.name,
        group_size=plan.scheme.group_size,
        kv_cache=plan.recipe.kv_cache,
        original_bytes=sum(file.stat().st_size for file in source.files),
        quantized_bytes=0,
        quantized_share=_findings.quantized_share(plan),
        layers=[],
        kept=_findings.kept(plan),
        notes=[],
        warnings=[],
        check=Check(status="not done", detail=why_unchecked, tensors=0, forward=False),
        solving=None,
        comparison=None,
        rank=rank,
    )


def _add_comparison(
    report: Report, job: Job, folder: Path, used: list[Inputs], others: list[Inputs], device: str | torch.device | None
) -> None:
    """Measures the result on the samples that did not choose its codes, or if there are none, on those that did."""
    assert report["solving"] is not None
    if reason := why_not_comparable(job.source.folder, device, job.trust_remote_code):
        report["warnings"].append(f"the result was not measured: {reason}")
        return
    batches = others or used[:_MOST_REUSED_BATCHES]
    options: dict[str, Any] = {"device": device, "trust_remote_code": job.trust_remote_code, "progress": job.progress}
    try:
        comparison = measure(job.source.folder, folder, Data(batches[0], batches), samples=len(batches), **options)
    except UnfitData as error:
        report["warnings"].append(f"the result was not measured: {error}")
        return
    comparison["model"], comparison["output"] = report["model"], report["output"]
    report["comparison"] = comparison
    report["solving"]["compared_on"] = "other samples" if others else "the same samples"
    report["warnings"] += comparison["warnings"]
    if others:
        report["notes"].append("the comparison is on samples that had no part in choosing the codes")
    else:
        report["warnings"].append(
            "all the data went into choosing the codes, so the comparison is on the same samples, and flatters them; "
            "give more data or fewer samples, or compare on other data"
        )


def quantize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    scheme: str = "W4A16",
    group_size: int | None = None,
    data: DataSource | None = None,
    samples: int | None = None,
    length: int | None = None,
    exclude: str | Iterable[str] = (),
    session: str | Session | None = None,
    client: Client | None = None,
    device: str | torch.device | None = None,
    check: bool = True,
    progress: bool = True,
    *,
    override: Mapping[str, str] | str | Iterable[str] = (),
    kv_cache: str | None = None,
    vllm_only: bool = False,
    trust_remote_code: bool = False,
    distributed: bool = True,
) -> Report:
    """Quantizes `model`, a folder or a Hugging Face id, into the new folder `output`, and returns the report.

    The folder appears whole or not at all. Whatever stands in the way is a ValueError that names the way out.

    scheme: W8A16, W8A8, W4A16, W4A16_ASYM, FP8, FP8_DYNAMIC, FP8_BLOCK, NVFP4, NVFP4A16, MXFP4, MXFP4A16, MXFP8 or
        MXFP8A16, as llm-compressor names them. FP8 and NVFP4 need data.
    group_size: how many weights share a scale, by default the largest of 128, 64 and 32 that fits.
    data, samples, length: if given, the model is run on these samples, and the codes are solved for (GPTQ). The result
        is then measured on other samples of the data, as by `compare`.
    exclude: globs for modules or tensors that stay in float.
    session: the daemon's session that keeps the codes and the moments, so that a killed run resumes, and another
        scheme needs no new pass. By default a temporary one is used.
    client: the daemon to use, by default that of `Client()`.
    device: where the model runs.
    check: whether to load the result, compare its weights with the stored ones, run it, and measure it.
    progress: whether to show progress bars on standard error.
    override: other schemes for some layers, as `{glob: scheme}` or as texts "GLOB=SCHEME". The last match counts.
    kv_cache: "FP8" adds the scales for a quantized KV cache, and needs data.
    vllm_only: whether to write a folder that transformers would load wrongly. It can be neither checked nor measured.
    trust_remote_code: whether the model's own Python code may run.
    distributed: whether to share the work with other processes, if RANK and WORLD_SIZE are set, as by torchrun.
    """
    recipe = read_recipe(scheme, group_size, override, exclude, kv_cache, vllm_only, has_data=data is not None)
    destination = Path(output).expanduser()
    ranks = Ranks.from_environment() if distributed else Ranks()
    # With no data, or a session that has all the work, rank 0 may have written the folder before another rank starts.
    if ranks.rank == 0 or (data is not None and session is None):
        refuse_existing(destination)
    _refuse_absent(device)
    if data is None and (samples is not None or length is not None):
        raise ValueError("samples and length choose from the data, and there is none; give data, or leave them out")
    if isinstance(session, Session):
        client, session = session.client, session.id
    checked_data = None if data is None else check_data(data, samples, length, spare=MOST_DEFAULT_SAMPLES)

    with contextlib.nullcontext() if progress else quietly():
        source_folder = locate(model)
    with quietly():
        source = open_source(source_folder, trust_remote_code)
        is_default_glob = partial(_is_default_glob, client)
        plan = make_plan(source, recipe, is_default_glob, solves=data is not None)
    check = check and not plan.loading.fault
    job = None
    if checked_data is not None:
        sampler = Sampler(source_folder, length, trust_remote_code)
        batches, others = sampler.split(checked_data, samples)
        job = Job(
            source=source,
            plan=plan,
            widest=plan if session is None else _widest_plan(source, plan),
            samples=without_padding(batches, sampler.task),
            task=sampler.task,
            ranks=ranks,
            session_id=session,
            device=ranks.device(device),
            trust_remote_code=trust_remote_code,
            progress=progress,
        )
    report = _planned_report(os.fspath(model), os.fspath(output), source, plan, ranks.rank)
    sizes = local_files(source_folder)
    copied = other_files(source_folder, sizes, source.files)
    least_bytes = sum(weight.tensor.count * weight.scheme.preset.bits // 8 for weight in plan.quantized)
    least_bytes += sum(weight.tensor.nbytes for weight in plan.kept) + sum(sizes[name] for name in copied)

    with contextlib.ExitStack() as stack:
        client = client or stack.enter_context(Client())
        solved = job.solved(client, destination, is_file=isinstance(data, str | os.PathLike)) if job else None
        if ranks.rank > 0:
            with solved or contextlib.nullcontext():
                return report
        folder = stack.enter_context(new_folder(destination, least_bytes))
        store = stack.enter_context(solved or open_session(client, session, plan))
        if job is None:
            upload(store, plan, progress)
        written = write_weights(store, plan, folder, progress)
        write_json(folder / "config.json", make_config(source, plan, store))
        _copy_files(source, copied, folder)

        report["quantized_bytes"] = written.nbytes
        report["layers"] = _findings.layers(plan, store.weights(), written, has_data=job is not None)
        report["notes"] += _findings.notes(source, plan, _left_out(source, sizes, copied))
        report["warnings"] += _findings.warnings(source, plan, written, report["layers"])
        if job is not None:
            add_findings(report, job)
        if check:
            checker = Checker(source, plan, store, device, trust_remote_code, progress)
            report["check"] = checker.check(folder, written.nbytes)
            if report["check"]["status"] != "passed":
                report["warnings"].append(f"the result was not checked: {report['check']['detail']}")
        if check and job is not None:
            _add_comparison(report, job, folder, batches, others, device)
        write_json(folder / REPORT_FILE, report)
    return report
