"""Puts five real models through quantd-model, and asks each quantized one what its float self was asked.

It prints the table of docs/models.md, and fails if a W8A16 model does not agree with the float one. It needs Debian's
dict-devil and espeak-ng, and starts a daemon of its own.

    PYTHONPATH=clients/python/src:tests python bench/models/real_models.py [MODEL...]
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import scipy.io.wavfile
import scipy.signal
import torch
import transformers
from quantd._command import main as quantd_model
from quantd.transformers import compare
from runs import cell, devils_dictionary
from support.daemon import Daemon

SAMPLES, LENGTH = 8, 256
SCHEMES = ("W8A16", "W4A16")
# A near tie between two tokens may fall the other way in a sound model, and then the whole answer differs.
LEAST_SAME_ANSWERS = 6

# Each fact is a question, and a sentence that ends in its answer.
FACTS = [
    ("What is the capital of France?", "The capital of France is Paris."),
    ("What color is grass?", "In summer the color of the grass is green."),
    ("Which day comes after Monday?", "The day that comes after Monday is Tuesday."),
    ("What do bees make?", "Bees visit flowers in order to make honey."),
    ("Which language is spoken in Italy?", "Most people who live in Italy speak Italian."),
    ("What does ice turn into when it melts?", "When ice melts, it turns into water."),
    ("What does the Earth go around?", "Once a year the Earth goes around the sun."),
    ("Which animal barks?", "The animal that barks at strangers is the dog."),
]
QUESTIONS, SENTENCES = [question for question, _ in FACTS], [sentence for _, sentence in FACTS]
OPENINGS = [sentence.rpartition(" ")[0] for sentence in SENTENCES]


def speech(processor: Any, sentence: str) -> Any:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-s", "140", "-w", file.name, sentence], check=True)
        rate, wave = scipy.io.wavfile.read(file.name)
    return processor(scipy.signal.resample_poly(wave / 32768, 16000, rate), sampling_rate=16000, return_tensors="pt")


def chat(tokenizer: Any, question: str) -> Any:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def encoded(tokenizer: Any, text: str) -> Any:
    return tokenizer(text, return_tensors="pt")


def generated(tokens: int) -> Callable[[Any, Any], Any]:
    def answer(model: Any, inputs: Any) -> Any:
        ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0]
        return ids if model.config.is_encoder_decoder else ids[inputs["input_ids"].shape[1] :]

    return answer


def filled_mask(model: Any, inputs: Any) -> Any:
    return model(**inputs).logits[0, -3].argmax()  # After the mask come a full stop and [SEP].


@dataclass(frozen=True)
class Trial:
    auto_class: str
    prompts: list[str]
    encode: Callable[[Any, str], Any]
    answer: Callable[[Any, Any], Any]


TRIALS = {
    "distilbert/distilgpt2": Trial("AutoModelForCausalLM", OPENINGS, encoded, generated(4)),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Trial("AutoModelForCausalLM", QUESTIONS, chat, generated(8)),
    "google-bert/bert-base-uncased": Trial(
        "AutoModelForMaskedLM", [f"{opening} [MASK]." for opening in OPENINGS], encoded, filled_mask
    ),
    "google/flan-t5-small": Trial("AutoModelForSeq2SeqLM", QUESTIONS, encoded, generated(8)),
    "openai/whisper-tiny": Trial("AutoModelForSpeechSeq2Seq", SENTENCES, speech, generated(20)),
}


def quantize(name: str, output: Path, scheme: str, url: str) -> Any:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = quantd_model(["quantize", name, str(output), "--scheme", scheme, "--url", url, "--json"])
    if status != 0:
        sys.exit(status)
    return json.loads(printed.getvalue())


def answers(source: str | Path, trial: Trial, processor: Any, prompts: Iterable[Any]) -> tuple[list[str], bool]:
    """What the model says, loaded as a user would load it, and whether it is an encoder-decoder."""
    model = getattr(transformers, trial.auto_class).from_pretrained(source, dtype=torch.float32)
    said = [processor.decode(trial.answer(model, inputs), skip_special_tokens=True) for inputs in prompts]
    print(source, said, file=sys.stderr)
    return said, model.config.is_encoder_decoder


def try_model(name: str, scratch: Path, url: str) -> bool:
    """Prints the model's rows, and returns whether it agrees with its float self under W8A16."""
    trial, agrees = TRIALS[name], True
    for scheme in SCHEMES:
        output = scratch / name.replace("/", "-") / scheme
        output.parent.mkdir(exist_ok=True)
        report = quantize(name, output, scheme, url)
        processor = transformers.AutoProcessor.from_pretrained(output)
        prompts = [trial.encode(processor, prompt) for prompt in trial.prompts]
        if scheme == SCHEMES[0]:
            expected, is_encoder_decoder = answers(name, trial, processor, prompts)
        same = sum(a == b for a, b in zip(expected, answers(output, trial, processor, prompts)[0], strict=True))
        data = prompts if is_encoder_decoder else scratch / "devil.txt"
        comparison = compare(name, output, data, samples=SAMPLES, length=LENGTH, progress=False)
        cells = [
            name.partition("/")[2],
            scheme,
            f"{report['original_bytes'] / 1e6:.0f} → {report['quantized_bytes'] / 1e6:.0f}",
            cell(comparison, "perplexity_change", "+.1%"),
            cell(comparison, "kl_divergence", ".4f"),
            cell(comparison, "top1_agreement", ".1%"),
            f"{same} of {len(prompts)}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        if scheme == "W8A16":
            agrees = same >= LEAST_SAME_ANSWERS and not comparison["warnings"]
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of {', '.join(TRIALS)} (default: all)")
    names = parser.parse_args().models or list(TRIALS)
    if unknown := set(names) - set(TRIALS):
        parser.error(f"there is no trial for {', '.join(unknown)}")

    print(
        "| Model | Scheme | MB | Perplexity | KL divergence | Top-1 agreement | Same answers |" + "\n|" + " --- |" * 7
    )
    with tempfile.TemporaryDirectory() as scratch, Daemon(Path(scratch)) as daemon:
        Path(scratch, "devil.txt").write_text(devils_dictionary(), encoding="utf-8")
        failed = [name for name in names if not try_model(name, Path(scratch), daemon.url)]
    if failed:
        sys.exit(f"Under W8A16, these do not agree with their float selves: {', '.join(failed)}")


if __name__ == "__main__":
    main()
