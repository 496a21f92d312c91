"""Layers with correlated inputs, state files of moments, and the solver's recipe in float64."""

from __future__ import annotations

import json
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from support.daemon import Client

Array = NDArray[Any]

# The stores of tests/compatibility hold the moments of these. The wide ones fill two chunks, and compress well.
NARROW_INPUTS = np.arange(70.0).reshape(7, 10) ** 2 % 11 - 5
WIDE_INPUTS = np.array([np.arange(730) % 81 == 0]) * np.arange(730.0)


def correlated_inputs(rows: int, inputs: int, seed: int = 0) -> Array:
    """Like a real layer's: a few strong directions, a mean, and inputs of very different sizes."""
    random = np.random.default_rng(seed)
    directions = max(1, inputs // 8)
    shared = random.standard_normal((rows, directions)) @ random.standard_normal((directions, inputs))
    x = shared / np.sqrt(directions) + 0.4 * random.standard_normal((rows, inputs)) + 0.2
    result: Array = (x * random.lognormal(0, 0.7, inputs)).astype(np.float32)
    return result


def gram(x: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1]).astype(np.float64)
    result: Array = rows.T @ rows
    return result


def state_file(
    moments: Array, rows: int, name: str = "x", tensors: dict[str, Array] | None = None, **entry: Any
) -> bytes:
    inputs = len(moments)
    entry = {
        "name": name,
        "settings": {"method": "moments"},
        "batches": 1,
        "rank": 2,
        "count": rows * inputs,
        "inputs": inputs,
        **entry,
    }
    parts = {
        "manifest": np.frombuffer(json.dumps([entry]).encode(), np.uint8),
        "min": np.array([-1], np.float32),
        "max": np.array([1], np.float32),
        "moments.0": moments[np.tri(inputs, dtype=bool)].astype(np.float32),
        **(tensors or {}),
    }
    return safetensors.numpy.save(parts, {"quantd_state": "2"})


def stored_moments(client: Client, session: str, name: str = "x") -> Array:
    triangle = client.get(f"/sessions/{session}/export", to="state", include=name).tensors()["moments.0"]
    inputs = int((2 * len(triangle)) ** 0.5)
    lower = np.zeros((inputs, inputs))
    lower[np.tri(inputs, dtype=bool)] = triangle
    return lower + np.tril(lower, -1).T


def output_noise(weights: Array, restored: Array, moments: Array) -> float:
    error = weights.astype(np.float64) - restored
    return float((error @ moments * error).sum())


def output_sqnr_db(weights: Array, restored: Array, moments: Array) -> float:
    return float(10 * np.log10(output_noise(weights, 0 * restored, moments) / output_noise(weights, restored, moments)))


def _nearest(values: Array, scale: Array, zero: Array, bits: int | None) -> Array:
    """`bits` is None for float8_e4m3fn."""
    if bits is None:
        codes = np.clip(values / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
    else:
        codes = np.clip(np.rint(values / scale) + zero, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1) - zero
    result: Array = codes * scale
    return result


def _trial_steps(bits: int | None, symmetric: bool, signed: bool, length: int) -> Array:
    if bits is None:
        return np.append(np.linspace(0.55, 1.1, 32) * 448, 448)
    reach, spread = 2 ** (bits - 1) - (0 if signed else 0.5), 2 ** (bits / 2 - 2)
    steps = np.linspace(max(reach - 1.5 * spread, 0.75), reach + 2 * spread, 32)
    if length > 128 or bits < 4:
        steps = np.concatenate([steps, steps[-1] * np.cumprod(1 + 0.02 * np.arange(1, 17))])
    return np.append(steps, [reach, 2 ** (bits - 1) - 1]) if symmetric else 2 * np.append(steps, reach)


def reference_gptq(
    weights: Array, moments: Array, bits: int | None, group: int, symmetric: bool = True, signed: bool = True
) -> Array:
    """The restored weights. This follows the GPTQ paper, which inverts the moments and changes the weights as it goes,
    where the daemon does neither."""
    w, diagonal = weights.astype(np.float64), np.diag(moments)
    order = np.argsort(-diagonal, kind="stable")
    damped = moments + np.diag(0.1 * diagonal + 1e-6 * np.median(diagonal[diagonal > 0]))
    upper = np.linalg.cholesky(np.linalg.inv(damped[np.ix_(order, order)])).T
    importance = np.empty(len(order))
    importance[order] = np.diag(upper) ** -2

    scales, zeros = np.empty_like(w), np.empty_like(w)
    for start in range(0, w.shape[1], group):
        columns = slice(start, start + group)
        part = w[:, columns]
        low, high = np.minimum(part.min(1, keepdims=True), 0), np.maximum(part.max(1, keepdims=True), 0)
        peak = np.where(high > -low, high, low)
        extent = high - low if not symmetric else -peak if signed else abs(peak)
        scale = extent / _trial_steps(bits, symmetric, signed, group)[:, None, None]
        zero = np.zeros_like(scale)
        if bits and not symmetric:
            zero = np.clip(np.rint(-0.5 - (low + high) / 2 / scale), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        best = ((part - _nearest(part, scale, zero, bits)) ** 2 @ importance[columns]).argmin(0)
        scales[:, columns], zeros[:, columns] = scale[best, range(len(w))], zero[best, range(len(w))]

    restored = np.empty_like(w)
    for step, column in enumerate(order):
        restored[:, column] = _nearest(w[:, column], scales[:, column], zeros[:, column], bits)
        error = (w[:, column] - restored[:, column]) / upper[step, step]
        w[:, order[step + 1 :]] -= np.outer(error, upper[step, step + 1 :])
    return restored
