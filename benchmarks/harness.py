"""Measuring contenders side by side, and judging the result against a target."""

import gc
import json
import operator
import os
import statistics
from functools import partial
from pathlib import Path

import anyio
import attrs
from rich.console import Console
from rich.table import Table

RESULTS = Path(__file__).parent / "results"
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3"))
MAIN_SUITES = ["cancellation", "concurrency", "priority", "batching", "pipeline"]
SUITES = [*MAIN_SUITES, "features", "workers", "footprint"]
OURS = ("asyncedge, trio", "asyncedge, asyncio")

console = Console(width=None if Console().is_terminal else 150)


@attrs.define
class Comparison:
    """`samples[contender][metric]` has one figure per round."""

    title: str
    samples: dict
    settings: dict
    checks: list = attrs.Factory(list)

    def of(self, contender, metric):
        return self.samples[contender][metric]

    def best_peer(self, metric, best=max, among=None):
        peers = among or [n for n in self.samples if not n.startswith(("asyncedge", "raw"))]
        return best((self.of(name, metric) for name in peers), key=statistics.median)

    def check(self, target, what, metric, sign, bound, over=None, contenders=OURS):
        """Judge our figures, or their ratios to `over`'s of the same rounds."""
        values = {}
        for name in contenders:
            own = self.of(name, metric)
            values[name] = list(map(operator.truediv, own, over)) if over else own
        holds = {">=": operator.ge, "<=": operator.le}[sign]
        met = all(holds(statistics.median(figures), bound) for figures in values.values())
        self.checks.append(
            {
                "target": target,
                "what": what,
                "goal": f"{sign} {bound:g}",
                "values": values,
                "met": met,
            }
        )
        return self


def on_both_loops(measure, *arguments):
    """Our two contenders, from `await measure(*arguments, seconds)`."""
    return {
        name: partial(anyio.run, measure, *arguments, backend=name.split()[-1]) for name in OURS
    }


def compare(title, contenders, *, tune=None, seconds=1.0, rounds=ROUNDS):
    """Measure each contender in turn, for several rounds.

    A contender is `measure(seconds) -> {metric: figure}`, or a dict of such variants, of which a
    short trial keeps the one with the highest `tune(figures)`.
    """
    chosen, settings = {}, {}
    for name, variants in contenders.items():
        if not isinstance(variants, dict):
            chosen[name] = variants
            continue
        settings[name] = next(iter(variants))
        if len(variants) > 1:
            settings[name] = max(variants, key=lambda key: tune(variants[key](seconds / 2)))
        chosen[name] = variants[settings[name]]
    samples = {name: {} for name in chosen}
    for _ in range(rounds):
        for name, measure in chosen.items():
            gc.collect()
            for metric, figure in measure(seconds).items():
                samples[name].setdefault(metric, []).append(float(figure))
    return Comparison(title, samples, settings)


def figure(number):
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def spread(figures):
    return (
        f"{figure(statistics.median(figures))} ({figure(min(figures))} to {figure(max(figures))})"
    )


def show(comparison):
    metrics = list(dict.fromkeys(m for figures in comparison.samples.values() for m in figures))
    table = Table("", *metrics, "settings", title=comparison.title, title_justify="left", box=None)
    for name, figures in comparison.samples.items():
        cells = [spread(figures[metric]) if metric in figures else "" for metric in metrics]
        table.add_row(name, *cells, comparison.settings.get(name, ""))
    console.print(table)
    for check in comparison.checks:
        values = ", ".join(map(spread, check["values"].values()))
        verdict = "met" if check["met"] else "MISSED"
        console.print(f" {check['target']} {check['what']} {check['goal']}: {values}: {verdict}")
    console.print()


def record(name, comparisons):
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(
        json.dumps(list(map(attrs.asdict, comparisons)), indent=1)
    )
