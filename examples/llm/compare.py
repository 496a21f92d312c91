"""Quantizes a language model in several ways with quantize.sh, and prints the size and perplexity of each.

    Q=http://127.0.0.1:8080 python examples/llm/compare.py TEXT_FILE

Needs torch, transformers and compressed-tensors, and curl and jq for quantize.sh.
"""

from __future__ import annotations

import argparse
import math
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512


def schemes(group_size: int) -> dict[str, str]:
    groups = f"dtype=int4&block_size={group_size}&convention=pytorch"
    return {
        "int8": "dtype=int8",
        "FP8": "dtype=float8_e4m3fn",
        f"int4, groups of {group_size}": groups,
        f"int4, groups of {group_size}, mse": f"{groups}&method=mse",
    }


def quantize(model: Path, out: Path, scheme: str, activations: str = "float") -> None:
    command = [str(Path(__file__).with_name("quantize.sh")), str(model), str(out), scheme, activations]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def load(folder: Path) -> Any:
    model, problems = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if any(problems.values()):
        raise RuntimeError(f"{folder} did not load cleanly: {problems}")
    return model


def perplexity(model: Any, windows: Any) -> float:
    with torch.no_grad():
        losses = [model(window[None], labels=window[None]).loss.item() for window in windows]
    return math.exp(sum(losses) / len(losses))


def print_row(name: str, folder: Path, windows: Any, baseline: float | None = None) -> float:
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    result = perplexity(load(folder), windows)
    change = "" if baseline is None else f"{result / baseline - 1:+.1%}"
    print(f"| {name} | {size / 1e6:.0f} | {result:.2f} | {change} |", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text to measure perplexity on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name on the Hub")
    parser.add_argument("--group-size", type=int, default=64, help="must divide the inner size of every layer")
    parser.add_argument("--windows", type=int, default=8, help=f"how many runs of {WINDOW} tokens to measure")
    args = parser.parse_args()

    source = Path(args.model)
    if not source.is_dir():
        source = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model"]))
    words = args.text.read_text(encoding="utf-8").split()[: args.windows * WINDOW]
    tokens = AutoTokenizer.from_pretrained(source)(" ".join(words))["input_ids"]
    if len(tokens) < args.windows * WINDOW:
        parser.error(f"{args.text} has {len(tokens)} tokens; give a longer text, or fewer --windows")
    windows = torch.tensor(tokens[: args.windows * WINDOW]).reshape(-1, WINDOW)

    print("| Weights | MB | Perplexity | Change |\n| --- | --- | --- | --- |")
    baseline = print_row("float", source, windows)
    for name, scheme in schemes(args.group_size).items():
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch) / "model"
            quantize(source, out, scheme)
            print_row(name, out, windows, baseline)


if __name__ == "__main__":
    main()
