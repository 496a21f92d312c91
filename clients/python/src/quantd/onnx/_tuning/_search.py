"""The steps of tuning. Each choice is made on batches that had no part in the calibration."""

from __future__ import annotations

import contextlib
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
from tqdm import tqdm

from ..._feeds import Feed, Inputs
from ..._quality import POOR_ERROR
from ..._session import Session
from ..._types import Floats
from .._calibrate import Batch, feeds_of
from .._check import comparable_outputs, distances
from .._graph import Model, inputs_of
from .._report import Choice, Tuning
from .._runner import Runtime
from . import _ranges, _weights
from ._float_model import FloatModel, simplified
from ._layers import Group, Table, find_groups, find_tables
from ._rewrite import Plan, Recipe, rewrite
from ._samples import Samples
from ._smoothing import choose_smoothing

T = TypeVar("T")

_DEFAULT_SECONDS = 600
_MOST_BATCHES, _MOST_BATCH_BYTES = 512, 2**30
_MOST_JUDGING_BATCHES = 16
_CALIBRATION_ROWS, _JUDGING_ROWS, _JUDGING_VALUES = 8192, 1024, 2**18
# While the error is above the first number, up to this share of the multiplications may be done in float. A good model
# is not made slower, and a ruined one is of no use however fast it is.
_FLOAT_SHARES = ((0.02, 0.2), (POOR_ERROR, 0.4), (0.25, 0.7), (0.25, 1.0))
_SMALL_TABLES_SHARE = 0.01  # Of all weights. In float, these add 3% to the file.
_LARGEST_TABLE_VALUE = 1e3  # A table with larger values holds a mask, and not weights.


@dataclass(frozen=True)
class Job:
    scratch: Session  # For moments and weights, which are of no use afterwards.
    histograms: Session
    runtime: Runtime
    seconds: float | None
    progress: bool


def _divide(inputs: Inputs, batches: Iterable[Batch]) -> tuple[list[Feed], list[Feed]]:
    """The batches to calibrate on, and those to judge on: every fourth."""
    feeds, size = [], 0
    for feed in feeds_of(inputs, batches, progress=False):
        feeds.append(feed)
        size += sum(x.nbytes for x in feed.values())
        if len(feeds) == _MOST_BATCHES or (size >= _MOST_BATCH_BYTES and len(feeds) > 1):
            break
    if len(feeds) == 1:
        feeds = inputs.cut(feeds[0])
    if len(feeds) < 2:
        raise ValueError(
            f"tune=True judges on batches that it did not calibrate on, and got {len(feeds)}; give at least 2, and "
            "better 16 or more"
        )
    judged = range(1, len(feeds), max(4, math.ceil(len(feeds) / _MOST_JUDGING_BATCHES)))
    return [feed for number, feed in enumerate(feeds) if number not in judged], [feeds[number] for number in judged]


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        raise ValueError(f"the float model fails on a batch ({error}); prepare the batches as for inference") from error


class _Search:
    def __init__(self, job: Job, source: Model, folder: Path, batches: Iterable[Batch]):
        self.job, self.folder, self.start, self.finished = job, folder, time.monotonic(), True
        self.model: FloatModel = simplified(source, folder, job.runtime)
        self.groups = find_groups(self.model.proto.graph)
        self.tables = find_tables(self.model.proto.graph, self.groups)
        if not self.groups and not self.tables:
            raise ValueError(
                "the model has no float32 weight in a MatMul, Gemm, Conv or embedding, so there is nothing to tune; "
                "if it is in float16, export it in float32"
            )
        self.calibration, self.judging = _divide(inputs_of(source.outline.graph), batches)
        with _running():
            self.want = comparable_outputs(self.model.path, self.judging, job.runtime)
        self.seen = Samples(self.groups, folder / "seen", _CALIBRATION_ROWS, len(self.calibration))
        self.unseen = Samples(self.groups, folder / "unseen", _JUDGING_ROWS, len(self.judging))

    def has_time(self, share: float) -> bool:
        """Whether less than this share of the time has passed. Each step has its own, so that later ones get some."""
        is_early = time.monotonic() - self.start < share * (self.job.seconds or _DEFAULT_SECONDS)
        self.finished &= is_early
        return is_early

    def shown(self, items: Sequence[T], step: str) -> Iterable[T]:
        line = f"{step:<12}[{{bar:30}}] {{n}}/{{total_fmt}}, {{elapsed_s:.0f}} s"
        bar: Iterable[T] = tqdm(items, bar_format=line, ascii=" #", mininterval=1, disable=not self.job.progress)
        return bar

    def error(self, plan: Plan) -> float:
        """The mean square of the outputs' errors. Squares are used since those of independent noises add up."""
        if not self.want[0]:  # With nothing to judge by, the first plan stands.
            return 0
        proto = rewrite(self.model, plan).SerializeToString()
        found = distances(self.want, self.job.runtime.open(proto, self.folder, packs_weights=False), self.judging)
        return float(np.mean([each.severity**2 for each in found.values()]))

    def observe(self) -> dict[str, _ranges.Range]:
        """Runs the float model to take samples. Returns the ranges of the tensors around convolutions."""
        convs = [each for group in self.groups if group.is_conv for each in group.products]
        around = dict.fromkeys(name for each in convs for name in (each.input, each.result))
        names = around | dict.fromkeys(name for group in self.groups for name in group.inputs)
        run = self.job.runtime.tap(self.model.path, self.model.proto.graph, names)
        for number, feed in enumerate(self.shown(self.calibration, "calibrating")):
            if number and not self.has_time(0.25):
                self.calibration = self.calibration[:number]
                break
            with _running():
                tensors = run(feed)
            self.seen.add(tensors)
            _ranges.observe(self.job.histograms, {name: tensors[name] for name in around})
        values: dict[str, list[Floats]] = defaultdict(list)
        random = np.random.default_rng(0)
        for feed in self.judging:
            self.unseen.add(tensors := run(feed))
            for name in around:
                count = min(tensors[name].size, _JUDGING_VALUES // len(self.judging))
                values[name].append(random.choice(tensors[name].ravel(), count))
        return {name: _ranges.choose_range(self.job.histograms, name, np.concatenate(values[name])) for name in around}

    def matrices(self, group: Group) -> dict[str, Floats]:
        """As `[outputs, inputs]`."""
        weights = {name: (each, self.model.read(each.weight)) for name, each in group.by_weight.items()}
        return {name: w.T if each.is_transposed else w.reshape(len(w), -1) for name, (each, w) in weights.items()}

    def integer_recipe(self, group: Group) -> Recipe:
        """A recipe with static inputs. `choose_activations` may later make those of matrix products dynamic."""
        matrices, rows, others = self.matrices(group), self.seen.rows(group), self.unseen.rows(group)
        smoothing = within = None
        if not group.is_conv:
            name, extremes = group.inputs[0], self.seen.extremes(group)
            stacked = np.concatenate(list(matrices.values()))
            if smoothing := choose_smoothing(stacked, rows, extremes, _weights.INTEGER_BITS):
                matrices = {key: matrix * smoothing.factors for key, matrix in matrices.items()}
                rows, others, extremes = (each / smoothing.factors for each in (rows, others, extremes))
            # A convolution may have a calibrator under the tensor's plain name.
            name += " (smoothed)" if smoothing else " (sampled)"
            # The sample may have missed the largest values, so they are added to it.
            _ranges.observe(self.job.histograms, {name: np.vstack([rows, extremes.min((0, 1)), extremes.max((0, 1))])})
            within = _ranges.choose_range(self.job.histograms, name, others)
        solved_from = rows if self.has_time(0.6) else rows[:0]
        codes = _weights.solved(self.job.scratch, matrices, solved_from, others, _weights.INTEGER_BITS)
        return Recipe("static", codes, smoothing, within)

    def float_recipe(self, group: Group) -> Recipe:
        rows = self.seen.rows(group)
        solved_from = rows if self.has_time(0.95) else rows[:0]
        others, bits = self.unseen.rows(group), _weights.STORED_BITS
        return Recipe("float", _weights.solved(self.job.scratch, self.matrices(group), solved_from, others, bits))

    def table_codes(self) -> Iterator[tuple[Table, _weights.Codes]]:
        """The smallest tables, such as those of positions, stay in float, since that costs little."""
        sizes = {table: math.prod(table.weight.dims) for table in self.tables}
        in_groups = sum(math.prod(each.weight.dims) for group in self.groups for each in group.by_weight.values())
        allowance = _SMALL_TABLES_SHARE * (sum(sizes.values()) + in_groups)
        for table in sorted(sizes, key=sizes.__getitem__):
            allowance -= sizes[table]
            if allowance < 0 and np.abs(weight := self.model.read(table.weight)).max() <= _LARGEST_TABLE_VALUE:
                yield table, _weights.rounded(self.job.scratch, weight, table.axis, _weights.STORED_BITS)

    def choose_activations(self, static: Plan) -> tuple[Plan, float]:
        """Tries dynamic against static inputs for the matrix products, and unclipped ranges for the convolutions."""
        dynamic = {
            group: recipe if group.is_conv else replace(recipe, activations="dynamic", range=None)
            for group, recipe in static.recipes.items()
        }
        best = replace(static, recipes=dynamic)
        least = self.error(best)
        # A dynamic range follows inputs that are unlike these batches, so a static one must be clearly better.
        has_matrices = not all(group.is_conv for group in self.groups)
        if has_matrices and self.has_time(0.7) and (error := self.error(static)) < 0.8 * least:
            best, least = static, error
        if static.ranges and self.has_time(0.7):
            whole = {name: _ranges.read_range(self.job.histograms, name, "max") for name in static.ranges}
            if (error := self.error(replace(best, ranges=whole))) < least:
                best, least = replace(best, ranges=whole), error
        return best, least

    def share_of_work(self, groups: Iterable[Group]) -> float:
        return sum(self.seen.work[group] for group in groups) / max(sum(self.seen.work.values()), 1)

    def measure_harm(self, plan: Plan) -> dict[Group, float]:
        """The error when only one group is quantized. The cheapest go first, as they are the likeliest to be mended."""
        return {
            group: self.error(Plan({group: plan.recipes[group]}, plan.ranges))
            for group in self.shown(sorted(self.groups, key=self.seen.work.__getitem__), "measuring")
            if self.has_time(0.85)
        }

    def culprits(self, harm: dict[Group, float], plan: Plan, allowed: float) -> list[Group]:
        """Of the groups still in integers, those with more than their share of the harm, as far as `allowed` goes."""
        in_float = _in_float(plan)
        left = [group for group in harm if group not in in_float]
        total_harm, total_work = sum(harm[group] for group in left), self.share_of_work(left)
        moved: list[Group] = []
        for group in sorted(left, key=lambda group: -harm[group] / max(self.seen.work[group], 1)):
            is_worth_it = harm[group] * total_work >= total_harm * max(self.share_of_work([group]), 0.002)
            if is_worth_it and self.share_of_work([*in_float, *moved, group]) <= allowed:
                moved.append(group)
        return moved

    def mend(self, plan: Plan, least: float) -> Plan:
        """Moves the worst groups to float, in rounds, since a very bad one hides the next worst."""
        harm = self.measure_harm(plan) if least > _FLOAT_SHARES[0][0] ** 2 else {}
        best = plan
        for bearable, allowed in _FLOAT_SHARES:
            while least > bearable**2 and (moved := self.culprits(harm, plan, allowed)) and self.has_time(0.95):
                plan = replace(plan, recipes={**plan.recipes, **{group: self.float_recipe(group) for group in moved}})
                # A change that only stirs the rounding noise is not worth the speed that it costs.
                if (error := self.error(plan)) < 0.9 * least:
                    best, least = plan, error
        return best


def _in_float(plan: Plan) -> list[Group]:
    return [group for group, recipe in plan.recipes.items() if recipe.activations == "float"]


def _choices(plan: Plan) -> Iterator[Choice]:
    for group, recipe in plan.recipes.items():
        for product in group.products:
            codes = recipe.codes[product.weight.name]
            within = plan.ranges[product.input] if group.is_conv and recipe.activations == "static" else recipe.range
            yield {
                "name": product.node.name or product.node.output[0],
                "operator": product.node.op_type,
                "activations": recipe.activations,
                "method": within.method if within else None,
                "smoothing": recipe.smoothing.exponent if recipe.smoothing else None,
                "weights": codes.method,
                "bits": codes.bits,
            }
    for table, codes in plan.tables.items():
        for node in table.readers:
            yield {
                "name": node.name or node.output[0],
                "operator": node.op_type,
                "activations": "float",
                "method": None,
                "smoothing": None,
                "weights": codes.method,
                "bits": codes.bits,
            }


def tune(job: Job, source: Model, output: Path, batches: Iterable[Batch]) -> tuple[Tuning, list[Feed], list[str]]:
    """Writes the model. Returns what was chosen, the batches on which it was judged, and any warnings."""
    with tempfile.TemporaryDirectory(prefix="quantd-") as folder:
        search = _Search(job, source, Path(folder), batches)
        ranges = search.observe()
        recipes = {group: search.integer_recipe(group) for group in search.shown(search.groups, "solving")}
        plan = search.mend(*search.choose_activations(Plan(recipes, ranges, dict(search.table_codes()))))
        proto = rewrite(search.model, plan)
        onnx.load_external_data_for_model(proto, folder)
        output.write_bytes(proto.SerializeToString())
    tuning: Tuning = {
        "choices": list(_choices(plan)),
        "calibration_batches": len(search.calibration),
        "float_share": search.share_of_work(_in_float(plan)) if search.groups else 1,
        "seconds": time.monotonic() - search.start,
        "finished": search.finished,
    }
    late = [] if search.finished else ["the time ran out before tuning had tried everything; raise tune_seconds"]
    return tuning, search.judging, late
