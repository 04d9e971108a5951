"""Scores the autopilot on every simulated scenario, beside doing nothing and always cutting when paged.

Each run is played three times with the same users. The autopilot is a real hub in the mode `act`, with its defaults.
"Always cut" puts no-retries on everything at the moment of the page, and never releases it. Every figure comes from
the simulator's own record of the users and jobs that were served, and none from the hub's counts.

Run: python -m benchmarks.autopilot [--seeds 1 2] [--only SCENARIO] [--notes] [--jobs N]
"""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from stormwatch.core.policy import Level
from stormwatch.core.storms import AutopilotNote
from stormwatch.detect.tuning import Tuning
from stormwatch.hub.autopilot.config import AutopilotConfig, AutopilotMode
from stormwatch.lab.simulator.calm import CALM
from stormwatch.lab.simulator.incidents import BACKOFF, INCIDENTS, service
from stormwatch.lab.simulator.model import CallSpec, RunSettings, Scenario, ServerSpec, System, Users, step
from stormwatch.lab.simulator.piloted import autopilot_notes, played_with_autopilot
from stormwatch.lab.simulator.run import EPOCH, SimulationRun
from stormwatch.lab.simulator.truth import GroundTruth

SEEDS = (301, 302, 303)  # These are for the published figures only. Use others while changing the autopilot.
CONFIG = AutopilotConfig(mode=AutopilotMode.ACT)
STORM_SECONDS = 600  # A scenario that is longer than this keeps its own length.
BACK_WITHIN = 60
_BACK = 0.9  # Goodput is back once it is this share of what always cutting gives.
_CURED = 0.05  # A cut cures a run if, in its last third, this many more of the users are served than with no cut.
_SMOOTHING = 10


def _failing(share: float, setting: RunSettings) -> System:
    failing = step(0.002, share, setting.fault_at, setting.into_fault(0.8))
    target = ServerSpec("catalog:8080", latency=0.05, failing=failing)
    return System([Users(service("shop", CallSpec(target, (BACKOFF,))), setting.rate)])


def _over_quota(share: float, setting: RunSettings) -> System:
    quota = step(3 * setting.rate, share * setting.rate, setting.fault_at)
    target = ServerSpec("catalog:8080", latency=0.05, quota=quota, refusal_cost=0.08)
    return System([Users(service("shop", CallSpec(target, (BACKOFF,))), setting.rate)])


# Most of the simulator's storms are of load, and collapse. These two kinds do not, so only a trial can tell them apart.
OVER_QUOTA = tuple(
    Scenario(f"quota-{share:.0%}", "", partial(_over_quota, share), origin="catalog:8080") for share in (0.6, 0.8)
)
UNRELATED_TO_LOAD = tuple(
    Scenario(f"failing-{share:.0%}", "", partial(_failing, share), origin="catalog:8080")
    for share in (0.3, 0.6, 0.9, 1)
)


@dataclass(frozen=True)
class Score:
    """One run of a storm. Each share is of the users and jobs from the fault onward."""

    failed: dict[str, float]  # For each of the three ways, the share that failed, or still waited at the end.
    is_curable: bool
    seconds_down: int  # The longest stretch, once the autopilot may act, in which goodput is not back.
    notes: list[AutopilotNote]
    needs_shed: bool  # Its users retry, and only a gateway that sheds can stop them. The autopilot never sheds.

    @property
    def cost(self) -> float:
        return self.failed["autopilot"] - self.failed["nothing"]


def score(scenario: Scenario, seed: int) -> Score:
    setting = replace(scenario.setting, seconds=max(scenario.setting.seconds, STORM_SECONDS))
    piloted, nothing, always = (SimulationRun(scenario, setting, seed) for _ in range(3))
    with played_with_autopilot(piloted, CONFIG, Tuning()) as hub:
        storms = list(hub.monitor.storms.values())
    notes = autopilot_notes(storms)
    paged_at = min((storm.paged_at - EPOCH for storm in storms if storm.paged_at), default=setting.seconds)
    always.switch_at(paged_at, Level.NO_RETRIES)
    for run in (nothing, always):
        for _ in run.steps():
            pass
    truths = {"nothing": nothing.truth, "always": always.truth, "autopilot": piloted.truth}
    incident, last_third = (
        range(int(setting.fault_at), setting.seconds),
        range(setting.seconds * 2 // 3, setting.seconds),
    )
    # A collapse lets it act before the wait is over. That moment is taken from its first switch.
    allowed_at = min([paged_at + int(CONFIG.wait_seconds), *(note.at - EPOCH for note in notes if note.switch_id)])
    arrived = max(sum(each.served[second] + each.failed[second] for second in incident) for each in truths.values())
    return Score(
        {way: 1 - truth.goodput(incident) * len(incident) / arrived for way, truth in truths.items()},
        always.truth.goodput(last_third) - nothing.truth.goodput(last_third) > _CURED * setting.rate,
        _longest_down(piloted.truth, always.truth, setting.rate, range(allowed_at, setting.seconds - _SMOOTHING)),
        notes,
        bool(piloted.system.retrying_users()),
    )


def _longest_down(truth: GroundTruth, cured: GroundTruth, rate: float, span: range) -> int:
    longest = current = 0
    for second in span:
        window = range(second, second + _SMOOTHING)
        wanted = min(cured.goodput(window), rate)  # Goodput passes the rate only while a backlog is worked off.
        current = current + 1 if truth.goodput(window) < _BACK * wanted else 0
        longest = max(longest, current)
    return longest


def _notes_when_calm(scenario: Scenario, seed: int) -> list[AutopilotNote]:
    with played_with_autopilot(SimulationRun(scenario, scenario.setting, seed), CONFIG, Tuning()) as hub:
        return autopilot_notes(list(hub.monitor.storms.values()))


def _print_row(name: str, scores: Sequence[Score]) -> None:
    failed = (f"{fmean(each.failed[way] for each in scores):.1%}" for way in ("nothing", "always", "autopilot"))
    down = [each.seconds_down for each in scores if each.is_curable]
    costs = [each.cost for each in scores if not each.is_curable]
    back = f"{min(down)} to {max(down)} s" if down else ""
    cost = f"{100 * fmean(costs):+.2f} ({100 * max(costs):+.2f})" if costs else ""
    print(f"| `{name}` | {' | '.join(failed)} | {len(down)} of {len(scores)} | {back} | {cost} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--only", nargs="+", metavar="SCENARIO")
    parser.add_argument("--notes", action="store_true", help="Print what the autopilot did in each run.")
    parser.add_argument("--jobs", type=int, default=1, help="Play this many runs at once.")
    options = parser.parse_args()
    storms, calm = (
        [each for each in scenarios if not options.only or each.name in options.only]
        for scenarios in ((*INCIDENTS, *OVER_QUOTA, *UNRELATED_TO_LOAD), CALM)
    )
    print(
        "| Scenario | Failed: do nothing | Always cut | Autopilot | Curable | Back in | Cost in points: mean (worst) |"
    )
    print("|---|---|---|---|---|---|---|")
    with ProcessPoolExecutor(options.jobs) as pool:
        scored = [pool.map(partial(score, scenario), options.seeds) for scenario in storms]
        calm_runs = [pool.map(partial(_notes_when_calm, scenario), options.seeds) for scenario in calm]
        _print_results(dict(zip((each.name for each in storms), scored, strict=True)), calm_runs, options.notes)


def _print_results(
    storms: Mapping[str, Iterable[Score]], calm: Iterable[Iterable[list[AutopilotNote]]], with_notes: bool
) -> None:
    scores: list[Score] = []
    for name, runs in storms.items():
        own = list(runs)
        _print_row(name, own)
        for each in own if with_notes else ():
            print(*(f"    {note.at - EPOCH:>5} {note.text}" for note in each.notes), "", sep="\n")
        scores += own
    curable, others = [each for each in scores if each.is_curable], [each for each in scores if not each.is_curable]
    back = sum(each.seconds_down <= BACK_WITHIN for each in curable)
    print(f"\nGoodput was back within {BACK_WITHIN} s in {back} of the {len(curable)} runs that a cut cures.")
    print(f"In {sum(each.needs_shed for each in curable)} of those runs, the only cut that cures is to shed.")
    cheap = sum(each.cost < 0.01 for each in others)
    print(f"Under 1% more of the calls failed than with no cut in {cheap} of the other {len(others)} runs of storms.")
    acted = [any(note.switch_id for note in notes) for runs in calm for notes in runs]
    print(f"It acted in {sum(acted)} of {len(acted)} calm runs.")


if __name__ == "__main__":
    main()
