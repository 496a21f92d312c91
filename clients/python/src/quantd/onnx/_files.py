"""Batches from a file that numpy saved."""

from __future__ import annotations

import zipfile

import numpy as np

from .._feeds import Feed
from ._graph import File, inputs_of, load


def read_batches(model: File, data: File) -> list[Feed]:
    inputs = inputs_of(load(model).graph)
    try:
        loaded = np.load(data)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{data} is not an .npz or .npy file of numbers; write it with numpy.savez, with an array of samples "
            "under the name of each of the model's inputs. Pad texts to one length, or call quantd.onnx.quantize"
        ) from error
    try:
        return inputs.cut(arrays)
    except TypeError as error:  # Here a wrong dtype is a fault in the file, and not in a program.
        raise ValueError(str(error)) from error
