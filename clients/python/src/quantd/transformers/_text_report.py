"""Reports as text for a person. Warnings are left out, because they go to stderr."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from ._comparison import Comparison, Estimate
from ._planning._schemes import PRESETS
from ._report import REPORT_FILE, Kept, Report

_WORST_LAYERS = 3
_PREDICTIONS = {
    "causal_lm": "next tokens",
    "masked_lm": "masked tokens",
    "seq2seq_lm": "tokens of answers",
    "classification": "choices of a class",
    "features": "output vectors",
}

Rows = list[tuple[str, str]]


def report_text(report: Report) -> str:
    before, after = report["original_bytes"], report["quantized_bytes"]
    share = f"{report['quantized_share']:.0%} of the bytes of all matrices"
    solving = report["solving"]
    figures = ((layer["output_sqnr_db"] if solving else layer["sqnr_db"], layer["name"]) for layer in report["layers"])
    lossy = sorted((sqnr, name) for sqnr, name in figures if sqnr is not None)
    of = "the output of " if solving else ""
    unmeasured = [("Quality", "not measured" if solving else "not measured: no --data")]
    rows = [
        ("Model", f"{report['model']} ({report['architecture']})"),
        *_under("Scheme", _scheme_lines(report)),
        ("Size", f"{_size(before)} -> {_size(after)} ({after / before:.0%})"),
        ("Quantized", f"{_count(len(report['layers']), 'layer', 'layers')}, {share}"),
        ("Method", _method(report)),
        *_under("Kept in float", _kept_lines(report["kept"])),
        *_under("Lowest SQNR", (f"{sqnr:.1f} dB  {of}{name}" for sqnr, name in lossy[:_WORST_LAYERS])),
        *_under("Notes", report["notes"]),
        ("Check", f"{report['check']['status']}: {report['check']['detail']}"),
        *(_comparison_rows(report["comparison"]) if report["comparison"] else unmeasured),
        ("Saved in", f"{report['output']}, with the whole report as {REPORT_FILE}"),
    ]
    return _table(rows)


def _scheme_lines(report: Report) -> Iterable[str]:
    counts = Counter((layer["scheme"], layer["group_size"]) for layer in report["layers"])
    for (name, size), count in counts.most_common():
        unit = PRESETS[name].unit
        scales = f"in {unit}s of {size}" + (f" x {size}" if unit == "tile" else "")
        if not size:
            scales = f"with a scale for each {'tensor' if unit == 'tensor' else 'channel'}"
        yield f"{name}, {scales}" + (f", for {_count(count, 'layer', 'layers')}" if len(counts) > 1 else "")
    if report["kv_cache"]:
        yield f"{report['kv_cache']} for the KV cache"


def _method(report: Report) -> str:
    rounded = sum(layer["method"] != "gptq" for layer in report["layers"])
    if (solving := report["solving"]) is None or rounded == len(report["layers"]):
        return "rounded to the nearest code"
    tokens = f"{solving['tokens']:,} tokens in " if solving["tokens"] else ""
    but = f"; {_count(rounded, 'layer was', 'layers were')} rounded" if rounded else ""
    return f"GPTQ, from {tokens}{_count(solving['samples'], 'sample', 'samples')}{but}"


def comparison_text(comparison: Comparison) -> str:
    models = [("Float model", comparison["model"]), ("Quantized model", comparison["output"])]
    return _table(models + _comparison_rows(comparison))


def _comparison_rows(comparison: Comparison) -> Rows:
    predictions = f"{comparison['predictions']:,} {_PREDICTIONS[comparison['task']]}"
    samples = _count(comparison["samples"], "sample", "samples")
    rows = [("Compared on", f"{predictions} in {samples}, in {comparison['dtype']}; +/- is one standard error")]
    figures = [
        ("Perplexity", comparison["float_perplexity"], ".2f", " in float"),
        ("", comparison["quantized_perplexity"], ".2f", " quantized"),
        ("", comparison["perplexity_change"], "+.2%", " change"),
        ("KL divergence", comparison["kl_divergence"], ".5f", " nats"),
        ("Top-1 agreement", comparison["top1_agreement"], ".1%", ""),
        ("Relative error", comparison["relative_error"], ".2%", ""),
    ]
    return rows + [(label, _estimate(figure, form) + unit) for label, figure, form, unit in figures if figure]


def _estimate(estimate: Estimate, form: str) -> str:
    value, error = format(estimate["value"], form), estimate["standard_error"]
    return value if error is None else f"{value} +/- {error:{form.lstrip('+')}}"


def _kept_lines(kept: list[Kept]) -> list[str]:
    by_reason = defaultdict(list)
    for matrix in sorted(kept, key=lambda matrix: -matrix["bytes"]):
        by_reason[matrix["reason"]].append(matrix)
    lines = []
    for reason, matrices in by_reason.items():
        size = sum(matrix["bytes"] for matrix in matrices)
        more = f" and {len(matrices) - 1} more" if len(matrices) > 1 else ""
        lines.append((size, f"{_size(size)}, {reason}: {matrices[0]['name']}{more}"))
    return [line for _, line in sorted(lines, reverse=True)]


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _size(size: int) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:.1f} {name}"


def _under(label: str, lines: Iterable[str]) -> Rows:
    return [("" if number else label, line) for number, line in enumerate(lines)]


def _table(rows: Rows) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)
