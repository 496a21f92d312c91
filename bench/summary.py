"""The start of docs/speed.md: a few of its rows, and all those that lose to a peer or miss a target."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

# The work, what it is set against, and where its figure is: the section, the row's first cells and the column.
HEADLINES = [
    ("Quantize to int8", "Time over a plain read", "kernels", "to int8, per tensor", "Times the limit"),
    ("Quantize to float8", "Fastest peer's time over ours", "kernels", "to float8, per tensor", "Its time over ours"),
    ("Histogram", "Fastest peer's time over ours", "kernels", "histogram", "Its time over ours"),
    ("Quantize to NVFP4", "Fastest library's time over ours", "blocks", "NVFP4", "Its time over ours"),
    (
        "`/linear`, int4 `per_block`, 1 row",
        "ONNX Runtime's time over ours",
        "linear",
        "`per_block` | 1",
        "Its time over ours",
    ),
    ("`/linear`, int8, 256 rows", "ONNX Runtime's time over ours", "linear", "256 | Gaussian", "Its time over ours"),
    (
        "`/quantize` of 16 MiB",
        "Time over a server that does no work",
        "requests",
        "`/quantize?axis=-1`, 16 MiB `.npy`",
        "Our time over the sink's",
    ),
    (
        "The solver, 4096 x 4096",
        "Time over that of its flops in `sgemm`",
        "weights",
        "4096 x 4096",
        "Our time over that of the flops",
    ),
]


@dataclass(frozen=True)
class Row:
    section: str
    line: str
    cells: list[tuple[str, str]]  # Each with its column's name, which two columns may share.

    def first(self, column: str) -> str:
        return next(cell for name, cell in self.cells if name == column)


def sections_of(page: str) -> dict[str, str]:
    found = re.findall(r"<!-- bench: (\w+) -->\n(.*?)<!-- end -->", page, re.DOTALL)
    return {name: text for name, text in found if name != "summary"}


def rows_of(page: str) -> Iterator[Row]:
    for section, text in sections_of(page).items():
        for table in re.findall(r"(?m)(?:^\|.*\n)+", text):
            head, _, *lines = (line[2:-2] for line in table.splitlines())
            for line in lines:
                yield Row(section, line, list(zip(head.split(" | "), line.split(" | "), strict=True)))


def miss(row: Row) -> str:
    figures = [f"{name}, {cell}" for name, cell in row.cells if cell.startswith("**") and name != "Met"]
    work = re.split(r" \| (?=[\d*][\d.,*]*(?: ms| \(| \|))", row.line)[0].replace(" | ", ", ")
    return f"- {work}, in `{row.section}`. {'; '.join(figures)}\n"


def of_page(page: str) -> str:
    rows = list(rows_of(page))
    table = "| Work | Measure | Figure (target) |\n| --- | --- | --- |\n"
    for work, measure, section, start, column in HEADLINES:
        row = next(row for row in rows if row.section == section and row.line.startswith(f"{start} | "))
        table += f"| {work} | {measure} | {row.first(column)} |\n"
    losses = "".join(re.findall(r"(?m)^- .*\n", "".join(sections_of(page).values())))
    misses = [miss(row) for row in rows if row.first("Met") != "yes"]
    return "\n".join(
        [
            table,
            f"A peer is faster at:\n\n{losses}" if losses else "No peer is faster on any row.\n",
            f"{len(rows) - len(misses)} of the {len(rows)} rows meet their targets."
            + (f" These do not:\n\n{''.join(misses)}" if misses else "\n"),
        ]
    )
