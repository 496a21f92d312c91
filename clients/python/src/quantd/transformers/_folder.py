"""Which of a model's files hold its weights, which go along with them, and getting both from the Hub."""

from __future__ import annotations

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from ._errors import summary
from ._report import REPORT_FILE

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
# transformers takes the first of these that exists.
_WEIGHT_FILES = ("model.safetensors", _INDEXES[0], "pytorch_model.bin", _INDEXES[1])

_OTHER_RUNTIMES = (
    *("*.h5", "*.keras", "*.pb", "*.tflite", "*.ckpt*", "*.msgpack", "*.ot", "*.nemo", "*.gguf"),
    *("*.onnx", "*.onnx?data*", "*.mlmodel"),
)
_TENSOR_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.npz", "*.index.json", "*.index.*.json")
# The names under which transformers and its trainer save the model, or the state of its training.
_SAVED_AGAIN = ("model[.-]*", "pytorch_model*", "consolidated*", "optimizer*", "scheduler*", "rng_state*")
# A float16 copy of float32 weights has half their size.
_LEAST_SIZE_OF_COPY = 0.45


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read ({summary(error)}); download or save the model again") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a JSON object; download or save the model again")
    return content


def weight_files(folder: Path, present: Collection[str]) -> list[Path]:
    """The files that `from_pretrained` would read, given the names of those `present`. Shards may yet be missing."""
    named = read_json(folder / "config.json").get("transformers_weights")
    first = next((folder / name for name in ([named] if named else _WEIGHT_FILES) if name in present), None)
    if first is None:
        raise ValueError(
            f"{folder} has no model.safetensors, pytorch_model.bin or index of their shards; name a "
            "folder that save_pretrained wrote"
        )
    if first.suffix != ".json":
        return [first]
    shards = read_json(first).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ValueError(f"{first} has no weight_map; download or save the model again")
    return [folder / name for name in sorted(set(map(str, shards.values())))]


def _matches(name: str, globs: Collection[str]) -> bool:
    return any(fnmatchcase(PurePosixPath(name).name, each) for each in globs)


def _subfolder(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def local_files(folder: Path) -> dict[str, int]:
    """The size of each file in `folder` and below it, through symbolic links."""
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))
    return {Path(name).as_posix(): (folder / name).stat().st_size for name in names if (folder / name).is_file()}


def other_files(folder: Path, sizes: Mapping[str, int], weights: Collection[Path]) -> list[str]:
    """Of the files in `sizes`, those that go along: all but the config, the `weights` and other copies of them.

    A small file of tensors with a name or a folder of its own is a part of the model, such as a projection.
    """
    own = {file.relative_to(folder).as_posix() for file in weights}
    large = _LEAST_SIZE_OF_COPY * sum(sizes.get(name, 0) for name in own)
    tensor_bytes: Counter[str] = Counter()
    for name, size in sizes.items():
        tensor_bytes[_subfolder(name) or name] += size * _matches(name, _TENSOR_FILES)

    def is_copy(name: str) -> bool:
        if _matches(name, (*_OTHER_RUNTIMES, REPORT_FILE)) or tensor_bytes[_subfolder(name) or name] >= large:
            return True
        return not _subfolder(name) and _matches(name, _TENSOR_FILES) and _matches(name, _SAVED_AGAIN)

    # The rest of a copy's subfolder, such as onnx/config.json, is of no use without it.
    left_out = {_subfolder(name) or name for name in sizes if is_copy(name)} | own | {"config.json"}
    # A sentence-transformers model lists the subfolders that it needs, however large they are.
    if "modules.json" in sizes:
        left_out -= set(re.findall(r'"path":\s*"([^"]+)"', (folder / "modules.json").read_text(errors="replace")))
    return [
        name
        for name in sizes
        if not {name, _subfolder(name)} & left_out and not re.search(r"(^|/)(\.|__pycache__/)", name)
    ]


def _download(repository: str) -> Path:
    def fetch(names: Collection[str]) -> Path:
        patterns = [glob.escape(name) for name in names]
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))

    with disable_progress_bars():
        folder = fetch(["config.json", "adapter_config.json", "modules.json", *_INDEXES])
    if huggingface_hub.is_offline_mode() or not (folder / "config.json").is_file():
        return folder
    tree = huggingface_hub.list_repo_tree(repository, recursive=True)
    sizes = {entry.path: entry.size for entry in tree if isinstance(entry, huggingface_hub.RepoFile)}
    weights = weight_files(folder, sizes)
    needed = [*(file.relative_to(folder).as_posix() for file in weights), *other_files(folder, sizes, weights)]
    absent = [name for name in needed if not (folder / name).is_file()]
    return fetch(needed) if absent else folder


def locate(model: str | os.PathLike[str]) -> Path:
    """The folder of a model that is given as a folder or as a Hugging Face id. Only what is needed is downloaded."""
    folder = Path(model).expanduser()
    if folder.is_file():
        raise ValueError(f"{folder} is a file; name the folder that holds the model's config.json")
    if not folder.is_dir():
        if not isinstance(model, str) or model.startswith((".", "/", "~")):
            raise ValueError(f"there is no folder {model}; name a model's folder, or its Hugging Face id")
        try:
            folder = _download(model)
        except GatedRepoError as error:
            raise ValueError(f"{model} is gated; accept its terms on Hugging Face, and run `hf auth login`") from error
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise ValueError(
                f"{model} is neither a folder nor a model on Hugging Face; check the name, or run "
                "`hf auth login` if the model is private"
            ) from error
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(
                f"{model} is not a folder, and could not be downloaded ({summary(error)}); check the name and the "
                "network, or set HF_HUB_OFFLINE=1 to use a copy that is cached"
            ) from error
    if (folder / "adapter_config.json").is_file():
        raise ValueError(f"{model} is an adapter; merge it into its base model with merge_and_unload, and save that")
    if not (folder / "config.json").is_file():
        raise ValueError(f"{model} has no config.json; name a model that transformers saved")
    return folder
