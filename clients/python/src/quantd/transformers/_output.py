"""The output folder, which appears whole or not at all, and its shards."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers.core_model_loading import dot_natural_key

from ._checkpoint import Entry, encode_header
from ._planning._layers import owner

SHARD_BYTES = 2 << 30


def refuse_existing(output: Path) -> None:
    if os.path.lexists(output):
        raise ValueError(f"{output} already exists; name a new folder, or remove that one")


@contextlib.contextmanager
def new_folder(output: Path, nbytes: int) -> Iterator[Path]:
    """A hidden folder with room for `nbytes`, which becomes `output` if the block ends well, and else is removed."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        hidden = tempfile.TemporaryDirectory(prefix=".quantd-partial-", dir=output.parent)
    except OSError as error:
        raise ValueError(f"{output} cannot be made ({error.strerror}); name a place that you can write to") from error
    with hidden:
        if (free := shutil.disk_usage(hidden.name).free) < nbytes:
            raise ValueError(
                f"{output} needs about {nbytes / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free; "
                "make room, or name a folder on another disk"
            )
        # A temporary folder is private to its owner, and one made inside it gets the usual permissions.
        folder = Path(hidden.name).resolve() / output.name
        folder.mkdir()
        yield folder
        refuse_existing(output)
        folder.rename(output)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _split(entries: Mapping[str, Entry]) -> list[list[str]]:
    """The names in each shard. A layer's codes, scales and bias stay together."""
    shards: list[list[str]] = [[]]
    filled = 0
    for _, layer in itertools.groupby(sorted(entries, key=dot_natural_key), owner):
        names = list(layer)
        nbytes = sum(entries[name].nbytes for name in names)
        if filled and filled + nbytes > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1] += names
        filled += nbytes
    return shards


class Shards:
    """Safetensors files whose headers and index are written first, so that the tensors can arrive in any order."""

    def __init__(self, folder: Path, entries: Mapping[str, Entry]):
        shards = _split(entries)
        numbered = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
        self.files = [folder / name for name in (numbered if len(shards) > 1 else ["model.safetensors"])]
        self._places: dict[str, tuple[Path, int]] = {}
        for file, names in zip(self.files, shards, strict=True):
            # With the widest elements first, every tensor starts at a multiple of its element's size.
            names.sort(key=lambda name: -entries[name].nbytes // max(entries[name].count, 1))
            offset = file.write_bytes(encode_header({name: entries[name] for name in names}))
            for name in names:
                self._places[name] = (file, offset)
                offset += entries[name].nbytes
        index = {
            "metadata": {"total_size": sum(entry.nbytes for entry in entries.values())},
            "weight_map": {name: self._places[name][0].name for name in sorted(entries)},
        }
        write_json(folder / "model.safetensors.index.json", index)

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        path, offset = self._places[name]
        with path.open("r+b") as file:
            file.seek(offset)
            file.writelines(pieces)
