"""The scheduler alone, on a simulated clock."""

import collections
import heapq
import itertools
import math

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from asyncedge._scheduling.estimates import STALE, Costs, Estimate, Workload
from asyncedge._scheduling.line import Ticket
from asyncedge._scheduling.scheduler import PATIENCE, Observer, Scheduler


def workload(max_rows=1, length=1, costs=None):
    costs = costs or Costs(predictable=True, can_yield=True, max_rows=max_rows)
    return Workload(costs, length, costs if costs.max_rows > 1 else None, 1, length)


class Simulation(Observer):
    """A device on which a run takes `duration(grant)`, even a preempted one."""

    def __init__(self, slots, duration, **options):
        self.scheduler = Scheduler(slots, self, **options)
        self.duration = duration
        self.now = 0.0
        self.agenda, self.serial = [], itertools.count()
        self.grants, self.finished, self.refused, self.then = [], {}, {}, {}

    def at(self, when, action):
        heapq.heappush(self.agenda, (when, next(self.serial), action))

    def submit(self, work, priority=500, group=None, timeout=math.inf, then=None):
        ticket = Ticket(work, priority, group, self.now + timeout, self.now + timeout)
        self.then[ticket] = then
        if not self.scheduler.add(ticket, self.now):
            self.hopeless(ticket)
        return ticket

    def keep_submitting(self, callers, pick, **terms):
        for _ in range(callers):
            self.submit(pick(), then=lambda: self.keep_submitting(1, pick, **terms), **terms)

    def hopeless(self, ticket):
        self.refused[ticket] = self.now

    def run(self, seconds=math.inf):
        end = self.now + seconds
        while True:
            while grant := self.scheduler.take(self.now):
                self.grants.append(grant)
                took = self.duration(grant)
                self.at(self.now + took, lambda grant=grant, took=took: self.finish(grant, took))
            if not self.agenda or self.agenda[0][0] > end:
                return
            self.now, _, action = heapq.heappop(self.agenda)
            action()

    def finish(self, grant, took):
        self.scheduler.finish(grant, took, self.now, completed=True)
        for ticket in grant.tickets:
            self.finished[ticket] = self.now
            if then := self.then.pop(ticket):
                then()

    def teach(self, work):
        for _ in range(4):
            self.submit(work)
            self.run()


def test_groups_share_time_not_turns():
    slow, quick = workload(), workload()
    seconds = {slow: 0.05, quick: 0.002}
    device = Simulation(1, lambda grant: seconds[grant.tickets[0].workload])
    device.keep_submitting(1, lambda: slow, group="slow")
    device.keep_submitting(30, lambda: quick, group="quick")
    device.run(20)
    used = collections.Counter()
    for ticket in device.finished:
        used[ticket.group] += seconds[ticket.workload]
    assert used["slow"] == pytest.approx(used["quick"], rel=0.02)


def test_a_group_cannot_save_up_its_share():
    work, device = workload(), Simulation(1, lambda _: 0.01)
    device.keep_submitting(3, lambda: work, group="early")
    device.run(100)
    device.keep_submitting(3, lambda: work, group="late")
    device.run(0.2)
    assert 9 <= [ticket.group for ticket in list(device.finished)[-20:]].count("early") <= 11


@pytest.mark.parametrize("flood", [{"priority": 100}, {"timeout": 50}])
def test_nothing_starves_and_the_flood_keeps_most_of_the_device(flood):
    work, device = workload(), Simulation(1, lambda _: 0.01)
    device.keep_submitting(4, lambda: work, **flood)
    device.run(1)
    start, patient = device.now, [device.submit(work) for _ in range(3)]
    device.run(10)
    waits = [device.finished[ticket] - start for ticket in patient]
    assert waits == pytest.approx([PATIENCE, 2 * PATIENCE, 3 * PATIENCE], abs=0.15)


def test_under_overload_the_rest_are_on_time_and_refusals_come_early():
    work, device = workload(), Simulation(2, lambda _: 0.01)
    for n in range(4000):
        device.at(n / 400, lambda: device.submit(work, timeout=0.1))
    device.run()
    on_time = [ticket for ticket, when in device.finished.items() if when <= ticket.deadline]
    assert len(on_time) == len(device.finished) >= 0.99 * 2000
    at_once = [t for t, when in device.refused.items() if t.deadline - when > 0.099]
    assert len(at_once) > 0.9 * len(device.refused)


def test_overload_does_not_shrink_batches_to_nothing():
    work = workload(max_rows=16)
    device = Simulation(1, lambda grant: 0.008 + 0.0005 * len(grant.tickets))
    for n in range(20_000):
        device.at(n / 2000, lambda: device.submit(work, timeout=0.1))
    device.run()
    assert sum(when <= ticket.deadline for ticket, when in device.finished.items()) > 9000


def test_an_idle_device_always_tries():
    work, device = workload(), Simulation(1, lambda _: 1.0)
    device.teach(work)
    device.duration = lambda _: 0.001
    ticket = device.submit(work, timeout=0.01)
    device.run()
    assert ticket in device.finished
    assert work.expected() < 0.01


def test_a_request_that_found_the_device_idle_is_tried_whoever_follows_it():
    work, device = workload(), Simulation(1, lambda _: 1.0)
    device.teach(work)
    device.duration = lambda _: 0.001
    ticket, _ = device.submit(work, timeout=0.01), device.submit(workload())
    device.run()
    assert ticket in device.finished


def test_a_slow_first_run_does_not_shut_its_size_out_of_batches():
    short = workload(max_rows=8)
    long = workload(length=2, costs=short.costs)
    device = Simulation(1, lambda _: 0.2)
    device.submit(long)
    device.run()
    device.duration = lambda _: 0.001
    device.keep_submitting(24, lambda: short)
    device.run(1)
    device.keep_submitting(1, lambda: long, timeout=0.1)
    device.run(1)
    assert not device.refused
    assert len(device.finished) > 7 * len(device.grants)


def test_cheap_runs_pass_a_full_device_in_bursts_but_not_in_floods():
    cheap, device = workload(), Simulation(1, lambda _: 100e-6)
    device.teach(cheap)
    device.duration = lambda _: 10.0
    device.submit(workload())
    device.run(1)
    ticket, lets_pass = Ticket(cheap, 500, None, math.inf, math.inf), device.scheduler.lets_pass
    assert all(lets_pass(ticket, 1.0) for _ in range(8))
    passed = sum(lets_pass(ticket, 2 + n * 100e-6) for n in range(10_000))
    assert passed * 100e-6 == pytest.approx(0.05, rel=0.1)


def test_one_slow_run_does_not_poison_an_estimate():
    estimate = Estimate()
    for sample in (5.0, 0.01, 0.01, 0.01, 0.01, 0.01, 5.0):
        estimate.observe(sample, 0.0)
    assert estimate.value < 0.015
    assert estimate.is_trusted(1.0)
    assert not estimate.is_trusted(STALE + 1)


def test_estimates_are_per_shape():
    short = workload(length=10)
    long = workload(length=1000, costs=short.costs)
    device = Simulation(1, lambda grant: grant.size / 1000)
    device.teach(short), device.teach(long)
    device.submit(short)
    tickets = [device.submit(work, timeout=0.1) for work in (long, short)]
    device.run()
    assert [ticket in device.finished for ticket in tickets] == [False, True]


@pytest.mark.parametrize(("callers", "width"), [(1, 8), (2, 4), (3, 2), (8, 1), (30, 1)])
def test_cores_are_shared_among_callers(callers, width):
    work, device = workload(), Simulation(8, lambda grant: 0.01 / grant.width**0.8)
    device.keep_submitting(callers, lambda: work)
    device.run(1)
    assert {grant.width for grant in device.grants[-20:]} == {width}


def test_threads_that_gain_nothing_are_not_used():
    work, device = workload(), Simulation(2, lambda grant: 0.01 * grant.width)
    device.keep_submitting(1, lambda: work)
    device.run(5)
    assert 0 < sum(grant.width > 1 for grant in device.grants) < 0.04 * len(device.grants)


def test_batches_stop_growing_where_that_gains_nothing():
    work = workload(max_rows=64)
    device = Simulation(1, lambda grant: 0.01 * len(grant.tickets))
    for rows in (1, 2, 4, 64):
        for _ in range(3):
            [device.submit(work) for _ in range(rows)]
            device.run()
    assert len(device.grants[-1].tickets) == 1


def test_batches_are_short_where_urgent_work_cannot_displace_them():
    work = workload(max_rows=64)
    device = Simulation(1, lambda grant: 0.002 + 0.001 * len(grant.tickets), preemptive=False)
    device.keep_submitting(200, lambda: work, priority=900)
    device.run(2)
    assert all(0.005 <= device.duration(grant) <= 0.01 for grant in device.grants[-20:])


def test_a_batch_ends_before_its_members_deadlines():
    work = workload(max_rows=64)
    device = Simulation(1, lambda grant: 0.01 + 0.001 * len(grant.tickets))
    device.keep_submitting(200, lambda: work)
    device.run(1)
    device.keep_submitting(1, lambda: work, timeout=0.09)
    device.run(2)
    assert len(device.refused) == 0
    assert all(when <= ticket.deadline for ticket, when in device.finished.items())
    assert all(10 < len(grant.tickets) < 40 for grant in device.grants[-10:])


def test_rows_are_grouped_by_length():
    costs = Costs(predictable=True, can_yield=True, max_rows=16)
    works = itertools.cycle([workload(length=length, costs=costs) for length in (10, 200, 11, 205)])
    device = Simulation(1, lambda grant: 0.01 + 0.0002 * grant.size)
    device.teach(next(works))
    device.keep_submitting(32, lambda: next(works))
    device.run(20)
    batches = [
        [ticket.workload.length for ticket in grant.tickets] for grant in device.grants[-30:]
    ]
    assert all(max(lengths) < 2 * min(lengths) for lengths in batches)
    assert any({10, 11} <= set(lengths) for lengths in batches)


class Machine(RuleBasedStateMachine, Observer):
    """Any sequence of events, checked against a plain account of where each ticket is."""

    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(3, self)
        batched = workload(max_rows=4)
        self.workloads = [workload(), workload(), batched, workload(length=3, costs=batched.costs)]
        self.now = 0.0
        self.waiting, self.grants, self.all = [], [], []
        self.endings = collections.Counter()
        self.passed_over_at = {}

    def hopeless(self, ticket):
        assert ticket.deadline < math.inf
        self.waiting.remove(ticket)
        self.endings[ticket] += 1

    @rule(
        kind=st.integers(0, 3),
        priority=st.sampled_from([100, 500, 900]),
        group=st.sampled_from([None, "a", "b"]),
        timeout=st.sampled_from([math.inf, math.inf, 0.005, 0.1, 5]),
        count=st.integers(1, 4),
    )
    def submit(self, kind, priority, group, timeout, count):
        for _ in range(count):
            deadline = self.now + timeout
            ticket = Ticket(self.workloads[kind], priority, group, deadline, deadline)
            self.all.append(ticket)
            self.waiting.append(ticket)
            if not self.scheduler.add(ticket, self.now):
                self.hopeless(ticket)

    @rule(seconds=st.sampled_from([0.001, 0.05, 3]))
    def wait(self, seconds):
        self.now += seconds

    @precondition(lambda self: self.waiting)
    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        ticket = self.waiting.pop(index % len(self.waiting))
        self.scheduler.remove(ticket)
        self.endings[ticket] += 1

    @precondition(lambda self: self.waiting or self.grants)
    @rule(index=st.integers(0, 99))
    def promote(self, index):
        places = [(ticket, None) for ticket in self.waiting]
        places += [(grant.tickets[0], grant) for grant in self.grants]
        ticket, grant = places[index % len(places)]
        self.scheduler.promote(ticket, 100, grant)

    @rule()
    def take(self):
        grant = self.scheduler.take(self.now)
        if grant is None:
            displaceable = [g.priority for g in self.scheduler.running]
            for ticket in self.waiting:
                assert ticket.priority >= max(displaceable, default=0)
                assert not self.scheduler.free or self.scheduler.preempted
            return
        head, oldest = grant.tickets[0], self.waiting[0]
        if head is not oldest:
            self.passed_over_at.setdefault(oldest, self.now)
        if self.now - self.passed_over_at.get(head, self.now) < PATIENCE:
            assert head.priority == min(ticket.priority for ticket in self.waiting)
            lane = [t for t in self.waiting if (t.priority, t.group) == (head.priority, head.group)]
            assert head is min(lane, key=lambda ticket: (ticket.due, ticket.arrival))
        assert len(grant.tickets) <= head.workload.costs.max_rows
        for ticket in grant.tickets:
            assert (ticket.pool, ticket.priority) == (head.pool, head.priority)
            assert ticket.deadline > self.now
            self.waiting.remove(ticket)
        self.grants.append(grant)

    @precondition(lambda self: self.grants)
    @rule(index=st.integers(0, 99), took=st.sampled_from([0.001, 0.03]), completed=st.booleans())
    def finish(self, index, took, completed):
        grant = self.grants.pop(index % len(self.grants))
        self.scheduler.finish(grant, took, self.now, completed=completed)
        self.endings.update(grant.tickets)

    @invariant()
    def slots_are_neither_over_granted_nor_leaked(self):
        held = sum(grant.width for grant in self.grants if not grant.preempted)
        assert 0 <= self.scheduler.free == 3 - held
        assert set(self.scheduler.waiting) == set(self.waiting)

    def teardown(self):
        while self.waiting or self.grants:
            before = len(self.waiting)
            self.take()
            assert self.grants or len(self.waiting) < before
            if self.grants:
                self.finish(0, 0.001, True)
        assert self.scheduler.free == 3
        assert self.endings == collections.Counter(self.all)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=150, stateful_step_count=60)
