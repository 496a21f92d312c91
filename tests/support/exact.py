"""Seeded inputs that are hard to round, and a bit-for-bit comparison."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlencode

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from support.daemon import Client, Reply

T = TypeVar("T")
Shape = tuple[int, ...]
Floats = NDArray[np.float32]

# numpy has no 8-bit floats, so they are read as their bit patterns.
_ELEMENTS = {"F32": "<f4", "I8": "i1", "U8": "u1", "I16": "<i2", "U16": "<u2", "I32": "<i4"}
_ELEMENTS |= {"F8_E4M3": "u1", "F8_E5M2": "u1"}


class Draw:
    """Random arguments for one call. The same seed gives the same call."""

    def __init__(self, seed: int):
        self.rng = np.random.default_rng(seed)

    def one_of(self, *choices: T) -> T:
        return choices[self.integer(0, len(choices) - 1)]

    def integer(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high, endpoint=True))

    def flag(self) -> bool:
        return self.one_of(False, True)

    def shape(self, least_rank: int = 1) -> Shape:
        """Up to four dimensions, of which one is often longer than a vector register."""
        dims = [self.integer(1, 4) for _ in range(self.integer(least_rank, 4))]
        if dims:
            dims[self.integer(0, len(dims) - 1)] = self.integer(1, 90)
        return tuple(dims)

    def axis(self, shape: Shape) -> int:
        return self.integer(-len(shape), len(shape) - 1)

    def scales(self, shape: Shape = ()) -> Floats:
        """Positive numbers over eight decades. Some have few bits, so that exact ties exist."""
        rough = 10 ** self.rng.uniform(-5, 3, shape)
        short = self.rng.integers(1, 8, shape) * 2.0 ** self.rng.integers(-12, 5, shape)
        return np.where(self.rng.random(shape) < 0.3, short, rough).astype(np.float32)

    def ranges(self, steps: float, shape: Shape = ()) -> tuple[Floats, Floats]:
        """The lows and highs of ranges with `steps` steps. Zero may be inside, at an end, on a tie, or outside."""
        share = self.rng.random(shape)
        level, outside = np.floor(share * steps), share * 4 - 1.5
        below_zero = np.choose(
            self.rng.integers(0, 8, shape),
            [share, share, share, level / steps, (level + 0.5) / steps, np.full(shape, 0.5), np.round(share), outside],
        )
        width = self.scales(shape).astype(np.float64) * min(steps, 255)
        return np.asarray(-below_zero * width + 0.0, np.float32), np.asarray((1 - below_zero) * width, np.float32)

    def jiggle(self, values: ArrayLike) -> Floats:
        """`values` as float32, with about half of the nonzero ones moved by one or two units in the last place."""
        exact = np.asarray(values, np.float32)
        moves = self.rng.choice(np.array([-2, -1, -1, 0, 0, 0, 0, 1, 1, 2], np.int32), exact.shape)
        return np.asarray(exact.view(np.int32) + np.where(exact == 0, 0, moves), np.int32).view(np.float32)

    def near_ties(
        self, shape: Shape, step: ArrayLike, low: ArrayLike, high: ArrayLike, origin: ArrayLike = 0
    ) -> Floats:
        """Values near `origin + k * step`, for `k` from about `low` to `high`. Most of the `k` are rounding ties."""
        first, last = np.asarray(low, np.float64), np.asarray(high, np.float64)
        anywhere = first + (last - first) * self.rng.uniform(-0.2, 1.2, shape)
        tie = np.floor(first + (last - first) * self.rng.random(shape)) + 0.5
        by_an_end = np.where(self.rng.random(shape) < 0.5, first, last) + self.rng.integers(-2, 3, shape) / 2
        by_zero = self.rng.integers(-3, 4, shape) / 2
        kinds = [tie, tie, tie, tie, tie - 0.5, anywhere, by_an_end, by_zero]
        steps = np.choose(self.rng.integers(0, len(kinds), shape), kinds)
        return self.jiggle(np.asarray(origin) + steps * np.asarray(step, np.float64))

    def gaussian(self, shape: Shape) -> Floats:
        return np.asarray(self.rng.standard_normal(shape), np.float32)

    def data(self, shape: Shape, steps: float) -> Floats:
        """Values to derive a scale from. They span a random range of `steps` steps, and many lie near its ties."""
        low, high = self.ranges(steps)
        step = (float(high) - float(low)) / steps
        return np.asarray(np.clip(self.near_ties(shape, step, low / step, high / step), low, high), np.float32)


def along(values: ArrayLike, axis: int | Sequence[int] | None, shape: Shape) -> NDArray[Any]:
    """`values`, one for each index along `axis`, shaped to broadcast against `shape`."""
    kept = [] if axis is None else np.atleast_1d(axis) % len(shape)
    return np.reshape(values, [length if i in kept else 1 for i, length in enumerate(shape)])


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def send(client: Client, route: str, arguments: Mapping[str, Any]) -> Reply:
    """Arrays go in a safetensors body, and the other arguments that are not None in the query string."""
    tensors = {name: value.copy() for name, value in arguments.items() if isinstance(value, np.ndarray)}
    query = {name: _as_text(value) for name, value in arguments.items() if name not in tensors and value is not None}
    return client.post(f"{route}?{urlencode(query)}", safetensors.numpy.save(tensors))


def ask(client: Client, route: str, **arguments: Any) -> dict[str, NDArray[Any]]:
    """The tensors of a successful reply."""
    body = send(client, route, {**arguments, "format": "safetensors"}).ok().body
    return {
        name: np.frombuffer(tensor["data"], _ELEMENTS[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(body)  # type: ignore[no-untyped-call]
    }


def assert_same(got: ArrayLike, want: ArrayLike, context: object = "") -> None:
    """Checks that the shapes and values are equal. If both arrays hold floats, -0 differs from 0."""
    ours, theirs = np.asarray(got), np.asarray(want)
    assert ours.shape == theirs.shape, f"the shape is {ours.shape}, not {theirs.shape}: {context}"
    differs = ours != theirs
    if ours.dtype.kind == theirs.dtype.kind == "f":
        differs |= np.signbit(ours) != np.signbit(theirs)
    if differs.any():
        at = tuple(int(i) for i in np.argwhere(differs)[0])
        raise AssertionError(f"{differs.sum()} differ; at {at} is {ours[at]!r}, not {theirs[at]!r}: {context}")
