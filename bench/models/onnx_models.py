"""Real ONNX models in int8: quantd.onnx.quantize with tune=True, beside the best of ONNX Runtime's own ways.

PYTHONPATH=clients/python/src:examples:tests python bench/models/onnx_models.py [MODEL...] [--keep FOLDER]
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import quantd.onnx
import samples
import torch
import transformers
from numpy.typing import NDArray
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static
from support.daemon import Daemon

Feed = dict[str, NDArray[Any]]

BATCHES = 16  # So many are given to the quantizers, and as many others judge them.
TIMINGS = 15
WAYS: dict[str, dict[str, Any]] = {
    "default": {},
    "per channel, reduce_range": {"per_channel": True, "reduce_range": True},
    "per channel, uint8": {"per_channel": True, "weight_type": QuantType.QUInt8},
}


def texts(model: str, *inputs: str) -> Iterator[Feed]:
    tokenizer, sentences = transformers.AutoTokenizer.from_pretrained(model), samples.sentences()
    for start in itertools.count(0, 8):
        encoded = tokenizer(sentences[start : start + 8], padding=True, return_tensors="np")
        yield {name: encoded[name] for name in inputs}


def images(name: str) -> Iterator[Feed]:
    return ({name: batch} for batch in samples.image_batches(itertools.count(), 2))


def export(kind: str, model: str, example: Feed, path: Path) -> None:
    """torch's plain export, with the batch size and the length of a text left open."""
    loaded = getattr(transformers, kind).from_pretrained(model).eval()
    axes = {name: {0: "batch"} | ({1: "length"} if x.ndim == 2 else {}) for name, x in example.items()}
    inputs = {name: torch.from_numpy(x) for name, x in example.items()}
    torch.onnx.export(loaded, (), path, kwargs=inputs, input_names=list(inputs), dynamic_axes=axes, dynamo=False)


@dataclass(frozen=True)
class Model:
    feeds: Callable[[], Iterator[Feed]]
    write: Callable[[Feed, Path], object]


def exported(kind: str, model: str, *text_inputs: str) -> Model:
    return Model(
        lambda: texts(model, *text_inputs) if text_inputs else images("pixel_values"),
        lambda example, path: export(kind, model, example, path),
    )


MODELS = {
    "distilbert-sst-2": exported(
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "input_ids",
        "attention_mask",
    ),
    "all-MiniLM-L6-v2": Model(
        lambda: texts("sentence-transformers/all-MiniLM-L6-v2", "input_ids", "attention_mask", "token_type_ids"),
        # At its own opset of 11, ONNX Runtime's static ways by channel would give files that do not load.
        lambda _, path: onnx.save(onnx.version_converter.convert_version(onnx.load(samples.minilm()), 13), path),
    ),
    "dinov2-small": exported("AutoModel", "facebook/dinov2-small"),
    "ResNet-18": Model(lambda: images("image"), lambda _, path: samples.export_resnet18(path)),
}


class Reader:
    def __init__(self, feeds: Sequence[Feed]):
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def open_model(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def first_outputs(path: Path, feeds: Sequence[Feed]) -> NDArray[np.float64]:
    """They are kept beside the model, so that a second run with --keep is quick."""
    kept = path.with_suffix(".npy")
    if not kept.exists() or kept.stat().st_mtime < path.stat().st_mtime:
        runner = open_model(path)
        np.save(kept, np.concatenate([runner.run(None, feed)[0].ravel() for feed in feeds]))
    return np.asarray(np.load(kept), np.float64)


def onnx_runtimes_models(source: Path, feeds: Sequence[Feed]) -> Iterator[tuple[str, Path]]:
    for number, ((way, options), is_static) in enumerate(itertools.product(WAYS.items(), (True, False))):
        path = source.with_name(f"onnxruntime-{number}.onnx")
        if not path.exists() and is_static:
            # quantize_static refuses uint8 weights beside int8 activations.
            unsigned = {"activation_type": QuantType.QUInt8} if "weight_type" in options else {}
            quantize_static(source, path, Reader(feeds), **options, **unsigned)
        elif not path.exists():
            quantize_dynamic(source, path, **options)
        yield f"{'static' if is_static else 'dynamic'}, {way}", path


def median_seconds(paths: Sequence[Path], feed: Feed) -> list[float]:
    """The models take turns, so that a busy spell of the machine falls on them all."""
    runners = [open_model(path) for path in paths]
    seconds: list[list[float]] = [[] for _ in paths]
    for _ in range(TIMINGS):
        for runner, taken in zip(runners, seconds, strict=True):
            start = time.thread_time()
            runner.run(None, feed)
            taken.append(time.thread_time() - start)
    return [statistics.median(taken) for taken in seconds]


def rows(name: str, model: Model, folder: Path, client: quantd.Client) -> Iterator[str]:
    folder.mkdir(exist_ok=True)
    feeds = list(itertools.islice(model.feeds(), 2 * BATCHES))
    given, unseen, source, ours = feeds[:BATCHES], feeds[BATCHES:], folder / "float.onnx", folder / "quantd.onnx"
    if not source.exists():
        model.write(given[0], source)
    want = first_outputs(source, unseen)

    def error_of(path: Path) -> float:
        return float(np.linalg.norm(first_outputs(path, unseen) - want) / np.linalg.norm(want))

    errors = {}
    for way, path in onnx_runtimes_models(source, given):
        errors[way, path] = error_of(path)
        print(f"{name}, {way}: {errors[way, path]:.4f}", file=sys.stderr)
    best_way, best = min(errors, key=lambda key: np.nan_to_num(errors[key], nan=np.inf))
    start = time.perf_counter()
    quantd.onnx.quantize(source, ours, given, client=client, tune=True, progress=False)
    tuning = time.perf_counter() - start

    in_float, *seconds = median_seconds([source, ours, best], unseen[0])
    labels = f"**quantd**, tuned in {tuning:.0f} s", f"ONNX Runtime: {best_way}"
    for label, path, taken in zip(labels, (ours, best), seconds, strict=True):
        figures = f"{error_of(path):.4f} | {path.stat().st_size / 1e6:.1f} | {in_float / taken:.2f}"
        yield f"| {name if path == ours else ''} | {label} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of {', '.join(MODELS)} (default: all)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the models, and reuse all but quantd's")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        client = quantd.Client(stack.enter_context(Daemon(scratch)).url)
        folder = args.keep or scratch
        folder.mkdir(parents=True, exist_ok=True)
        print("| Model | Way | Relative error | MB | Times as fast as float |\n| --- | --- | --- | --- | --- |")
        for name in args.models or MODELS:
            print(*rows(name, MODELS[name], folder / name, client), sep="\n", flush=True)


if __name__ == "__main__":
    main()
