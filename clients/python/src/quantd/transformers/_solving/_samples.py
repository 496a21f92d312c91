"""Samples as the pass runs them: one sequence each, with no padding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from .._compare._predictions import NO_LABEL, Inputs
from .._comparison import Task

_TOKEN_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_TRIAL_TOKENS = 16


def sequences_in(inputs: Inputs) -> int:
    sizes = (
        len(value) for value in (inputs.get("input_ids"), *inputs.values()) if value is not None and _has_rows(value)
    )
    return next(sizes, 1)


def tokens_in(inputs: Inputs) -> int:
    return int(inputs["input_ids"].numel()) if "input_ids" in inputs else 0


def _has_rows(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _real_positions(inputs: Inputs, name: str) -> torch.Tensor | None:
    """Which positions of the input `name` are not padding, or None if it has no positions that a mask describes."""
    is_decoders = name.startswith("decoder_") or name == "labels"
    mask = inputs.get("decoder_attention_mask" if is_decoders else "attention_mask")
    if is_decoders and mask is None and "labels" in inputs:
        mask = inputs["labels"] != NO_LABEL
    fits = mask is not None and _has_rows(inputs[name]) and mask.ndim == 2 and inputs[name].shape[:2] == mask.shape
    return mask.bool() if mask is not None and fits else None


def without_padding(batches: Iterable[Inputs], task: Task) -> list[Inputs]:
    """Cutting the padding off keeps it out of every sum, even those of experts, which cannot tell a row's position."""
    if not (samples := [sample for batch in batches for sample in _sequences(batch, task)]):
        raise ValueError("the data has nothing but padding; give texts, or an attention_mask that is 1 for real tokens")
    return samples


def _sequences(batch: Inputs, task: Task) -> Iterator[Inputs]:
    inputs = {name: value for name, value in batch.items() if name != "labels" or task == "seq2seq_lm"}
    real = {name: mask for name in inputs if (mask := _real_positions(inputs, name)) is not None}
    count = sequences_in(inputs)
    if count > 1 and (uneven := [name for name, value in inputs.items() if _has_rows(value) and len(value) != count]):
        if not all(mask.all() for mask in real.values()):
            raise ValueError(
                f'a batch has padding, and cannot be cut into sequences, as "{uneven[0]}" does not have a row for '
                "each; give batches of one"
            )
        yield inputs
        return
    for row in range(count):
        sample = {
            name: value[row : row + 1] if count > 1 and _has_rows(value) else value for name, value in inputs.items()
        }
        sample |= {name: sample[name][:, mask[row]] for name, mask in real.items()}
        if all(mask[row].any() for mask in real.values()):
            # A mask that is all ones says nothing, and the same tokens should have the same fingerprint without it.
            if "input_ids" in real and sample.keys() <= _TOKEN_INPUTS:
                del sample["attention_mask"]
            yield sample


def shortened(inputs: Inputs) -> Inputs:
    """The first few tokens of a sample that is only text. An image's tokens must all stay."""
    if not inputs.keys() <= _TOKEN_INPUTS:
        return inputs
    return {name: value[..., :_TRIAL_TOKENS] if _has_rows(value) else value for name, value in inputs.items()}
