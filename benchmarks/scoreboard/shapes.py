"""Plays the shapes in `span_shapes` through the agent's span tree or the hub's assembler, and then the detector."""

from collections import defaultdict
from math import inf
from random import Random
from statistics import median
from typing import NamedTuple

from benchmarks.scoreboard.span_shapes import LOOKALIKES, STORMS, App
from stormwatch.agent.tracing.span_tree import SpanNode, SpanTree
from stormwatch.core.attempts import NANOSECONDS
from stormwatch.core.counts import CountsBuffer, Source
from stormwatch.detect.detector import Detector
from stormwatch.lab.simulator.run import EPOCH
from stormwatch.otlp.assembler import TraceAssembler
from stormwatch.spans.matcher import RetryMatcher
from stormwatch.spans.span import INTERNAL

RATE = 10
GOAL = 30
_CALM_SECONDS = 90
_EXPORT_EVERY = 5
_RUNS = 5


class Verdict(NamedTuple):
    paged_after: float  # Seconds from the fault to the first page.
    pages: int
    storms: int  # Warnings count too.


def spans_of(shape, seed, fault_at, seconds):
    app = App(Random(f"{seed} {shape.name}"))
    for _ in range(shape.loops):
        app.now = fault_at + app.random.uniform(0, 10)
        with app.span(INTERNAL, "worker"):
            while app.now < seconds + 1:
                shape.work(app)
    arrival = 0
    while not shape.loops and (arrival := arrival + app.random.expovariate(RATE)) < seconds:
        app.now, app.failing = arrival, shape.failing if arrival >= fault_at else 0.01
        if shape.root:
            with app.request():
                shape.work(app)
        else:
            shape.work(app)
    return app.spans


def _by_second(spans):
    ending = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.end):
        ending[span.end // NANOSECONDS - EPOCH].append(span)
    return ending


def in_process(spans, seconds):
    """Yield the rows that an agent has sent by the end of each second."""
    counts, nodes, ending = CountsBuffer(Source.AGENT), {}, _by_second(spans)
    tree = SpanTree(RetryMatcher(counts))
    for span in spans:
        nodes[span.span_id] = SpanNode(span.kind, span.attributes, nodes.get(span.parent_id))
        tree.add(span.span_id, nodes[span.span_id])
    for second in range(seconds):
        for span in ending[second]:
            if node := tree.take(span.span_id, span.error):
                tree.end(node, span)
        yield counts.drain()


def over_otlp(spans, seconds):
    """Yield the rows that the hub has made by the end of each second, from an SDK that exports every five."""
    assembler, ending = TraceAssembler(), _by_second(spans)
    for now in range(1, seconds + 1):
        if now % _EXPORT_EVERY == 0:
            assembler.add((span for second in range(now - _EXPORT_EVERY, now) for span in ending[second]), now)
        yield assembler.release(now)


WAYS = {"in the app": in_process, "over OTLP": over_otlp}


def judge(shape, way, seed, *, fault_at=0, seconds=60):
    """With `fault_at` at 0, the fault is already under way when stormwatch starts to watch."""
    detector, seconds = Detector(), fault_at + seconds
    paged_at, incidents, storms = inf, set(), set()
    for second, rows in enumerate(way(spans_of(shape, seed, fault_at, seconds), seconds)):
        detector.add(rows)
        for storm in detector.judge(EPOCH + second):
            storms.add(storm.id)
            if storm.paging:
                incidents.add(storm.incident_id)
                paged_at = min(paged_at, second + 1)
    return Verdict(paged_at - fault_at, len(incidents), len(storms))


def _runs(shape, way, seed, seconds):
    starts = [0, _CALM_SECONDS] * _RUNS
    return [judge(shape, way, seed + run, fault_at=start, seconds=seconds) for run, start in enumerate(starts)]


def shapes(options):
    print(f"\nShapes of storm. Seconds to page: median / worst (runs that paged once and within {GOAL} s)")
    print(f"  {'':<60}" + "".join(name.ljust(24) for name in WAYS))
    for shape in STORMS:
        cells = []
        for way in WAYS.values():
            runs = _runs(shape, way, options.seed, 2 * GOAL)
            took, good = (
                [run.paged_after for run in runs],
                sum(0 < run.paged_after <= GOAL and run.pages == 1 for run in runs),
            )
            cells.append(f"{median(took):.0f} / {max(took):.0f} ({good}/{len(runs)})")
        print(f"  {shape.name:<60}" + "".join(cell.ljust(24) for cell in cells), flush=True)
    print("\nLook-alikes. Runs that paged / runs that raised a storm of any severity")
    for shape in LOOKALIKES:
        cells = []
        for way in WAYS.values():
            runs = _runs(shape, way, options.seed, 120)
            cells.append(f"{sum(run.pages > 0 for run in runs)} / {sum(run.storms > 0 for run in runs)} of {len(runs)}")
        print(f"  {shape.name:<60}" + "".join(cell.ljust(24) for cell in cells), flush=True)
    return []
