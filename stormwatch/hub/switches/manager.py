"""Sets, changes and ends switches. Each change is saved with its audit entry before any enforcer is told of it."""

import hashlib
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial

from sqlalchemy import Connection

from stormwatch.core.counts import Row
from stormwatch.core.keys import Edge
from stormwatch.core.policy import MAX_SWITCHES, Level, Policy, Scope
from stormwatch.core.storms import Incident, ProposedSwitch, Storm
from stormwatch.hub.auth.fair_share import has_fair_share
from stormwatch.hub.errors import BadRequestError, ConflictError, NotFoundError
from stormwatch.hub.ingest.senders import SenderRegistry
from stormwatch.hub.server.clock import HubClock
from stormwatch.hub.state.monitor import Monitor
from stormwatch.hub.state.recent import LONGEST_WINDOW
from stormwatch.hub.store import audit, hubs
from stormwatch.hub.store.database import Database
from stormwatch.hub.store.documents import stored_switches
from stormwatch.hub.switches import overlaps, ramp, verdicts
from stormwatch.hub.switches.changes import change_sentence
from stormwatch.hub.switches.coverage import Coverage
from stormwatch.hub.switches.load import ScopeLoad, passed_on
from stormwatch.hub.switches.steps import Step, StepState, steps_of
from stormwatch.hub.switches.switch import (
    DEFAULT_STATUS,
    MAX_SECONDS,
    Switch,
    SwitchChange,
    SwitchOverlap,
    SwitchRequest,
    SwitchState,
    SwitchVerdict,
)
from stormwatch.hub.switches.validation import check_seconds, checked_reason

_DOUBLE_CLICK_SECONDS = 10
_SHORT_WINDOW = 10
_LONG_WINDOW = 20
_ENOUGH_CALLS = 50
_EDGES_JUDGED_A_SECOND = 3000
_MANY_REFUSED = 0.1
_FEW_REFUSED = 2
_CLOCK_TOLERANCE = 2.0  # A smaller difference is ignored, because each hub measures a step of the clock for itself.
_HUB_ACTOR = "stormwatch"  # The audit log gives this name for the changes that the hub makes by itself.
_TIMES = ("created_at", "expires_at", "ramp_at")
_AUTOMATIC_ACTIONS = {
    SwitchState.ON: "switch_returned",
    SwitchState.EXPIRING: "switch_expired",
    SwitchState.ENDED: "switch_ended",
}


class SwitchManager:
    """Owns the switches that are in force (`live`), and the `policy` that enforcers are given for them.

    A switch whose start has not come waits in `scheduled`. It is in no policy, so no enforcer can apply it early.
    """

    def __init__(self, database: Database, monitor: Monitor, senders: SenderRegistry, clock: HubClock) -> None:
        self._database = database
        self._monitor = monitor
        self._senders = senders
        self._clock = clock
        self._ticks = 0
        self._lock = threading.Lock()
        self._publishing = threading.RLock()  # Unlike `_lock`, this lock is never held while waiting for the database.
        self.on_new_policy: Callable[[], None] = lambda: None
        self.live: dict[str, Switch] = {}  # This dictionary is replaced rather than changed, so readers need no lock.
        self.scheduled: dict[str, Switch] = {}
        self.policy = Policy()
        # When each switch was created, on a clock that is never stepped.
        self._steady_created_at: dict[str, float] = {}
        self._stored: list[Switch] = []  # The switches as they are stored, before any step of the clock.
        self.reload()

    def reload(self) -> None:
        with self._lock, self._database.reading() as connection:
            self._read(connection)

    def retime(self) -> None:
        """Move the switches' times after a step of the clock. Any hub can do this, even with its database down."""
        with self._publishing:
            self._publish(self._stored)

    def coverage(self) -> Coverage:
        return Coverage(self._senders.all(), self._clock())

    def load(self, scope: Scope, seconds: int) -> ScopeLoad:
        """The traffic in a scope during the last `seconds` complete seconds."""
        return self._sum_up(self._monitor.recent_rows(seconds, scope, with_routes=scope.gateway_only), scope, seconds)

    def load_under(self, switch: Switch, seconds: int) -> ScopeLoad:
        """The traffic in a switch's scope, with failures counted as they were just before it was set."""
        load = self.load(switch.scope, seconds)
        return load.counting_rejections() if switch.counts_rejections else load

    def present_load(self, scope: Scope, most_seconds: int = _LONG_WINDOW) -> ScopeLoad:
        """The traffic in a scope now. The window is short if it can be, or a young storm would seem mild."""
        load = self.load(scope, min(_SHORT_WINDOW, most_seconds))
        return load if load.calls >= _ENOUGH_CALLS else self.load(scope, min(_LONG_WINDOW, most_seconds))

    def usual_load(self, scope: Scope) -> ScopeLoad:
        """The traffic in a scope outside storms."""
        with self._monitor.lock:
            return ScopeLoad.of(self._monitor.health_baseline.rows(scope), scope, 1)

    def _sum_up(self, rows: list[Row], scope: Scope, seconds: int) -> ScopeLoad:
        load = ScopeLoad.of(rows, scope, seconds)
        if load.failures and not load.inbound and len({row.key.owner for row in rows if isinstance(row.key, Edge)}) > 1:
            return replace(load, passed_on=passed_on(rows, scope, self._monitor.resolver()))
        return load

    def covers(self, storm: Storm) -> bool:
        return any(switch.covers(storm) for switch in self.live.values())

    def is_refusing(self, switch: Switch) -> bool:
        return self.load(switch.scope, LONGEST_WINDOW).refused > 0

    def held_back(self, switch: Switch) -> list[Edge]:
        """The edges on which a switch refuses more retries than ordinary failures explain, with the most first."""
        rows = [] if switch.scope.gateway_only else self._monitor.recent_rows(LONGEST_WINDOW, switch.scope)
        loads = {row.key: ScopeLoad.of([row], switch.scope, 1) for row in rows if isinstance(row.key, Edge)}
        many = [
            edge for edge, load in loads.items() if load.refused_retries > _MANY_REFUSED * load.calls + _FEW_REFUSED
        ]
        return sorted(many, key=lambda edge: -loads[edge].refused_retries)

    def verdict(self, switch: Switch) -> SwitchVerdict | None:
        """Whether a switch is helping. If it is too soon to tell, or the switch is not on, the last verdict stands."""
        if switch.state is not SwitchState.ON or switch.share_of_calls < 1:
            return switch.verdict
        with self._monitor.lock:
            window_ends = self._clock() - self._monitor.recent.wait(self._clock(), switch.scope)
        overlap = switch.overlap
        judged_after = max(overlap.judged_after, switch.autopilot.widened_after if switch.autopilot else 0)
        seconds = window_ends - switch.created_at - judged_after - verdicts.DRAIN_SECONDS
        if seconds < verdicts.FEWEST_SECONDS:
            return switch.verdict
        seconds = int(min(seconds, verdicts.MOST_SECONDS))
        after = self.load_under(switch, seconds)
        lost = verdicts.lost_calls(switch.before, after)
        if other := overlap.outranked_by:
            if other in self.live:
                return SwitchVerdict("no_effect", f"Switch {other} already refuses all that this one would. {lost}")
            return SwitchVerdict("unknown", f"Its effect cannot be told apart from that of switch {other}. {lost}")
        if switch.verdict and (other := overlap.interrupted_by):
            change = "was set" if other in self.live else "ended"
            text = f"Before switch {other} {change} on the same target, the verdict was: “{switch.verdict.text}”"
            return SwitchVerdict(switch.verdict.code, f"{text} Since then, {lost[0].lower()}{lost[1:]}")
        reaches = bool(after.refused) or self.reaches(switch.scope, switch.level, seconds)
        verdict = verdicts.verdict(switch, after, reaches=reaches, next_step=self._step_after(switch))
        if overlap.together and verdict.code != "no_effect":
            others = " and ".join(overlap.together)
            text = f"It is judged together with switch {others}, which was set at about the same time."
            return replace(verdict, text=f"{verdict.text} {text}")
        return verdict

    def steps(self, incident: Incident) -> list[Step]:
        """How far each of the switches that are suggested for an incident has got."""
        return steps_of(incident, self.live.values(), self.present_load)

    def _step_after(self, switch: Switch) -> ProposedSwitch | None:
        """The switch to try next, if this one is on an incident in which another layer still retries."""
        incident = next((each.incident for each in self._monitor.open_storms() if switch.covers(each)), None)
        if incident is None or len(incident.switches) < 2:
            return None
        waiting = (step.proposal for step in self.steps(incident) if step.state is StepState.NEXT)
        return next((proposal for proposal in waiting if proposal.level is not Level.SHED), None)

    def reaches(self, scope: Scope, level: Level, seconds: int) -> bool:
        """Whether any enforcer can apply a switch to the traffic in its scope."""
        coverage = self.coverage()
        if scope.gateway_only:
            return bool(coverage.gateways(scope, level))
        rows = [row for row in self._monitor.recent_rows(seconds, scope) if isinstance(row.key, Edge)]
        return any(coverage.of(row, scope, level).is_reached for row in rows)

    def _load_before(self, scope: Scope) -> ScopeLoad:
        """The traffic to compare a new switch with. It leaves out the time before an earlier switch took effect."""
        now = self._clock()
        recent = [each for each in self.live.values() if now - each.created_at < _LONG_WINDOW + overlaps.SETTLED_AFTER]
        known = self._monitor.edges_in, self._monitor.known_services()
        footprint = overlaps.Footprint(scope, *known)
        ages = [now - each.created_at for each in recent if footprint.meets(overlaps.Footprint(each.scope, *known))]
        settled = [int(age) - verdicts.DRAIN_SECONDS for age in ages if age >= overlaps.SETTLED_AFTER]
        return self.present_load(scope, min(settled, default=_LONG_WINDOW))

    def get(self, switch_id: str) -> Switch:
        if switch := self.live.get(switch_id) or self.scheduled.get(switch_id):
            return switch
        with self._database.reading() as connection:
            if switch := stored_switches.by_id(connection, switch_id):
                return switch
        raise NotFoundError(f"There is no switch {switch_id[:40]!r}. See `stormwatch switch list`.")

    def flip(self, request: SwitchRequest, actor: str) -> Switch:
        """Set a switch. `request` must already have been through `checked`.

        If the same switch exists, that one is kept fully on for at least the time that was asked for. With two, undoing
        one would change nothing.
        """
        if not request.reason:
            raise BadRequestError("A switch needs a reason, which goes in the audit log.")
        before = self._load_before(request.scope)
        usual = self.usual_load(request.scope)
        with self._changing() as connection:
            now = self._clock()
            expires_at = (request.starts_at or now) + request.seconds
            switch = Switch(
                id=_new_id(connection),
                scope=request.scope,
                level=request.level,
                reason=request.reason,
                actor=actor,
                created_at=now,
                expires_at=expires_at,
                ramp_at=expires_at,
                share=request.share or 0.0,
                status=request.status or DEFAULT_STATUS,
                is_scoped=request.is_scoped,
            )
            if request.starts_at:
                return self._schedule(connection, switch, request)
            if same := next((other for other in self.live.values() if other.is_same_as(request)), None):
                if same.state is not SwitchState.ON or switch.expires_at > same.expires_at + _DOUBLE_CLICK_SECONDS:
                    until = max(same.expires_at, switch.expires_at)
                    same = self._keep_on(connection, same, until, actor, request.reason, request.is_scoped)
                return same
            self._check_room(switch)
            return self._save(connection, _compared_with(switch, before, usual), actor, "switch_set", request.reason)

    def _schedule(self, connection: Connection, switch: Switch, request: SwitchRequest) -> Switch:
        for other in self.scheduled.values():
            if other.is_same_as(request) and (other.starts_at, other.expires_at) == (
                request.starts_at,
                switch.expires_at,
            ):
                return other
        self._check_room(switch)
        switch = replace(switch, state=SwitchState.SCHEDULED, starts_at=request.starts_at)
        return self._save(connection, switch, switch.actor, "switch_scheduled", switch.reason)

    def _check_room(self, new: Switch) -> None:
        actors = [each.actor for each in (self.live | self.scheduled).values()]
        if len(actors) >= MAX_SWITCHES:
            raise ConflictError(f"{MAX_SWITCHES} switches are on or scheduled, which is the limit. Release one first.")
        if new.is_scoped and has_fair_share(new.actor, actors, MAX_SWITCHES):
            raise ConflictError(
                f"{new.actor} has {actors.count(new.actor)} switches on or scheduled. "
                "The remaining places are kept for other teams, so release one first."
            )

    def _start(self, switch_id: str, scope: Scope) -> None:
        """Turn on a scheduled switch. One that starts late still ends when it was meant to."""
        before, usual = self._load_before(scope), self.usual_load(scope)
        with self._changing() as connection:
            if (switch := self.scheduled.get(switch_id)) is None:  # An operator has cancelled it in the meantime.
                return
            if (now := self._clock()) >= switch.expires_at:
                switch, action = replace(switch, state=SwitchState.ENDED, ended_at=now), "switch_missed"
            else:
                switch = replace(switch, state=SwitchState.ON, created_at=now, starts_at=None)
                switch, action = _compared_with(switch, before, usual), "switch_started"
            self._save_change(connection, switch, _HUB_ACTOR, action, switch.reason)

    def extend(
        self, switch_id: str, seconds: float, actor: str, reason: str, revision: int | None, *, is_scoped: bool = False
    ) -> Switch:
        """Add to the time that a switch has left. A switch that was being released is fully on again."""
        check_seconds(seconds)
        with self._changing() as connection:
            switch, now = self._get_for_change(switch_id, revision), self._clock()
            expires_at = min(max(now, switch.expires_at) + seconds, (switch.starts_at or now) + MAX_SECONDS)
            return self._keep_on(connection, switch, expires_at, actor, checked_reason(reason), is_scoped)

    def _keep_on(
        self, connection: Connection, switch: Switch, until: float, actor: str, reason: str, is_scoped: bool
    ) -> Switch:
        note = ""
        if switch.state is SwitchState.RELEASING:
            releaser = switch.last_change.actor if switch.last_change else "an operator"
            note = f"{actor} turned the switch back on, which cancelled the release that {releaser} began."
        state = SwitchState.ON if switch.has_started else SwitchState.SCHEDULED
        switch = replace(switch, state=state, expires_at=until, ramp_at=until, note=note)
        return self._save_change(connection, _taken_over(switch, actor, is_scoped), actor, "switch_extended", reason)

    def release(
        self, switch_id: str, at_once: bool, actor: str, reason: str, revision: int | None, *, is_scoped: bool = False
    ) -> Switch:
        """Begin a gradual release, or end the switch immediately if `at_once`. A scheduled switch is cancelled."""
        with self._changing() as connection:
            switch, now = self._get_for_change(switch_id, revision), self._clock()
            if not switch.has_started:
                switch = replace(switch, state=SwitchState.ENDED, ended_at=now)
                return self._save_change(connection, switch, actor, "switch_cancelled", checked_reason(reason))
            switch = replace(switch, verdict=self.verdict(switch))  # The history shows this final verdict.
            if at_once := at_once or switch.share_of_calls < 1:  # A ramp would begin by cutting more than a trial.
                switch = replace(switch, state=SwitchState.ENDED, ended_at=now, note="")
            elif switch.state is SwitchState.ON:
                switch = ramp.released(switch, now, partial(self.load_under, switch))
            else:
                return switch
            action = "switch_released_now" if at_once else "switch_released"
            switch = _taken_over(switch, actor, is_scoped)
            return self._save_change(connection, switch, actor, action, checked_reason(reason))

    def save_if_unchanged(
        self, seen: Mapping[str, Switch], changes: Iterable[tuple[Switch, str, str]], actor: str
    ) -> list[Switch]:
        """Save switches, each with its action and reason, and return them. One with no id is new, and is given one.

        Nothing is saved unless the live switches are still as in `seen`, so whoever changed them first wins.
        """
        with self._changing() as connection:
            if self.live != seen:
                return []
            return [
                self._save_change(connection, switch, actor, action, reason)
                if switch.id
                else self._save(connection, replace(switch, id=_new_id(connection)), actor, action, reason)
                for switch, action, reason in changes
            ]

    def tick(self) -> None:
        """Make the changes that come with time: starts, releases, expiries and verdicts. Only the leader calls this."""
        self._ticks += 1
        if any(self.live.get(switch.id, switch).created_at != switch.created_at for switch in self._stored):
            with self._changing() as connection:  # The clock was stepped, so the corrected times must be stored.
                stored_switches.save(connection, *self.live.values())
        for switch in self.scheduled.values():
            if self._clock() >= (switch.starts_at or 0):
                self._start(switch.id, switch.scope)
        if live := self.live:
            known = self._monitor.edges_in, self._monitor.known_services()
            for switch_id, overlap in overlaps.updated(live.values(), *known, self._clock()).items():
                self._advance(live[switch_id], overlap)

    def _advance(self, before: Switch, overlap: SwitchOverlap) -> None:
        switch = ramp.advanced(replace(before, overlap=overlap), self._clock(), partial(self.load_under, before))
        # Judging thousands of edges takes long, so a switch that covers so many is not judged in every second.
        every = 1 + len(self._monitor.edges_in(switch.scope)) // _EDGES_JUDGED_A_SECOND
        verdict = self.verdict(switch) if self._ticks % every == 0 else None
        if verdict and verdict.code != (switch.verdict and switch.verdict.code):
            switch = replace(switch, verdict=verdict)
        if switch == before:
            return
        with self._changing() as connection:
            if self.live.get(switch.id) != before:  # An operator changed it in the meantime, and that change wins.
                return
            if switch.state is before.state:
                stored_switches.save(connection, switch)
            else:
                self._save_change(connection, switch, _HUB_ACTOR, _AUTOMATIC_ACTIONS[switch.state], switch.note)

    @contextmanager
    def _changing(self) -> Iterator[Connection]:
        """A transaction that excludes all other hubs, starts from what is stored, and publishes the new policy."""
        with self._lock:
            with self._database.writing(durable=True, lock="switches") as connection:
                self._read(connection)
                yield connection
                self._database.announce(connection)
                live = stored_switches.not_ended(connection)
            self._publish(live)

    def _get_for_change(self, switch_id: str, revision: int | None) -> Switch:
        switch = self.get(switch_id)
        if switch.state is SwitchState.ENDED:
            refusal = f"Switch {switch.id} has already ended, so your change was not made."
        elif revision not in (None, switch.revision):
            refusal = f"Switch {switch.id} was changed while you were looking at it, so your change was not made."
        else:
            return switch
        raise ConflictError(f"{refusal} {change_sentence(switch.last_change)}" if switch.last_change else refusal)

    def _save_change(self, connection: Connection, switch: Switch, actor: str, action: str, reason: str) -> Switch:
        changed = replace(switch, revision=switch.revision + 1, last_change=SwitchChange(actor, action, self._clock()))
        return self._save(connection, changed, actor, action, reason)

    def _save(self, connection: Connection, switch: Switch, actor: str, action: str, reason: str) -> Switch:
        detail = {"level": switch.level, "scope": asdict(switch.scope), "expires_at": switch.expires_at}
        if switch.starts_at:
            detail |= {"starts_at": switch.starts_at}
        if switch.share:
            detail |= {"share": switch.share, "status": switch.status}
        if switch.share_of_calls < 1:
            detail |= {"share_of_calls": switch.share_of_calls}
        stored_switches.save(connection, switch)
        audit.append(connection, audit.AuditEntry(self._clock(), actor, action, switch.id, reason, detail))
        return switch

    def _read(self, connection: Connection) -> None:
        """Load the live switches. The clock is read too, since one may have been created just after a step."""
        switches = stored_switches.not_ended(connection)
        self._clock.read(partial(hubs.time_of, connection) if self._database.shared else self._clock.wall)
        self._clock.adjust()
        self._publish(switches)

    def _retimed(self, switch: Switch) -> Switch:
        """The switch with its times moved by any step of the clock, so that it keeps the time that it had left.

        A switch dated in the future was created before a step that no hub saw, so it is treated as created now.
        """
        stepped = self._clock.stepped
        created_at = self._steady_created_at.setdefault(switch.id, min(switch.created_at, self._clock()) - stepped)
        error = created_at + stepped - switch.created_at
        if abs(error) < _CLOCK_TOLERANCE:
            return switch
        return replace(switch, **{name: getattr(switch, name) + error for name in _TIMES})

    def _publish(self, switches: list[Switch]) -> None:
        with self._publishing:
            self.live = {switch.id: self._retimed(switch) for switch in reversed(switches) if switch.has_started}
            self.scheduled = {switch.id: switch for switch in reversed(switches) if not switch.has_started}
            self._stored, self._steady_created_at = switches, {key: self._steady_created_at[key] for key in self.live}
            policy = self._make_policy()
            if policy != self.policy:
                self.policy = policy
                self.on_new_policy()

    def _make_policy(self) -> Policy:
        """Build the policy, with a hash of its rules as its version.

        Unlike a counter, a hash stays the same across a restart, and cannot go backwards when a backup is restored.
        """
        rules = tuple(self.live[key].rule for key in sorted(self.live))
        return Policy(hashlib.sha256(repr(rules).encode()).hexdigest()[:16], rules)


def _compared_with(switch: Switch, before: ScopeLoad, usual: ScopeLoad) -> Switch:
    """A switch that is starting, with the traffic that its effect will be measured against."""
    rejections = before.repeats_rejections
    before = before.counting_rejections() if rejections else before
    return replace(switch, before=before, counts_rejections=rejections, usual=usual)


def _taken_over(switch: Switch, person: str, is_scoped: bool) -> Switch:
    """A switch that a person has just changed. If the autopilot set it, it becomes an ordinary switch of theirs."""
    if switch.autopilot is None:
        return switch
    overruled = switch.state is not SwitchState.ON
    state = replace(switch.autopilot, taken_by=person, overruled=overruled, share_of_calls=1, on_trial=False)
    return replace(switch, autopilot=state, is_scoped=is_scoped)


def _new_id(connection: Connection) -> str:
    """An id that no stored switch has. Ids are short enough to collide, and a repeat would overwrite a switch."""
    while stored_switches.by_id(connection, switch_id := secrets.token_hex(4)):
        pass
    return switch_id
