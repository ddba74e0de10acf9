"""Draws docs/speed.png from the small rows' table in docs/benchmarks.md, so that the two agree."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def numbers(cell: str) -> list[float]:
    return [float(own) for own in re.findall(r"\d+(?:\.\d+)?", cell)]


def judged_rows() -> list[dict[str, str]]:
    page = (DOCS / "benchmarks.md").read_text()
    table = re.search(r"^\| Workload [^\n]*Closest peer.*?\n\n", page, re.M | re.S)
    assert table is not None
    names, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table[0].splitlines())
    found = (dict(zip(names, row, strict=False)) for row in rows)
    return [row for row in found if row.get("Floor")]


def main() -> None:
    rows = judged_rows()[::-1]
    figure, axes = plt.subplots(figsize=(9, 4.8), layout="constrained")
    for place, row in enumerate(rows):
        ratios, (floor,) = numbers(row["Times faster"]), numbers(row["Floor"])
        colour = "tab:blue" if ratios[0] >= floor else "tab:red"
        (measured,) = axes.plot(ratios, [place] * len(ratios), "o-", color=colour, lw=4, ms=7)
        marks = [
            axes.scatter(own, [place] * len(own), marker=marker, color="0.25", zorder=3)
            for own, marker in (([floor], "|"), (numbers(row["Goal"]), "*"))
        ]
    labels = [f"{row['Workload'].replace('`', '')} ({row['Closest peer']})" for row in rows]
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20, 30]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(rows)), labels)
    axes.set_xlabel("times as fast as the closest peer")
    axes.axvline(1, color="0.6", lw=1, zorder=0)
    axes.grid(alpha=0.25)
    axes.legend([measured, *marks], ["measured range", "floor", "goal"], loc="upper left")
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
