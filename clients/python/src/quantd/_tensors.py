"""numpy arrays and torch tensors, to and from the bytes of a safetensors file."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from ._http import Request, Transport, read_all
from ._types import Tensor

_TYPES: dict[str, np.dtype[Any]] = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_deserialize: Callable[[bytes], list[tuple[str, dict[str, Any]]]] = safetensors.deserialize


def is_torch(value: object) -> bool:
    """Whether `value` is a torch tensor. If torch has not been imported, it is not."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_tensor(value: Tensor) -> Tensor:
    """`value` as an array or a torch tensor. `exchange` would put a bare number or a tuple in the query string."""
    return value if is_torch(value) else np.asarray(value)


def _stored(tensor: Any) -> tuple[str, NDArray[Any]]:
    """The safetensors type of `tensor`, and its elements as an array. numpy lacks bfloat16, so that comes as bits."""
    if is_torch(tensor):
        torch = sys.modules["torch"]
        if tensor.dtype == torch.bfloat16:
            return "BF16", tensor.detach().resolve_neg().view(torch.int16).numpy(force=True).view(np.uint16)
        tensor = tensor.numpy(force=True)
    array = np.asarray(tensor)
    if array.dtype.name == "bfloat16":
        return "BF16", array.view(np.uint16)
    if (name := _TYPE_NAMES.get(array.dtype.newbyteorder("<"))) is None:
        raise TypeError(f"a tensor holds floats of 16 to 64 bits or integers, not {array.dtype}")
    return name, array


def _widen_bfloat16(bits: NDArray[Any]) -> NDArray[np.float32]:
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """`tensor` as an array, sharing its memory if it can. bfloat16 becomes float32."""
    kind, array = _stored(tensor)
    return _widen_bfloat16(array) if kind == "BF16" else array


def encode_header(header: Mapping[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def encode(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> list[bytes | memoryview]:
    """A safetensors file, in pieces that point into the tensors. The safetensors library would copy each twice."""
    if "__metadata__" in tensors:
        raise ValueError("safetensors keeps the name __metadata__ for itself; give the tensor another")
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    pieces: list[bytes | memoryview] = []
    offset = 0
    stored = {name: _stored(tensor) for name, tensor in tensors.items()}
    for name in sorted(stored, key=lambda name: -stored[name][1].itemsize):  # Widest first keeps each aligned.
        kind, array = stored[name]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": (offset, offset + array.nbytes)}
        pieces.append(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)
        offset += array.nbytes
    return [encode_header(header), *pieces]


def _field(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def decode(reply: bytes) -> dict[str, Any]:
    """The tensors and other fields of a reply in safetensors. Float8 codes come as their bits."""
    header = json.loads(reply[8 : 8 + int.from_bytes(reply[:8], "little")])
    fields = {name: _field(text) for name, text in header.get("__metadata__", {}).items() if name != "quantd"}
    for name, tensor in _deserialize(reply):
        kind, data = tensor["dtype"], tensor["data"]
        if kind == "BF16":
            array = _widen_bfloat16(np.frombuffer(data, "<u2"))
        else:
            array = np.frombuffer(data, np.bool_ if kind == "BOOL" else _TYPES.get(kind, np.uint8))
        fields[name] = array.reshape(tensor["shape"])
    return fields


def _split(fields: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The fields that go in a call's body, and those that go in its query."""
    tensors = {
        name: value
        for name, value in fields.items()
        if name not in ("axis", "shape", "block_size") and (isinstance(value, np.ndarray | list) or is_torch(value))
    }
    return tensors, {name: value for name, value in fields.items() if name not in tensors}


def exchange(
    transport: Transport, method: str, path: str, fields: Mapping[str, Any], key: str | None = None
) -> dict[str, Any]:
    """Makes a call whose reply holds tensors."""
    tensors, query = _split(fields)
    request = Request(method, path, query, encode(tensors) if tensors else (), key, "application/x-safetensors")
    return decode(transport.send(request, read_all))
