"""python -m benchmarks [SUITE[:FUNCTION] ...]"""

import importlib
import sys

from rich.progress import Progress

from .harness import console, record, show

SUITES = ["cancellation", "concurrency", "priority", "batching", "pipeline"]


def main(chosen):
    plan = {}
    for choice in chosen or SUITES:
        suite, _, only = choice.partition(":")
        benchmarks = importlib.import_module(f".{suite}", __package__).BENCHMARKS
        plan[choice] = [b for b in benchmarks if only in ("", getattr(b, "func", b).__name__)]
    # Redrawn only between benchmarks, since a drawing thread would disturb them.
    with Progress(console=console, auto_refresh=False) as progress:
        bar = progress.add_task("", total=sum(map(len, plan.values())))
        for choice, benchmarks in plan.items():
            comparisons = []
            for benchmark in benchmarks:
                progress.update(bar, description=choice, refresh=True)
                comparisons.append(benchmark())
                show(comparisons[-1])
                progress.update(bar, advance=1, refresh=True)
            if choice in SUITES:
                record(choice, comparisons)


main(sys.argv[1:])
