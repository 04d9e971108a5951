"""Runs the autopilot in a hub: gathers the situation, asks for decisions, and saves them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import ceil

from stormwatch.core.keys import Edge
from stormwatch.core.policy import MAX_SWITCHES, Scope
from stormwatch.core.storms import AutopilotNote, Storm
from stormwatch.hub.autopilot import engaging
from stormwatch.hub.autopilot.config import AutopilotConfig, AutopilotMode
from stormwatch.hub.autopilot.pause import AutopilotPause
from stormwatch.hub.autopilot.situation import ActionKind, AutopilotAction, Situation
from stormwatch.hub.autopilot.tending import SwitchTender
from stormwatch.hub.state.monitor import Monitor
from stormwatch.hub.store.database import Database, StoreError
from stormwatch.hub.store.documents import stored_switches
from stormwatch.hub.switches.manager import SwitchManager
from stormwatch.hub.switches.switch import AUTOPILOT, Switch, SwitchState

logger = logging.getLogger("stormwatch.hub")

_INCIDENTS_A_TICK = (
    3  # With more incidents than this, they take turns, so that a fleet-wide outage cannot slow the hub.
)
_FIRST_NOTES, _LAST_NOTES = 8, 12  # A storm keeps these. The audit log keeps every change to a switch.
_AUDIT_ACTIONS = {
    ActionKind.TRIED: "switch_tried",
    ActionKind.CUT: "switch_set",
    ActionKind.REPLACED: "switch_set",
    ActionKind.WIDENED: "switch_widened",
    ActionKind.KEPT: "switch_kept",
    ActionKind.UNDONE: "switch_released_now",
    ActionKind.RENEWED: "switch_extended",
    ActionKind.RELEASED: "switch_released",
}


class Autopilot:
    """The autopilot of one hub. What it needs after a restart is stored with its switches and in the audit log."""

    def __init__(
        self,
        config: AutopilotConfig,
        database: Database,
        monitor: Monitor,
        switch_manager: SwitchManager,
        is_silenced: Callable[[Scope], object],
        clock: Callable[[], float],
    ) -> None:
        self.config = config
        self.pause = AutopilotPause(database, clock)
        self.has_failed = False  # Its last tick met a fault of its own.
        self._database = database
        self._monitor = monitor
        self._switch_manager = switch_manager
        self._is_silenced = is_silenced
        self._clock = clock
        self._tender = SwitchTender()
        self._ended: list[Switch] = []
        self._ended_as_of: object = None
        self._ticks = 0

    def take_over(self) -> None:
        """Start leading: forget what may have changed under another leader."""
        self.pause.reload()
        self._tender, self._ended_as_of = SwitchTender(), None

    def tick(self) -> None:
        """Only the leader calls this. It raises nothing but StoreError, so a fault here cannot stop the hub."""
        try:
            self._tick()
        except StoreError:
            raise
        except Exception:
            if not self.has_failed:
                logger.exception(
                    "The autopilot failed, and changes nothing while that lasts. Its switches will expire."
                )
            self.has_failed = True
        else:
            self.has_failed = False

    def _tick(self) -> None:
        live = self._switch_manager.live
        storms = self._monitor.open_storms() if self.config.modes != {AutopilotMode.OFF} else []
        expired = [each for each in live.values() if each.state is SwitchState.EXPIRING and not each.is_autopilots]
        if not (expired or any(storm.paging for storm in storms) or any(each.is_autopilots for each in live.values())):
            return
        self._ticks += 1
        situation = self._situation(storms, live)
        actions = self._tender.tend(situation)
        for switch in expired:
            actions += engaging.replace_expired(situation, switch)
        # A change to a switch changes the situation, so the next step of an incident waits for the next tick.
        if not any(action.switch for action in actions):
            for members in self._incidents_in_turn(storms):
                actions += engaging.engage(situation, members)
        self._carry_out(list(engaging.within_cap(situation, actions)), live)

    def _incidents_in_turn(self, storms: Sequence[Storm]) -> list[list[Storm]]:
        by_incident = defaultdict(list)
        for storm in storms:
            by_incident[storm.incident_id].append(storm)
        critical = [members for members in by_incident.values() if any(storm.paging for storm in members)]
        turns = ceil(len(critical) / (_INCIDENTS_A_TICK if AutopilotMode.ACT in self.config.modes else 1))
        return critical[self._ticks % turns :: turns] if critical else []

    def _situation(self, storms: Sequence[Storm], live: Mapping[str, Switch]) -> Situation:
        now = self._clock()
        return Situation(
            now=now,
            config=self.config,
            paused_by=self.pause.entry.actor if self.pause.entry else "",
            storms=storms,
            live=live.values(),
            ended=self._ended_switches(min((storm.started_at for storm in storms), default=None), live),
            load=self._switch_manager.load,
            load_under=self._switch_manager.load_under,
            usual_load=self._switch_manager.usual_load,
            delay=self._delay,
            edges_in=self._monitor.edges_in,
            reaches=self._switch_manager.reaches,
            held_back=self._switch_manager.held_back,
            is_silenced=self._is_edge_silenced,
        )

    def _delay(self, scope: Scope) -> int:
        with self._monitor.lock:
            return self._monitor.recent.wait(self._clock(), scope)

    def _is_edge_silenced(self, edge: Edge) -> bool:
        return bool(self._is_silenced(Scope(*edge)))

    def _ended_switches(self, since: int | None, live: Mapping[str, Switch]) -> list[Switch]:
        """The switches that have ended lately. They are read again only when a switch has come or gone."""
        if (as_of := (since, live.keys())) != self._ended_as_of:
            with self._database.reading() as connection:
                stored = stored_switches.during(connection, (since or self._clock()) - engaging.REMEMBERED_SECONDS)
            self._ended, self._ended_as_of = [each for each in stored if each.ended_at and each.has_started], as_of
        return self._ended

    def _carry_out(self, actions: Sequence[AutopilotAction], seen: Mapping[str, Switch]) -> None:
        for action, switch_id in self._saved(actions, seen):
            note = AutopilotNote(int(self._clock()), action.kind.value, action.text, action.subject, switch_id)
            for storm in action.storms:
                notes = (self._monitor.storm(storm.id) or storm).autopilot
                if switch_id or not any((each.action, each.subject) == (note.action, note.subject) for each in notes):
                    notes = (*notes, note)
                    self._monitor.record_autopilot(storm.id, notes[:_FIRST_NOTES] + notes[_FIRST_NOTES:][-_LAST_NOTES:])

    def _saved(
        self, actions: Sequence[AutopilotAction], seen: Mapping[str, Switch]
    ) -> Iterator[tuple[AutopilotAction, str]]:
        """Save the changes to switches. Yield each action that took place, with the id of its switch if it has one."""
        yield from ((action, "") for action in actions if action.switch is None)
        has_room = len(seen) + len(actions) <= MAX_SWITCHES
        changing = [(action, action.switch) for action in actions if action.switch and (action.switch.id or has_room)]
        if changing:
            changes = [(switch, _AUDIT_ACTIONS[action.kind], action.reason) for action, switch in changing]
            saved = self._switch_manager.save_if_unchanged(seen, changes, AUTOPILOT)
            self._ended_as_of = None  # A person may undo one of these before the next tick has seen it.
            for (action, _), switch in zip(changing, saved, strict=False):
                logger.info("%s", action.text)
                yield action, switch.id
