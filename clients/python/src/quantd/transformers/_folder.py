"""Which of a model's files hold its weights, which go along with them, and getting both from the Hub."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from ._errors import summary
from ._report import REPORT_FILE

# transformers takes the first of these that exists.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

_WEIGHT_GLOBS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt*", "*.h5", "*.msgpack", "*.ot", "*.npz", "*.pb", "*.keras"),
    *("*.onnx", "*.onnx?data*", "*.gguf", "*.tflite", "*.mlmodel", "*.nemo", "*.*.index.json", "*.*.index.*.json"),
)
# The names under which other runtimes and trainers save the whole model again.
_COPY_GLOBS = ("model*", "pytorch_model*", "consolidated*", "optimizer*", "scheduler*", "rng_state*", "training_args*")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read ({summary(error)}); download or save the model again") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a JSON object; download or save the model again")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The files that `from_pretrained` would read, whether or not the shards among them exist."""
    named = read_json(folder / "config.json").get("transformers_weights")
    first = next((folder / name for name in ([named] if named else WEIGHT_FILES) if (folder / name).is_file()), None)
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
    return any(fnmatchcase(PurePosixPath(name).name, glob) for glob in globs)


def other_files(folder: Path, names: Collection[str]) -> list[str]:
    """Of `names`, those that the quantized model needs too: all but the config and the float weights in any form."""
    # A sentence-transformers model lists the subfolders that are parts of it, and they may have weights of their own.
    parts = set()
    if "modules.json" in names:
        parts = {module["path"] for module in json.loads((folder / "modules.json").read_bytes())} - {""}

    def top(name: str) -> str:
        return name.partition("/")[0] if "/" in name else ""

    def is_copy(name: str) -> bool:
        # A small file of tensors under a name of its own, such as a projection or a speaker's voice, is not a copy.
        is_own = _matches(name, ("*.safetensors", "*.bin", "*.pt", "*.npz")) and not _matches(name, _COPY_GLOBS)
        return _matches(name, _WEIGHT_GLOBS) and not is_own and top(name) not in parts

    folders_of_copies = {top(name) for name in names if is_copy(name)} - {""}
    return [
        name
        for name in names
        if name not in ("config.json", REPORT_FILE)
        and not any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))
        and not is_copy(name)
        and top(name) not in folders_of_copies
    ]


def _download(repository: str) -> Path:
    def fetch(names: Collection[str]) -> Path:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(names)))

    folder = fetch(["config.json", "modules.json", *(name for name in WEIGHT_FILES if name.endswith(".json"))])
    if huggingface_hub.is_offline_mode():
        return folder
    names = huggingface_hub.list_repo_files(repository)
    fetch([name for name in WEIGHT_FILES if name in names][:1] + other_files(folder, names))
    if "config.json" in names:
        fetch([file.relative_to(folder).as_posix() for file in weight_files(folder)])
    return folder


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
        except OSError as error:
            raise ValueError(
                f"{model} is not a folder, and could not be downloaded ({summary(error)}); check the "
                "name and the network"
            ) from error
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise ValueError(
                f"{model} is an adapter; merge it into its base model with merge_and_unload, and save that"
            )
        raise ValueError(f"{model} has no config.json; name a model that transformers saved")
    return folder
