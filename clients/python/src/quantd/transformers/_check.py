"""Loading what was written as a user would, and making sure that the model holds what the daemon stored."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from .._session import Session
from ._errors import some, summary
from ._loading import load, quietly
from ._planning._layers import owner
from ._planning._source import Source
from ._planning._weights import UNUSED, Plan, Weight
from ._report import Check
from ._transfer import progress_bar

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_HEADROOM = 1.25


def available_memory() -> int:
    """What the machine has free, or the limit of the container if that is less."""
    texts = [Path(name).read_text().strip() for name in _CGROUP_LIMITS if Path(name).exists()]
    limits = [int(text) - psutil.Process().memory_info().rss for text in texts if text.isdecimal()]
    return min([int(psutil.virtual_memory().available), *limits])


def _failure(fault: str) -> ValueError:
    return ValueError(
        f"the quantized model failed its check, so nothing was written: {fault}; exclude the layers concerned, or "
        "choose another scheme"
    )


def _example_inputs(model: Any) -> dict[str, Any]:
    """Made-up inputs of the kinds that the model takes. They may not suit it, which the caller finds out."""
    config, taken = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    side = getattr(vision, "image_size", 224)
    sides = side if isinstance(side, list | tuple) else (side, side)
    shapes = {
        "pixel_values": (getattr(vision, "num_channels", 3), *sides),
        "input_features": (getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 1500)),
        "input_values": (16000,),
    }
    names = {model.main_input_name, *({"decoder_input_ids"} & taken.keys())}
    # A model that generates takes text alone. One that matches text with pictures needs both.
    if not model.can_generate():
        names |= {"input_ids", "pixel_values"} & taken.keys()
    random = torch.Generator().manual_seed(0)
    inputs: dict[str, Any] = {
        name: torch.randn(1, *shapes[name], generator=random).to(model.device, model.dtype)
        if name in shapes
        else torch.arange(3, 11, device=model.device).unsqueeze(0)
        for name in sorted(names)
    }
    return inputs | ({"use_cache": False} if model.can_generate() else {})


def _forward_fault(model: Any) -> str | None:
    try:
        with quietly(), torch.no_grad():
            output = model(**_example_inputs(model))[0]
        return "it gives NaN" if output.isnan().any() else None
    except Exception as error:
        return summary(error)


@dataclass(frozen=True)
class Checker:
    source: Source
    plan: Plan
    session: Session
    device: str | torch.device | None
    trust_remote_code: bool
    progress: bool

    def check(self, folder: Path, file_bytes: int) -> Check:
        """Raises ValueError if the model in `folder` is not what it should be."""
        weights = [*self.plan.quantized, *self.plan.kept]
        float_bytes = sum(weight.tensor.count for weight in weights) * self.source.dtype.itemsize
        # The loader turns experts into floats at once. Other layers stay codes until they are needed.
        expert_bytes = sum(each.tensor.count for each in weights if each.is_expert) * self.source.dtype.itemsize
        loaded_bytes = float_bytes if self.plan.loading.dequantize else file_bytes + expert_bytes
        scratch_bytes = 16 * max(weight.tensor.count for weight in self.plan.quantized)
        available = available_memory()
        if (needed := loaded_bytes * _HEADROOM + scratch_bytes) > available:
            detail = (
                f"loading the model needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is free"
            )
            return Check(status="not done", detail=detail, tensors=0, forward=False)

        is_whole = (float_bytes + file_bytes) * _HEADROOM + scratch_bytes <= available
        model = self._load(folder)
        compared = self._compare(model)
        detail = f"from_pretrained loads the folder, and all {compared} tensors equal the stored ones"
        if not is_whole:
            detail += "; they were compared layer by layer, since the model does not fit in memory to be run"
            return Check(status="passed", detail=detail, tensors=compared, forward=False)

        fault = _forward_fault(model)
        del model
        if fault is None:
            return Check(status="passed", detail=f"{detail}; it also runs", tensors=compared, forward=True)
        # The fault is that of the inputs, or was in the checkpoint, if the float model has it too.
        float_model = load(self.source.folder, trust_remote_code=self.trust_remote_code, device_map=self.device)
        if (float_fault := _forward_fault(float_model)) is None:
            raise _failure(f"the float model runs, and this one does not ({fault})")
        detail += f"; it could not be run, as made-up inputs fail in the float model too ({float_fault})"
        return Check(status="passed", detail=detail, tensors=compared, forward=False)

    def _load(self, folder: Path) -> Any:
        options = {"device_map": self.device, "output_loading_info": True}
        try:
            model, info = load(folder, trust_remote_code=self.trust_remote_code, **options)
        except Exception as error:
            raise _failure(
                f"from_pretrained does not load {type(self.source.model).__name__} ({summary(error)})"
            ) from error
        if missing := set(info["missing_keys"]) - self.source.missing:
            raise _failure(f"the loader finds no {some(missing)}")
        # The loader reports a tensor that the float model has no use for either, perhaps under another name.
        unused = {weight.name for weight in self.plan.kept if weight.why_kept == UNUSED}
        if unexpected := set(info["unexpected_keys"]) - unused - self.source.names.renamed(unused):
            raise _failure(f"the loader has no place for {some(unexpected)}")
        return model

    def _precision(self, weight: Weight) -> torch.dtype:
        """The type that the loader rounds a dequantized weight to. For block-scaled codes that is always bfloat16."""
        return torch.bfloat16 if weight.scheme.preset.unit == "block" else self.plan.scale_dtype

    def _compare(self, model: Any) -> int:
        """Compares every parameter with what the daemon or the float checkpoint has for it, and counts them."""
        weights = {weight.name: weight for weight in [*self.plan.quantized, *self.plan.kept] if weight.target}

        def stored(name: str) -> torch.Tensor:
            tensor = weights[name].tensor
            bar.update(tensor.nbytes)
            if weights[name].why_kept:
                return tensor.read()
            matrix = torch.from_numpy(self.session.get_weights(name))
            return (
                (matrix.T if weights[name].is_transposed else matrix)
                .reshape(tensor.shape)
                .to(self._precision(weights[name]))
            )

        compared, different = 0, []
        with progress_bar("checking", sum(each.tensor.nbytes for each in weights.values()), self.progress) as bar:
            for conversion in self.source.names.conversions(weights):
                for name, expected in self.source.names.convert(conversion, stored).items():
                    loaded = _loaded_value(model, name)
                    # Some layers are loaded in a wider type than the model's, and `stored` has rounded to the model's.
                    if not weights[next(iter(conversion.sources))].why_kept:
                        loaded = loaded.to(self.plan.scale_dtype)
                    compared += 1
                    if not _is_same(loaded, expected):
                        different.append(name)
        if different:
            raise _failure(f"once loaded, {some(different)} differ from what was stored")
        return compared


def _loaded_value(model: Any, name: str) -> torch.Tensor:
    """A parameter as the model will use it. A layer that still holds codes is dequantized by the loader's library."""
    module, parameter = model.get_submodule(owner(name)), name.rpartition(".")[2]
    scheme = getattr(module, "quantization_scheme", None)
    if parameter != "weight" or scheme is None:
        return getattr(module, parameter)
    # Only the check needs this library, so a run without the check does not wait for its import.
    from compressed_tensors.compressors import BaseCompressor

    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    return compressor.decompress(module.state_dict(), scheme)["weight"]


def _is_same(loaded: torch.Tensor, expected: torch.Tensor) -> bool:
    loaded, expected = loaded.detach().cpu(), expected.to(loaded.dtype)
    if torch.equal(loaded, expected):
        return True
    return loaded.shape == expected.shape and bool(((loaded == expected) | (loaded.isnan() & expected.isnan())).all())
