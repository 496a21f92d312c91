"""Loads quantized language models in vLLM and in transformers, and fails unless the two agree on a text.

Run it with a Python that has vLLM, which brings transformers and compressed-tensors:

    python bench/models/in_vllm.py FOLDER...
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
import vllm

TEXT = Path(__file__).resolve().parents[2] / "LICENSE"
TOKENS = 120
# vLLM computes in bfloat16, and rounds activations in its own way. Wrongly loaded weights differ by whole nats.
MOST_DIFFERENCE = 0.25


def in_transformers(folder: str, ids: list[int]) -> list[float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        log_probabilities = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return [float(log_probabilities[position, token]) for position, token in enumerate(ids[1:])]


def in_vllm(folder: str, ids: list[int]) -> list[float]:
    limits = {"max_model_len": TOKENS + 8, "max_num_seqs": 1, "kv_cache_memory_bytes": 1 << 27}
    engine = vllm.LLM(folder, dtype="bfloat16", enforce_eager=True, gpu_memory_utilization=0.1, **limits)
    [result] = engine.generate({"prompt_token_ids": ids}, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0))
    return [choices[token].logprob for choices, token in zip(result.prompt_logprobs[1:], ids[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", metavar="FOLDER")
    failed = []
    for folder in parser.parse_args().folders:
        ids = transformers.AutoTokenizer.from_pretrained(folder)(" ".join(TEXT.read_text().split())).input_ids[:TOKENS]
        difference = np.abs(np.subtract(in_vllm(folder, ids), in_transformers(folder, ids))).mean()
        print(f"{folder}: a token's log-probability differs by {difference:.3f} nats on average", flush=True)
        if not difference < MOST_DIFFERENCE:
            failed.append(folder)
    if failed:
        sys.exit(f"vLLM and transformers disagree on {', '.join(failed)}")


if __name__ == "__main__":
    main()
