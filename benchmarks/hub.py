"""One hub's CPU for each second of a fleet's counts, beside its one-second tick, and its memory over a day.

    python -m benchmarks.hub [--edges 10000 30000] [--storms 0.01] [--every-second] [--day] [--database URL]

`benchmarks/fleet.py` describes the agents. The hub runs in this process on a simulated clock, so the figures cover
decoding, the database and detection, but not HTTP. `benchmarks.overload` covers that.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from benchmarks.fleet import Fleet
from stormwatch.core.wire import decode_delivery, encode_delivery
from stormwatch.hub.server.process import tune_interpreter
from tests.support.clocked_hub import clocked_hub

COMMITS_PER_SECOND = 10
DAY_STEP = 300


class Run:
    def __init__(self, hub, fleet: Fleet) -> None:
        self.hub, self.fleet = hub, fleet
        self.costs = defaultdict(list)
        self.deliveries = []
        monitor = hub.hub.monitor
        for owner, name, label in (
            (monitor.detector, "judge", "detector pass"),
            (hub.hub, "tick", "the whole tick"),
            (monitor, "tidy", "saving, each minute"),
        ):
            setattr(owner, name, self.timed(label)(getattr(owner, name)))

    @contextmanager
    def timed(self, name: str):
        started = time.process_time()
        yield
        self.costs[name].append(time.process_time() - started)

    def second(self) -> None:
        clocked, hub, fleet = self.hub, self.hub.hub, self.fleet
        clocked.now += 1
        bodies = [
            (number, encode_delivery(fleet.senders[number], clocked.now, 0, batches))
            for number, batches in enumerate(fleet.batches(clocked.now))
            if batches
        ]
        self.deliveries.append(len(bodies))
        with self.timed("a second's work in all"):
            for group in range(COMMITS_PER_SECOND):
                decoded = {number: decode_delivery(body) for number, body in bodies[group::COMMITS_PER_SECOND]}
                hub.take_deliveries([(delivery, clocked.now) for delivery in decoded.values()])
                for number, delivery in decoded.items():
                    fleet.acknowledged(number, hub.interval_for(delivery))
            hub.cluster.heartbeat()
            hub.tick()
            hub.finish_writes()

    def read(self) -> None:
        for name, path in (
            ("/metrics", "/metrics"),
            ("overview, worked out", "/"),
            ("overview, shared", "/?q=api-5"),
        ):
            with self.timed(name):
                self.hub.api.get(path).raise_for_status()


def megabytes() -> float:
    return next(int(line.split()[1]) for line in Path("/proc/self/status").open() if "VmHWM" in line) / 1024


def measure(edges: int, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, clocked_hub(Path(folder), database=options.database) as hub:
        run = Run(hub, Fleet(edges, options.storms, options.failing, every_second=options.every_second))
        tune_interpreter()
        for second in range(options.seconds):
            if second == options.seconds // 2:  # By now the baselines are being learnt.
                run.costs.clear()
                run.deliveries.clear()
            run.second()
        run.read()
        storms = [storm for storm in hub.hub.monitor.storms.values() if storm.paging]
        print(
            f"{edges:,} edges, {len(run.fleet.senders):,} agents, {statistics.mean(run.deliveries):,.0f} deliveries a "
            f"second, {len(storms)} storms paged; CPU seconds:"
        )
        for name, costs in run.costs.items():
            print(f"  {name:<24} mean {statistics.mean(costs):.3f}, median {statistics.median(costs):.3f}")
        print(f"  peak memory {megabytes():.0f} MB")
        for step in range(1, 86_400 // DAY_STEP + 1 if options.day else 0):
            hub.now += DAY_STEP - 1  # A series is as long with zeros in it as with counts.
            run.second()
            hub.hub.monitor.tidy(leading=True)
            if step * DAY_STEP % (4 * 3600) == 0:
                disk = sum(file.stat().st_size for file in Path(folder).iterdir()) / 2**20
                print(
                    f"  after {step * DAY_STEP // 3600:>2} h: peak memory {megabytes():.0f} MB, {disk:.0f} MB on disk"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--edges", type=int, nargs="+", default=[30_000])
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--storms", type=float, default=0.01, help="The share of edges in a storm, at most 0.1.")
    parser.add_argument("--failing", type=float, default=0.001, help="The share of other attempts that fail.")
    parser.add_argument("--every-second", action="store_true", help="The agents report every second, even if calm.")
    parser.add_argument("--day", action="store_true", help=f"Go on for a day, one second in every {DAY_STEP}.")
    parser.add_argument("--database", default="", help="An empty PostgreSQL database. Give one size with it.")
    options = parser.parse_args()
    for edges in options.edges:
        measure(edges, options)


if __name__ == "__main__":
    main()
