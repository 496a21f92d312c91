"""What each kind of model predicts, and what the right answers are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from .._comparison import Task

Inputs = dict[str, Any]

NO_LABEL = -100  # transformers leaves a position with this label out of the loss.
_ANSWER_TOKENS = 32


@dataclass(frozen=True)
class Predictions:
    """A model's output for one batch."""

    values: torch.Tensor  # The shape is [samples, positions, width].
    counted: torch.Tensor  # The shape is [samples, positions]. It is false for padding.
    labels: torch.Tensor | None = None  # The right token at each position, where that is known.


def task_of(model_class: Any, config: Any) -> Task:
    name = model_class.__name__
    if name.endswith("ForMaskedLM"):
        return "masked_lm"
    if model_class.can_generate():
        return "seq2seq_lm" if config.is_encoder_decoder else "causal_lm"
    # A softmax means nothing for a single score, or for labels that do not exclude each other.
    is_one_of_many = config.num_labels > 1 and getattr(config, "problem_type", None) in (
        None,
        "single_label_classification",
    )
    if name.endswith("ForCTC") or (name.endswith("Classification") and is_one_of_many):
        return "classification"
    return "features"


def moved(inputs: Inputs, device: torch.device, dtype: torch.dtype) -> Inputs:
    return {
        name: value.to(device, dtype if value.is_floating_point() else None) if torch.is_tensor(value) else value
        for name, value in inputs.items()
    }


def with_answer(model: Any, inputs: Inputs) -> Inputs:
    """Gives an encoder-decoder's inputs something to decode, if they have nothing: `model`'s own greedy answer."""
    if "labels" in inputs or "decoder_input_ids" in inputs:
        return inputs
    options = {"max_new_tokens": _ANSWER_TOKENS, "do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    answer = model.generate(**inputs, **options).sequences
    ends = model.generation_config.eos_token_id
    is_end = torch.isin(answer, torch.tensor([] if ends is None else ends, dtype=answer.dtype, device=answer.device))
    is_end[:, 0] = False  # BART's decoder starts with the token that also ends it.
    is_padding = is_end.cumsum(1) > is_end.long()
    return {**inputs, "decoder_input_ids": answer, "decoder_attention_mask": (~is_padding).long()}


def predict(model: Any, task: Task, inputs: Inputs) -> Predictions:
    labels = inputs.get("labels")
    if task == "seq2seq_lm" and labels is not None:
        # The model makes its decoder's input from the labels.
        return Predictions(model(**inputs).logits, labels != NO_LABEL, labels)

    inputs = {name: value for name, value in inputs.items() if name != "labels"}
    if task in ("causal_lm", "seq2seq_lm"):
        prefix = "decoder_" if task == "seq2seq_lm" else ""
        ids = inputs[f"{prefix}input_ids"]
        labels = ids if labels is None else labels
        real = inputs.get(f"{prefix}attention_mask", torch.ones_like(ids)).bool()
        # Some models put the positions of an image before those of the text.
        logits = model(**{**inputs, "use_cache": False}).logits[:, -ids.shape[1] : -1]
        return Predictions(logits, real[:, :-1] & real[:, 1:] & (labels[:, 1:] != NO_LABEL), labels[:, 1:])

    values = model(**inputs)[0]
    if task == "masked_lm" and labels is not None:
        return Predictions(values, labels != NO_LABEL, labels)
    real = inputs.get("attention_mask")
    if values.ndim == 3 and real is not None and real.shape == values.shape[:2]:
        return Predictions(values, real.bool())
    values = values if values.ndim == 3 else values.reshape(len(values), 1, -1)
    return Predictions(values, torch.ones_like(values[..., 0], dtype=torch.bool))
