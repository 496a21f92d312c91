"""Running a model in ONNX Runtime, and reading any of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from .._feeds import Feed
from ._graph import File

Run = Callable[[Feed], dict[str, Any]]

_CPU = "CPUExecutionProvider"


@dataclass(frozen=True)
class Runtime:
    providers: Sequence[Any] | None = None
    threads: int | None = None

    @property
    def is_cpu(self) -> bool:
        return all(provider == _CPU for provider in self.providers or ())

    def options(self, folder: Path) -> Any:
        """`folder` holds the weights that are not in the model itself."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads or 0
        options.log_severity_level = 4  # Its errors are raised too, and its warnings are about its own optimizer.
        # Idle threads that spin would take CPU time from the thread that is reducing the previous batch.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder.absolute()))
        return options

    def _start(self, model: bytes, options: Any) -> Any:
        return onnxruntime.InferenceSession(model, options, self.providers or [_CPU])

    def open(self, model: bytes, folder: Path, *, packs_weights: bool = True) -> Run:
        """A function from a feed to the model's outputs, with every optimization, as its user will run it."""
        options = self.options(folder)
        options.add_session_config_entry("session.disable_prepacking", "0" if packs_weights else "1")
        runner = self._start(model, options)
        names = [each.name for each in runner.get_outputs()]
        return lambda feed: dict(zip(names, runner.run(names, feed), strict=True))

    def tap(self, model: File, graph: Any, names: Collection[str]) -> Run:
        """A function from a feed to the tensors `names` of `graph`, which is the model's."""
        fed, outputs = ({value.name for value in values} for values in (graph.input, graph.output))
        computed = [name for name in names if name not in fed]
        added = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in computed if name not in outputs])
        # Protobuf merges messages that are concatenated, so this adds the tensors to the model's outputs. External
        # weights stay on disk, which keeps a large model under protobuf's limit of 2 GB.
        tapped = Path(model).read_bytes() + onnx.ModelProto(graph=added).SerializeToString()
        options = self.options(Path(model).parent)
        # Fused operators round differently, and the ranges would no longer be those of ONNX Runtime's own calibration.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        runner = self._start(tapped, options)

        def run(feed: Feed) -> dict[str, Any]:
            found = feed | (dict(zip(computed, runner.run(computed, feed), strict=True)) if computed else {})
            return {name: found[name] for name in names}

        return run
