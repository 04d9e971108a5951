"""Plays a run into a hub of its own, on the run's clock, so that the hub's autopilot can act on it."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from stormwatch.core.policy import Policy
from stormwatch.core.storms import AutopilotNote, Storm
from stormwatch.detect.tuning import Tuning
from stormwatch.hub.autopilot.config import AutopilotConfig
from stormwatch.hub.config.file import Config
from stormwatch.hub.config.settings import Settings
from stormwatch.hub.hub import Hub
from stormwatch.hub.server.clock import HubClock
from stormwatch.lab.simulator.counting import counted
from stormwatch.lab.simulator.drill import enforcers_of
from stormwatch.lab.simulator.run import SimulationRun


@contextmanager
def played_with_autopilot(run: SimulationRun, autopilot: AutopilotConfig, tuning: Tuning) -> Iterator[Hub]:
    """Play the whole run, and give the hub as it is at the end. The hub has no port and no receivers."""
    epoch = run.telemetry.epoch
    now = float(epoch)
    with tempfile.TemporaryDirectory(prefix="stormwatch-simulate-") as folder:
        settings = Settings(Path(folder), config=Config(detect=tuning, autopilot=autopilot))
        hub = Hub(settings, HubClock(steady=lambda: now, wall=lambda: now))
        with closing(hub), ExitStack() as connected:
            for sender in enforcers_of(run):
                connected.enter_context(hub.senders.polling(sender, ""))
            for second, rows in counted(run, run.steps()):
                # As in a real fleet, a change reaches the enforcers a moment after the tick that made it.
                policy = hub.switch_manager.policy.to_document(now)
                run.switches.from_hub = Policy.from_document(policy, now - epoch)
                now = epoch + second
                hub.monitor.add(rows)
                hub.health.count(records=len(rows))
                hub.tick()
                hub.finish_writes()  # Otherwise the speed of the disk could change the run.
            yield hub


def autopilot_notes(storms: list[Storm]) -> list[AutopilotNote]:
    """The notes on these storms, oldest first. The storms of one incident share theirs, so each is given once."""
    return sorted(dict.fromkeys(note for storm in storms for note in storm.autopilot), key=lambda note: note.at)
