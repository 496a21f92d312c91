"""An indexer and a query service share one frozen calibration, and search FAISS indexes of int8 and of binary codes.

Prints what each costs in recall. The sentences are those of Python's language reference.
"""

from __future__ import annotations

import argparse
from typing import Any

import faiss
import numpy as np
import quantd
import samples
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

TOP = 10
BATCH = 16
# What each model expects before a text.
PREFIXES = {"sentence-transformers/all-MiniLM-L6-v2": "", "intfloat/e5-small-v2": "query: "}


def embed(model_name: str, texts: list[str]) -> NDArray[np.float32]:
    tokenizer, model = AutoTokenizer.from_pretrained(model_name), AutoModel.from_pretrained(model_name)
    vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
    by_length = np.argsort([len(text) for text in texts])  # Which keeps padding short.
    for start in range(0, len(texts), BATCH):
        rows = by_length[start : start + BATCH]
        batch = tokenizer([PREFIXES[model_name] + texts[row] for row in rows], padding=True, return_tensors="pt")
        with torch.no_grad():
            vectors[rows] = (model(**batch)[0] * batch["attention_mask"][..., None]).sum(1).numpy()
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def calibrate(session: quantd.Session, sample: NDArray[np.float32]) -> None:
    # An index multiplies the codes as they are. That ranks as the floats do only with one scale and no zero point.
    session.calibrate(sample, name="range", dtype="int8")
    # A dimension whose sign hardly ever changes wastes its bit, unless it is compared with its own mean.
    session.calibrate(sample, name="mean", method="mean", axis=-1)
    # This one is here only to show what a scale and a zero point for each dimension would cost.
    session.calibrate(sample, name="dimensions", dtype="int8", axis=-1, symmetric=False)
    session.freeze()


def encode(session_id: str, vectors: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
    """Documents and queries get the same codes in any process that knows the session's id."""
    session = quantd.Client().session(session_id)
    return {
        "int8, one scale": session.quantize(vectors, name="range").values,
        "int8, a range for each dimension": session.quantize(vectors, name="dimensions").values,
        "binary, above the mean": session.quantize(vectors, name="mean", dtype="binary").values,
        "binary, above 0": session.client.quantize(vectors, dtype="binary").values,
    }


def search(documents: NDArray[Any], queries: NDArray[Any]) -> NDArray[np.int64]:
    """Each query's best documents: by Hamming distance for packed bits, and otherwise by the plain dot product."""
    width = documents.shape[1]
    if documents.dtype == np.uint8:
        index = faiss.IndexBinaryFlat(8 * width)
    elif documents.dtype == np.int8:
        # This index is given codes as floats, and stores each unchanged in one byte.
        kind = faiss.ScalarQuantizer.QT_8bit_direct_signed
        index = faiss.IndexScalarQuantizer(width, kind, faiss.METRIC_INNER_PRODUCT)
    else:
        index = faiss.IndexFlatIP(width)
    index.add(documents)
    found: NDArray[np.int64] = index.search(queries, TOP)[1]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PREFIXES, default=next(iter(PREFIXES)))
    parser.add_argument("--sentences", type=int, help="how many to use, a tenth of them as queries (default: all)")
    options = parser.parse_args()
    vectors = embed(options.model, samples.sentences()[: options.sentences])
    queries, documents = np.split(vectors, [len(vectors) // 10])
    print(f"{len(documents)} documents, {len(queries)} queries, {vectors[0].nbytes} bytes a vector as float32")

    session = quantd.Client().create_session()
    calibrate(session, documents[: len(documents) // 2])
    try:
        session.calibrate(queries, name="range")
    except quantd.Error as error:
        print(f"a stray batch cannot move the index's range: {error}")

    truth = search(documents, queries)
    query_codes = encode(session.id, queries)
    for kind, codes in encode(session.id, documents).items():
        found = search(codes, query_codes[kind])
        recall = np.mean([np.isin(best, wanted).mean() for best, wanted in zip(found, truth, strict=True)])
        print(f"{kind}: recall@{TOP} {recall:.3f}, {codes[0].nbytes} bytes a vector")
    session.delete()


if __name__ == "__main__":
    main()
