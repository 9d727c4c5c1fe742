"""python -m benchmarks [all | SUITE[:FUNCTION] ...]"""

import importlib
import subprocess
import sys

from rich.progress import Progress

from tests.isolated import is_isolated

from .harness import MAIN_SUITES, SUITES, console, record, show


def main(chosen):
    plan = {}
    for choice in SUITES if chosen == ["all"] else chosen or MAIN_SUITES:
        suite, _, only = choice.partition(":")
        if suite == "workers" and not is_isolated():
            subprocess.run(
                [sys.executable, "-m", "tests.isolated", "benchmarks", choice], check=True
            )
            continue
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
