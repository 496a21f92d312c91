"""Random requests, and how their replies read in the model's terms."""

from __future__ import annotations

import itertools
import json
import random
import uuid
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from quantd import _state
from robustness.model import DONE, Items, Summary, items
from support.daemon import Reply

CALIBRATORS, WEIGHTS = ["x", "y", "z"], ["a.weight", "b.weight", "c.weight"]
WIDTH = 256

_stamps = itertools.count(1)


@dataclass(frozen=True)
class Operation:
    kind: str
    args: Any
    method: str
    target: str
    read: Callable[[Reply], Hashable] = lambda _: DONE  # What a 200 says.
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


def _matrix(stamp: int, rows: int) -> NDArray[np.float32]:
    """Each row's scale in int8 is exactly `stamp`, and the codes depend on it too."""
    codes = (np.arange(rows * WIDTH).reshape(rows, WIDTH) + stamp) % 255 - 127
    codes[:, 0] = 127
    return (codes * stamp).astype(np.float32)


def _stamp_of(matrix: NDArray[Any]) -> Hashable:
    stamp = int(matrix[0, 0]) // 127
    return stamp if np.array_equal(matrix, _matrix(stamp, len(matrix))) else "torn"


def _summary(fields: dict[str, Any]) -> Summary:
    return Summary(fields["batches"], fields["count"], fields["min"], fields["max"])


def _read_session(reply: Reply) -> tuple[Any, ...]:
    fields = reply.json()
    assert (fields["expires_at"] is None) == (fields["ttl_seconds"] == 0), fields
    return fields["ttl_seconds"], fields["calibrator_count"], fields["weight_count"]


def _read_fed(reply: Reply) -> Items:
    return items({name: _summary(fields) for name, fields in reply.json()["calibrators"].items()})


def _read_calibrators(reply: Reply) -> Items:
    return items({name: (_summary(fields), fields["frozen"]) for name, fields in reply.json()["calibrators"].items()})


def _read_state(reply: Reply) -> Items:
    tensors = reply.tensors()
    entries = zip(
        json.loads(tensors["manifest"].tobytes()), tensors["min"].tolist(), tensors["max"].tolist(), strict=True
    )
    return items({entry["name"]: _summary(entry | {"min": low, "max": high}) for entry, low, high in entries})


def _read_model(reply: Reply) -> Items:
    tensors = reply.tensors()
    names = [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]
    codes = {name: tensors[f"{name}_packed"].view(np.uint8).astype(np.int32) - 128 for name in names}
    return items({name: _stamp_of(codes[name] * tensors[f"{name}_scale"]) for name in names})


def _key(chance: random.Random) -> dict[str, str]:
    return {"Idempotency-Key": uuid.uuid4().hex} if chance.random() < 0.8 else {}


def create(chance: random.Random, session: str, ttl: int | None = None) -> Operation:
    ttl = chance.choice([0, 1, 1, 3600]) if ttl is None else ttl
    target = f"/sessions?session={session}&ttl_seconds={ttl}"
    return Operation(
        "create",
        ttl,
        "POST",
        target,
        lambda reply: (*_read_session(reply), reply.json()["created"]),
        headers=_key(chance),
    )


def upload(chance: random.Random, session: str) -> Operation:
    stamps = {name: next(_stamps) for name in chance.sample(WEIGHTS, chance.randint(1, 2))}
    rows = chance.choices([2, 40, 520], [12, 6, 1])[0]  # 520 rows are stored as two slabs.
    body = safetensors.numpy.save({name: _matrix(stamp, rows) for name, stamp in stamps.items()})
    return Operation("upload", items(stamps), "PUT", f"/sessions/{session}/weights", body=body, headers=_key(chance))


def feed(chance: random.Random, session: str) -> Operation:
    """A batch for some of the calibrators, or a merge of its summaries. Random sizes tell the batches apart."""
    batches, summaries = {}, {}
    for name in chance.sample(CALIBRATORS, chance.randint(1, 3)):
        summary = summaries[name] = Summary(1, chance.randint(2, 3000), -chance.randint(1, 999), chance.randint(1, 999))
        batches[name] = np.resize(np.array([summary.low, summary.high], np.float32), summary.elements)
    target, body = f"/calibrate?session={session}", safetensors.numpy.save(batches)
    if chance.random() < 0.5:
        target, body = f"/sessions/{session}/merge", _state.encode(_state.summarize_all(batches, {}) or [])
    if (headers := _key(chance)) and chance.random() < 0.5:
        headers["Idempotency-Keep"] = "fact"
    return Operation("feed", items(summaries), "POST", target, _read_fed, body, headers)


def freeze(chance: random.Random, session: str) -> Operation:
    name, is_frozen = chance.choice(CALIBRATORS), chance.random() < 0.4
    target = f"/sessions/{session}/freeze?name={name}&frozen={json.dumps(is_frozen)}"
    return Operation("freeze", (name, is_frozen), "POST", target, headers=_key(chance))


def delete_record(chance: random.Random, session: str) -> Operation:
    name = chance.choice(CALIBRATORS + WEIGHTS)
    kind = "weight" if name in WEIGHTS else "calibrator"
    return Operation(f"delete_{kind}", name, "DELETE", f"/sessions/{session}/{kind}s/{name}", headers=_key(chance))


def delete(_: random.Random, session: str) -> Operation:
    return Operation("delete", None, "DELETE", f"/sessions/{session}")


def whole_reads(session: str) -> list[Operation]:
    """Together these show all that the model knows of a session, but for its receipts."""
    path = f"/sessions/{session}"
    return [
        Operation("describe", None, "GET", path, _read_session),
        Operation("calibrators", None, "GET", f"{path}/calibrators", _read_calibrators),
        Operation("export_state", None, "GET", f"{path}/export?to=state", _read_state),
        Operation("export_model", None, "GET", f"{path}/export?to=compressed-tensors", _read_model),
    ]


def read(chance: random.Random, session: str) -> Operation:
    name = chance.choice(WEIGHTS)
    target = f"/sessions/{session}/weights/{name}?format=npy"
    return chance.choice(
        [*whole_reads(session), Operation("weight", name, "GET", target, lambda reply: _stamp_of(reply.array()))]
    )


def any_operation(chance: random.Random, session: str) -> Operation:
    makers: list[Callable[[random.Random, str], Operation]] = [
        create,
        upload,
        feed,
        freeze,
        delete_record,
        delete,
        read,
    ]
    return chance.choices(makers, [3, 5, 10, 2, 3, 1, 10])[0](chance, session)
