"""How long runs take, learnt from runs."""

import math

# Under this, a run is cheaper than handing it to another thread.
BRIEF = 30e-6
# Under this, it is when nothing would overlap with the hand-off.
QUICK = 120e-6
# Estimates that nothing has confirmed for this long are tested again.
STALE = 10.0
# Runs vary, and one that misses its deadline by a hair is wasted whole.
MARGIN = 1.25

_UNKNOWN = 5e-3
_WORTH_WIDENING = 0.4e-3
# A first run is slow whatever the model, so it says little unless it was slower than this.
_COLD = 20e-3
_RUNS_BETWEEN_TRIES = 20
_LONGEST_SPELL = 0.25
_TRUSTED_SAMPLES = 3
_WORTHWHILE_GAIN = 1.05


class Estimate:
    """A moving average that is slow to rise and quick to fall: slow runs are usually accidents."""

    __slots__ = ("best", "measured_at", "samples", "value")

    def __init__(self) -> None:
        self.value = self.best = math.inf
        self.samples = 0
        self.measured_at = -math.inf

    def observe(self, sample: float, now: float) -> None:
        if sample < self.value / 2:
            self.value = 1.5 * sample if self.samples else sample
        else:
            self.value += (sample - self.value if sample < 2 * self.value else self.value) / 4
        if sample < self.best:
            self.best = sample
        self.samples += 1
        self.measured_at = now

    def is_trusted(self, now: float) -> bool:
        return self.samples >= _TRUSTED_SAMPLES and now - self.measured_at < STALE


def _octave(size: int) -> int:
    """The least `n` for which `size <= 2**n`."""
    return (size - 1).bit_length()


class Costs:
    """One signature's run time on one thread, by the number of elements in its inputs."""

    def __init__(self, *, predictable: bool, can_yield: bool, max_rows: int = 1) -> None:
        self.predictable = self.may_be_brief = predictable
        self.can_yield = can_yield
        self.max_rows = max_rows
        self.can_widen = True
        self.best_rate = 0.0
        """In seconds per element, for a signature that has batches."""
        self.measured_at = -math.inf
        # Seconds per element, by the size's octave.
        self._rates: dict[int, Estimate] = {}

    def observe(self, size: int, seconds: float, now: float) -> None:
        rate = self._rates.get(octave := _octave(size))
        if rate is None:
            rate = self._rates[octave] = Estimate()
        rate.observe(seconds / size, now)
        self.measured_at = now
        if self.max_rows > 1:
            self.best_rate = min([rate.value for rate in self._rates.values()])

    def predict(self, size: int, *, at_most: bool = False) -> float:
        """With `at_most`, a run is not assumed to be quicker than the smallest seen."""
        if not self._rates:
            return _UNKNOWN
        octave = _octave(size)
        rate = self._rates.get(octave)
        if rate is None or self.doubts(rate):
            nearest = min(self._rates, key=lambda n: (self.doubts(self._rates[n]), abs(n - octave)))
            rate = self._rates[nearest]
            if at_most and nearest > octave:
                size = 2 ** (nearest - 1)
        return rate.value * size

    def doubts(self, estimate: Estimate) -> bool:
        """Estimates decide batches' sizes, so one that is too high might never be corrected."""
        return self.max_rows > 1 and not estimate.is_trusted(self.measured_at)

    def has_samples(self) -> bool:
        return bool(self._rates)

    def is_trusted(self, now: float) -> bool:
        return any(rate.is_trusted(now) for rate in self._rates.values())

    def overhead(self) -> float:
        """A run's fixed cost, in elements' worth of time. Infinite until two sizes are known."""
        if len(self._rates) < 2:
            return math.inf
        smallest = min(self._rates)
        return (self._rates[smallest].value / self.best_rate - 1) * 0.75 * 2.0**smallest

    def saturation(self, now: float) -> float:
        """The size beyond which even much larger runs have been no cheaper per element."""
        rates = {octave: rate.value for octave, rate in self._rates.items() if rate.is_trusted(now)}
        good_enough = min(rates.values(), default=0.0) * _WORTHWHILE_GAIN
        octave = min((octave for octave in rates if rates[octave] <= good_enough), default=0)
        return 2.0**octave if octave + 1 < max(rates, default=0) else math.inf


class Workload:
    """One signature with one set of input shapes."""

    __slots__ = (
        "brief",
        "costs",
        "extent",
        "length",
        "narrow",
        "pool",
        "quick",
        "rows",
        "size",
        "wide",
    )

    def __init__(
        self, costs: Costs, size: int, pool: object = None, rows: int = 1, length: int = 1
    ) -> None:
        self.costs = costs
        self.size = max(size, 1)
        self.pool = pool
        """Equal for workloads that may merge, and `None` for one that runs alone."""
        self.rows = rows
        self.length = length
        """Along the padded axis."""
        self.extent = (rows, length)
        self.narrow = Estimate()
        self.wide: dict[int, Estimate] = {}
        self.brief = self.quick = False

    def expected(self) -> float:
        if not self.narrow.samples or (self.pool is not None and self.costs.doubts(self.narrow)):
            return self.costs.predict(self.size)
        return self.narrow.value

    def is_known(self, now: float) -> bool:
        """Well enough to refuse a request by. One that merges is seldom timed alone.

        Refusals teach nothing, so after a spell with no run one request is let through.
        """
        if now - self.costs.measured_at > max(
            _LONGEST_SPELL, _RUNS_BETWEEN_TRIES * self.expected()
        ):
            return False
        return self.narrow.is_trusted(now) or (self.pool is not None and self.costs.is_trusted(now))

    def gains_from(self, width: int, now: float) -> bool:
        """Whether several threads are likely to be quicker than one."""
        narrow, wide = self.narrow, self.wide.get(width)
        if narrow.samples < _TRUSTED_SAMPLES and self.expected() < _COLD:
            return self.costs.is_trusted(now) and self.expected() > 2 * _WORTH_WIDENING
        if min(narrow.best, wide.best * width if wide else math.inf) < _WORTH_WIDENING:
            return False
        if wide is None or wide.samples < 2 * _TRUSTED_SAMPLES or wide.value < self.expected():
            return True
        # Threads lose while another program has a core, so they get another chance now and then.
        return now - wide.measured_at > _RUNS_BETWEEN_TRIES * wide.value

    def observe(self, width: int, seconds: float, now: float) -> None:
        if width > 1:
            self.wide.setdefault(width, Estimate()).observe(seconds, now)
            return
        self.narrow.observe(seconds, now)
        self.observe_batch(self.size, seconds, now)

    def observe_batch(self, size: int, seconds: float, now: float) -> None:
        self.costs.observe(size, seconds, now)
        if self.costs.may_be_brief:
            # One brief run is proof, since slower ones include waiting for the GIL.
            self.brief |= seconds < BRIEF
            self.quick = self.brief or self.narrow.value < QUICK
