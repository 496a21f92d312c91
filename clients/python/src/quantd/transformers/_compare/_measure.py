"""Running a float model and its quantized copy on the same data, to measure how far apart they are."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from .._check import available_memory
from .._comparison import FEW_SAMPLES, Comparison, Task, figures, signs_of_harm
from .._data import Data, DataSource, check_data
from .._errors import UnfitData, some, summary
from .._folder import locate, read_json
from .._loading import load, model_class, quietly, read_config
from ._predictions import Inputs, Predictions, moved, predict, with_answer
from ._samples import Sampler

_POSITIONS_AT_ONCE = 64  # A softmax over a large vocabulary takes several copies of the logits, so it is done in parts.
_MEMORY_MARGIN = 1.2  # The activations need room beside the weights.


def compare(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    data: DataSource,
    *,
    samples: int | None = None,
    length: int | None = None,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> Comparison:
    """Measures how far the quantized model `output` is from the float `model`, and warns if it is much worse.

    Each model is a folder or a Hugging Face id. `data` is a file of plain text or JSON Lines, or an iterable of
    strings, conversations or the model's inputs. At most `samples` items are used, and a text is cut to `length`
    tokens. Raises ValueError, with the cause and the way out, if the models cannot be compared on this data.
    """
    checked = check_data(data, samples, length)
    options: dict[str, Any] = {"device": device, "trust_remote_code": trust_remote_code, "progress": progress}
    comparison = measure(locate(model), locate(output), checked, samples=samples, length=length, **options)
    comparison["model"], comparison["output"] = os.fspath(model), os.fspath(output)
    for warning in comparison["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return comparison


def why_not_comparable(folder: Path, device: str | torch.device | None, trust_remote_code: bool) -> str | None:
    """Why the model in `folder` and a quantized copy of it cannot be held together, or None."""
    try:
        _place(folder, device, trust_remote_code)
    except ValueError as error:
        return str(error)
    return None


def measure(
    model: Path,
    output: Path,
    data: Data,
    *,
    samples: int | None = None,
    length: int | None = None,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> Comparison:
    """`compare` for two folders. Its warnings are only in the result."""
    if read_json(model / "config.json").get("quantization_config"):
        raise ValueError(f"{model} is quantized; name the float model first, and the quantized one second")
    sampler = Sampler(model, length, trust_remote_code)
    sampler.inputs(data.first)  # Data of the wrong kind should fail before the models are loaded.
    batches: Iterable[Inputs] = sampler.batches(data, samples)
    if isinstance(data.records, list):
        batches = list(batches)  # A file's samples are small, and their number lets the bar show the time left.
    where, dtype = _place(model, device, trust_remote_code)
    cautions: list[str] = []
    if not read_json(output / "config.json").get("quantization_config"):
        cautions.append(f"{output} is not quantized, so two float models were compared")
    reference, quantized = (_load(folder, where, dtype, trust_remote_code, cautions) for folder in (model, output))

    sums: list[dict[str, float]] = []
    for inputs in tqdm(batches, "comparing", unit="sample", disable=not progress):
        sums += _run_both(reference, quantized, sampler.task, moved(inputs, where, dtype))
    if not sums:
        raise UnfitData("the data leaves nothing to predict; give texts of more than one token")

    measured = figures(sums)
    if signs := signs_of_harm(sampler.task, measured):
        cautions.append(
            f"the quantized model is much worse than the float one ({', '.join(signs)}); try a scheme with more "
            "bits, such as W8A16, or exclude the layers with the lowest SQNR"
        )
    if len(sums) < FEW_SAMPLES:
        cautions.append(
            f"with fewer than {FEW_SAMPLES} samples, the figures and their standard errors are rough; give more "
            "data, more samples or a shorter length"
        )
    return {
        "model": str(model),
        "output": str(output),
        "task": sampler.task,
        "samples": len(sums),
        "predictions": round(sum(sample["predictions"] for sample in sums)),
        "dtype": str(dtype).removeprefix("torch."),
        **measured,
        "warnings": cautions,
    }


def _place(
    folder: Path, device: str | torch.device | None, trust_remote_code: bool
) -> tuple[torch.device, torch.dtype]:
    """Where both models fit, and in which type.

    float32 is preferred, because the rounding errors of 16-bit arithmetic are about as large as those of 8-bit weights.
    """
    with quietly(), torch.device("meta"):
        config = read_config(folder, trust_remote_code)
        saved_dtype = config.dtype or torch.float32
        parameters = model_class(folder, config, trust_remote_code)(config).num_parameters()
    for name in [device] if device is not None else ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]:
        try:
            where = torch.zeros(1, device=name).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(
                f"the device {name} cannot be used ({summary(error)}); name another, such as cpu"
            ) from error
        free = torch.cuda.mem_get_info(where)[0] if where.type == "cuda" else available_memory()
        for dtype in (torch.float32, saved_dtype):
            # The quantized model takes as much as the float one, once transformers has unpacked it.
            needed = 2 * parameters * dtype.itemsize * _MEMORY_MARGIN
            if needed < free:
                return where, dtype
    raise ValueError(
        f"comparing holds both models, which takes {needed / 1e9:.1f} GB, and {where} has {free / 1e9:.1f} GB free; "
        "compare on a device with more memory"
    )


def _load(folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool, cautions: list[str]) -> Any:
    try:
        model, info = load(folder, trust_remote_code=trust_remote_code, dtype=dtype, output_loading_info=True)
    except Exception as error:
        raise ValueError(f"transformers cannot load {folder} ({summary(error)}); save or quantize it again") from error
    if info["missing_keys"]:
        cautions.append(f"{folder} lacks {some(info['missing_keys'])}, so transformers made up those weights")
    # Block-scaled codes become bfloat16 at the first pass, whatever `dtype` is. So they are unpacked here, and cast.
    if any(hasattr(module, "quantization_scheme") and _is_block_scaled(module) for module in model.modules()):
        with quietly():
            model.hf_quantizer.compressor.decompress_model(model)
        for module in filter(lambda module: isinstance(module, torch.nn.Linear), model.modules()):
            module.weight.data = module.weight.data.to(dtype)
    return model.to(device).eval()


def _is_block_scaled(module: Any) -> bool:
    return any(name in str(module.quantization_scheme.format) for name in ("nvfp4", "mxfp"))


def _run_both(reference: Any, quantized: Any, task: Task, inputs: Inputs) -> list[dict[str, float]]:
    with quietly(), torch.no_grad():
        try:
            inputs = with_answer(reference, inputs) if task == "seq2seq_lm" else inputs
            want = predict(reference, task, inputs)
        except Exception as error:
            raise UnfitData(
                f"the float model fails on this data ({summary(error)}); give batches of the inputs that its "
                "forward method takes, or a shorter length"
            ) from error
        try:
            got = predict(quantized, task, inputs)
        except Exception as error:
            raise ValueError(
                f"the quantized model fails on data that the float one takes ({summary(error)}); check that it was "
                "made from this model, or quantize it again"
            ) from error
    if got.values.shape != want.values.shape:
        raise ValueError(
            f"the two models' outputs have the shapes {list(want.values.shape)} and {list(got.values.shape)}; name "
            "the model that the quantized one was made from"
        )
    return list(_sums(task, want, got))


def _sums(task: Task, want: Predictions, got: Predictions) -> Iterator[dict[str, float]]:
    """For each sample that has predictions, the sums over them that `figures` takes."""
    for sample, counted in enumerate(want.counted):
        if not counted.any():
            continue
        sums: dict[str, float] = defaultdict(float, predictions=float(counted.sum()))
        for positions in torch.where(counted)[0].split(_POSITIONS_AT_ONCE):
            a, b = want.values[sample, positions].float(), got.values[sample, positions].float()
            if a.isnan().any():
                raise UnfitData("the float model gives NaN on this data; check the data, and the model's weights")
            labels = None if want.labels is None else want.labels[sample, positions]
            for name, terms in _terms(task, a, b, labels).items():
                sums[name] += float(terms.sum())
        yield dict(sums)


def _terms(task: Task, want: torch.Tensor, got: torch.Tensor, labels: torch.Tensor | None) -> dict[str, torch.Tensor]:
    if task == "features":
        return {"squared_error": (got - want).square(), "squared_norm": want.square()}
    log_p, log_q = want.log_softmax(-1), got.log_softmax(-1)
    p, q = log_p.exp(), log_q.exp()
    terms = {
        # The sum of q - p is zero but for rounding, and adding it cancels the rounding of each softmax's total.
        "kl_divergence": torch.where(p == 0, 0, p * (log_p - log_q)) + (q - p),
        "agreements": want.argmax(-1) == got.argmax(-1),
    }
    if labels is not None:
        before, after = (-log.gather(1, labels[:, None].long()) for log in (log_p, log_q))
        terms |= {"float_loss": before, "quantized_loss": after, "added_loss": after - before}
    return terms
