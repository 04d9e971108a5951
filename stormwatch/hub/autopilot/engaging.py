"""Decides when the autopilot sets a new switch, and on what."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from stormwatch.core.keys import Edge
from stormwatch.core.phrases import percent
from stormwatch.core.policy import Level, Scope
from stormwatch.core.storms import Incident, Storm, StormState
from stormwatch.core.switch_phrases import duration
from stormwatch.detect.report import enforceable, switch_subject
from stormwatch.hub.autopilot import measuring
from stormwatch.hub.autopilot.config import AutopilotMode
from stormwatch.hub.autopilot.measuring import TRIAL_SHARE, TrialOutcome
from stormwatch.hub.autopilot.situation import (
    HOLD_SECONDS,
    ActionKind,
    AutopilotAction,
    Situation,
    includes,
    is_acknowledged_for_all,
)
from stormwatch.hub.autopilot.tending import trial_lifetime
from stormwatch.hub.state.recent import LONGEST_WINDOW
from stormwatch.hub.switches.load import ScopeLoad
from stormwatch.hub.switches.switch import AUTOPILOT, AutopilotState, Switch, SwitchState

REMEMBERED_SECONDS = 3600
"""The autopilot's switches that ended this long before a storm began still count toward its back-off."""

# After a trial is undone, the next one waits this long. Each further one waits twice as long as the last.
_BACK_OFF = {TrialOutcome.HURTS: 600, TrialOutcome.UNCLEAR: 60}
_LONGEST_BACK_OFF = 4 * 3600
_LEAD_UP_SECONDS = 300  # A person's switch that ended this soon before a storm began may have been holding it back.
_BUILD_UP_SECONDS = 15  # However short the wait, a trial needs this much of the storm to be compared with.
_STILL_DOWN = 0.1  # The next layer of a collapsed chain needs no small trial while it loses this share of its calls.
_MUCH_WORSE = 0.1  # There is no wait if this many more of the calls are lost than were under the trial.
_SETTLE_SECONDS = 10  # The traffic is measured again only once an undone trial has left the window.
_FAILING = 0.1  # A target still fails if this many more of its attempts fail than is usual.
_FAILING_SECONDS = 10
_MOST_EDGES = 3  # A person's switch that holds back more edges than this is replaced by one with the same scope.
_SHADOW = {
    ActionKind.TRIED: ActionKind.WOULD_TRY,
    ActionKind.CUT: ActionKind.WOULD_CUT,
    ActionKind.REPLACED: ActionKind.WOULD_REPLACE,
}


class Candidate(NamedTuple):
    """A scope whose retries could be cut, with its traffic now."""

    scope: Scope
    load: ScopeLoad
    counts_rejections: bool  # Its callers retry answers such as 400, so `load` counts those as failures.

    @classmethod
    def of(cls, scope: Scope, load: ScopeLoad) -> "Candidate":
        return cls(scope, load.counting_rejections() if load.repeats_rejections else load, load.repeats_rejections)


def engage(situation: Situation, storms: Sequence[Storm]) -> list[AutopilotAction]:
    """Return the next step for one incident, whose open storms are given. It has at most one layer on trial."""
    critical = [
        storm
        for storm in storms
        if storm.paging and storm.state is not StormState.UNKNOWN and not storm.silence
        if situation.config.allowance(Scope(*storm.edge)).mode is not AutopilotMode.OFF
    ]
    if not critical or (incident := critical[0].incident) is None:
        return []
    began = min(storm.started_at for storm in storms)
    related = [each for each in (*situation.live, *situation.ended) if any(map(each.covers, storms))]
    own = [each for each in related if each.is_autopilots and (each.ended_at or began) >= began - REMEMBERED_SECONDS]
    if any(each.state is SwitchState.ON and each.autopilot and each.autopilot.on_trial for each in own):
        return []
    peoples = [
        each for each in related if not each.is_autopilots and (each.ended_at or began) >= began - _LEAD_UP_SECONDS
    ]
    # Someone who has a scope speaks only for their own storms. Those are left alone, as if they were silenced.
    handled = _handled_edges(situation, storms, peoples)
    if rest := [storm for storm in critical if storm.edge not in handled]:
        is_silenced = situation.is_silenced
        situation = replace(situation, is_silenced=lambda edge: edge in handled or is_silenced(edge))
    critical = rest or critical
    paged_at = min(storm.paged_at or began for storm in critical)
    # People have had their wait once it holds a switch, so the next layer of a chain does not wait again.
    is_due = any(map(_is_held, own)) or situation.now >= max(
        paged_at + situation.config.wait_seconds, began + _BUILD_UP_SECONDS
    )
    layers: list[list[Candidate]] = []
    noted: list[AutopilotAction] = []
    for layer in _layers(situation, incident, storms, critical):
        layers.append(layer)
        ready = [each for each in layer if _is_ready(situation, each, own, is_due=is_due)]
        if ready and not rest and (held := _why_held(situation, storms, peoples)):
            return [_stand_by(*held, critical)]
        actions = [_begin(situation, each, critical, own, paged_at) for each in ready]
        if any(action.switch for action in actions):
            return noted + actions
        noted = noted or actions  # This layer is in the mode shadow, but a rule may let it act on a later one.
        if noted and AutopilotMode.ACT not in situation.config.modes:
            break
    if is_due and not (noted or own or peoples) and (why := _why_unable(incident, layers)):
        return [_stand_by(*why, critical)]
    return noted


def replace_expired(situation: Situation, expired: Switch) -> Iterator[AutopilotAction]:
    """Set a switch wherever a person's switch has run out while the target still fails."""
    if expired.scope.gateway_only or (expired.autopilot and expired.autopilot.overruled):
        return
    others = [each for each in situation.live if each.state is SwitchState.ON and each.share_of_calls == 1]
    # Once it has been replaced, whatever then happened to the replacement stands.
    others += [each for each in (*situation.live, *situation.ended) if _replaces(each, expired)]
    edges = [edge for edge in situation.held_back(expired) if not any(each.scope.covers(edge) for each in others)]
    is_wide = len(edges) > _MOST_EDGES and _is_uniform(situation, expired.scope) and _is_one_site(expired.scope, edges)
    for scope in [expired.scope] if is_wide else [Scope(*edge) for edge in edges if not situation.is_silenced(edge)]:
        load = situation.load_under(replace(expired, scope=scope), _FAILING_SECONDS)
        allowed = situation.config.allowance(scope)
        is_failing = load.failure_share > situation.usual_load(scope).failure_share + _FAILING
        if not is_failing or allowed.mode is AutopilotMode.OFF:
            continue
        level = min(expired.level, allowed.level, key=lambda each: each.strictness)
        candidate = Candidate(scope, load, expired.counts_rejections)
        switch = _new_switch(situation, candidate, level, AutopilotState(), HOLD_SECONDS)
        storms = situation.storms_under(switch)
        if held := _why_held(situation, situation.bearing_on(switch), []):
            yield _stand_by(*held, storms)
            continue
        why = f"Switch {expired.id}, which {expired.actor} set, has expired while the target still fails."
        switch = replace(switch, before=expired.before if scope == expired.scope else load)
        yield _action(situation, ActionKind.REPLACED, switch, storms, f"{why} {measuring.figures(load)}")


def within_cap(situation: Situation, actions: Sequence[AutopilotAction]) -> Iterator[AutopilotAction]:
    """Yield the actions, but stand by in place of each new switch that is past the cap or repeats another."""
    most = situation.config.max_switches
    added: set[Scope] = set()
    for action in actions:
        if action.switch is None or action.switch.id:
            yield action
        elif len(situation.own) + len(added) >= most:
            yield _stand_by(
                "cap", f"it already has as many switches as max_switches allows, which is {most}.", action.storms
            )
        elif action.switch.scope not in added:
            added.add(action.switch.scope)
            yield action


def _layers(
    situation: Situation, incident: Incident, storms: Sequence[Storm], critical: Sequence[Storm]
) -> Iterator[list[Candidate]]:
    """Yield the scopes that still retry, one layer of the chain at a time, in the order that the hub suggests."""
    for proposal in dict.fromkeys(filter(None, map(enforceable, incident.switches))):
        if proposal.level is not Level.SHED or _callers_declare_retries(situation, proposal.scope):
            uncut = (
                each for each in _scopes(situation, proposal.scope, storms, critical) if not _is_cut(situation, each)
            )
            scopes = islice(uncut, situation.config.max_switches)
            loads = (Candidate.of(scope, measuring.steady_load(partial(situation.load, scope))) for scope in scopes)
            yield [each for each in loads if each.load.retries is None or measuring.is_retrying(each.load)]


def _callers_declare_retries(situation: Situation, scope: Scope) -> bool:
    """Whether a gateway can tell a client loop's retries from new calls, and so can stop them without shedding."""
    if not scope.gateway_only:
        return False
    load = situation.load(scope, _FAILING_SECONDS)
    return 2 * load.unmarked_retries < (load.retries or 0) + load.refused_retries


def _scopes(situation: Situation, scope: Scope, storms: Sequence[Storm], critical: Sequence[Storm]) -> Iterator[Scope]:
    """The suggested scope, or each storm's own edge if that scope would reach traffic that must be left alone."""
    worst_first = sorted(critical, key=lambda storm: -(storm.peak_amplification or 0))
    edges = list(dict.fromkeys(storm.edge for storm in worst_first if scope.covers(storm.edge)))
    is_silenced = any(storm.silence and scope.covers(storm.edge) for storm in storms)
    if not is_silenced and _is_uniform(situation, scope) and _is_one_site(scope, edges):
        if situation.config.allowance(scope).mode is not AutopilotMode.OFF:
            yield scope
    elif not scope.gateway_only:
        narrow = (Scope(*edge) for edge in edges if edge.target and not situation.is_silenced(edge))
        yield from (each for each in narrow if situation.reaches(each, Level.NO_RETRIES, LONGEST_WINDOW))


def _is_uniform(situation: Situation, scope: Scope) -> bool:
    """Whether the same is allowed everywhere in a scope."""
    return len(situation.config.allowances(scope)) == 1 and not any(
        map(situation.is_silenced, situation.edges_in(scope))
    )


def _is_one_site(scope: Scope, edges: Sequence[Edge]) -> bool:
    """Whether a scope names the environment and site of all these edges. So a drill's switch reaches only the drill."""
    return all((edge.environment, edge.site) == (scope.environment, scope.site) for edge in edges)


def _is_cut(situation: Situation, scope: Scope) -> bool:
    """Whether one of the autopilot's switches covers a scope. One that is being released comes back by itself."""
    return any(includes(each.scope, scope) and each.state is not SwitchState.EXPIRING for each in situation.own)


def _is_held(switch: Switch) -> bool:
    return switch.state is SwitchState.ON and switch.autopilot is not None and not switch.autopilot.on_trial


def _is_ready(situation: Situation, candidate: Candidate, own: Sequence[Switch], *, is_due: bool) -> bool:
    load = candidate.load
    collapsed = measuring.has_collapsed(load)
    if not measuring.can_be_judged(load) or not (is_due or collapsed):
        return False
    undone = [
        (each.ended_at, each.autopilot) for each in own if each.ended_at and each.autopilot and each.autopilot.undone_as
    ]
    if not undone:
        return True
    ended_at, last = max(undone, key=lambda each: each[0])
    since = situation.now - situation.delay(candidate.scope) - ended_at
    is_worse = load.lost_share > last.lost_in_trial + _MUCH_WORSE or (collapsed and last.share_of_calls < 1)
    if is_worse and since >= (max(_SETTLE_SECONDS, load.seconds) if collapsed else _BACK_OFF[TrialOutcome.UNCLEAR]):
        return True
    wait = _BACK_OFF[TrialOutcome.HURTS if last.undone_as == TrialOutcome.HURTS else TrialOutcome.UNCLEAR]
    alike = sum(state.undone_as == last.undone_as for _, state in undone)
    return bool(since >= min(wait * 2 ** (alike - 1), _LONGEST_BACK_OFF))


def _why_held(situation: Situation, storms: Sequence[Storm], peoples: Sequence[Switch]) -> tuple[str, str] | None:
    """A code and a reason if people have this incident, or have stopped the autopilot."""
    if situation.paused_by:
        return "paused", f"{situation.paused_by} has paused it."
    for switch in peoples:
        if switch.autopilot and switch.autopilot.overruled:
            return "overruled", f"{switch.autopilot.taken_by} undid its switch, so it leaves this incident alone."
    if actor := situation.acknowledged_by(storms):
        return "acknowledged", f"{actor} has acknowledged the incident, which holds it for 30 minutes."
    for switch in peoples:
        has_expired = (switch.ended_at or situation.now) >= switch.expires_at
        is_recent = switch.ended_at is None or situation.now - switch.ended_at < situation.config.wait_seconds
        if is_recent and not has_expired:
            return "switched", f"a person is handling the incident with switch {switch.id}."
    return None


def _handled_edges(situation: Situation, storms: Sequence[Storm], peoples: Sequence[Switch]) -> set[Edge]:
    """The edges of one incident's storms on which people hold the autopilot back."""
    for_all = list(filter(is_acknowledged_for_all, storms)), [each for each in peoples if not each.is_scoped]
    if _why_held(situation, *for_all):
        return {storm.edge for storm in storms}
    return {storm.edge for storm in storms if _why_held(situation, [storm], [s for s in peoples if s.covers(storm)])}


def _why_unable(incident: Incident, layers: Sequence[Sequence[Candidate]]) -> tuple[str, str] | None:
    if not incident.switches:
        return "out_of_reach", "nothing would enforce a switch here."
    if not layers:
        return "only_shed", "only shedding could take this load off, and it never sheds."
    candidates = [each for layer in layers for each in layer]
    if candidates and not any(measuring.can_be_judged(each.load) for each in candidates):
        return "unmeasurable", "it sees too few calls and answers to measure what a cut would do."
    return None


def _begin(
    situation: Situation, candidate: Candidate, storms: Sequence[Storm], own: Sequence[Switch], paged_at: float
) -> AutopilotAction:
    is_next_layer = candidate.load.lost_share >= _STILL_DOWN and any(
        _is_held(each) and each.autopilot and each.autopilot.is_proven and measuring.has_collapsed(each.before)
        for each in own
    )
    has_collapsed = measuring.has_collapsed(candidate.load)
    collapsed = has_collapsed or is_next_layer
    if not collapsed and situation.now - situation.delay(candidate.scope) - paged_at >= LONGEST_WINDOW:
        # A trial's effect is small, so it is compared with as many calls as possible.
        candidate = Candidate.of(candidate.scope, situation.load(candidate.scope, LONGEST_WINDOW))
    load = candidate.load
    state = AutopilotState(
        share_of_calls=1 if collapsed else TRIAL_SHARE,
        on_trial=True,
        call_seconds=load.latency_seconds / load.calls,
        releases=max((each.autopilot.releases for each in own if each.autopilot and each.ended_at), default=0),
    )
    level = situation.config.allowance(candidate.scope).level
    switch = _new_switch(situation, candidate, level, state, trial_lifetime(state))
    if has_collapsed:
        why = "The edge has collapsed, and its retries rescue almost nothing."
    elif is_next_layer:
        why = "Its last cut showed that load is the cause of this collapse, and this layer still retries."
    else:
        why = f"The storm has been critical for {duration(situation.now - paged_at)}, and nobody is handling it."
        switch = replace(switch, note=f"This is a trial, which applies to {percent(TRIAL_SHARE)} of the calls.")
    kind = ActionKind.CUT if collapsed else ActionKind.TRIED
    return _action(situation, kind, switch, storms, f"{why} {measuring.figures(load)}")


def _new_switch(
    situation: Situation, candidate: Candidate, level: Level, state: AutopilotState, seconds: float
) -> Switch:
    now, scope = situation.now, candidate.scope
    return Switch(
        id="",
        scope=scope,
        level=level,
        reason="",
        actor=AUTOPILOT,
        created_at=now,
        expires_at=now + seconds,
        ramp_at=now + seconds,
        before=candidate.load,
        usual=situation.usual_load(scope),
        counts_rejections=candidate.counts_rejections,
        autopilot=state,
    )


def _action(
    situation: Situation, kind: ActionKind, switch: Switch, storms: Sequence[Storm], why: str
) -> AutopilotAction:
    """Set this switch. In the mode shadow, only say so."""
    subject = switch_subject(switch.scope)
    calls = "every call" if switch.share_of_calls == 1 else f"{percent(switch.share_of_calls)} of the calls"
    what = f"set {switch.level} on {calls} of {subject}. {why}"
    if situation.config.allowance(switch.scope).mode is not AutopilotMode.ACT:
        return AutopilotAction(_SHADOW[kind], f"In the mode act, the autopilot would have {what}", subject, storms)
    return AutopilotAction(kind, f"The autopilot {what}", subject, storms, replace(switch, reason=why), why)


def _stand_by(code: str, reason: str, storms: Sequence[Storm]) -> AutopilotAction:
    return AutopilotAction(ActionKind.STOOD_BY, f"The autopilot stood by, because {reason}", code, storms)


def _replaces(switch: Switch, expired: Switch) -> bool:
    return switch.autopilot is not None and switch is not expired and switch.created_at >= expired.expires_at
