"""python -m benchmarks.report

Writes the latest results into docs/performance.md, below its marker, and draws their plots.
"""

import json
import statistics
from pathlib import Path

from .harness import RESULTS, SUITES, figure, spread

DOCS = Path(__file__).parent.parent / "docs"
MARKER = "<!-- Everything below is written by benchmarks/report.py. -->"


def _table(comparison):
    samples, settings = comparison["samples"], comparison["settings"]
    metrics = list(dict.fromkeys(metric for figures in samples.values() for metric in figures))
    rows = [["", *metrics], ["---"] * (1 + len(metrics))]
    for name, figures in samples.items():
        label = f"{name} ({settings[name]})" if settings.get(name) else name
        rows.append([label, *(spread(figures[m]) if m in figures else "" for m in metrics)])
    lines = [f"**{comparison['title']}**", "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    for check in comparison["checks"]:
        trio, asyncio = (figure(statistics.median(values)) for values in check["values"].values())
        verdict = "Met" if check["met"] else "**Missed**"
        lines.append(
            f"- {check['target']}, {check['what']} {check['goal']}: "
            f"{trio} under trio, {asyncio} under asyncio. {verdict}."
        )
    return "\n".join(lines).rstrip()


def _plot(suite, comparisons):
    import matplotlib.pyplot as plt

    rows = -(-len(comparisons) // 2)
    drawing, grid = plt.subplots(
        rows, 2, figsize=(12, 2.3 * rows), layout="constrained", squeeze=False
    )
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, comparison in zip(grid.flat, comparisons, strict=False):
        samples = comparison["samples"]
        metric = max(
            next(iter(samples.values())),
            key=lambda m: (sum(m in f for f in samples.values()), "p95" in m),
        )
        shown = {name: figures[metric] for name, figures in samples.items() if metric in figures}
        middles = [statistics.median(figures) for figures in shown.values()]
        colours = ["#1f6feb" if name.startswith("asyncedge") else "#adb5bd" for name in shown]
        axes.barh(list(shown), middles, color=colours)
        axes.hlines(list(shown), [*map(min, shown.values())], [*map(max, shown.values())], "black")
        axes.set_axis_on()
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(comparison["title"], fontsize=9, loc="right")
        axes.set_xlabel(metric)
        axes.locator_params(axis="x", nbins=5)
    (DOCS / "plots").mkdir(exist_ok=True)
    drawing.savefig(DOCS / f"plots/{suite}.png", dpi=70)


def main():
    page = DOCS / "performance.md"
    head, _, old = page.read_text().partition(MARKER)
    sections = {part.split()[0].lower(): f"### {part.strip()}" for part in old.split("\n### ")[1:]}
    for suite in SUITES:
        if (RESULTS / f"{suite}.json").exists():
            comparisons = json.loads((RESULTS / f"{suite}.json").read_text())
            _plot(suite, comparisons)
            parts = [
                f"### {suite.title()}",
                f"![{suite}](plots/{suite}.png)",
                *map(_table, comparisons),
            ]
            sections[suite] = "\n\n".join(parts)
    page.write_text(
        "\n\n".join([head + MARKER, *(sections[s] for s in SUITES if s in sections)]) + "\n"
    )


if __name__ == "__main__":
    main()
