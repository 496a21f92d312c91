"""What the report says about the data's part in a result."""

from __future__ import annotations

from collections import defaultdict

from .._errors import some
from .._planning._layers import owner
from .._report import Report, Solving
from ._job import Job
from ._layers import why_rounded
from ._samples import sequences_in, tokens_in


def add_findings(report: Report, job: Job) -> None:
    """Fills in `report["solving"]`, and adds to the notes and warnings."""
    weights = {owner(weight.name): weight for weight in job.plan.quantized}
    few, none, rounded = [], [], defaultdict(list)
    for layer in report["layers"]:
        weight = weights[layer["name"]]
        if reason := why_rounded(job.source, weight):
            rounded[reason].append(layer["name"])
        elif not layer["tokens"]:
            none.append(layer["name"])
        elif layer["tokens"] < weight.matrix.shape[-1]:
            few.append(layer["name"])

    notes, warnings = report["notes"], report["warnings"]
    if not job.made_pass:
        notes.append("the session had the moments already, so the model was not run to sum them")
    if job.why_whole:
        notes.append(f"the whole model was in memory at once, and not one block at a time: {job.why_whole}")
    if stacks := [name for name, weight in weights.items() if len(weight.tensor.shape) > 2]:
        notes.append(f"the experts in each of {some(stacks)} are stored as one matrix, so they share their moments")
    warnings += [f"{some(names)} had to be rounded, since {reason}" for reason, names in rounded.items()]
    if job.revisited:
        warnings.append(
            f"some samples came back to {some(job.revisited)}, where only their first visit was counted; put such a "
            "sample first, so that the model is run whole"
        )
    if none:
        warnings.append(f"no token reached {some(none)}, which had to be rounded; give more data, or more kinds of it")
    if few:
        warnings.append(f"fewer tokens than inputs reached {some(few)}; more samples would give better codes")

    report["solving"] = Solving(
        samples=sum(map(sequences_in, job.samples)),
        tokens=sum(map(tokens_in, job.samples)),
        ranks=job.ranks.count,
        made_pass=job.made_pass,
        few_tokens=few,
        no_tokens=none,
        compared_on=None,
    )
