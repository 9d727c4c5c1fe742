"""Sixty-four callers of a model whose rows may be merged."""

from functools import partial

from asyncedge import Batching

from . import loads, peers, subjects
from .harness import compare
from .loads import RATE, by_rate
from .subjects import CORES, RUNTIMES


def _race(title, subject, rivals, seconds, **extra):
    ours = peers.ours(batching=Batching(32, pad=subject.pad))
    contenders = peers.measuring(loads.callers(64), subject, ours | rivals)
    return compare(
        f"{title}, 64 callers, batching", contenders | extra, tune=by_rate, seconds=seconds
    )


def tiny(runtime):
    subject = subjects.tiny(runtime)
    race = _race(
        f"{subject.duration} model on {runtime}",
        subject,
        peers.batching(threads=[1], on_loop=(False, True)),
        0.3,
    )
    return race.check("T2", "throughput over batched's", RATE, ">=", 3, race.of("batched", RATE))


def dense(runtime):
    subject = subjects.dense(runtime)
    title = f"{subject.duration} dense model on {runtime}"
    limit = {"raw on every core": loads.limit(subject, (32, 64))}
    race = _race(title, subject, peers.unbatched([(CORES, 1)]) | peers.batching(), 0.4, **limit)
    return race.check("T3", "throughput over the best peer's", RATE, ">=", 2, race.best_peer(RATE))


def minilm():
    subject = subjects.minilm()
    rivals = peers.unbatched([(CORES, 1)]) | peers.batching((4, 16), (1,), (CORES,))
    limit = {"raw on every core": loads.limit(subject, (16, 32))}
    race = _race("MiniLM on mixed lengths", subject, rivals, 1.5, **limit)
    race.check("T5", "throughput over the best peer's", RATE, ">=", 1.8, race.best_peer(RATE))
    return race.check("T5", "share of the limit", RATE, ">=", 0.8, race.of(*limit, RATE))


BENCHMARKS = [*(partial(f, runtime) for f in (tiny, dense) for runtime in RUNTIMES), minilm]
