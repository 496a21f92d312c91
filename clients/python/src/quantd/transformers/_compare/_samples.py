"""From checked data to batches of one model's inputs."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from .._comparison import FEW_SAMPLES
from .._data import DEFAULT_LENGTH, MOST_DEFAULT_SAMPLES, Data, is_conversation
from .._errors import summary
from .._loading import model_class, quietly, read_config
from ._predictions import NO_LABEL, Inputs, task_of

_DEFAULT_TOKENS = 16384
_DEFAULT_TOKENS_TO_SOLVE = 65536
_SHORTEST_WINDOW = 64
_MASKED_SHARE = 0.15  # This is the share that BERT was trained with.


class Sampler:
    """Makes the inputs of the model in `folder`, without loading its weights."""

    def __init__(self, folder: Path, length: int | None, trust_remote_code: bool):
        self._folder = folder
        self._trust_remote_code = trust_remote_code
        with quietly():
            config = read_config(folder, trust_remote_code)
            self._class = model_class(folder, config, trust_remote_code)
        self.task = task_of(self._class, config)
        self._positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        self._given_length = length
        self._random = torch.Generator().manual_seed(0)

    def batches(self, data: Data, samples: int | None) -> Iterator[Inputs]:
        """`samples` batches, or by default enough for a steady estimate. There are fewer if the data ends first."""
        if data.text is not None and self.task in ("causal_lm", "masked_lm"):
            windows, _ = self._windows(data.text, samples or max(2, _DEFAULT_TOKENS // self._length))
            return map(self._token_inputs, windows)
        return self._take(iter(data.records), samples, None if samples else _DEFAULT_TOKENS)

    def split(self, data: Data, samples: int | None) -> tuple[list[Inputs], list[Inputs]]:
        """`samples` batches from which to choose the codes, and at most as many others on which to measure them."""
        if data.text is not None and self.task in ("causal_lm", "masked_lm"):
            windows, others = self._windows(data.text, samples or max(2, _DEFAULT_TOKENS_TO_SOLVE // self._length))
            count = min(len(others), max(2, _DEFAULT_TOKENS // self._length))
            others = [others[i * len(others) // count] for i in range(count)]
            return list(map(self._token_inputs, windows)), list(map(self._token_inputs, others))
        records = iter(data.records)
        # A loader may reuse its buffers, so what is kept is copied.
        chosen = list(map(copy.deepcopy, self._take(records, samples, None if samples else _DEFAULT_TOKENS_TO_SOLVE)))
        count = min(len(chosen), MOST_DEFAULT_SAMPLES)
        return chosen, list(map(copy.deepcopy, self._take(records, count, _DEFAULT_TOKENS)))

    def _take(self, records: Iterator[Any], samples: int | None, most_tokens: int | None) -> Iterator[Inputs]:
        tokens = 0
        for record in itertools.islice(records, samples or MOST_DEFAULT_SAMPLES):
            inputs = self.inputs(record)
            yield inputs
            tokens += inputs["input_ids"].numel() if "input_ids" in inputs else DEFAULT_LENGTH
            if most_tokens is not None and tokens >= most_tokens:
                return

    def inputs(self, record: Any) -> Inputs:
        main = self._class.main_input_name
        if isinstance(record, tuple | list) and record and isinstance(record[0], torch.Tensor | np.ndarray):
            record = record[0]  # A data loader gives the input first, and then the labels.
        if isinstance(record, torch.Tensor | np.ndarray):
            record = {main: record}
        if isinstance(record, Mapping):
            if main in record:
                return self._given_inputs(record)
            if not record.get("messages") and not isinstance(record.get("text"), str):
                raise ValueError(
                    f'an item of data has the keys {list(record)[:8]}; give it "{main}", a string under "text", or '
                    '"messages"'
                )
            record = record.get("messages") or record["text"]
        if isinstance(record, str):
            return self._encode(record, add_special_tokens=True)
        if is_conversation(record):
            return self._encode(self._chat(record), add_special_tokens=False)
        raise ValueError(
            f"an item of data is a {type(record).__name__}; give a string, a list of messages with roles, or a dict "
            f'with "{main}", as the model\'s tokenizer or processor returns'
        )

    @functools.cached_property
    def _tokenizer(self) -> Any:
        name, main = self._class.__name__, self._class.main_input_name
        way_out = f'call quantd.transformers from Python, with dicts that hold "{main}" as data'
        if main != "input_ids":
            raise ValueError(f"{name} does not read text; {way_out}")
        try:
            with quietly():
                found = transformers.AutoTokenizer.from_pretrained(
                    self._folder, trust_remote_code=self._trust_remote_code
                )
        except Exception as error:
            raise ValueError(
                f"{self._folder} has no tokenizer that loads ({summary(error)}); save one there, or {way_out}"
            ) from error
        # Where the files are missing, transformers makes a tokenizer that knows only its special tokens.
        if len(found) <= len(found.all_special_ids) + 1:
            raise ValueError(f"{self._folder} has no tokenizer; save one there, or {way_out}")
        if self.task == "masked_lm" and found.mask_token_id is None:
            raise ValueError(f"the tokenizer in {self._folder} has no mask token; {way_out}")
        return found

    @functools.cached_property
    def _length(self) -> int:
        most = int(min(limit for limit in (self._positions, self._tokenizer.model_max_length) if limit and limit > 0))
        least = self._tokenizer.num_special_tokens_to_add() + 1
        length = self._given_length or min(DEFAULT_LENGTH, most)
        if not least <= length <= most:
            raise ValueError(f"length is {length}; for this model, give from {least} to {most} tokens")
        return length

    def _chat(self, messages: list[Any]) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError(f'the data has "messages", but {self._folder} has no chat template; give "text" instead')
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False))
        except Exception as error:
            raise ValueError(
                f'the chat template refuses a conversation ({summary(error)}); give each message a "role" and a '
                '"content" that this model takes'
            ) from error

    def _encode(self, text: str, add_special_tokens: bool) -> Inputs:
        options = {"add_special_tokens": add_special_tokens, "truncation": True, "max_length": self._length}
        return self._token_inputs(self._tokenizer(text, **options)["input_ids"])

    def _windows(self, text: str, count: int) -> tuple[list[list[int]], list[list[int]]]:
        """Runs of tokens that are spread evenly and never overlap, each between the tokenizer's special tokens.

        The second list has a run from each gap that the first leaves.
        """
        encoded = self._tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        if 0 not in added:
            return [], []
        begin, end = added.index(0), len(ids) - added[::-1].index(0)
        before, body, after = ids[:begin], ids[begin:end], ids[end:]
        room = self._length - len(before) - len(after)
        available = -(-len(body) // room)
        if self._given_length is None:
            # A short text is cut into shorter windows, so that there are enough of them for a standard error.
            available = max(available, min(FEW_SAMPLES, len(body) // _SHORTEST_WINDOW))
        count = min(count, available)
        parts = [body[start:end] for start, end in itertools.pairwise(i * len(body) // count for i in range(count + 1))]
        gaps = [part[room : 2 * room] for part in parts if len(part) - room >= min(room, _SHORTEST_WINDOW)]
        return [before + part[:room] + after for part in parts], [before + gap + after for gap in gaps]

    def _token_inputs(self, tokens: list[int]) -> Inputs:
        ids = torch.tensor([tokens], dtype=torch.long)
        if self.task != "masked_lm":
            return {"input_ids": ids}
        words = torch.where(~torch.isin(ids[0], torch.tensor(self._tokenizer.all_special_ids)))[0]
        order = torch.randperm(len(words), generator=self._random)
        masked = words[order[: max(1, round(_MASKED_SHARE * len(words)))]]
        labels = torch.full_like(ids, NO_LABEL)
        labels[0, masked] = ids[0, masked]
        ids[0, masked] = self._tokenizer.mask_token_id
        return {"input_ids": ids, "labels": labels}

    def _given_inputs(self, record: Mapping[str, Any]) -> Inputs:
        """What the model takes of `record`, as a batch. A data set's other columns are left out."""
        taken = inspect.signature(self._class.forward).parameters
        inputs = {name: value for name, value in record.items() if name in taken}
        for name, value in inputs.items():
            if isinstance(value, list | np.ndarray):
                try:
                    # An image processor gives a list with a tensor for each image, unless it is asked for a batch.
                    is_rows = isinstance(value, list) and value and torch.is_tensor(value[0])
                    inputs[name] = torch.stack(value) if is_rows else torch.as_tensor(value)
                except (TypeError, ValueError, RuntimeError) as error:
                    raise ValueError(
                        f'"{name}" in the data is not an array of numbers ({summary(error)}); pad its rows alike'
                    ) from error
        if "input_ids" in inputs and torch.as_tensor(inputs["input_ids"]).ndim == 1:
            inputs = {name: value[None] if torch.is_tensor(value) else value for name, value in inputs.items()}
        return inputs
