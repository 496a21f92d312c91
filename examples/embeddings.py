"""An indexer and a query service share one frozen range per dimension. Prints what quantizing costs in recall.

The sentences are those of Python's language reference, and the model is all-MiniLM-L6-v2.
"""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import onnxruntime
import quantd
import samples
from numpy.typing import NDArray

NAME = "embedding"
TOP = 10
BATCH = 16


def embed(texts: list[str]) -> NDArray[np.float32]:
    model = onnxruntime.InferenceSession(str(samples.minilm()), providers=["CPUExecutionProvider"])
    vectors = np.empty((len(texts), 384), np.float32)
    by_length = np.argsort([len(text) for text in texts])  # Which keeps padding short.
    for start in range(0, len(texts), BATCH):
        rows = by_length[start : start + BATCH]
        batch = samples.tokenize([texts[row] for row in rows])
        vectors[rows] = (model.run(None, batch)[0] * batch["attention_mask"][..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def build_index(session_id: str, documents: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
    """The indexer: calibrates on the first half of the documents, freezes the range, and quantizes them all."""
    session = quantd.Client().session(session_id)
    session.calibrate(documents[: len(documents) // 2], name=NAME, axis=1, dtype="int8", symmetric=False)
    session.freeze(NAME)
    return {
        "int8": session.quantize(documents, name=NAME).values,
        "binary": session.client.quantize(documents, dtype="binary").values,
    }


def search(session_id: str, index: dict[str, NDArray[Any]], queries: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
    """The query service: knows only the session's id and the codes. Scores each document for each query."""
    session = quantd.Client().session(session_id)
    coded = session.quantize(queries, name=NAME)
    assert coded.scale is not None and coded.zero_point is not None
    # Both sides have the same scale and zero point, so a dot product is a weighted one of the codes.
    zero = coded.zero_point.astype(np.float32)
    int8 = ((coded.values - zero) * coded.scale**2) @ (index["int8"] - zero).T

    bits = session.client.quantize(queries, dtype="binary").values
    hamming = np.stack([np.unpackbits(row ^ index["binary"], axis=1).sum(axis=1, dtype=int) for row in bits])
    return {"int8": int8, "binary": -hamming}


def best(scores: NDArray[Any]) -> NDArray[np.intp]:
    return np.argsort(-scores, axis=1, kind="stable")[:, :TOP]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, help="how many to use, a tenth of them as queries (default: all)")
    vectors = embed(samples.sentences()[: parser.parse_args().sentences])
    queries, documents = np.split(vectors, [len(vectors) // 10])
    print(f"{len(documents)} documents, {len(queries)} queries, {vectors[0].nbytes} bytes a vector as float32")

    session = quantd.Client().create_session()
    index = build_index(session.id, documents)
    try:
        session.calibrate(queries, name=NAME, axis=1)
    except quantd.Error as error:
        print(f"a stray batch cannot move the index's range: {error}")

    truth = best(queries @ documents.T)
    for kind, scores in search(session.id, index, queries).items():
        recall = np.mean([np.isin(found, wanted).mean() for found, wanted in zip(best(scores), truth, strict=True)])
        print(f"{kind}: recall@{TOP} {recall:.3f}, {index[kind][0].nbytes} bytes a vector")
    session.delete()


if __name__ == "__main__":
    main()
