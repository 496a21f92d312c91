"""Checks that a bfloat16 Llama's tensors equal llm-compressor's byte for byte, in each block-scaled format and in FP8.

    PYTHONPATH=clients/python/src:tests build/peers/main/bin/python bench/models/same_bytes.py PEER_PYTHON [--model ID]

PEER_PYTHON has llm-compressor, as build/peers/llm-compressor/bin/python does after `make bench-models`. The model is by
default a small random Llama. Static FP8 goes by the routes alone, since quantd-model would solve its weights.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import quantd
import quantd.torch
import quantd.transformers
import safetensors.torch
import torch
import transformers
from runs import devils_dictionary, run
from support.daemon import Daemon

SCHEMES = ("NVFP4A16", "MXFP4A16", "MXFP8", "FP8_BLOCK")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, LENGTH = 4, 64
Tensors = dict[str, torch.Tensor]


def save_model(name: str | None, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name or TOKENIZER)
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    if name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    else:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def static_fp8(session: quantd.Session, folder: Path, text: str) -> Tensors:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids
    with torch.no_grad(), quantd.torch.calibrate(session, model, weights=False):
        for start in (number * len(tokens) // SAMPLES for number in range(SAMPLES)):
            cache = model(torch.tensor([tokens[start : start + LENGTH]]), use_cache=True).past_key_values
            for block, layer in enumerate(cache.layers):
                attention = f"model.layers.{block}.self_attn"
                session.calibrate({f"{attention}._k_quantizer": layer.keys, f"{attention}._v_quantizer": layer.values})
    scheme: dict[str, Any] = {"dtype": "float8_e4m3fn", "axis": "[]", "convention": "compressed_tensors"}
    session.quantize_checkpoint(folder / "model.safetensors", **scheme)
    return safetensors.torch.load(session.export("compressed-tensors", activations="static", kv_cache="fp8"))


def differing(ours: Tensors, theirs: Tensors) -> list[str]:
    def described(tensor: torch.Tensor | None) -> object:
        return None if tensor is None else (tensor.dtype, tensor.shape, tensor.view(torch.uint8).numpy().tobytes())

    return sorted(
        name for name in ours.keys() | theirs.keys() if described(ours.get(name)) != described(theirs.get(name))
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("--model")
    args = parser.parse_args()
    failures = 0
    with tempfile.TemporaryDirectory() as scratch, Daemon(Path(scratch)) as daemon, quantd.Client(daemon.url) as client:
        at = partial(Path, scratch)
        save_model(args.model, at("float"))
        at("text").write_text(text := devils_dictionary(), "utf-8")
        for scheme in (*SCHEMES, "FP8"):
            options = [f"--scheme={scheme}", "--dtype=bfloat16", "--group-size=0", f"--data={at('text')}"]
            options += [f"--samples={SAMPLES}", f"--length={LENGTH}", *(["--kv-cache"] if scheme == "FP8" else [])]
            peer = [args.peer_python, Path(__file__).with_name("llm_compressor.py"), "rounding"]
            run([*peer, at("float"), at(f"their-{scheme}"), *options])
            if scheme == "FP8":
                ours = static_fp8(client.session("static"), at("float"), text)
            else:
                quantd.transformers.quantize(at("float"), at(scheme), scheme, client=client, progress=False)
                ours = safetensors.torch.load_file(at(scheme, "model.safetensors"))
            names = differing(ours, safetensors.torch.load_file(at(f"their-{scheme}", "model.safetensors")))
            print(f"{scheme}: {len(names)} of {len(ours)} tensors differ", *names[:4], flush=True)
            failures += len(names)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
