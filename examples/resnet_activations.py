"""Has the daemon calibrate every layer of ResNet-18 from raw activations, per tensor and per channel.

Each amax is checked against numpy's, and each code against ONNX Runtime's QuantizeLinear.
"""

from __future__ import annotations

import argparse
import functools
import sys
from typing import Any

import numpy as np
import onnxruntime
import quantd
import samples
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper


def layer_outputs(model: Any, images: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
    outputs = {}

    def keep(name: str, _module: Any, _inputs: Any, output: Any) -> None:
        outputs[name] = output.numpy().copy()  # The next layer may work in place.

    hooks = [
        module.register_forward_hook(functools.partial(keep, name))
        for name, module in model.named_modules()
        if not list(module.children()) and not isinstance(module, torch.nn.Identity)
    ]
    with torch.no_grad():
        model(torch.from_numpy(images))
    for hook in hooks:
        hook.remove()
    return outputs


def quantize_linear() -> Any:
    """ONNX Runtime's operator alone. It works per tensor for a scalar scale, and along axis 1 for a vector."""
    types = {"x": TensorProto.FLOAT, "scale": TensorProto.FLOAT, "zero_point": TensorProto.INT8}
    graph = helper.make_graph(
        [helper.make_node("QuantizeLinear", list(types), ["codes"], axis=1)],
        "quantize",
        [helper.make_tensor_value_info(name, element, None) for name, element in types.items()],
        [helper.make_tensor_value_info("codes", TensorProto.INT8, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def check(client: quantd.Client, batches: list[dict[str, NDArray[np.float32]]], axis: int | None) -> bool:
    session = client.create_session()
    for batch in batches:
        session.calibrate(batch, axis=axis, reduce=False)

    reference = quantize_linear()
    calibrators = session.calibrators()
    equal_ranges = equal_codes = codes = 0
    for name in batches[0]:
        x = np.concatenate([batch[name] for batch in batches])
        amax = np.abs(x).max(axis=tuple(a for a in range(x.ndim) if a != axis))
        found = calibrators[name].amax
        equal_ranges += found is not None and np.array_equal(found, amax)

        scale = amax / np.float32(127)
        scale = np.where(scale == 0, np.float32(1), scale)
        (expected,) = reference.run(None, {"x": x, "scale": scale, "zero_point": np.zeros(scale.shape, np.int8)})
        equal_codes += int(np.count_nonzero(session.quantize(x, name=name).values == expected))
        codes += x.size
    session.delete()

    print(
        f"per {'tensor' if axis is None else 'channel'}: amax equals numpy's in {equal_ranges} of {len(batches[0])} "
        f"layers; {equal_codes:,} of {codes:,} codes equal ONNX Runtime's"
    )
    return equal_ranges == len(batches[0]) and equal_codes == codes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=4, help="of two photographs each")
    arguments = parser.parse_args()

    client = quantd.Client()
    print("kernels:", client.info()["kernels"])
    model = samples.resnet18()
    batches = [layer_outputs(model, images) for images in samples.image_batches(range(arguments.batches), size=2)]
    results = [check(client, batches, axis) for axis in (None, 1)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
