"""Real models and real inputs for the examples. The models come from Hugging Face on first use."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

MINILM = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers/all-MiniLM-L6-v2, as ONNX.


def resnet18() -> Any:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def export_resnet18(path: Path) -> Path:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The newer exporter needs more packages, and more time.
        torch.onnx.export(
            resnet18(),
            (torch.zeros(1, 3, 224, 224),),
            str(path),
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )
    return path


@functools.cache
def _photographs() -> list[Any]:
    import skimage.data
    from PIL import Image

    names = ["astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "brick"]
    pictures = [getattr(skimage.data, name)() for name in names] + [skimage.data.stereo_motorcycle()[0]]
    return [Image.fromarray(picture).convert("RGB") for picture in pictures]


def image(number: int) -> NDArray[np.float32]:
    """A crop of one of scikit-image's photographs, as ResNet-18 takes it. Each number gives another, every time."""
    photograph = _photographs()[number % len(_photographs())]
    random = np.random.default_rng(number)
    side = int(min(photograph.size) * random.uniform(0.5, 1))
    left, top = (int(random.integers(length - side + 1)) for length in photograph.size)
    pixels = np.asarray(photograph.resize((224, 224), box=(left, top, left + side, top + side))) / 255
    normalized = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(normalized.transpose(2, 0, 1), np.float32)


def image_batches(numbers: Iterable[int], size: int = 1) -> Iterator[NDArray[np.float32]]:
    """Batch n holds the `size` images from `n * size` on."""
    for number in numbers:
        yield np.stack([image(number * size + offset) for offset in range(size)])


def minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(MINILM, "onnx/model.onnx"))


@functools.cache
def _tokenizer() -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()  # To the longest in the batch.
    return tokenizer


def tokenize(texts: Sequence[str]) -> dict[str, NDArray[np.int64]]:
    """One batch, as MiniLM takes it."""
    encoded = _tokenizer().encode_batch(list(texts))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(text, field) for text in encoded], np.int64) for name, field in fields.items()}


def sentences() -> list[str]:
    """The prose of Python's language reference, which every Python carries for `help`, in a fixed shuffle."""
    paragraphs = (" ".join(block.split()) for text in topics.values() for block in text.split("\n\n"))
    found = {sentence for paragraph in paragraphs for sentence in re.split(r"(?<=[.?!]) (?=[A-Z])", paragraph)}
    prose = sorted(sentence for sentence in found if re.fullmatch(r"[A-Z][^|=>]{40,240}[.?!]", sentence))
    return [prose[index] for index in np.random.default_rng(0).permutation(len(prose))]
