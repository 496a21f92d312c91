"""The float model: its checkpoint beside its modules on the meta device, and the refusal of one that is unfit."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils.loading_report import LoadStateDictInfo

from .._checkpoint import LazyTensor, open_checkpoint
from .._errors import some, summary
from .._folder import read_json, weight_files
from .._loading import model_class, read_config
from ._layers import Layers, owner
from ._names import Conversion, Names, split_experts

_USE_THE_FLOAT_MODEL = "start from the float model that it was made from"


@dataclass(frozen=True)
class Source:
    folder: Path
    files: list[Path]
    config: dict[str, Any]  # As it was saved.
    dtype: torch.dtype  # The one in which `from_pretrained` loads it.
    tensors: dict[str, LazyTensor]
    names: Names
    layers: Layers
    missing: set[str]  # The parameters that the checkpoint lacks, so that the loader makes them up.

    @property
    def model(self) -> Any:
        return self.names.model

    @property
    def is_sentence_transformer(self) -> bool:
        return (self.folder / "modules.json").is_file()

    def spellings(self, name: str) -> Iterator[str]:
        """Another class, such as AutoModel's, has a module's name with or without the base model's prefix."""
        prefix = f"{self.model.base_model_prefix}."
        yield name
        if prefix != ".":
            yield name.removeprefix(prefix) if name.startswith(prefix) else prefix + name


def _is_quantized(config: Mapping[str, Any]) -> bool:
    if config.get("quantization_config") or config.get("compression_config"):
        return True
    return any(_is_quantized(part) for part in config.values() if isinstance(part, dict))


def _build(folder: Path, tensors: Mapping[str, LazyTensor], trust_remote_code: bool) -> tuple[Any, torch.dtype]:
    config = read_config(folder, trust_remote_code)
    found = model_class(folder, config, trust_remote_code)
    floats = (str_to_torch_dtype[tensor.dtype] for tensor in tensors.values() if tensor.is_float)
    dtype = config.dtype or next(floats, torch.float32)
    try:
        with torch.device("meta"):
            return found._from_config(config, dtype=dtype), dtype
    except Exception as error:
        raise ValueError(
            f"{found.__name__} cannot be built from {folder / 'config.json'} ({summary(error)}); "
            "make sure that from_pretrained loads the float model"
        ) from error


def _without_copies(names: Names, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A pickle holds a tied weight once under several names. In safetensors each name would be a copy."""
    by_target = {each.target: name for each in names.conversions(tensors) for name in each.sources}
    result = dict(tensors)
    for tied, original in names.model.all_tied_weights_keys.items():
        if tied in by_target and original in by_target:
            storage = tensors[by_target[tied]].storage
            if storage is not None and storage == tensors[by_target[original]].storage:
                del result[by_target[tied]]
    return result


def _filled(names: Names, conversion: Conversion, tensors: Mapping[str, LazyTensor]) -> Iterator[str]:
    """The parameters that `conversion` fills. It refuses tensors that are not those parameters' plain floats."""
    assert conversion.target is not None
    for name in conversion.sources:
        dtype = tensors[name].dtype
        may_be_codes = not tensors[name].is_float and (dtype.startswith("F") or name.endswith("weight"))
        if may_be_codes and names.parameters[conversion.target].is_floating_point():
            kind = "float8" if dtype.startswith("F8") else dtype
            raise ValueError(f"the model is already partly quantized, as {name} is {kind}; {_USE_THE_FLOAT_MODEL}")
    try:
        made = names.convert(conversion, lambda name: tensors[name].on_meta())
    except Exception as error:
        raise ValueError(
            f"{some(conversion.sources)} do not fit together ({summary(error)}); download or save the model again"
        ) from error
    for target, tensor in made.items():
        if target in names.parameters and tensor.shape != names.parameters[target].shape:
            raise ValueError(
                f"{target} is {list(tensor.shape)} in the checkpoint, and {list(names.parameters[target].shape)} by "
                "config.json; use the config that was saved with these weights"
            )
        yield target


def _missing(names: Names, tensors: Mapping[str, LazyTensor]) -> set[str]:
    used = [conversion for conversion in names.conversions(tensors) if conversion.target]
    filled = {target for conversion in used for target in _filled(names, conversion, tensors)}
    ties = names.model.all_tied_weights_keys
    filled |= {original for tied, original in ties.items() if tied in filled}
    filled |= {tied for tied, original in ties.items() if original in filled}
    info = LoadStateDictInfo(set(names.parameters) - filled, set(), set(), [], {}, set())
    names.model._adjust_missing_and_unexpected_keys(info)
    return set(info.missing_keys)


def open_source(folder: Path, trust_remote_code: bool) -> Source:
    config = read_json(folder / "config.json")
    if _is_quantized(config):
        raise ValueError(f"the model is already quantized, as its config.json says; {_USE_THE_FLOAT_MODEL}")
    files = weight_files(folder, os.listdir(folder))
    tensors = open_checkpoint(files)
    model, dtype = _build(folder, tensors, trust_remote_code)
    extras = [folder / name for name in type(model.config).extra_files if (folder / name).is_file()]
    tensors |= open_checkpoint(extras)
    names = Names(model)
    tensors = split_experts(names, _without_copies(names, tensors))
    missing, layers = _missing(names, tensors), Layers(model)

    parameters = dict(model.named_parameters())

    # Good checkpoints are known to lack a pooler or a buffer. One that lacks a part of a layer or its head gives noise.
    def is_vital(name: str) -> bool:
        is_end = layers.is_head(owner(name)) or layers.lies_in(owner(name), torch.nn.Embedding)
        return layers.lies_in(owner(name), torch.nn.ModuleList) or (is_end and parameters[name].ndim > 1)

    if vital := list(filter(is_vital, missing & parameters.keys())):
        raise ValueError(
            f"the checkpoint is missing {some(vital)}, which {type(model).__name__} needs; download or save the model "
            'again, or name the class that saved it under "architectures" in config.json'
        )
    return Source(folder, files + extras, config, dtype, tensors, names, layers, missing)
