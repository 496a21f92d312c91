"""The steps from a float model to a quantized folder."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._client import Client
from .._session import Session
from . import _findings
from ._check import Checker
from ._compare import check_comparable, measure
from ._data import DataSource, check_data
from ._errors import summary
from ._folder import local_files, locate, other_files
from ._loading import quietly
from ._output import new_folder, refuse_existing, write_json
from ._planning._plan import Plan, make_plan
from ._planning._schemes import find_preset
from ._planning._source import Source, open_source
from ._report import REPORT_FILE, Check, Report
from ._transfer import open_session, upload, write_weights


def _globs(exclude: str | Iterable[str] | None) -> list[str]:
    """As in the daemon's `exclude`, commas separate globs."""
    texts = [exclude] if isinstance(exclude, str) else exclude or ()
    return [glob.strip() for text in texts for glob in text.split(",") if glob.strip()]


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


def _config(source: Source, plan: Plan, session: Session) -> dict[str, Any]:
    exported = session.export("compressed-tensors", file="config", activations=plan.preset.activations)
    quantization = json.loads(exported)["quantization_config"] | {"ignore": plan.ignore}
    if plan.dequantize:
        quantization["dequantize"] = True
    # That key names the float model's file of weights.
    config = {key: value for key, value in source.config.items() if key != "transformers_weights"}
    # Without a dtype the loader takes that of the first tensor, which is no longer the same tensor.
    if not (config.get("dtype") or config.get("torch_dtype")):
        config["dtype"] = str(source.dtype).removeprefix("torch.")
    return config | {"quantization_config": quantization}


def _left_out(source: Source, names: Iterable[str], copied: Iterable[str]) -> list[str]:
    replaced = {"config.json", *copied, *(file.name for file in source.files)}
    return [name for name in names if name not in replaced and not re.search(r"\.index\.json$|__pycache__", name)]


def _copy_files(source: Source, names: Iterable[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / name, folder / name)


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
    trust_remote_code: bool = False,
) -> Report:
    """Quantizes `model`, a folder or a Hugging Face id, into the new folder `output`, and returns the report.

    The folder appears whole or not at all. Whatever stands in the way is a ValueError that names the way out.

    scheme: W8A16, W8A8, W4A16, W4A16_ASYM or FP8_DYNAMIC, as llm-compressor names them.
    group_size: how many weights share a scale, by default the largest of 128, 64 and 32 that fits.
    data, samples, length: if given, the result is measured against the float model, as by `compare`.
    exclude: globs for modules or tensors that stay in float.
    session: the daemon's session that keeps the codes. By default a temporary one is used.
    client: the daemon to use, by default that of `Client()`.
    device: where the check and the comparison run the model.
    check: whether to load the result, compare its weights with the stored ones, and run it.
    progress: whether to show progress bars on standard error.
    trust_remote_code: whether the model's own Python code may run.
    """
    preset = find_preset(scheme, group_size)
    destination = Path(output).expanduser()
    refuse_existing(destination)
    _refuse_absent(device)
    if data is None and (samples is not None or length is not None):
        raise ValueError("samples and length choose from the data, and there is none; give data, or leave them out")
    if isinstance(session, Session):
        client, session = session.client, session.id
    checked_data = None if data is None else check_data(data, samples, length)

    with contextlib.nullcontext() if progress else quietly():
        source_folder = locate(model)
    with quietly():
        source = open_source(source_folder, trust_remote_code)
        plan = make_plan(source, preset, group_size, _globs(exclude), partial(_is_default_glob, client))
    if checked_data is not None:
        check_comparable(source_folder, checked_data, length=length, device=device, trust_remote_code=trust_remote_code)
    sizes = local_files(source_folder)
    others = other_files(source_folder, sizes, source.files)
    # The loader casts scales to the model's dtype, so the codes are chosen for scales of that type.
    scale_dtype = source.dtype if source.dtype.itemsize == 2 else torch.float32
    least_bytes = sum(weight.tensor.count for weight in plan.quantized) * preset.bits // 8
    least_bytes += sum(weight.tensor.nbytes for weight in plan.kept) + sum(sizes[name] for name in others)

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(new_folder(destination, least_bytes))
        store = stack.enter_context(open_session(client or stack.enter_context(Client()), session, plan))
        upload(store, plan, scale_dtype, progress)
        written = write_weights(store, plan, folder, progress)
        write_json(folder / "config.json", _config(source, plan, store))
        _copy_files(source, others, folder)

        layers = _findings.layers(plan, store.weights(), written)
        report = Report(
            model=os.fspath(model),
            output=os.fspath(output),
            architecture=type(source.model).__name__,
            scheme=preset.name,
            group_size=plan.group_size,
            original_bytes=sum(file.stat().st_size for file in source.files),
            quantized_bytes=written.nbytes,
            quantized_share=_findings.quantized_share(plan),
            layers=layers,
            kept=_findings.kept(plan),
            notes=list(_findings.notes(source, plan, group_size, _left_out(source, sizes, others))),
            warnings=list(_findings.warnings(source, plan, written, layers)),
            check=Check(status="not done", detail="it was turned off", tensors=0, forward=False),
            comparison=None,
        )
        if check:
            checker = Checker(source, plan, store, scale_dtype, device, trust_remote_code, progress)
            report["check"] = checker.check(folder, written.nbytes)
            if report["check"]["status"] != "passed":
                report["warnings"].append(f"the result was not checked: {report['check']['detail']}")
        if checked_data is not None:
            options: dict[str, Any] = {"device": device, "trust_remote_code": trust_remote_code, "progress": progress}
            comparison = measure(source_folder, folder, checked_data, samples=samples, length=length, **options)
            comparison["model"], comparison["output"] = report["model"], report["output"]
            report["comparison"] = comparison
            report["warnings"] += comparison["warnings"]
        write_json(folder / REPORT_FILE, report)
    return report
