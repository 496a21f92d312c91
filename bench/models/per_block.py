"""Runs every Linear layer in a language model's blocks through /linear, and prints what per_block costs in accuracy.

It prints the table of docs/weights.md. It needs Debian's dict-devil, and starts a daemon of its own.

    PYTHONPATH=clients/python/src:tests python bench/models/per_block.py
"""

from __future__ import annotations

import functools
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any, Literal

import quantd
import torch
import transformers
from runs import devils_dictionary
from support.daemon import Daemon

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 1024
SCHEMES = [("int4", 128), ("int4", 32), ("int8", 32)]


def decibels(found: torch.Tensor, expected: torch.Tensor) -> float:
    return 20 * math.log10(expected.norm() / (found - expected).norm())


def through_daemon(
    session: quantd.Session, name: str, mode: Literal["per_block", "float"], x: torch.Tensor
) -> torch.Tensor:
    return torch.tensor(session.linear(name, x.numpy(), activations=mode))


def row(session: quantd.Session, model: Any, tokens: torch.Tensor, dtype: str, block_size: int) -> list[str]:
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer is not model.lm_head
    }
    from_weights: list[float] = []
    from_inputs: list[float] = []

    def compared(name: str, x: torch.Tensor) -> torch.Tensor:
        output = through_daemon(session, name, "float", x)
        from_weights.append(decibels(output, x @ layers[name].weight.T))
        from_inputs.append(decibels(through_daemon(session, name, "per_block", x), output))
        return output

    for name, layer in layers.items():
        session.quantize_weights(name, layer.weight.numpy(), dtype=dtype, block_size=block_size, symmetric=False)
        vars(layer)["forward"] = functools.partial(compared, name)
    with_floats = model(tokens, labels=tokens).loss.exp()
    for name, layer in layers.items():
        vars(layer)["forward"] = functools.partial(through_daemon, session, name, "per_block")
    with_codes = model(tokens, labels=tokens).loss.exp()
    errors = [f"{statistics.median(each):.1f} ({min(each):.1f})" for each in (from_weights, from_inputs)]
    return [f"`{dtype}` in groups of {block_size}", *errors, f"{with_floats:.2f}", f"{with_codes:.2f}"]


def main() -> None:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.requires_grad_(False)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(devils_dictionary()[: 8 * TOKENS], return_tensors="pt").input_ids[:, :TOKENS]
    print(f"The float model's perplexity is {model(tokens, labels=tokens).loss.exp():.2f}.\n")
    print("| Weights | SQNR of the weights, dB | SQNR of `per_block`, dB | Perplexity, `float` | `per_block` |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder), store="memory") as daemon:
        session = quantd.Client(daemon.url).session("model")
        for dtype, block_size in SCHEMES:
            print(f"| {' | '.join(row(session, model, tokens, dtype, block_size))} |", flush=True)


if __name__ == "__main__":
    main()
