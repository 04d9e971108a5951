"""What `simulate` can do with a run: analyze it, let the autopilot act on it, write it, or send it to a hub."""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from difflib import get_close_matches
from math import ceil
from pathlib import Path
from statistics import fmean

from rich import box
from rich.table import Column, Table

from stormwatch.cli.common import UserError, errors, hub_address, output, print_json
from stormwatch.cli.verdict import print_table, print_verdict
from stormwatch.core.policy import Level
from stormwatch.core.storms import DRILL_SITE
from stormwatch.detect.replay import Replay
from stormwatch.detect.report import Document, status_report
from stormwatch.detect.tuning import Tuning
from stormwatch.lab.demo.history import clock
from stormwatch.lab.simulator import files
from stormwatch.lab.simulator.arrivals import read_arrivals
from stormwatch.lab.simulator.calm import CALM
from stormwatch.lab.simulator.counting import counted, delayed
from stormwatch.lab.simulator.drill import play
from stormwatch.lab.simulator.incidents import INCIDENTS
from stormwatch.lab.simulator.model import RunSettings, Scenario
from stormwatch.lab.simulator.run import EPOCH, SimulationRun
from stormwatch.lab.simulator.truth import GroundTruth
from stormwatch.link.connection import HubConnection

SCENARIOS = {scenario.name: scenario for scenario in (*INCIDENTS, *CALM)}
_RATES = (0.01, 1000)
_SECONDS = (10, 7 * 86_400)
_MAX_REQUESTS = 2_000_000
_MAX_LIVE_RATE = 100
_DRILL_CALM = 15
_ROWS = 10


@dataclass(frozen=True, slots=True)
class SimulationOptions:
    """The scenario that the user chose, and how to run it."""

    scenario: Scenario
    setting: RunSettings
    seed: int
    environment: str
    switch_at: float | None
    level: Level

    def __post_init__(self) -> None:
        if self.switch_at is not None and self.switch_at >= self.setting.seconds:
            raise UserError(f"--switch-at must be within the run, which lasts {clock(self.setting.seconds)}.")

    def start(self, epoch: int = EPOCH, site: str = "") -> SimulationRun:
        run = SimulationRun(
            self.scenario, self.setting, self.seed, epoch=epoch, environment=self.environment, site=site
        )
        if self.switch_at is not None:
            run.switch_at(self.switch_at, self.level)
        return run


def list_scenarios(as_json: bool) -> None:
    if as_json:
        return print_json(
            [{"name": each.name, "storm": bool(each.origin), "summary": each.summary} for each in SCENARIOS.values()]
        )
    for title, scenarios in (("Storms:", INCIDENTS), ("Calm traffic, which must not page anyone:", CALM)):
        output.print(title, style="bold")
        for scenario in scenarios:
            output.print(f"  {scenario.name:<18}{scenario.summary}")
    return None


def checked_run(
    name: str, rate: float | None, seconds: float | None, traffic: Path | None
) -> tuple[Scenario, RunSettings]:
    """Return the named scenario, and its settings with the user's choices applied. Raises UserError."""
    if name not in SCENARIOS:
        nearest = ", ".join(get_close_matches(name, SCENARIOS, cutoff=0))
        raise UserError(f"There is no scenario {name!r:.60}. The nearest: {nearest}. `stormwatch simulate` lists all.")
    setting = SCENARIOS[name].setting
    if traffic:
        try:
            arrivals = read_arrivals(traffic)
        except ValueError as error:
            raise UserError(str(error)) from error
        setting = replace(setting, rate=fmean(arrivals), seconds=len(arrivals), arrivals=arrivals)
    rate, seconds = setting.rate if rate is None else rate, setting.seconds if seconds is None else seconds
    if not _RATES[0] <= rate <= _RATES[1]:
        raise UserError(f"--rate must be from {_RATES[0]} to {_RATES[1]:,} a second, not {rate:g}.")
    if not _SECONDS[0] <= seconds <= _SECONDS[1]:
        raise UserError("--for must be from 10s to 7d.")
    if rate * seconds > _MAX_REQUESTS:
        raise UserError(
            f"That is {rate * seconds:,.0f} requests, and the limit is {_MAX_REQUESTS:,}. Lower --rate or --for."
        )
    return SCENARIOS[name], replace(setting, rate=rate, seconds=int(seconds))


def print_analysis(options: SimulationOptions, tuning: Tuning, as_json: bool) -> None:
    run, replay, records = options.start(), Replay(tuning=tuning), 0
    for _, rows in counted(run, run.steps()):
        replay.play(rows)
        records += len(rows)
    report = status_report(replay.totals, replay.storms, replay.detector.expected_ratio, records=records, skipped=0)
    timeline = _timeline(options, run.truth)
    if as_json:
        simulation = {"scenario": options.scenario.name, "seed": options.seed, "timeline": timeline}
        return print_json(report | {"simulation": simulation})
    output.print(f"{_introduction(options)}\n")
    print_verdict(report)
    return _print_timeline(options, timeline)


def print_rehearsal(options: SimulationOptions, config_file: Path | None, as_json: bool) -> None:
    """Play the run with the autopilot in the mode act. Its other settings, and its rules, come from the config."""
    from stormwatch.hub.autopilot.config import AutopilotMode
    from stormwatch.hub.config.file import load_config
    from stormwatch.lab.simulator.piloted import autopilot_notes, played_with_autopilot

    run, config = options.start(), load_config(config_file)
    acting = config.autopilot.model_copy(update={"mode": AutopilotMode.ACT})
    with played_with_autopilot(run, acting, config.detect) as hub:
        report, notes = hub.monitor.status(), autopilot_notes(list(hub.monitor.storms.values()))
    for storm in report["storms"]:
        storm["deliveries"] = None  # Nobody could have been paged, as with a file.
    timeline = _timeline(options, run.truth, "_without_autopilot")
    if as_json:
        simulation = {"scenario": options.scenario.name, "seed": options.seed, "timeline": timeline}
        actions = [{"second": note.at - EPOCH, "action": note.action, "text": note.text} for note in notes]
        return print_json(report | {"simulation": simulation | {"autopilot": actions}})
    output.print(f"{_introduction(options)}\n")
    print_verdict(report | {"storms": [storm | {"autopilot": []} for storm in report["storms"]]})
    output.print("\nWhat the autopilot did:" if notes else "\nThe autopilot did nothing.", style="bold")
    for note in notes:
        output.print(f"{clock(note.at - EPOCH):>6}  {note.text}")
    return _print_timeline(options, timeline)


def write(options: SimulationOptions, path: Path, *, as_log: bool, force: bool) -> None:
    run = options.start()
    gateway = files.gateway_of(run.system)
    if as_log and gateway is None:
        raise UserError(f"No gateway's log can show the calls of {options.scenario.name}. Use --format otlp.")
    lines_of = files.NginxLog(gateway).lines if as_log and gateway else files.otlp_lines
    lines = ((now, list(lines_of(events))) for now, events in run.steps())
    try:
        # A pipe or a device has no content to overwrite, so it does not need --force.
        with path.open("w" if force or (path.exists() and not path.is_file()) else "x", encoding="utf-8") as file:
            for _, due in delayed(lines, run.system.late_by):
                file.writelines(f"{line}\n" for line in due)
    except FileExistsError as error:
        raise UserError(f"{path} already exists. Choose another name, or replace it with --force.") from error
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}.") from error
    output.print(_introduction(options))
    _print_timeline(options, _timeline(options, run.truth))
    output.print(f"Wrote {path}. Next: stormwatch analyze {path}")


def drill(options: SimulationOptions, hub: str) -> None:
    if options.setting.rate > _MAX_LIVE_RATE:
        raise UserError(f"A drill plays in real time, so its --rate is at most {_MAX_LIVE_RATE}.")
    options = replace(
        options, setting=replace(options.setting, calm_seconds=min(options.setting.fault_at, _DRILL_CALM))
    )
    address, run, hub_was_down = hub_address(hub), options.start(int(time.time()), DRILL_SITE), False
    with closing(HubConnection(address)) as connection:
        for now, error in play(run, connection, lambda due: time.sleep(max(due - time.time(), 0))):
            if now == 1:
                output.print(f"{_introduction(options)}\nIt is a drill, at the site {DRILL_SITE}: {address.url}/")
                output.print("It obeys the hub's switches. Ctrl-C ends it early. Its storms resolve soon after.")
            if error and not hub_was_down:
                errors.print(f"{error} The drill goes on, and will send its counts later.", style="yellow")
            hub_was_down = error is not None
            if now % _DRILL_CALM == 0:
                span = range(now - _DRILL_CALM, now)
                load, goodput = run.truth.load(options.scenario.origin, span), run.truth.goodput(span)
                output.print(f"{clock(now):>6}  load {load:7.1f}/s  goodput {goodput:6.1f}/s")
    if hub_was_down:
        raise UserError("The drill has ended, but its last counts did not reach the hub.")
    _print_timeline(options, _timeline(options, run.truth))


def _introduction(options: SimulationOptions) -> str:
    setting, scenario = options.setting, options.scenario
    fault = f", with the fault at {clock(setting.fault_at)}" if scenario.origin else ""
    size = f"{round(setting.rate, 2):g} a second for {clock(setting.seconds)}"
    return f"Simulated {scenario.name}: {scenario.summary}\n{size}{fault}."


def _timeline(options: SimulationOptions, truth: GroundTruth, compared: str = "") -> list[Document]:
    """Return the load and goodput over time. With a switch, or a suffix in `compared`, it is also run with none."""
    truths = {"": truth}
    if compared or options.switch_at is not None:
        without = replace(options, switch_at=None).start()
        for _ in without.steps():
            pass
        truths[compared or "_without_switch"] = without.truth
    seconds = range(options.setting.seconds)
    step = ceil(len(seconds) / _ROWS)
    return [
        {"from": span.start, "to": span.stop}
        | {f"load{suffix}": round(each.load(options.scenario.origin, span), 2) for suffix, each in truths.items()}
        | {f"goodput{suffix}": round(each.goodput(span), 2) for suffix, each in truths.items()}
        for span in (seconds[start : start + step] for start in seconds[::step])
    ]


def _print_timeline(options: SimulationOptions, timeline: list[Document]) -> None:
    keys = list(timeline[0])[2:]
    table = Table(
        "time", *(Column(key.replace("_", " "), justify="right") for key in keys), box=box.SIMPLE_HEAD, pad_edge=False
    )
    for row in timeline:
        table.add_row(f"{clock(row['from'])}–{clock(row['to'])}", *(f"{row[key]:,.1f}" for key in keys))
    print_table(table)
    switch = (
        "" if options.switch_at is None else f" The switch, {options.level}, is flipped at {clock(options.switch_at)}."
    )
    where = f"at {options.scenario.origin}" if options.scenario.origin else "everywhere"
    output.print(f"Load is attempts a second {where}. Goodput is users or jobs served a second.{switch}")
