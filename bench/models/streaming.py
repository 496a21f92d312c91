"""Times a large checkpoint through quantd.transformers.quantize, with no check, and through curl alone.

    PYTHONPATH=clients/python/src:tests python bench/models/streaming.py [--gib 4] [--pickle] [--against FOLDER]

The checkpoint is a random bfloat16 model of Llama 3 8B's widths and vocabulary, with as many layers as give the size.
Each way runs as a fresh process, imports included, against a fresh daemon on SQLite.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import safetensors.torch
import torch
import transformers
from support.daemon import ROOT, Daemon

QUANTIZE = """
import sys, quantd.transformers
quantd.transformers.quantize(*sys.argv[1:], check=False, progress=False)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
QUERIES = {"W8A16": "dtype=int8&block_size=128", "W4A16": "dtype=int4&block_size=128&convention=pytorch"}


def save_model(folder: Path, gib: float = 0, blocks: int = 0, as_pickle: bool = False) -> int:
    """Saves a model of at least that size and that depth. Returns the size of the weights."""
    widths = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**widths, num_hidden_layers=0, tie_word_embeddings=True, dtype="bfloat16")
    shapes: dict[str, torch.Size] = {}
    while 2 * sum(shape.numel() for shape in shapes.values()) < gib * 2**30 or config.num_hidden_layers < blocks:
        config.num_hidden_layers += 1
        with torch.device("meta"):
            shapes = {name: each.shape for name, each in transformers.LlamaForCausalLM(config).named_parameters()}
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    # Drawing every number would take longer than the benchmark, so all tensors are cut from one stretch of noise.
    noise = (0.02 * torch.randn(1 << 24)).bfloat16()
    tensors = {
        name: noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].reshape(shape).clone()
        for name, shape in shapes.items()
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if as_pickle:
        config.save_pretrained(folder / "pickle")
        torch.save(tensors, folder / "pickle" / "pytorch_model.bin")
    return sum(tensor.nbytes for tensor in tensors.values())


def measure(name: str, command: list[str | Path], checkout: Path, model: Path, scheme: str) -> None:
    """Prints a row. A command that prints a number has given its peak memory in KiB."""
    with tempfile.TemporaryDirectory() as work, Daemon(Path(work), binary=checkout / "build" / "quantd") as daemon:
        environment = {**os.environ, "Q": daemon.url, "QUANTD_URL": daemon.url}
        before, start = sum(os.times()[2:4]), time.perf_counter()
        printed = subprocess.check_output([*command, model, f"{work}/out", scheme], env=environment, text=True).strip()
        wall, client = time.perf_counter() - start, sum(os.times()[2:4]) - before
        served = sum(psutil.Process(daemon.process.pid).cpu_times()[:2])
        peak = f"{int(printed) / 1024:.0f} MiB" if printed.isdecimal() else ""
        print(f"| {name} | {wall:.1f} s | {client:.1f} s | {served:.1f} s | {peak} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gib", type=float, default=4, help="the least size of the checkpoint")
    parser.add_argument("--schemes", nargs="+", choices=list(QUERIES), default=list(QUERIES))
    parser.add_argument("--pickle", action="store_true", help="also read the model from a pytorch_model.bin")
    parser.add_argument(
        "--against", type=Path, default=ROOT, help="the built checkout whose script and daemon curl uses"
    )
    arguments = parser.parse_args()
    client: list[str | Path] = [sys.executable, "-c", QUANTIZE]
    script: list[str | Path] = [arguments.against / "examples" / "llm" / "quantize.sh"]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as bytecode:
        model = Path(folder)
        print(f"{save_model(model, arguments.gib, as_pickle=arguments.pickle) / 2**30:.2f} GiB\n")
        # pip compiles what it installs and uv does not, so the imports are compiled here, before they are timed.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=bytecode)
        subprocess.run(
            [sys.executable, "-c", "import quantd.transformers, transformers.models.llama.modeling_llama"], check=True
        )
        os.sync()
        print("| Way | Wall time | Client's CPU | Daemon's CPU | Client's peak memory |\n" + "| --- " * 5 + "|")
        for scheme in arguments.schemes:
            measure(f"{scheme}, quantize.sh", script, arguments.against, model, QUERIES[scheme])
            measure(f"{scheme}, quantize()", client, ROOT, model, scheme)
            if arguments.pickle:
                measure(f"{scheme}, quantize(), pytorch_model.bin", client, ROOT, model / "pickle", scheme)


if __name__ == "__main__":
    main()
