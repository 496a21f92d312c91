"""Reading `data`, which is a file or an iterable, before anything is known of the model."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DataSource = str | os.PathLike[str] | Iterable[Any]

DEFAULT_LENGTH = 512
MOST_DEFAULT_SAMPLES = 256

_KEPT_CHARACTERS = 1 << 22
_CHARACTERS_PER_TOKEN = 16  # This is more than any tokenizer averages, so that enough text is kept.
_LONGEST_PIECE = 256  # Longer lines are cut, because a whole corpus may be on one line.
_PIECES_PER_EXCERPT = 256
_ROW = 'give each line an object with "text" or "messages"'


@dataclass(frozen=True)
class Data:
    """Data that has been checked. A plain text has its lines as `records`, and is also whole in `text`."""

    first: Any
    records: Iterable[Any]
    text: str | None = None


def check_data(data: DataSource | Data, samples: int | None = None, length: int | None = None, spare: int = 0) -> Data:
    """Raises ValueError for data that no model could use. Use the result in its place: a stream is read once.

    Of a file, `spare` more samples are kept than were asked for.
    """
    for name, value, least in (("samples", samples, 1), ("length", length, 2)):
        if value is not None and (not isinstance(value, int) or value < least):
            raise ValueError(f"{name} is {value!r}; give a whole number of at least {least}")
    if isinstance(data, Data):
        return data
    if isinstance(data, str | os.PathLike):
        kept = (samples or MOST_DEFAULT_SAMPLES) + spare
        return _read_file(Path(data).expanduser(), kept, length or DEFAULT_LENGTH)
    # Iterating over a dict, a DatasetDict or a DataFrame gives its keys, which would pass for texts.
    if hasattr(data, "keys") or isinstance(data, bytes):
        raise ValueError(f"data is a {type(data).__name__}; give one split or column of it, or put it in a list")
    try:
        records = itertools.filterfalse(_is_blank, data)
    except TypeError as error:
        raise ValueError(f"data is a {type(data).__name__}; give a file, or an iterable of texts or inputs") from error
    for first in records:
        return Data(first, itertools.chain([first], records))
    raise ValueError("data is empty; give at least one text, or one batch of the model's inputs")


def is_conversation(messages: Any) -> bool:
    return (
        isinstance(messages, list)
        and bool(messages)
        and all(isinstance(message, Mapping) and "role" in message for message in messages)
    )


def _is_blank(record: Any) -> bool:
    text = record.get("text") if isinstance(record, Mapping) and not record.get("messages") else record
    return isinstance(text, str) and not text.strip()


def _read_file(path: Path, samples: int, length: int) -> Data:
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow", ".xlsx"):
        raise ValueError(f'{path} is a table; save its texts as plain text, or as JSON Lines with "text"')
    text = None
    records: list[Any]
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = itertools.dropwhile(lambda numbered: not numbered[1].strip(), enumerate(file, 1))
            head = list(itertools.islice(lines, 1))
            lines_again = itertools.chain(head, lines)
            if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or (head and _is_json_object(head[0][1])):
                records = list(itertools.islice(itertools.filterfalse(_is_blank, _rows(path, lines_again)), samples))
            else:
                kept = max(_KEPT_CHARACTERS, samples * length * _CHARACTERS_PER_TOKEN)
                text = _excerpts((line for _, line in lines_again), 1 + path.stat().st_size // kept).strip()
                records = [line.strip() for line in text.split("\n") if line.strip()]
    except OSError as error:
        raise ValueError(
            f"the data file {str(path)[:200]!r} cannot be read ({error.strerror}); name a file of plain text or "
            "JSON Lines"
        ) from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; unpack it if it is compressed, or save it as UTF-8") from error
    if text and "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, as UTF-16 does; save it as UTF-8 text without them")
    if not records:
        raise ValueError(f"{path} has no text; give a file of plain text or JSON Lines")
    return Data(records[0], records, text)


def _excerpts(lines: Iterable[str], step: int) -> str:
    """One run of lines in every `step`, so that a text of any size is sampled from end to end in little memory."""
    pieces = (line[at : at + _LONGEST_PIECE] for line in lines for at in range(0, len(line), _LONGEST_PIECE))
    return "".join(piece for number, piece in enumerate(pieces) if number // _PIECES_PER_EXCERPT % step == 0)


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _rows(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[dict[str, Any]]:
    for number, line in lines:
        if not line.strip():
            continue
        place = f"line {number} of {path}"
        if line.lstrip().startswith("["):
            raise ValueError(f"{place} begins a JSON array; {_ROW}, as `jq -c '.[]'` writes them")
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{place} is not a whole JSON object ({error.msg}); {_ROW}") from error
        if not isinstance(row, dict):
            raise ValueError(f"{place} is not a JSON object; {_ROW}")
        if is_conversation(row.get("messages")):
            yield {"messages": row["messages"]}
        elif row.get("messages"):
            raise ValueError(
                f'{place} has "messages" of another form; give a list of objects with "role" and "content"'
            )
        elif isinstance(row.get("text"), str):
            yield {"text": row["text"]}
        else:
            raise ValueError(f'{place} has no string under "text" (its keys are {list(row)[:8]}); {_ROW}')
