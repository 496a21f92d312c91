"""The tensors of a checkpoint, read only on demand and a piece at a time, so that memory does not grow with them."""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import safetensors
import torch
from transformers.modeling_utils import str_to_torch_dtype

from ._errors import some, summary

PIECE_BYTES = 1 << 20
_MOST_MAPPED_BYTES = 64 << 20
_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


class _Readable(Protocol):
    """A file, or a download."""

    def read(self, size: int, /) -> bytes: ...


@dataclass(frozen=True)
class Entry:
    """What a safetensors header says of a tensor."""

    dtype: str  # Such as "BF16".
    shape: tuple[int, ...]
    nbytes: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        """Whether it holds floats that are not codes already."""
        return self.dtype in ("F16", "BF16", "F32", "F64")

    @property
    def is_matrix(self) -> bool:
        return self.is_float and sum(size > 1 for size in self.shape) > 1

    def on_meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=str_to_torch_dtype[self.dtype], device="meta")


@dataclass(frozen=True)
class LazyTensor(Entry):
    read: Callable[[], torch.Tensor]
    pieces: Callable[[], Iterator[bytes]]
    storage: Hashable = None  # Two tensors with the same storage, unless it is None, are one tensor under two names.


def _entry(tensor: torch.Tensor) -> tuple[str, tuple[int, ...], int]:
    return _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.nbytes


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()


def computed(like: torch.Tensor, read: Callable[[], torch.Tensor]) -> LazyTensor:
    """The tensor that `read` makes, which has the dtype and shape of `like`."""

    def pieces() -> Iterator[bytes]:
        data = _bytes_of(read())
        return (data[start : start + PIECE_BYTES].tobytes() for start in range(0, len(data), PIECE_BYTES))

    return LazyTensor(*_entry(like), read, pieces)


def encode_header(entries: Mapping[str, Entry]) -> bytes:
    """The start of a safetensors file in which the tensors follow in the order of `entries`."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, entry in entries.items():
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (offset, offset + entry.nbytes)}
        offset += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_header(file: _Readable) -> dict[str, Entry]:
    """The tensors of a safetensors file, in the order in which their bytes follow."""
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    return {
        name: Entry(fields["dtype"], tuple(fields["shape"]), fields["data_offsets"][1] - fields["data_offsets"][0])
        for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    }


def read_pieces(file: _Readable, nbytes: int) -> Iterator[bytes]:
    for start in range(0, nbytes, PIECE_BYTES):
        size = min(PIECE_BYTES, nbytes - start)
        if len(piece := file.read(size)) < size:
            raise ValueError("a file of weights ended early; make sure that nothing else changes it, and try again")
        yield piece


def _open_safetensors(path: Path) -> Iterator[tuple[str, LazyTensor]]:
    def read(name: str) -> torch.Tensor:
        with safetensors.safe_open(path, "pt") as file:
            return file.get_tensor(name)

    # The library maps the file, and mapped pages count as the process's memory. So pieces are read without it.
    def pieces(offset: int, nbytes: int) -> Iterator[bytes]:
        with path.open("rb") as file:
            file.seek(offset)
            yield from read_pieces(file, nbytes)

    # Opening the file with the library checks that the header is sound and that the file is whole.
    with safetensors.safe_open(path, "pt"), path.open("rb") as file:
        entries, offset = read_header(file), file.tell()
    for name, entry in entries.items():
        stream = partial(pieces, offset, entry.nbytes)
        yield name, LazyTensor(entry.dtype, entry.shape, entry.nbytes, partial(read, name), stream)
        offset += entry.nbytes


class _Pickle:
    """A file of torch.save. Mapped pages count as the process's memory, so it is mapped anew now and then."""

    def __init__(self, path: Path):
        self._path = path
        self._can_map = zipfile.is_zipfile(path)  # Files from before torch 1.6 can only be read whole.
        self._load()

    def _load(self) -> None:
        self.tensors = torch.load(self._path, map_location="cpu", weights_only=True, mmap=self._can_map)
        self._touched = 0

    def read(self, name: str, touched: int) -> torch.Tensor:
        """The tensor `name`, of which the caller will touch so many bytes."""
        if self._can_map and self._touched > _MOST_MAPPED_BYTES:
            self._load()
        self._touched += touched
        return self.tensors[name].detach()

    def pieces(self, name: str, nbytes: int) -> Iterator[bytes]:
        for start in range(0, nbytes, PIECE_BYTES):
            yield _bytes_of(self.read(name, min(PIECE_BYTES, nbytes)))[start : start + PIECE_BYTES].tobytes()


def _open_pickle(path: Path) -> Iterator[tuple[str, LazyTensor]]:
    file = _Pickle(path)
    for name, tensor in file.tensors.items():
        read = partial(file.read, name, tensor.nbytes)
        pieces = partial(file.pieces, name, tensor.nbytes) if tensor.is_contiguous() else computed(tensor, read).pieces
        yield name, LazyTensor(*_entry(tensor), read, pieces, (path, tensor.data_ptr(), tensor.stride()))


def open_checkpoint(files: Sequence[Path]) -> dict[str, LazyTensor]:
    if missing := [file.name for file in files if not file.is_file()]:
        raise ValueError(f"{files[0].parent} is missing the shard {some(missing)}; download or save the model again")
    tensors: dict[str, LazyTensor] = {}
    for file in files:
        try:
            tensors.update(_open_safetensors(file) if file.suffix == ".safetensors" else _open_pickle(file))
        except Exception as error:
            with file.open("rb") as opened:
                if opened.read(23) == b"version https://git-lfs":
                    raise ValueError(f"{file} is only a Git LFS pointer; run `git lfs pull` in its folder") from error
            # The advice that torch gives for a refused pickle is to run it, which we do not pass on.
            cause = summary(error) if file.suffix == ".safetensors" else "it is damaged, or holds more than tensors"
            raise ValueError(f"{file} cannot be read ({cause}); download or save the model again") from error
    return tensors
