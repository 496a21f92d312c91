"""Quantizes a model with llm-compressor, for four_bits.py and same_bytes.py. The head is kept in float."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import datasets
import llmcompressor
import torch
import transformers
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier


def recipe(method: str, preset: str, group_size: int, kv_cache: bool) -> list[Any]:
    """W4A16 is symmetric int4 in groups of `group_size`. Any other preset is taken as it is."""
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": group_size}
    weights |= {"observer": "imatrix_mse"} if method == "gptq-imatrix" else {}
    scheme: dict[str, Any] = {"config_groups": {"linear": {"targets": ["Linear"], "weights": weights}}}
    scheme = (scheme if preset == "W4A16" else {"scheme": preset, "targets": ["Linear"]}) | {"ignore": ["lm_head"]}
    if kv_cache:
        scheme["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "strategy": "tensor", "observer": "static_minmax"}
    if method.startswith("gptq"):
        return [GPTQModifier(**scheme)]
    return [*([AWQModifier()] if method == "awq" else []), QuantizationModifier(**scheme)]


def calibration(tokens: list[int], samples: int, length: int) -> dict[str, Any]:
    """The windows that quantd-model takes too."""
    starts = [number * len(tokens) // samples for number in range(samples)]
    rows = [{"input_ids": tokens[start : start + length], "attention_mask": [1] * length} for start in starts]
    return {
        "dataset": datasets.Dataset.from_list(rows),
        "num_calibration_samples": samples,
        "max_seq_length": length,
        "shuffle_calibration_samples": False,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["rounding", "gptq", "gptq-imatrix", "awq"])
    parser.add_argument("model")
    parser.add_argument("output")
    parser.add_argument("--scheme", default="W4A16")
    parser.add_argument("--kv-cache", action="store_true")
    parser.add_argument("--dtype", default="float32", help="the type in which the model is loaded")
    parser.add_argument("--data", type=Path, required=True)
    for name in ("--group-size", "--samples", "--length"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()

    if not torch.accelerator.is_available():
        # AWQ pins the memory of its cache, which fails where there is no GPU, and changes no value.
        torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    data = {}
    if args.method != "rounding" or args.kv_cache:
        data = calibration(tokenizer(args.data.read_text("utf-8"), verbose=False).input_ids, args.samples, args.length)
    modifiers = recipe(args.method, args.scheme, args.group_size, args.kv_cache)
    llmcompressor.oneshot(model=model, processor=tokenizer, recipe=modifiers, **data)
    model.save_pretrained(args.output, save_compressed=True)
    tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
