"""What `quantize` returns, and saves in the folder. It is made of JSON's own types."""

from __future__ import annotations

from typing import Literal, TypedDict

from ._comparison import Comparison

REPORT_FILE = "quantd_report.json"


class Layer(TypedDict):
    """A matrix that was quantized."""

    name: str  # The name in the output, without ".weight".
    shape: list[int]
    scheme: str
    group_size: int | None  # A tile's side counts too. None means that whole rows, or the whole matrix, share a scale.
    method: str
    original_bytes: int
    quantized_bytes: int
    sqnr_db: float | None  # None means that there is no error at all.
    output_sqnr_db: float | None  # Of the layer's output on the data. It is also None if no data reached the layer.
    tokens: int | None  # How many rows of input it was solved from. None means that there was no data.


class Kept(TypedDict):
    """A matrix that stays in float."""

    name: str
    shape: list[int]
    bytes: int
    reason: str  # A short phrase, the same for all matrices of one kind, such as "an embedding".


class Check(TypedDict):
    """A check that fails raises ValueError, so no report says that one did."""

    status: Literal["passed", "not done"]
    detail: str  # A sentence on what was checked, or on why nothing was.
    tensors: int  # How many loaded tensors were compared with the stored ones.
    forward: bool  # Whether the loaded model was run.


class Solving(TypedDict):
    """How the data chose the codes."""

    samples: int  # A batch counts as its sequences.
    tokens: int  # Of text, without padding.
    ranks: int
    made_pass: bool  # It is false if the session had this process's moments already.
    few_tokens: list[str]  # The layers that saw fewer tokens than they have inputs. They are mostly experts.
    no_tokens: list[str]  # The layers that the data never reached, which were rounded.
    compared_on: Literal["other samples", "the same samples"] | None  # None means that there was no comparison.


class Report(TypedDict):
    """The sizes are those of the weight files, in bytes."""

    model: str
    output: str
    architecture: str  # The class that loads the model, such as "LlamaForCausalLM".
    scheme: str  # This and `group_size` are those of the layers with no override.
    group_size: int | None
    kv_cache: str | None  # "FP8", or None if it stays in float.
    original_bytes: int
    quantized_bytes: int
    quantized_share: float  # Of the bytes of all matrices, embeddings too, the part that was quantized: 0 to 1.
    layers: list[Layer]
    kept: list[Kept]
    notes: list[str]  # Choices that were made for the user, a sentence each.
    warnings: list[str]  # What may make the result worse than the user expects, a sentence each.
    check: Check
    solving: Solving | None  # None means that there was no data.
    comparison: Comparison | None  # What `compare` returned, if there was data and a check.
    rank: int  # Only rank 0 writes the folder. The report of another has no layers, and says nothing of the result.
