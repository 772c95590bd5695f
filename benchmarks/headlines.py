"""Draws docs/headlines.svg, the README's chart, from the tables of docs/performance.md. It measures nothing.

python benchmarks/headlines.py
"""

import re
import statistics
from pathlib import Path

from chart import bar_chart

DOCS = Path(__file__).parent.parent / "docs"
SUITES = {"`libraries.py`": "{} programs that Keel was tuned for", "`unseen.py`": "{} that it was not tuned for"}


def table_under(page: str, heading: str) -> list[dict[str, str]]:
    """The rows of the first table of a section, each by the columns' headers."""
    section = page.partition(f"{heading}\n")[2].partition("\n## ")[0]
    if not (table := re.search(r"(^\|.*\n)+", section, re.MULTILINE)):
        raise ValueError(f"There is no table under {heading!r}.")
    header, _, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table[0].splitlines()]
    return [dict(zip(header, row, strict=True)) for row in rows]


def ratio(row: dict[str, str], column: str) -> float | None:
    """From the first column whose header starts so."""
    cell = next(cell for header, cell in row.items() if header.startswith(column))
    return float(found[1]) if (found := re.search(r"(\d+\.?\d*)x", cell)) else None


def name_of(row: dict[str, str]) -> str:
    return next(iter(row.values()))


def headlines(page: str) -> dict[str, dict[str, float]]:
    suites = {name_of(row): row for row in table_under(page, "# Performance")}

    def libraries(column: str) -> dict[str, float]:
        return {
            label.format(suites[name]["Programs"].split()[0]): ratio(suites[name], column)
            for name, label in SUITES.items()
        }

    rows = [(ratio(row, "Ratio"), name_of(row).replace("`", "")) for row in table_under(page, "## Pretrained models")]
    worst, *_, best = models = sorted(row for row in rows if row[0])
    return {
        "Real libraries: speed over stock JAX": libraries("Steady"),
        "Pretrained models: speed over the fastest of PyTorch, ONNX Runtime and OpenVINO": {
            f"Mean of {len(models)} cases": statistics.geometric_mean(figure for figure, _ in models),
            f"Best: {best[1]}": best[0],
            f"Worst: {worst[1]}": worst[0],
        },
        "Compile time of the libraries' programs: speed over stock JAX": libraries("Compiling"),
    }


if __name__ == "__main__":
    (DOCS / "headlines.svg").write_text(bar_chart(headlines((DOCS / "performance.md").read_text())))
