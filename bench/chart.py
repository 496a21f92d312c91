"""The kernels beside their peers, as a picture."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image


@dataclass
class Line:
    """One piece of work, and the seconds that each took."""

    name: str
    ours: float
    fastest: float
    usual: float
    read: float
    memcpy: float


def draw(lines: Sequence[Line], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.5 + 0.21 * len(lines)), layout="constrained")
    axes, places = figure.subplots(), range(len(lines))
    ours, fastest, usual = ([getattr(line, who) / line.read for line in lines] for who in ("ours", "fastest", "usual"))
    axes.hlines(places, ours, usual, color="#dddddd", zorder=1)
    axes.scatter(ours, places, 34, "#0072b2", label="quantd", zorder=4)
    axes.scatter(fastest, places, 26, "#d55e00", marker="D", label="the fastest peer", zorder=3)
    axes.scatter(usual, places, 70, "white", edgecolors="#555555", label="the call that users reach for", zorder=2)
    for name, ratio in (("read", 1.0), ("memcpy", statistics.median(line.memcpy / line.read for line in lines))):
        axes.axvline(ratio, color="#888888", linestyle=":", linewidth=1, zorder=0)
        axes.text(ratio, -1.1, name, color="#555555", horizontalalignment="center")
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100, 200]
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.set_yticks(places, [line.name for line in lines])
    axes.set_ylim(len(lines) - 0.3, -0.9)
    axes.set_xlabel(f"Time, in plain reads of the input (less is better)\n{title}")
    axes.tick_params(which="both", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
    Image.open(path).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(path, optimize=True)
