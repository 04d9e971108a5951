"""Decides what becomes of the autopilot's own switches: each is judged, held, and then released.

From                  To                    When
a trial on a share    a trial on all calls  It helps, or costs nothing.
a trial on all calls  held                  It helps, or costs nothing.
a trial               ended                 It hurts, or its time is up with too little evidence.
held                  releasing             The target has been healthy for long enough.
held                  releasing             It never helped, and the target has partly recovered by itself.
releasing             held                  The storm returns. The hub's ramp does this, as for any switch.
"""

from dataclasses import replace
from functools import partial

from stormwatch.core.switch_phrases import duration
from stormwatch.detect.report import switch_subject
from stormwatch.hub.autopilot import measuring
from stormwatch.hub.autopilot.config import AutopilotMode
from stormwatch.hub.autopilot.measuring import TrialOutcome
from stormwatch.hub.autopilot.situation import HOLD_SECONDS, ActionKind, AutopilotAction, Situation, includes
from stormwatch.hub.state.recent import LONGEST_WINDOW
from stormwatch.hub.switches import ramp
from stormwatch.hub.switches.load import ScopeLoad
from stormwatch.hub.switches.switch import AutopilotState, Switch, SwitchState, SwitchVerdict
from stormwatch.hub.switches.verdicts import first_attempts_fail_less

WITHDRAWN = "withdrawn"

_TRIAL_SECONDS = 30
_SPARE_SECONDS = 3  # A trial is judged this long before its time is up, so that enforcers have undone it by then.
_LONGEST_TRIAL = 1200
_DRAIN_SECONDS = 5  # A trial leaves out at least this time, when attempts from before the cut are still ending.
_FEWEST_SECONDS = 6
_CATCH_UP_SECONDS = 15
_SLOW_HELP_SECONDS = 90  # A target that eases this soon after a cut is taken to have drained its queue because of it.
_HEALTH_SECONDS = 10
_HEALTHY_FOR = 30  # The first release waits for this much health. Each later one waits four times as long as the last.
_LONGEST_HEALTHY_FOR = 3600
_SETBACK = 4
_LONGEST_TICK = 5
_RENEW_WITH = 600  # This is earlier than the page about a switch that will soon expire.
_FAILING = 0.1
_FINDINGS = {
    TrialOutcome.HELPS: "The cut helps.",
    TrialOutcome.RELIEVES: "The cut takes load off, with no sign that it costs any answers.",
    TrialOutcome.COSTS_NOTHING: "The cut takes load off, and the retries that it refuses were rescuing nobody.",
    TrialOutcome.KEEPS_ANSWERS: "The cut takes load off, and answers come about as fast. Other layers may still retry.",
    TrialOutcome.HURTS: "The cut hurts: more calls get no answer.",
    TrialOutcome.UNCLEAR: "There is too little evidence that the cut helps.",
}


def trial_seconds(state: AutopilotState) -> float:
    """A trial that is not kept is over within this time."""
    return min(max(_TRIAL_SECONDS, 2 * state.call_seconds), _LONGEST_TRIAL)


def trial_lifetime(state: AutopilotState) -> float:
    """A trial expires after this long if no hub judges it. That leaves time for a restart or a new leader."""
    return 3 * trial_seconds(state)


class Spell:
    """Counts how long a condition has held. A lapse sets it back, but one unlucky window does not cancel it all."""

    def __init__(self, now: float) -> None:
        self.seconds = 0.0
        self._as_of = now

    def update(self, holds: bool, now: float) -> float:
        """Return the seconds so far, or 0 if the condition does not hold now."""
        elapsed, self._as_of = min(max(now - self._as_of, 0), _LONGEST_TICK), now
        self.seconds = max(self.seconds + (elapsed if holds else -_SETBACK * elapsed), 0)
        return self.seconds if holds else 0


class SwitchTender:
    """Tends the autopilot's switches. It remembers only how long it has seen what, which is safe to forget."""

    def __init__(self) -> None:
        self._spells: dict[str, dict[str, Spell]] = {}  # For each switch, its spells by name.

    def tend(self, situation: Situation) -> list[AutopilotAction]:
        own = [each for each in situation.own if each.state is not SwitchState.EXPIRING]
        self._spells = {each.id: self._spells.get(each.id, {}) if each.state is SwitchState.ON else {} for each in own}
        return [action for each in own if each.autopilot and (action := self._next(situation, each, each.autopilot))]

    def _lasted(self, switch: Switch, name: str, holds: bool, now: float) -> float:
        return self._spells[switch.id].setdefault(name, Spell(now)).update(holds, now)

    def _next(self, situation: Situation, switch: Switch, state: AutopilotState) -> AutopilotAction | None:
        if other := _successor(situation, switch):
            return _undo(situation, switch, WITHDRAWN, f"Switch {other.id}, which {other.actor} set, does its work.")
        if stopped := _why_stopped(situation, switch):
            return _undo(situation, switch, WITHDRAWN, stopped) if state.on_trial else None
        if not state.on_trial:
            return self._hold(situation, switch, state)
        if state.share_of_calls < 1 and (handled := _why_handled(situation, switch)):
            return _undo(situation, switch, WITHDRAWN, handled)
        # A hub that has just started has yet to receive the counts from the time that it was away.
        has_counts = self._lasted(switch, "watched", True, situation.now) >= _CATCH_UP_SECONDS
        return _judge(situation, switch, state, may_be_final=has_counts)

    def _hold(self, situation: Situation, switch: Switch, state: AutopilotState) -> AutopilotAction | None:
        now, load = situation.now, situation.load_under(switch, _HEALTH_SECONDS)
        if load.calls < measuring.FEWEST_CALLS:
            load = situation.load_under(switch, LONGEST_WINDOW)
        if not load.attempts:  # Silence is not health. If it lasts, the switch expires.
            return None
        is_needed = load.failure_share >= _FAILING or any(map(switch.covers, situation.storms))
        if switch.state is SwitchState.ON:
            if state.usual:
                return _prove(
                    situation, switch, state, f"The storm returned with the retries. {measuring.figures(load)}"
                )
            is_healthy = not (is_needed and ramp.why_wait(switch, load))
            healthy_for = self._lasted(switch, "healthy", is_healthy, now)
            if healthy_for >= min(_HEALTHY_FOR * 4**state.releases, _LONGEST_HEALTHY_FOR):
                why = f"The target has been healthy for {duration(healthy_for)}. {measuring.figures(load)}"
                return _release(situation, switch, state, why)
            if not state.is_proven and not is_healthy and (action := self._review(situation, switch, state, load)):
                return action
        if is_needed and switch.expires_at - now <= _RENEW_WITH:
            why = f"It is still needed. {measuring.figures(load)}"
            return _action(situation, ActionKind.RENEWED, "renewed its switch", _until(switch, now + HOLD_SECONDS), why)
        return None

    def _review(
        self, situation: Situation, switch: Switch, state: AutopilotState, load: ScopeLoad
    ) -> AutopilotAction | None:
        """Look again at a cut that was kept because retries rescued nobody, once the target answers some calls."""
        has_eased = first_attempts_fail_less(switch.before, load)
        eased_for = self._lasted(switch, "eased", has_eased, situation.now)
        storms = situation.storms_under(switch)
        beside = (each.autopilot for each in situation.own if each is not switch and any(map(each.covers, storms)))
        if not has_eased or any(other and (other.is_proven or other.on_trial) for other in beside):
            return None
        figures = measuring.compared(switch.before, load)
        if situation.now - switch.created_at - state.widened_after <= _SLOW_HELP_SECONDS:
            return _prove(situation, switch, state, f"{_FINDINGS[TrialOutcome.HELPS]} {figures}")
        if eased_for < LONGEST_WINDOW:
            return None
        # The ramp goes ahead while traffic is as usual. Here that is set to what it would be if load did not matter.
        load = situation.load_under(switch, LONGEST_WINDOW)
        attempts = load.calls / max(1 - load.failure_share, 1 / switch.before.amplification)
        usual = ScopeLoad(attempts=attempts, retries=attempts - load.calls, failures=attempts * load.failure_share)
        why = f"The target has partly recovered by itself, so retries may rescue calls again. {figures}"
        state = replace(state, usual=switch.usual, undone_as=TrialOutcome.HURTS.value, lost_in_trial=load.lost_share)
        return _release(situation, replace(switch, usual=usual), state, why)


def _release(situation: Situation, switch: Switch, state: AutopilotState, why: str) -> AutopilotAction:
    released = ramp.released(switch, situation.now, partial(situation.load_under, switch))
    released = replace(released, autopilot=replace(state, releases=state.releases + 1))
    return _action(situation, ActionKind.RELEASED, "began to release its switch", released, why)


def _prove(situation: Situation, switch: Switch, state: AutopilotState, why: str) -> AutopilotAction:
    proven = replace(
        switch, usual=state.usual or switch.usual, autopilot=replace(state, is_proven=True, usual=None, undone_as="")
    )
    return _action(situation, ActionKind.KEPT, "kept its switch", proven, why)


def _judge(
    situation: Situation, switch: Switch, state: AutopilotState, *, may_be_final: bool
) -> AutopilotAction | None:
    now, share = situation.now, state.share_of_calls
    age = now - switch.created_at - state.widened_after
    is_final = may_be_final and age >= trial_seconds(state) - _SPARE_SECONDS
    seen = age - situation.delay(switch.scope)
    drained = max(_DRAIN_SECONDS, state.call_seconds)
    if is_final:  # Counts that come late leave little to measure, so some of the draining is taken too.
        drained = min(drained, max(seen - _FEWEST_SECONDS, 0))
    elif seen - drained < _FEWEST_SECONDS:
        return None
    after = situation.load_under(switch, int(min(max(seen - drained, 1), LONGEST_WINDOW)))
    in_chain = any(each.incident and len(each.incident.switches) > 1 for each in situation.storms_under(switch))
    outcome = measuring.outcome(switch.before, after, share, is_final=is_final, in_chain=in_chain)
    why = f"{_FINDINGS[outcome]} {measuring.compared(switch.before, after)}"
    if share < 1 and measuring.has_worsened(switch.before, after) and measuring.has_collapsed(after):
        return _widen(
            situation, replace(switch, before=after), state, f"The edge has collapsed. {measuring.figures(after)}"
        )
    if outcome is TrialOutcome.UNCLEAR and not is_final:
        return None
    if outcome in (TrialOutcome.HURTS, TrialOutcome.UNCLEAR):
        verdict = SwitchVerdict("hurting" if outcome is TrialOutcome.HURTS else "unknown", why)
        lost = after.lost_share if after.calls >= 1 else switch.before.lost_share
        judged = replace(switch, verdict=verdict, autopilot=replace(state, lost_in_trial=lost))
        return _undo(situation, judged, outcome, why)
    if share < 1:
        return _widen(situation, switch, state, why)
    kept = replace(
        switch, autopilot=replace(state, on_trial=False, is_proven=outcome is not TrialOutcome.COSTS_NOTHING)
    )
    return _action(situation, ActionKind.KEPT, "kept its switch", _until(kept, now + HOLD_SECONDS), why)


def _widen(situation: Situation, switch: Switch, state: AutopilotState, why: str) -> AutopilotAction:
    widened = replace(state, share_of_calls=1, widened_after=situation.now - switch.created_at)
    switch = _until(replace(switch, autopilot=widened, note=""), situation.now + trial_lifetime(state))
    return _action(situation, ActionKind.WIDENED, "widened its switch to every call", switch, why)


def _why_stopped(situation: Situation, switch: Switch) -> str:
    """Why the autopilot may not tend a switch, which then stays on until it expires."""
    if situation.paused_by:
        return f"{situation.paused_by} paused the autopilot."
    if situation.config.allowance(switch.scope).mode is not AutopilotMode.ACT:
        return "The config does not let the autopilot act here."
    return ""


def _why_handled(situation: Situation, switch: Switch) -> str:
    """Why a small trial must not go on to become a full cut."""
    storms = situation.storms_under(switch)
    if actor := situation.acknowledged_by(situation.bearing_on(switch)):
        return f"{actor} acknowledged the incident."
    if any(storm.silence for storm in storms if switch.covers(storm)):
        return "The storm was silenced."
    peoples = (each for each in situation.live if not each.is_autopilots and each.state is SwitchState.ON)
    own = [storm for storm in storms if switch.covers(storm)]
    bearing = (each for each in peoples if any(map(each.covers, own if each.is_scoped else storms)))
    return next((f"{each.actor} set switch {each.id}." for each in bearing), "")


def _successor(situation: Situation, switch: Switch) -> Switch | None:
    """A switch that refuses all that this one does. With both on, undoing that one would change nothing."""
    for other in situation.live:
        is_settled = other.state is SwitchState.ON and not (other.autopilot and other.autopilot.on_trial)
        is_wider = includes(other.scope, switch.scope)
        is_ahead = not other.is_autopilots or other.scope != switch.scope
        if is_settled and is_wider and is_ahead and other.level.strictness >= switch.level.strictness:
            return other
    return None


def _undo(situation: Situation, switch: Switch, cause: str, why: str) -> AutopilotAction:
    assert switch.autopilot is not None
    state = replace(switch.autopilot, undone_as=str(cause) if switch.autopilot.on_trial else "")
    ended = replace(switch, state=SwitchState.ENDED, ended_at=situation.now, note="", autopilot=state)
    return _action(situation, ActionKind.UNDONE, "undid its switch", ended, why)


def _until(switch: Switch, expires_at: float) -> Switch:
    return replace(
        switch, expires_at=expires_at, ramp_at=expires_at if switch.state is SwitchState.ON else switch.ramp_at
    )


def _action(situation: Situation, kind: ActionKind, what: str, switch: Switch, why: str) -> AutopilotAction:
    subject = switch_subject(switch.scope)
    storms = [] if kind is ActionKind.RENEWED else situation.storms_under(switch)
    return AutopilotAction(kind, f"The autopilot {what} on {subject}. {why}", subject, storms, switch, why)
